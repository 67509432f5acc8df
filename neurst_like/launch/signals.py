"""The signals that ask a job to stop: the first saves, and a second ends the job at once."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from neurst_like.cluster.launchers import slurm
from neurst_like.errors import Interrupted

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

# `timeout` signals its child and then the whole group, which is one request and not two.
_DUPLICATE_SECONDS = 0.02


def signals_to_handle() -> list[signal.Signals]:
    """`STOP_SIGNALS`, without SIGHUP if this process ignores it, as it does under nohup."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]


def _repeated_unasked() -> list[signal.Signals]:
    """The signals that come twice for one request, so that a second is no reason to drop a save.

    When a terminal closes, both the shell and the kernel send SIGHUP.
    """
    return [signal.SIGHUP, *[signal.SIGTERM] * slurm.repeats_sigterm(os.environ)]


class StopRequests:
    """The stop signals that a job's processes have received. True once there is one.

    Attributes:
        forced: Whether one process has been signalled twice. Signals to different processes
            don't add up, since a scheduler signals each of them once.
        own: The number and time of each signal to this process.
    """

    def __init__(self) -> None:
        self.forced = False
        self.own: list[tuple[int, float]] = []
        self._requested = False
        self._first: dict[str, float] = {}

    def __bool__(self) -> bool:
        return self._requested

    def add(self, receiver: str, number: int, moment: float) -> None:
        self._requested = True
        if number not in _repeated_unasked():
            self.forced |= moment - self._first.setdefault(receiver, moment) > _DUPLICATE_SECONDS

    def raise_if_forced(self) -> None:
        if self.forced:
            raise Interrupted("Ended at once by a second signal, without a new checkpoint.")

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """Takes this process's own stop signals during the block."""
        return _handled(signals_to_handle(), self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self.own.append((number, time.monotonic()))
        self.add("launcher", *self.own[-1])


def ignoring_repeats() -> contextlib.AbstractContextManager[None]:
    """For the last upload: ignores the signals that would not cut a save short either."""
    return _handled(_repeated_unasked(), signal.SIG_IGN)


def ignoring_hangups() -> contextlib.AbstractContextManager[None]:
    """Ignores SIGHUP during the block. Processes that are started in it ignore it for good."""
    return _handled([signal.SIGHUP], signal.SIG_IGN)


@contextlib.contextmanager
def _handled(numbers: Iterable[int], handler: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Only it may set a handler.
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield
