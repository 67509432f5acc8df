"""Lets a replica that outlives another save the last finished step, with no help from any peer."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from neurst_like.errors import TrainingError
from neurst_like.step.hooks import StepHook

Save = Callable[[], int | None]
"""Writes a checkpoint and returns its step, or returns None if the state is not whole just now."""

_PATIENCE_SECONDS = 5.0
_RETRY_SECONDS = 0.05
_MID_STEP = "The workers that are left were in the middle of a step or a callback."
# Callbacks that change no variable, and none of whose attributes a checkpoint needs.
_LOGGERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.TensorBoard,
)


class Rescue:
    """Once a peer has died, the loop's next collective raises, or else never returns.

    So the loop wraps each in `offering`, which says how to save from there. If the collective
    raises, its own thread saves. If it hangs, the launcher's `request` does, on another thread.

    Attributes:
        current: This process's, if it runs under the launcher that started the chief. Only such a
            process is sure to see the chief's folder, and to be gone before the job restarts.
        training: Whether a loop is running that makes offers.
    """

    current: ClassVar["Rescue | None"] = None

    def __init__(self, report: Callable[[int | None, str], None]) -> None:
        """`report` is told which step was saved, or else None and what went wrong, if anything."""
        self.training = False
        self._report = report
        self._save: Save | None = None
        self._saving = threading.Lock()

    @contextlib.contextmanager
    def offering(self, save: Save) -> Iterator[None]:
        """The block does not end while `save` runs, so the loop's state holds still for it."""
        self._save = save
        try:
            yield
        except tf.errors.OpError:
            self._try_to_save()
            raise
        finally:
            with self._saving:
                self._save = None

    def request(self) -> None:
        """Waits a little for the loop to come to an offer, and takes it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self.training and time.monotonic() < deadline:
            if self._try_to_save():
                return
            time.sleep(_RETRY_SECONDS)
        self._report(None, _MID_STEP if self.training else "")

    def _try_to_save(self) -> bool:
        """Returns False if the loop is not at a point where it can be saved, but may soon be."""
        with self._saving:
            try:
                if not self._save or (step := self._save()) is None:
                    return False
            except Exception as error:  # Not raised, or it would hide the job's own failure.
                self._report(None, str(error) if isinstance(error, TrainingError) else repr(error))
                with contextlib.suppress(OSError):  # The log may be on the disk that is full.
                    traceback.print_exc()
            else:
                self._report(step, "")
            return True


def keep_no_state(hooks: Sequence[StepHook]) -> bool:
    """Whether the hooks leave all replicas alike, and add nothing to a checkpoint."""
    methods = ("state", "settle")
    return all(getattr(type(h), name) is getattr(StepHook, name) for h in hooks for name in methods)


def with_state(callbacks: Sequence[keras.callbacks.Callback]) -> list[Any]:
    """Those that may change a variable, or have state that a checkpoint must hold."""
    return [callback for callback in callbacks if type(callback) not in _LOGGERS]


def act_before_steps(callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Whether any has acted by the time a step runs, and so would act twice after a resume."""
    return _have_any(with_state(callbacks), "on_train_batch_begin", "on_batch_begin")


def act_between_steps(callbacks: Sequence[keras.callbacks.Callback]) -> bool:
    """Whether any has a batch hook, in which it may change a weight."""
    others = [c for c in with_state(callbacks) if type(c) is not keras.callbacks.ModelCheckpoint]
    return act_before_steps(others) or _have_any(others, "on_train_batch_end", "on_batch_end")


def _have_any(callbacks: Sequence[keras.callbacks.Callback], *hooks: str) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in callbacks
        for hook in hooks
    )
