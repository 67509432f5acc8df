"""What to run, and the processes that it takes on this machine."""

import contextlib
import dataclasses
import json
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from neurst_like import files
from neurst_like.backends import registry
from neurst_like.cluster.ports import reserved_addresses
from neurst_like.cluster.topology import LOOPBACK, Topology
from neurst_like.launch import placement
from neurst_like.launch.process import Process, Spawned
from neurst_like.launch.template import Template

STALL_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class Job:
    """Calls `target(backend, observer, **arguments)` in every worker.

    Attributes:
        target: `module:function`. Its arguments and its result must suit JSON.
        threads_per_op: By default, as many as each replica has CPUs.
        placed: Whether workers get their own CPUs and threads. Baselines turn it off.
        saves_on_signal: Whether the target watches `observer.stop_requested`.
    """

    backend: str
    replicas: int
    target: str
    log_dir: Path
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    threads_per_op: int | None = None
    stall_timeout: float = STALL_TIMEOUT
    max_restarts: int = 0
    placed: bool = True
    saves_on_signal: bool = False


class Worker(Process):
    """A rank's process, and the launcher's end of the link to it."""

    def __init__(
        self,
        job: Job,
        topology: Topology,
        seat: placement.Seat,
        template: Template,
        poll: Callable[[], None],
    ) -> None:
        name = f"rank {topology.rank}"
        environment = {registry.VARIABLE: job.backend, **topology.to_environment()}
        request = {
            "target": job.target,
            "arguments": job.arguments,
            "environment": {**environment, **job.environment},
            "cpus": seat.cpus if job.placed else None,
        }
        self._unread = b""
        self._asked = False
        with contextlib.ExitStack() as on_failure:
            log = on_failure.enter_context(_log(job, name))
            log_start = log.tell()
            self.link, theirs = socket.socketpair()
            on_failure.enter_context(self.link)
            with theirs:
                pid = template.fork(request, log, theirs, poll)
            on_failure.pop_all()
        super().__init__(name, pid, log, log_start)

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived. It never waits."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self.link.recv(1 << 16, socket.MSG_DONTWAIT):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]

    def ask_to_stop(self) -> None:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(OSError):
                self.link.send(b"stop\n")

    def close(self) -> None:
        super().close()
        self.link.close()


@contextlib.contextmanager
def started(job: Job, template: Template, poll: Callable[[], None]) -> Iterator[list[Process]]:
    """Yields the job's processes, and leaves none of them behind."""
    engine = registry.describe(job.backend)
    count = job.replicas if engine.multi_process else 1
    seats = placement.seats(count, placement.given_cpus(), placement.cpu_quota())
    # Replicas in one process share one pool of threads, which helps only if each can have two.
    threads = seats[0].threads if seats[0].threads * count >= 2 * job.replicas else 1
    processes: list[Process] = []
    with reserved_addresses(LOOPBACK, count + 1) as (coordinator, *addresses):
        first = Topology(
            processes=count,
            replicas=job.replicas,
            local_processes=count,
            coordinator=coordinator,
            addresses=tuple(addresses),
            threads_per_op=(job.threads_per_op or threads) if job.placed else 0,
        )
        try:
            for rank, seat in enumerate(seats):
                topology = dataclasses.replace(first, rank=rank, local_rank=rank)
                processes.append(Worker(job, topology, seat, template, poll))
            for service in engine.services(first):
                log = _log(job, service.name)
                processes.append(Spawned(service.name, service.command, service.environment, log))
            yield processes
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.close()


def _log(job: Job, name: str) -> IO[bytes]:
    path = job.log_dir / f"{name.lower().replace(' ', '-')}.log"
    with files.writing(path):
        job.log_dir.mkdir(parents=True, exist_ok=True)
        return path.open("a+b")
