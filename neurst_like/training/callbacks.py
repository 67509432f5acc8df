"""Runs Keras callbacks in the trainer's loop, and saves their state.

To a callback, an epoch is the stretch between two validations.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.training.monitors import StopAtTarget, require_logged

_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, StopAtTarget)
_RATE_SETTERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}
# Keras flips the sign of `min_delta` on first use, and would flip a restored one back.
_NOT_STATE = ("min_delta",)


class NotPlainError(Exception):
    """The value is not made of numbers, strings, arrays, lists and dicts."""


def writes_files(callback: keras.callbacks.Callback) -> bool:
    """Whether only the chief runs it. A callback of one's own says so with `chief_only = True`."""
    return bool(getattr(callback, "chief_only", isinstance(callback, _WRITERS)))


def watch_batches(callbacks: Sequence[keras.callbacks.Callback], mode: str) -> bool:
    """Whether any acts between batches, so that the compiled loop has to stop for it."""
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in callbacks
        if not (type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch")
        for hook in _BATCH_HOOKS[mode]
    )


class Callbacks:
    """The state of a callback is every plain attribute that has changed since training began.

    So best scores and counters are restored, while a setting such as `patience` follows the config.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model,
        is_chief: bool,
        **params: Any,
    ) -> None:
        scheduled = not isinstance(model.optimizer.learning_rate, keras.Variable)
        if setter := next(
            (c for c in callbacks if scheduled and isinstance(c, _RATE_SETTERS)), None
        ):
            raise ConfigError(
                f"{type(setter).__name__} can't change a learning rate that follows a schedule. "
                "Give the optimizer a number."
            )
        self._named = {}
        for index, callback in enumerate(callbacks):
            twins = sum(type(other) is type(callback) for other in callbacks[:index])
            if is_chief or not writes_files(callback):
                self._named[f"{type(callback).__name__}.{twins}"] = callback
        mine = list(self._named.values())
        self.hooks = keras.callbacks.CallbackList(mine, model=model, verbose=0, **params)
        self.watch_batches = watch_batches(callbacks, "train")
        self._initial: dict[str, dict[str, Any]] = {}

    def check_monitors(self, names: Collection[str]) -> None:
        """Keras would only warn, in a log, and then never act."""
        for callback in self._named.values():
            if isinstance(callback, _MONITORS):
                require_logged(type(callback).__name__, callback.monitor, names)

    def begin(self, resuming: bool) -> None:
        for callback in self._named.values():
            if resuming and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        self.hooks.on_train_begin()
        self._initial = self._attributes({})

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The changed attributes, and the arrays that they refer to."""
        arrays: dict[str, np.ndarray] = {}
        changed = {
            name: {
                key: value
                for key, value in attributes.items()
                if value != self._initial[name].get(key, ...) or "'array'" in repr(value)
            }
            for name, attributes in self._attributes(arrays).items()
        }
        return changed, arrays

    def restore(self, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        for name, callback in self._named.items():
            for key, value in state.get(name, {}).items():
                setattr(callback, key, _decode(value, arrays))

    def _attributes(self, arrays: dict[str, np.ndarray]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {name: {} for name in self._named}
        for name, callback in self._named.items():
            if isinstance(callback, keras.callbacks.CSVLogger | keras.callbacks.TensorBoard):
                continue  # Their attributes describe open files.
            for key, value in vars(callback).items():
                if key not in _NOT_STATE and key != "params":
                    try:
                        found[name][key] = _encode(value, f"callbacks/{name}/{key}", arrays)
                    except NotPlainError:
                        continue
        return found


def check(callbacks: Any) -> list[keras.callbacks.Callback]:
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ConfigError(
                f"callbacks holds {callback!r}, which is not a Keras callback. "
                "In gin, write @keras.callbacks.EarlyStopping(), with the brackets."
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise ConfigError("Remove BackupAndRestore: a run resumes from its own checkpoints.")
    return listed


def _encode(value: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufV":
        arrays[name] = np.array(value)
        return {"array": name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        items = [_encode(item, f"{name}/{i}", arrays) for i, item in enumerate(value)]
        return {type(value).__name__: items}
    if type(value) is dict:
        return {"dict": _encode(list(value.items()), name, arrays)}
    raise NotPlainError


def _decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return arrays[content].copy()[()]
    if kind == "dict":
        return dict(_decode(content, arrays))
    items = [_decode(item, arrays) for item in content]
    return tuple(items) if kind == "tuple" else items
