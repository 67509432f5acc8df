"""The job behind an executor: `run` on Ray, driven by a thread, and a channel to each worker."""

import contextlib
import dataclasses
import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from neurst_like.backends import registry
from neurst_like.cluster import topology
from neurst_like.console import Console
from neurst_like.errors import ConfigError, TrainingError
from neurst_like.launch.channel import Channel, Message, wait_for_any
from neurst_like.launch.executor import worker
from neurst_like.launch.listener import Listener
from neurst_like.launch.pools.driver import drive
from neurst_like.launch.pools.pool import Demand, HostFunction, Pool
from neurst_like.launch.pools.project import Project, located
from neurst_like.launch.pools.ray import RayPool
from neurst_like.launch.pools.work import Request, Work

# A driver that `run` started has these, and a local cluster would hand them down to the hosts.
_OF_THE_DRIVERS_JOB = (topology.VARIABLE, registry.VARIABLE, "TF_CONFIG")


class _Pool(RayPool):
    """Gives the hosts `environment`, and GPUs only if they are asked for."""

    def __init__(self, demand: Demand, use_gpu: bool) -> None:
        super().__init__(demand)
        self.environment: dict[str, str] = {}
        self.cancelled = False
        if use_gpu and "GPU" not in self._bundle:
            self.close()
            raise ConfigError("use_gpu is True, and the Ray cluster has no GPU.")
        if not use_gpu and "GPU" in self._bundle:
            del self._bundle["GPU"]
            self.resources = f"{self._bundle['CPU']} CPU(s)"

    def start(self, hosts: int, function: HostFunction) -> None:
        environment = self.environment

        def in_environment(index: int, gpus: str) -> None:
            for name in _OF_THE_DRIVERS_JOB:
                os.environ.pop(name, None)
            os.environ.update(environment)
            function(index, gpus)

        super().start(hosts, in_environment)

    def room(self) -> int:
        if self.cancelled:
            raise TrainingError("The executor was shut down.")
        return super().room()

    def failure(self) -> str | None:
        return "the executor was shut down" if self.cancelled else super().failure()


class ExecutorJob:
    """Returns once every worker is up. The first failure on any worker ends the whole job."""

    def __init__(self, request: Request, use_gpu: bool, environment: Mapping[str, Any]) -> None:
        script = Path(getattr(sys.modules["__main__"], "__file__", None) or "none").absolute()
        project = Project.of_script(script)
        project.files[worker.__file__] = Path(worker.__file__).read_bytes()
        self._pool = pool = _Pool(request.demand, use_gpu)
        self._channels: dict[int, Channel] = {}
        self._error: BaseException | None = None

        class Prepared(Request):
            def pool(self) -> Pool:
                return pool

        # Relative, since the hosts must have the same arguments wherever each puts its copy.
        arguments = [located(worker.__file__), os.path.relpath(script.parent)]
        work = Work(Prepared(**dataclasses.asdict(request)), "run", arguments, project)
        key, server = secrets.token_hex(), socket.create_server((pool.address, 0))
        with contextlib.closing(Listener(server, key, self._admit)) as listener:
            pool.environment = {name: str(value) for name, value in environment.items()}
            pool.environment[worker.VARIABLE] = json.dumps([*listener.address, key])
            self._thread = threading.Thread(target=self._drive, args=(work,), daemon=True)
            self._thread.start()
            with self._cancelled_on_error():
                while len(self._channels) < request.demand.least:
                    self._wait(listener.sockets())
                    listener.poll()

    def call(self, event: str, function: Callable[[Any], Any], chief_only: bool = False) -> list:
        """What `function` returns on each worker, in order of rank. `worker.py` has the events."""
        from ray import cloudpickle

        payload = cloudpickle.dumps(function)
        channels = [
            self._channels[rank] for rank in range(1 if chief_only else len(self._channels))
        ]
        results: dict[Channel, bytes] = {}
        with self._cancelled_on_error():
            for channel in channels:
                channel.send(event, payload)
                with contextlib.suppress(ConnectionError):  # The job's thread will say why.
                    channel.drain()
            while len(results) < len(channels):
                self._wait([channel for channel in channels if not channel.closed])
                for channel in channels:
                    for message in channel.receive():
                        results[channel] = message["payload"]
        return [cloudpickle.loads(results[channel]) for channel in channels]

    def close(self) -> None:
        """Ends the workers and gives their room back. Raises a failure that no call has."""
        for channel in self._channels.values():
            channel.send("exit")
        with self._cancelled_on_error():
            self._thread.join()
        for channel in self._channels.values():
            channel.close()
        if self._error and not self._pool.cancelled:
            raise self._error

    def _admit(self, channel: Channel, hello: Message) -> bool:
        self._channels[hello["rank"]] = channel
        return True

    def _drive(self, work: Work) -> None:
        try:
            with contextlib.closing(Console()) as console:
                drive(work, console)
        except BaseException as error:
            self._error = error

    def _wait(self, sockets: Sequence[Any]) -> None:
        if not self._thread.is_alive():
            raise self._error or TrainingError("The workers have exited.")
        wait_for_any(sockets)

    @contextlib.contextmanager
    def _cancelled_on_error(self) -> Iterator[None]:
        """After Ctrl-C, say, the workers are in the middle of a call and can't take another."""
        try:
            yield
        except BaseException:
            self._pool.cancelled = True
            self._thread.join()
            raise
