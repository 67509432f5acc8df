"""What a launcher tells one of the processes that it started."""

import dataclasses
import zlib
from collections.abc import Mapping

from neurst_like.errors import ConfigError

WORKER = "worker"
SERVER = "server"
SCHEDULER = "scheduler"

# Below the kernel's ephemeral ports and Kubernetes' node ports.
_JOB_PORTS = range(20000, 29992)
_TRIES = 8
_SHOWN = 60


@dataclasses.dataclass(frozen=True)
class Membership:
    """One started process's place among the others. The default is a machine on its own.

    Attributes:
        launcher: Who started the processes.
        evidence: The flags or variables that say so.
        index: This process's index among those that run workers. Index 0 is the chief's.
        hosts: How many processes run workers.
        per_rank: Whether the launcher starts one process a replica, and never replaces one.
        role: `WORKER`, or one of `helpers`.
        helpers: The role of each process that runs no worker.
        coordinator: The name or address of the chief's host, if the launcher gives it.
        port: The chief's port. With 0, it follows from `job` or is found in `directory`.
        directory: Where to look the chief's address up: `pmi`, `pmix`, or the URL of `horovodrun`'s
            store or of the scheduler's role.
        job: What tells this job from others that share its machines.
        names: The name of each host that runs workers, if the launcher gives them.
        interface: The network interface for the engine, if one was chosen.
        secret: A random key that the launcher gave this job's processes, if it does that.
    """

    launcher: str = ""
    evidence: str = ""
    index: int = 0
    hosts: int = 1
    per_rank: bool = False
    role: str = WORKER
    helpers: tuple[str, ...] = ()
    coordinator: str = ""
    port: int = 0
    directory: str = ""
    job: str = ""
    names: tuple[str, ...] = ()
    interface: str = ""
    secret: str = dataclasses.field(default="", repr=False)

    @property
    def is_chief(self) -> bool:
        return self.role == WORKER and self.index == 0

    @property
    def roles(self) -> tuple[str, ...]:
        """The role of every process of the job."""
        return (WORKER,) * self.hosts + self.helpers

    @property
    def alone(self) -> bool:
        return len(self.roles) == 1

    @property
    def ports(self) -> range:
        """The chief takes the first of these that is free, and the others try each."""
        if self.port:
            return range(self.port, self.port + 1)
        first = _JOB_PORTS[zlib.crc32(self.job.encode()) % len(_JOB_PORTS)]
        return range(first, first + _TRIES)

    def title(self, place: int, name: str = "") -> str:
        """How messages refer to the process at `place` in `roles`."""
        role = self.roles[place]
        noun = role if role != WORKER else "rank" if self.per_rank else "host"
        name = self.names[place] if place < len(self.names) else name
        return f"{noun} {self.roles[:place].count(role)}" + (f" ({name})" if name else "")


class Variables:
    """A launcher's variables. Once one of them is set, the lack of another is an error."""

    def __init__(self, environment: Mapping[str, str], *markers: str) -> None:
        self._environment = environment
        self._read = [name for name in markers if environment.get(name)]

    def __bool__(self) -> bool:
        return bool(self._read)

    @property
    def evidence(self) -> str:
        values = {name: self._environment[name] for name in self._read}
        return " ".join(f"{n}={v[:_SHOWN]}{'...' * (len(v) > _SHOWN)}" for n, v in values.items())

    def text(self, *names: str) -> str:
        """The value of the first of `names` that is set."""
        for name in names:
            if value := self._environment.get(name):
                self._read.append(name)
                return value
        raise self.error(f"{names[0]} is not set")

    def number(self, *names: str, least: int = 0, below: int | None = None) -> int:
        value = self.text(*names).strip()
        if not value.isdecimal() or int(value) < least or (below and int(value) >= below):
            span = f"from {least} to {below - 1}" if below else f"from {least} up"
            raise self.error(f"{self._read[-1]} must be a whole number {span}")
        return int(value)

    def error(self, cause: str) -> ConfigError:
        return ConfigError(
            f"The environment describes a cluster ({self.evidence}), but {cause}. Mend that, or "
            "pass --hosts=1 to train on this machine alone."
        )
