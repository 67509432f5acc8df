"""One start of a job's hosts, as the driver sees it. `host.py` lists the messages.

It sends them their files and commands, and brings back what they write. Why a job failed is for the
chief's supervisor to say: the driver adds only that a host has gone.
"""

import contextlib
import dataclasses
import functools
import queue
import socket
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from neurst_like.api.observer import Observer
from neurst_like.checkpoints.store import Store
from neurst_like.cluster import secret
from neurst_like.console import show
from neurst_like.errors import (
    EXIT_BAD_INPUT,
    EXIT_STOPPED,
    ConfigError,
    Interrupted,
    Stopped,
    TrainingError,
    error_of,
)
from neurst_like.launch.channel import POLL_SECONDS, Channel, Message, wait_for_any
from neurst_like.launch.hosts.joining import HostLost
from neurst_like.launch.listener import Listener
from neurst_like.launch.pools.host import CWD, RUN, serve, version
from neurst_like.launch.pools.pool import Pool
from neurst_like.launch.pools.transfer import COPY_EVENTS, Receiver, Sender
from neurst_like.launch.pools.work import Work
from neurst_like.launch.restarts import Resized
from neurst_like.launch.signals import StopRequests
from neurst_like.remote import layout

_ASK_POOL_SECONDS = 1.0
_COLLECT_SECONDS = 3.0
_EXIT_SECONDS = 20.0


@dataclasses.dataclass
class _Host:
    """The driver's record of a host.

    Attributes:
        coordinator: An address on the host that is free until its command ends.
        status: The command's exit status. None while it runs, and if the driver killed it.
        error: The message of the error that the command reported, if it did.
    """

    channel: Channel
    index: int
    node: str
    coordinator: str
    version: str
    ended: bool = False
    status: int | None = None
    error: str | None = None

    @property
    def title(self) -> str:
        return f"host {self.index} ({self.node})"


class Attempt:
    def __init__(
        self, work: Work, pool: Pool, size: int, observer: Observer, stops: StopRequests
    ) -> None:
        self._work = work
        self._pool = pool
        self._size = size
        self._observer = observer
        self._stops = stops
        self._hosts: dict[int, _Host] = {}
        self._messages: queue.SimpleQueue[tuple[_Host, Message] | Exception] = queue.SimpleQueue()
        self._failed: list[_Host] = []
        self._loss: str | None = None
        self._asked_to_stop = False
        self._outgrown = False

    def run(self) -> None:
        """Returns if the command succeeded. Whatever the chief saved is then on the driver."""
        key = secret.new()  # A new one, so that an earlier attempt's host can't come back.
        try:
            with self._listening(key) as address:
                self._pool.start(self._size, functools.partial(serve, address, key))
                self._gather()
                self._start_commands()
                self._watch()
        finally:
            self._pool.end(lost=self._loss is not None)
        if error := self._error():
            raise error

    def _gather(self) -> None:
        request = self._work.request
        deadline = time.monotonic() + request.join_timeout
        while len(self._hosts) < self._size:
            self._handle_next()
            if self._stops:
                raise Interrupted("Ended by a signal, while waiting for the hosts to start.")
            if failure := self._pool.failure():
                self._loss = f"A host did not start: {failure.strip()}"
                if "No module named" in failure:  # Ray and Spark give only the traceback's text.
                    cause = failure[failure.index("No module named") :].splitlines()[0]
                    raise ConfigError(
                        f"A node can't run neurst-like: {cause}. Install it, with its engine, in "
                        f"the Python that {request.launcher} runs there."
                    )
            if self._loss:
                raise HostLost(self._loss)
            if time.monotonic() > deadline:
                self._loss = (
                    f"Only {len(self._hosts)} of {self._size} hosts started in "
                    f"{request.join_timeout:g} s. Each needs {self._pool.resources}. Lower "
                    "--replicas, add nodes, or raise --join_timeout."
                )
                raise HostLost(self._loss)
        for host in self._hosts.values():
            if host.version != version():
                raise ConfigError(
                    f"neurst-like is {host.version} on {host.title} and {version()} here. Install "
                    "the same everywhere."
                )

    def _start_commands(self) -> None:
        work, chief = self._work, self._hosts[0]
        with contextlib.suppress(ConnectionError):  # The reading thread reports the loss.
            if work.run:
                store = Store(work.run.path / layout.CHECKPOINTS)
                step = (found := store.latest(self._observer.warn)) and found.step
                store.go_on_from(step or 0)
                sender = Sender(work.run.path, RUN)
                sender.pass_over(lambda name: layout.step_of(name) not in (None, step))
                sender.send(chief.channel)
            cwd, model_dir = work.project.cwd, work.run.name if work.run else ""
            for index, host in self._hosts.items():
                for path, content in work.project.files.items():
                    host.channel.send("module", content, path=path)
                line = work.command_line(index, self._size, chief.coordinator, self._pool.cpus)
                host.channel.send("start", arguments=line, cwd=cwd, model_dir=model_dir)
                host.channel.drain()

    def _watch(self) -> None:
        chief, asked = self._hosts[0], time.monotonic()
        while not (chief.ended or self._failed or self._loss):
            self._handle_next()
            if self._stops:
                self._ask_to_stop()
            if time.monotonic() > asked + _ASK_POOL_SECONDS:
                asked = time.monotonic()
                if failure := self._pool.failure():
                    self._loss = f"A host was lost: {failure.strip().splitlines()[0]}"
                elif self._work.run and not self._asked_to_stop and self._pool.room() > self._size:
                    self._outgrown = True
                    self._ask_to_stop()
        # The chief knows the first cause, and exits within moments unless it is waiting for hosts.
        self._wait(lambda: chief.ended or self._loss is not None, _COLLECT_SECONDS)
        self._broadcast("kill")
        self._wait(lambda: chief.ended, self._work.request.join_timeout)  # It copies its files.
        if chief.status not in (0, EXIT_BAD_INPUT, EXIT_STOPPED) and not self._loss:
            # A node that is going down may lose its workers a moment before its channel.
            self._wait(lambda: self._loss is not None, _COLLECT_SECONDS)
            self._wait(lambda: all(h.ended for h in self._hosts.values()), _EXIT_SECONDS)
            if silent := [host.title for host in self._hosts.values() if not host.ended]:
                self._loss = self._loss or f"Lost {silent[0]}, which does not answer."

    def _wait(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._handle_next()

    def _ask_to_stop(self) -> None:
        if not self._asked_to_stop:
            self._asked_to_stop = True
            self._broadcast("stop")

    def _broadcast(self, event: str) -> None:
        for host in self._hosts.values():
            host.channel.send(event)

    def _handle_next(self) -> None:
        self._stops.raise_if_forced()
        try:
            item = self._messages.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        if isinstance(item, Exception):
            raise item
        host, message = item
        match message["event"]:
            case "hello":
                self._hosts[host.index] = host
            case "output" if message["stream"] == "stderr":
                prefix = f"host {host.index}: " if host.index else ""
                show(textwrap.indent(message["text"], prefix), sys.stderr)
            case "output" if host.index == 0:
                self._observer.notice(message["text"])
            case "exit":
                host.ended, host.status, host.error = True, message["status"], message["error"]
                if host.status:
                    self._failed.append(host)
            case "lost":
                host.ended = True
                self._loss = self._loss or f"Lost {host.title}: its process or its node has gone."

    def _error(self) -> TrainingError | None:
        chief = self._hosts[0]
        if chief.status == 0:
            return None
        if chief.status == EXIT_STOPPED:
            if self._outgrown and not self._stops:
                return Resized("There is room for more replicas.")
            # A signal that we did not send means that a node is being drained.
            drained = self._work.request.elastic and not self._stops
            return HostLost(chief.error) if drained else Stopped(chief.error)
        if self._loss:
            return HostLost(self._loss)
        for host in self._failed:
            if host.status and host.status < 0:
                return HostLost(f"Lost {host.title}: it died of signal {-host.status}.")
        # A chief that we had to kill was still waiting for a host, which failed before it joined.
        host = chief if chief.status else self._failed[0]
        assert host.status
        cause = host.error or f"the command exited with {host.status}. Its stderr is above."
        return error_of(host.status, f"On {host.title}: {cause}")

    @contextlib.contextmanager
    def _listening(self, key: str) -> Iterator[tuple[str, int]]:
        """Reads from the hosts on a thread, so that a slow console never holds up a checkpoint."""
        run, hosts, done = self._work.run, list[_Host](), threading.Event()
        receivers = {CWD: Receiver(Path(self._work.project.cwd))}
        if run:
            receivers[RUN] = Receiver(run.path, run.keep)

        def admit(channel: Channel, hello: Message) -> bool:
            channel.keep_alive()
            hosts.append(_Host(channel, **{k: v for k, v in hello.items() if k != "event"}))
            self._messages.put((hosts[-1], hello))
            return True

        def read() -> None:
            try:
                while not done.is_set():
                    connected = [host for host in hosts if not host.channel.closed]
                    wait_for_any([*listener.sockets(), *(host.channel for host in connected)])
                    listener.poll()
                    for host in connected:
                        self._read_from(host, receivers)
            except Exception as error:
                self._messages.put(error)

        server = socket.create_server((self._pool.address, 0), backlog=socket.SOMAXCONN)
        listener, reader = Listener(server, key, admit), threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            yield listener.address
        finally:
            done.set()
            reader.join()
            listener.close()
            for host in hosts:
                host.channel.close()
            for receiver in receivers.values():
                receiver.close()

    def _read_from(self, host: _Host, receivers: dict[str, Receiver]) -> None:
        """Files are put in place here, and so before any later message is handled."""
        for message in host.channel.receive():
            if message["event"] in COPY_EVENTS:
                receivers[message["area"]].take(message)
            else:
                self._messages.put((host, message))
        if host.channel.closed:
            self._messages.put((host, {"event": "lost"}))
