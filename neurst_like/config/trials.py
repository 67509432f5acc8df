"""The workers' side of `parity` and `tune`: short runs that write nothing."""

import contextlib
import dataclasses
import resource
import time
import zlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer, Observers
from neurst_like.config import files as gin_files
from neurst_like.config import load
from neurst_like.config.targets import configured_trainer
from neurst_like.errors import Stopped
from neurst_like.training import callbacks
from neurst_like.training.trainer import Trainer


class _Checksums(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[list[int]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.on_train_batch_end(0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps.append([zlib.crc32(array.tobytes()) for array in self.model.get_weights()])


def compared(
    backend: Backend,
    observer: Observer,
    files: list[str],
    params: list[str],
    steps: int,
    micro_batches: int,
    weights_file: str,
) -> dict[str, Any]:
    """An exact run that notes its weights after every step."""
    trainer = _silenced(backend, files, params)
    if not (trainer.micro_batch_size or trainer.update_cycle):
        trainer.update_cycle = micro_batches
        observer.warn(
            "Equal bits need a fixed micro-batch, and the config sets neither micro_batch_size nor "
            f"update_cycle. All runs here use update_cycle = {micro_batches}."
        )
    checksums = _Checksums()
    kept = trainer.callbacks
    trainer = dataclasses.replace(
        trainer, exact=True, train_steps=steps, train_epochs=None, callbacks=[*kept, checksums]
    )
    with load.plain_errors():
        result = trainer.train(None, backend, _observer=observer)
    if backend.is_chief:
        np.savez(weights_file, *(np.asarray(w, np.float64) for w in result.model.get_weights()))
    paths = [weight.path for weight in result.model.weights]
    return {"result": result.as_dict(), "paths": paths, "checksums": checksums.steps}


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
    trainer = dataclasses.replace(_silenced(backend, files, params), train_epochs=None, **cadence)
    with contextlib.suppress(Stopped), load.plain_errors():
        trainer.train(None, backend, _observer=Observers(clock, observer))
    if tf.config.get_visible_devices("GPU"):
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    else:
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / len(backend.devices)
    return clock.found | {"megabytes": peak / 2**20, "batch": trainer.global_batch_size}


def _silenced(backend: Backend, files: list[str], params: list[str]) -> Trainer:
    """Drops the settings that write files or report to trackers, which a trial must not do."""
    trainer = configured_trainer(backend, gin_files.read(files, params))
    kept = [c for c in callbacks.check(trainer.callbacks) if not callbacks.writes_files(c)]
    return dataclasses.replace(trainer, callbacks=kept, trackers=(), trace_steps=None)
