"""How objects of Keras, of TensorFlow and of ours are pickled, where their own way would not do."""

import copyreg
import functools
import inspect
import itertools
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from neurst_like import files, private
from neurst_like.api.backend import Backend
from neurst_like.backends import registry
from neurst_like.collectives import wrapping
from neurst_like.errors import ConfigError
from neurst_like.private import archives
from neurst_like.training.model import WrappedModel

_ARCHIVED = (keras.Operation, keras.Metric, keras.Optimizer)
_SCALARS = (bool, int, float, str)


class KerasReducer:
    """Reduces objects for one pickle. Those with variables become `.keras` files in `folder`."""

    def __init__(self, folder: Path, to_workers: bool) -> None:
        self._folder = folder
        self._to_workers = to_workers
        self._numbers = itertools.count()
        self._owners: dict[int, Any] = {}  # By the id of each weight that has been copied.

    def reduce(self, obj: Any) -> Any:
        """As `Pickler.reducer_override`."""
        if isinstance(obj, tf.data.Dataset):
            raise ConfigError(
                "A tf.data.Dataset can't be copied to another process. Make it inside the "
                "function, from arrays or file names."
            )
        if isinstance(obj, tf.__internal__.function.Function):
            return archives.untraced(obj), ()
        if isinstance(obj, Backend) and self._to_workers:
            return registry.get_backend, ()  # With a copy, every rank would train alone.
        if isinstance(obj, keras.Loss):  # By its attributes, which a config may leave out.
            return copyreg.__newobj__, (type(obj),), vars(obj)  # type: ignore[attr-defined]
        if isinstance(obj, tf.distribute.DistributedValues) and isinstance(obj, tf.Variable):
            return tf.Variable, (obj.numpy(), obj.trainable)
        if isinstance(obj, keras.Layer | keras.Variable) and self._to_workers:
            self._require_own_weights(obj)
        if not isinstance(obj, _ARCHIVED):
            return NotImplemented
        if self._to_workers:
            _require_unwrapped(obj)
        kind = "model" if isinstance(obj, keras.Model) else "part"
        path = self._folder / f"{kind}-{next(self._numbers)}.keras"
        try:
            code = archives.save(obj, path, _require_whole_config)
        except Exception:
            path.unlink(missing_ok=True)
            raise
        inner = obj.model if isinstance(obj, WrappedModel) else obj
        freeze = functools.partial(_freeze, [part.trainable for part in _freezable(inner)])
        return archives.load, (path, code, freeze)

    def _require_own_weights(self, obj: Any) -> None:
        weights = obj.weights if isinstance(obj, keras.Layer) else [obj]
        if others := [self._owners[id(w)] for w in weights if id(w) in self._owners]:
            raise ConfigError(
                f"'{obj.name}' and '{others[0].name}' share weights, and their copies would not. "
                "Give the function only the outer model and use its get_layer, or build both "
                "inside it."
            )
        self._owners |= {id(weight): obj for weight in weights}


def save_weights_in(value: Any, folder: Path) -> None:
    """Saves the weights of each model in a `value` that can't be pickled, or in its `Result`s."""
    for number, leaf in enumerate(tf.nest.flatten(value)):
        model = leaf if isinstance(leaf, keras.Model) else getattr(leaf, "model", None)
        if isinstance(model, keras.Model) and model.built:
            with files.writing(path := folder / f"model-{number}.weights.h5"):
                model.save_weights(path)


def _freeze(trainable: list[bool], obj: Any) -> None:
    """A file doesn't say which weights are frozen, nor which layers of a subclassed model."""
    # A model that saves in another form, such as with its LoRA merged, has other parts than before.
    if len(parts := _freezable(obj)) == len(trainable):
        for part, flag in zip(parts, trainable, strict=True):
            part.trainable = flag


def _freezable(obj: Any) -> list[keras.Layer | keras.Variable]:
    """From the outside in, since a layer passes its `trainable` on to all that it holds."""
    return [*private.all_layers(obj), *obj.weights] if isinstance(obj, keras.Layer) else []


def _require_unwrapped(obj: Any) -> None:
    """A file holds the plain model and optimizer, with which each rank would train alone."""
    if isinstance(obj, WrappedModel):
        raise ConfigError(
            "A GradAccumModel belongs to this process's backend. Give the function the model "
            "inside it, and wrap that there."
        )
    if wrapping.is_distributed(getattr(obj, "optimizer", obj)):
        raise ConfigError(
            "A wrapped optimizer belongs to this process's backend. Wrap it inside the function."
        )


def _require_whole_config(obj: Any, config: dict[str, Any]) -> None:
    """Refuses an object of the user's whose copy would silently take an argument's default."""
    for name, parameter in inspect.signature(type(obj).__init__).parameters.items():
        value, default = vars(obj).get(name), parameter.default
        is_set = isinstance(value, _SCALARS) and isinstance(default, _SCALARS) and value != default
        if is_set and name not in config:
            raise ConfigError(
                f"{type(obj).__name__}.get_config leaves out `{name}`, so a copy would have "
                f"{default!r} in place of {value!r}. Add it to the config."
            )
