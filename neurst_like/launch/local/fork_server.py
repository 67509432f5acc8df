"""Imports TensorFlow once, in a process from which workers are then forked.

The import is most of a worker's start. Done once, it costs no more for eight replicas than for
one, and a restart skips it. Forking is safe because the fork server never runs an op, so
TensorFlow has no threads or devices yet. A worker is forked twice, so that it is orphaned and the
launcher adopts it as its own child.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

from neurst_like.cluster.launchers import pmi
from neurst_like.errors import Crash
from neurst_like.launch.channel import POLL_SECONDS
from neurst_like.launch.local.process import (
    Process,
    Spawned,
    adopting_orphans,
    die_with,
    take_group_along,
)

_REQUEST_BYTES = 1 << 20
_MOST_DESCRIPTORS = 4
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # NumPy's pool would be sized for the host, in every worker.
    "PYTHONHASHSEED": "0",  # Or else ranks would order a set of class names differently.
    "PYTHONUNBUFFERED": "1",
}


class ForkServer:
    """The launcher's handle on the fork server's process, which it restarts if that has died."""

    shared: "ForkServer | None" = None

    def __init__(self) -> None:
        self._process: Process | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._variables: dict[str, str] = {}

    def import_with(self, variables: dict[str, str]) -> None:
        """Sets variables that TensorFlow reads as it is imported, which may take a new import."""
        if variables != self._variables:
            self.close()
        self._variables = variables

    def fork(
        self, request: dict[str, Any], descriptors: list[int], poll: Callable[[], None]
    ) -> int:
        """Starts a worker and returns its process id. `poll` may raise to end the wait.

        The new process returns from `serve`, below, and goes on in `main` of launch/worker.py. Its
        output goes to the first of the `descriptors`, and it is handed the others.
        """
        process = self.start()
        environment = self._environment() | request["environment"]
        message = json.dumps(request | {"environment": environment, "cwd": os.getcwd()}).encode()
        try:
            with adopting_orphans():
                socket.send_fds(self._socket, [message], descriptors)
                while not select.select([self._socket], [], [], POLL_SECONDS)[0]:
                    poll()
                return int(self._socket.recv(64))
        except (ConnectionError, ValueError):
            while process.status() is None:
                time.sleep(POLL_SECONDS)
            raise Crash(process.describe_exit()) from None
        except BaseException:
            self.close()
            raise

    def release(self) -> None:
        """Frees its memory, unless other jobs share it."""
        if self is not ForkServer.shared:
            self.close()

    def close(self) -> None:
        self._socket.close()
        if self._process:
            self._process.close()
            self._process = None

    def start(self) -> Process:
        """Begins the import, unless that has been done, and does not wait for it."""
        if self._process and self._process.status() is None and not self._process.is_suspended():
            return self._process
        self.close()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = Spawned(
                "The process that imports TensorFlow",
                [sys.executable, "-m", "neurst_like.launch.worker", str(theirs.fileno())],
                self._environment(),
                tempfile.TemporaryFile(),  # noqa: SIM115  The Process closes it.
                [theirs.fileno(), *pmi.descriptors()],
            )
        return self._process

    def _environment(self) -> dict[str, str]:
        return {**_DEFAULTS, **self._variables, **os.environ, "KERAS_BACKEND": "tensorflow"}


@contextlib.contextmanager
def shared_fork_server() -> Iterator[None]:
    """Lets all the jobs that are launched in the block share one fork server."""
    if ForkServer.shared:
        yield
        return
    ForkServer.shared = ForkServer()
    try:
        yield
    finally:
        ForkServer.shared.close()
        ForkServer.shared = None


def serve(descriptor: int) -> tuple[dict[str, Any], list[int]]:
    """The fork server's loop. It returns only in a new worker: its request and descriptors."""
    gc.disable()  # The import makes a million objects, none of them garbage.
    importlib.import_module("neurst_like.api.backend")
    gc.freeze()
    gc.enable()
    launcher = os.getppid()
    with socket.socket(fileno=descriptor) as requests:
        while True:
            message, descriptors, _, _ = socket.recv_fds(
                requests, _REQUEST_BYTES, _MOST_DESCRIPTORS
            )
            if not message:
                os._exit(0)
            if (pid := _fork_orphan()) == 0:
                break
            requests.send(str(pid).encode())
            for received in descriptors:
                os.close(received)
    die_with(launcher)
    take_group_along()
    request, (log, *handed) = json.loads(message), descriptors
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    for received in handed:
        os.set_inheritable(received, False)
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["cwd"])
    sys.path[0] = request["cwd"]
    sys.modules["numpy"].random.seed()
    return request, handed


def _fork_orphan() -> int:
    """Like `os.fork`, but the new process's parent is gone by the time either side returns."""
    reader, writer = os.pipe()
    if intermediate := os.fork():
        os.close(writer)
        os.waitpid(intermediate, 0)
        with open(reader) as pipe:
            return int(pipe.read())
    intermediate = os.getpid()
    os.setsid()  # The launcher may kill the fork server's group once it has the worker's id.
    if pid := os.fork():
        os.write(writer, str(pid).encode())
        os._exit(0)
    os.close(reader)
    os.close(writer)
    while os.getppid() == intermediate:
        time.sleep(0.001)
    return 0
