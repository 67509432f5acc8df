"""A worker's end of its channel to the launcher: events and heartbeats out, requests in."""

import contextlib
import functools
import io
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TextIO

from neurst_like.api.observer import Observer
from neurst_like.launch.channel import Channel
from neurst_like.launch.signals import STOP_SIGNALS, signals_to_handle

HEARTBEAT_SECONDS = 0.5

_WAITING = -1


class WorkerObserver(Observer):
    """Sends a run's events to the launcher, and a heartbeat from a thread of its own.

    Attributes:
        collective_counter: Gives the count that is odd while this process waits for its peers.
            Starting the engine is such a wait.
        at_prompt: Whether a debugger is waiting for the user, which is no stall.
        rescue: Called on a thread of its own when the launcher says that the job has failed.
    """

    def __init__(self, descriptor: int) -> None:
        self.collective_counter: Callable[[], int] = lambda: _WAITING
        self.at_prompt = False
        self.rescue: Callable[[], None] = functools.partial(self.report_rescue, None)
        self._channel = Channel(socket.socket(fileno=descriptor))
        self._ticks = 0
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        threading.Thread(target=self._listen, name="heartbeat", daemon=True).start()

    def emit(self, event: str, **fields: Any) -> None:
        self.tick()
        if event in ("notice", "warning", "record"):
            with contextlib.suppress(OSError):  # If the disk is full, the next save will say so.
                print(f"{event}:", *fields.values(), file=sys.stderr, flush=True)
        self.send(event, **fields)

    def tick(self) -> None:
        self._ticks += 1

    def send(self, event: str, **fields: Any) -> None:
        """Returns once the message has left, since the process may exit at any moment."""
        self._channel.send(event, **fields)
        self._channel.drain()

    def report_rescue(self, step: int | None, problem: str = "") -> None:
        """Says which step this process has saved since the job failed, or why it could not."""
        self.send("rescued", step=step, problem=problem)

    def handle_signals(self) -> None:
        """Call it after the engine has started: MultiWorkerMirrored installs its own handler.

        Python's handlers don't run while a collective blocks, so a thread reads the signals.
        """
        handled = signals_to_handle()
        for number in handled:
            signal.signal(number, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.register_at_fork(after_in_child=functools.partial(_restore_defaults, handled))

    def _listen(self) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._channel.closed:
                if self.at_prompt:
                    self.tick()
                counter = self.collective_counter()
                self.send("heartbeat", ticks=self._ticks, collective_counter=counter)
                sockets = [self._channel.socket, self._signals]
                ready, _, _ = select.select(sockets, [], [], HEARTBEAT_SECONDS)
                for message in self._channel.receive() if self._channel.socket in ready else ():
                    if message["event"] == "rescue":
                        threading.Thread(target=self.rescue, name="rescue", daemon=True).start()
                    else:
                        self.stop_requested = True
                for number in self._signals.recv(64) if self._signals in ready else b"":
                    if number in STOP_SIGNALS:
                        self.stop_requested = True
                        self.send("signal", number=number, time=time.monotonic())
        os.killpg(0, signal.SIGKILL)  # The launcher has gone.


class ChiefStdout(io.TextIOBase):
    """The chief's standard output: it goes to its log, and line by line to the user."""

    def __init__(self, log: TextIO, observer: WorkerObserver) -> None:
        self._log = log
        self._observer = observer
        self._line = ""

    def write(self, text: str) -> int:
        *lines, self._line = (self._line + text).split("\n")
        for line in lines:
            self._observer.send("notice", message=line)
        return self._log.write(text)

    def flush(self) -> None:
        with contextlib.suppress(ValueError):
            self._log.flush()

    def fileno(self) -> int:
        return self._log.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._log.encoding


def _restore_defaults(handled: Sequence[int]) -> None:
    """A process that the worker forks, such as a data loader's, must still end on a signal."""
    signal.set_wakeup_fd(-1)
    for number in handled:
        signal.signal(number, signal.SIG_DFL)
