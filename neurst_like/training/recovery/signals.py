"""Lets a script's training save its work before a signal ends it."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.cluster.launchers import slurm
from neurst_like.console import show
from neurst_like.errors import Stopped

_DEFAULT_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}
# `timeout` signals its child and then the whole group, which is one request and not two.
_DUPLICATE_SECONDS = 0.1

_launcher: Observer | None = None


def report_to(launcher: Observer) -> None:
    """Says that this process runs a script under `run`, whose launcher deals with signals."""
    global _launcher
    _launcher = launcher


def stopping_on_signals(saves: bool, advice: str) -> contextlib.AbstractContextManager[Observer]:
    """Yields an observer that shows nothing, and asks for a stop once there has been a signal.

    Args:
        saves: Whether the block has somewhere to save. If not, a signal ends it at once.
        advice: How to give it somewhere, which the user is then told.
    """
    unsaved = None if saves else f"No checkpoint was saved. {advice}"
    return _through(_launcher, unsaved) if _launcher else _deferred(unsaved)


class _Relay(Observer):
    def __init__(self, launcher: Observer) -> None:
        self._launcher = launcher

    @property
    def stop_requested(self) -> bool:  # type: ignore[override]
        return self._launcher.stop_requested

    def tick(self) -> None:
        self._launcher.tick()

    def emit(self, event: str, **fields: Any) -> None:
        self.tick()


@contextlib.contextmanager
def _through(launcher: Observer, unsaved: str | None) -> Iterator[Observer]:
    """The launcher ends a script at the first signal, unless it is told to wait for a save."""
    launcher.emit("on_signal", saves=unsaved is None, warning=unsaved or "")
    try:
        yield Observer() if unsaved else _Relay(launcher)
    finally:
        if not launcher.stop_requested:  # Or else it would end the job before `Stopped` is seen.
            launcher.emit("on_signal", saves=False, warning="")


@contextlib.contextmanager
def _deferred(unsaved: str | None) -> Iterator[Observer]:
    """Holds a signal back until the block has ended, and then lets it do what it always does.

    So Ctrl-C is still a KeyboardInterrupt. A signal that the script handles or ignores is left
    alone, and so is every signal off the main thread, where no handler can be set.
    """
    observer, pid = Observer(), os.getpid()
    held: list[tuple[int, float]] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    ours = [n for n, usual in _DEFAULT_HANDLERS.items() if signal.getsignal(n) == usual]
    ours = ours if on_main_thread else []

    def release() -> None:
        for number in ours:
            if signal.getsignal(number) is handle:
                signal.signal(number, _DEFAULT_HANDLERS[number])

    def handle(number: int, _: object) -> None:
        insists = held and time.monotonic() - held[0][1] > _DUPLICATE_SECONDS
        if os.getpid() != pid:  # A data loader's fork, which has nothing to save.
            release()
            signal.raise_signal(number)
        elif unsaved or (insists and not _comes_twice(number)):
            held.clear()
            _say(f"Ended by a signal. {unsaved or 'No new checkpoint was saved.'}")
            release()
            signal.raise_signal(number)
        elif not held:
            held.append((number, time.monotonic()))
            observer.stop_requested = True
            _say("Stopping and saving. Signal again to end at once.")

    for number in ours:
        signal.signal(number, handle)
    try:
        yield observer
    except Stopped as stopped:
        if not held:
            raise
        show(str(stopped), sys.stderr)
    finally:
        release()
    if held:
        signal.raise_signal(held[0][0])


def _comes_twice(number: int) -> bool:
    """A terminal that closes sends SIGHUP twice, and Slurm repeats SIGTERM as a grace time ends."""
    return number == signal.SIGHUP or (
        number == signal.SIGTERM and slurm.repeats_sigterm(os.environ)
    )


def _say(message: str) -> None:
    """For a signal handler, which may have interrupted a write to `sys.stderr` itself."""
    with contextlib.suppress(OSError):
        os.write(2, f"\n{message}\n".encode())
