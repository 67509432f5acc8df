"""The workers' side of `parity` and `tune`: short runs that leave no files."""

import contextlib
import dataclasses
import resource
import time
from typing import Any

import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer, Observers
from neurst_like.config import files as gin_files
from neurst_like.config import load
from neurst_like.config.targets import configured_trainer
from neurst_like.errors import Stopped
from neurst_like.training.parity import Variant, silenced


def compared(
    backend: Backend,
    observer: Observer,
    files: list[str],
    params: list[str],
    variant: dict[str, Any],
) -> None:
    """One of `parity`'s runs."""
    trainer = configured_trainer(backend, gin_files.read(files, params))
    with load.plain_errors():
        Variant(**variant).train(trainer, backend, observer)


class _Clock(Observer):
    """Asks for a stop some seconds after the first steps."""

    def __init__(self, seconds: float) -> None:
        self.found: dict[str, Any] = {}
        self._seconds = seconds
        self._began: float | None = None

    def emit(self, event: str, **fields: Any) -> None:
        if event == "start":
            self.found["xla"] = fields["hyperparameters"]["xla"]
        if event == "progress":
            self._began = self._began or time.monotonic()
            self.found["rate"] = fields["examples_per_second"]
            self.stop_requested = time.monotonic() - self._began > self._seconds


def timed(
    backend: Backend, observer: Observer, files: list[str], params: list[str], seconds: float
) -> dict[str, Any]:
    """The speed of some seconds of training, and a replica's peak memory."""
    never, clock = 1 << 40, _Clock(seconds)
    cadence: dict[str, Any] = dict.fromkeys(
        ("train_steps", "eval_steps", "checkpoint_steps"), never
    )
    trainer = silenced(configured_trainer(backend, gin_files.read(files, params)))
    trainer = dataclasses.replace(trainer, train_epochs=None, **cadence)
    with contextlib.suppress(Stopped), load.plain_errors():
        trainer.train(None, backend, _observer=Observers(clock, observer))
    if tf.config.get_visible_devices("GPU"):
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    else:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / len(backend.devices)
    return clock.found | {"megabytes": peak / 2**20, "batch": trainer.global_batch_size}
