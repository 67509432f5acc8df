"""The facts that an engine needs to join its peers."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Self

from neurst_like.errors import ConfigError

VARIABLE = "NEURST_LIKE_TOPOLOGY"
LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Topology:
    """One process's place in a job.

    Attributes:
        rank: This process's index. Rank 0 is the chief.
        processes: The number of worker processes in the job.
        replicas: The number of replicas in the job: one a process, unless one process holds all.
        local_rank: This process's index among the workers on its machine, as Horovod has it.
        local_processes: The number of those workers.
        coordinator: `host:port` on rank 0's host, free for the engine's rendezvous.
        addresses: `host:port` for each worker, free for the engine to listen on.
        threads_per_op: Threads that one op may use. 0 leaves the choice to TensorFlow.
        launcher: What started the job, such as `mpi` or `slurm`. Empty on a machine of its own.
        servers: The address of each machine that the cluster supplies for parameter servers.
        restarts: How often the job has been restarted since its launcher started it.
        gpu_share: This process's index among the workers that see the same GPUs, and their number.
            It is (0, 1) where a scheduler shows each worker only its own. None if all on the
            machine see the same.
        admitted: The IPv4 addresses of the job's hosts. The engine's ports admit only those and
            loopback.
    """

    rank: int = 0
    processes: int = 1
    replicas: int = 1
    local_rank: int = 0
    local_processes: int = 1
    coordinator: str = ""
    addresses: tuple[str, ...] = ()
    threads_per_op: int = 0
    launcher: str = ""
    servers: tuple[str, ...] = ()
    restarts: int = 0
    gpu_share: tuple[int, int] | None = None
    admitted: tuple[str, ...] = ()

    @property
    def gpu_index(self) -> int:
        """Which of the GPUs that this process can see is its own."""
        return self.gpu_share[0] if self.gpu_share else self.local_rank

    @property
    def gpus_needed(self) -> int:
        """How many GPUs this process must see, for each worker that sees them to have one."""
        return self.gpu_share[1] if self.gpu_share else self.local_processes

    @property
    def host(self) -> str:
        """The address at which the other workers reach this one."""
        return split_address(self.addresses[self.rank])[0]

    @property
    def hosts(self) -> list[str]:
        """The host of each worker, in order of rank."""
        return [split_address(address)[0] for address in self.addresses]

    @property
    def spans_hosts(self) -> bool:
        return len(set(self.hosts)) > 1

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self | None:
        """The topology that the launcher gave this process, if it was started by one."""
        if VARIABLE not in environment:
            return None
        fields = json.loads(environment[VARIABLE])
        return cls(**fields | {name: tuple(v) for name, v in fields.items() if isinstance(v, list)})


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ConfigError(f"'{address}' is not an address of the form host:port.")
    return host, int(port)
