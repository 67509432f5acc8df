"""The workers' side of `parity`: a short exact run that notes its weights after every step."""

import dataclasses
import zlib
from typing import Any

import keras
import numpy as np

from neurst_like.config import files as gin_files
from neurst_like.config import load
from neurst_like.config.targets import configured_trainer
from neurst_like.contracts.backend import Backend
from neurst_like.contracts.observer import Observer
from neurst_like.training import callbacks


class _Checksums(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[list[int]] = []

    def on_train_begin(self, logs: Any = None) -> None:
        self.on_train_batch_end(0)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps.append([zlib.crc32(array.tobytes()) for array in self.model.get_weights()])


def trial(
    backend: Backend,
    observer: Observer,
    files: list[str],
    params: list[str],
    steps: int,
    micro_batches: int,
    weights_file: str,
) -> dict[str, Any]:
    trainer = configured_trainer(backend, gin_files.read(files, params))
    if not (trainer.micro_batch_size or trainer.update_cycle):
        trainer.update_cycle = micro_batches
        observer.warn(
            f"The config sets no micro_batch_size, so all runs here use {micro_batches} "
            "micro-batches. Set it, or dropout and batch norm will follow the replica count."
        )
    checksums = _Checksums()
    # Not those that write files: they would overwrite a real run's.
    kept = [c for c in callbacks.check(trainer.callbacks) if not callbacks.writes_files(c)]
    trainer = dataclasses.replace(
        trainer, exact=True, train_steps=steps, train_epochs=None, callbacks=[*kept, checksums]
    )
    with load.plain_errors():
        result = trainer.train(None, backend, _observer=observer)
    if backend.is_chief:
        np.savez(weights_file, *(np.asarray(w, np.float64) for w in result.model.get_weights()))
    paths = [weight.path for weight in result.model.weights]
    return {"result": result.as_dict(), "paths": paths, "checksums": checksums.steps}
