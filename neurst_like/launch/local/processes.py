"""The workers and services that one launcher starts, for one attempt at a job."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from neurst_like import files
from neurst_like.backends import registry
from neurst_like.cluster.memory import OutOfMemoryKills
from neurst_like.cluster.topology import Topology
from neurst_like.errors import Crash
from neurst_like.launch.channel import Channel, Message
from neurst_like.launch.job import Job
from neurst_like.launch.local import placement
from neurst_like.launch.local.fork_server import ForkServer
from neurst_like.launch.local.plan import HostPlan
from neurst_like.launch.local.process import Process, Spawned

_LEAST_IMPORT_SECONDS = 120.0


class Worker(Process):
    """A rank's process, and the launcher's end of the channel to it."""

    def __init__(
        self,
        name: str,
        job: Job,
        topology: Topology,
        affinity: placement.CpuAffinity,
        log: IO[bytes],
        fork_server: ForkServer,
        poll: Callable[[], None],
    ) -> None:
        environment = {registry.VARIABLE: job.backend, **topology.to_environment()}
        request = {
            "target": job.target,
            "arguments": job.arguments,
            "environment": {**environment, **job.environment},
            "cpus": affinity.cpus if job.placed else None,
        }
        self.rank = topology.rank
        self._asked_to_stop = False
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(log)
            log_start = log.tell()
            ours, theirs = socket.socketpair()
            self.channel = Channel(on_failure.enter_context(ours))
            terminal = [0, 1] if job.replicas == 1 else []  # For a debugger's prompt.
            with theirs:
                pid = fork_server.fork(request, [log.fileno(), theirs.fileno(), *terminal], poll)
            on_failure.pop_all()
        super().__init__(name, pid, log, log_start)

    def ask_to_stop(self) -> None:
        if not self._asked_to_stop:
            self._asked_to_stop = True
            self.channel.send("stop")

    def close(self) -> None:
        super().close()
        self.channel.close()


class LocalProcesses:
    """The processes of one attempt on this host. Closing it leaves none of them behind."""

    def __init__(self, job: Job, log_dir: Path) -> None:
        self._job = job
        self._log_dir = log_dir
        self._workers: list[Worker] = []
        self._services: list[Process] = []
        self._ended: set[Process] = set()
        self._results: dict[Worker, Any] = {}
        self._kills = OutOfMemoryKills()

    def start(self, plan: HostPlan, fork_server: ForkServer, poll: Callable[[], None]) -> None:
        """`poll` is called while TensorFlow is being imported, and may raise."""
        deadline = time.monotonic() + max(self._job.stall_timeout, _LEAST_IMPORT_SECONDS)

        def wait() -> None:
            poll()
            if time.monotonic() > deadline:
                raise Crash(
                    f"Importing TensorFlow stalled{plan.where}. If that is only slow, raise "
                    "--stall_timeout."
                )

        for topology, affinity in plan.workers:
            name = f"rank {topology.rank}"
            log = open_log(self._log_dir, name)
            name += plan.where
            self._workers.append(
                Worker(name, self._job, topology, affinity, log, fork_server, wait)
            )
        if plan.last:
            fork_server.release()
        for service in plan.services:
            log = open_log(self._log_dir, service.name + plan.log_suffix)
            name = service.name + plan.where
            self._services.append(Spawned(name, service.command, service.environment, log))

    def channels(self) -> list[Channel]:
        return [worker.channel for worker in self._workers if worker not in self._ended]

    def results(self) -> list[Any]:
        return [self._results[worker] for worker in self._workers]

    def receive(self) -> list[Message]:
        """Each worker's messages, then `ended` for each new exit. `source` is (name, rank)."""
        # Look for exits first, so that a dead worker's last messages are read in this same call.
        ended = [p for p in self._processes() if p not in self._ended and p.status() is not None]
        self._ended.update(ended)
        out_of_memory = self._kills.any_just_now()
        messages = []
        for worker in self._workers:
            for message in worker.channel.receive():
                if message["event"] == "done":
                    self._results[worker] = message.pop("result")
                messages.append({**message, "source": (worker.name, worker.rank)})
        for process in ended:
            source = (process.name, process.rank if isinstance(process, Worker) else None)
            facts = {
                "status": process.status(),
                "description": process.describe_exit(out_of_memory),
            }
            messages.append({"event": "ended", "source": source, **facts})
        return messages

    def ask_to_stop(self) -> None:
        for worker in self._workers:
            worker.ask_to_stop()

    def dump_stacks(self) -> list[str]:
        """Has each worker log its stacks, and names the processes that are suspended."""
        suspended = [process.name for process in self._processes() if process.is_suspended()]
        for worker in self._workers:
            os.kill(worker.pid, signal.SIGUSR1)
        return suspended

    def close(self) -> None:
        for process in self._processes():
            process.kill()
        for process in self._processes():
            process.close()

    def _processes(self) -> list[Process]:
        return [*self._workers, *self._services]


def open_log(folder: Path, name: str) -> IO[bytes]:
    path = folder / f"{name.lower().replace(' ', '-').replace('/', '-')}.log"
    with files.writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        return path.open("a+b")
