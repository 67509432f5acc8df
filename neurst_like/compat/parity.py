"""`parity` on a script: runs it to the end of its first `fit` or `Trainer.train`."""

import dataclasses
import functools
import inspect
from pathlib import Path
from typing import Any, NoReturn

import keras

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.collectives import wrapping
from neurst_like.compat import script
from neurst_like.compat.keras_fit.backup import Backup
from neurst_like.compat.keras_fit.model import GradAccumModel
from neurst_like.errors import ConfigError
from neurst_like.training.callbacks.runner import as_list, writes_files
from neurst_like.training.parity import Recorder, Variant
from neurst_like.training.trainer import Trainer


def compared(
    backend: Backend, observer: Observer, path: str, arguments: list[str], variant: dict[str, Any]
) -> None:
    _intercept(Variant(**variant), backend, observer)
    keras.utils.set_random_seed(0)  # So that every run builds the same model and data.
    script.run(backend, observer, path, arguments, terminal=False, commits=None)
    if backend.is_chief and not Path(variant["output"]).exists():
        raise ConfigError(f"{path} calls neither a model's `fit` nor `Trainer.train`.")


def _intercept(variant: Variant, backend: Backend, observer: Observer) -> None:
    own_init, own_fit = GradAccumModel.__init__, GradAccumModel.fit

    def init(self: GradAccumModel, *args: Any, **kwargs: Any) -> None:
        own_init(self, *args, **kwargs)
        self.options = dataclasses.replace(self.options, **variant.changes(self.options, observer))
        variant.prepared(self.model, backend)

    def fit(self: GradAccumModel, *args: Any, **kwargs: Any) -> NoReturn:
        call = inspect.signature(own_fit).bind(self, *args, **kwargs)
        _, given = Backup.among(as_list(call.arguments.get("callbacks")))
        callbacks = [each for each in given if not writes_files(each)]
        callbacks.append(Recorder(variant, 5 if self.options.update_cycle == 3 else 3))
        if variant.checkpoints:
            where = variant.checkpoints, variant.checkpoint_steps
            keeps = {"double_checkpoint": True, "delete_checkpoint": False}
            callbacks.append(keras.callbacks.BackupAndRestore(*where, **keeps))
        call.arguments.update(callbacks=callbacks, verbose=0)
        _ = self.step_cache  # Takes up the inner model's `compile`, which sets the next value.
        self.steps_per_execution = 1
        own_fit(*call.args, **call.kwargs)
        raise SystemExit(0)

    def stock_fit(model: keras.Model, *args: Any, **kwargs: Any) -> NoReturn:
        if wrapping.wrapped_for(getattr(model, "optimizer", None)):
            raise ConfigError(
                "The script wraps its optimizer, as Horovod's do, so each rank has a batch of its "
                "own and the result follows the replica count. Train with GradAccumModel."
            )
        fit(GradAccumModel(model, backend), *args, **kwargs)

    def train(trainer: Trainer, *args: Any, **kwargs: Any) -> NoReturn:
        variant.train(trainer, backend, observer)
        raise SystemExit(0)

    for owner, name, replacement in [
        (GradAccumModel, "__init__", init),
        (GradAccumModel, "fit", fit),
        (keras.Model, "fit", functools.wraps(keras.Model.fit)(stock_fit)),
        (Trainer, "train", train),
    ]:
        setattr(owner, name, replacement)
