"""Finds the weights that belong with a list of trained ones, and that no gradient keeps equal.

An optimizer or a tape is given variables, and never their model. So layers are noted as they run.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from neurst_like import private

_LOCAL = "is_local_to_rank"
_BROADCAST = "was_broadcast"
_KEPT = "kept_for_replicas"
_Kept = TypeVar("_Kept")

_called: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # An ordered set.


def keras_modules() -> list[Any]:
    """Keras 3, and tf_keras if it has been imported."""
    return [keras, *filter(None, [sys.modules.get("tf_keras")])]


def stored(variable: Any) -> tf.Variable:
    """The TensorFlow variable, whichever Keras `variable` is of."""
    return private.storage(variable) if isinstance(variable, keras.Variable) else variable


def ids(variables: Iterable[Any]) -> set[int]:
    return {id(stored(variable)) for variable in variables}


def weights_of(layer: Any) -> list[Any]:
    """In tf_keras, a model raises if it is asked too early, and a lookup lists its table."""
    listed = layer.weights if layer.built else []
    return [weight for weight in listed if isinstance(weight, keras.Variable | tf.Variable)]


def name_of(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def mark_local(variable: Any) -> None:
    """Notes that the script means each rank to have its own value in `variable`."""
    setattr(stored(variable), _LOCAL, True)


def is_local(variable: Any) -> bool:
    return hasattr(stored(variable), _LOCAL)


def mark_broadcast(variable: Any) -> None:
    setattr(stored(variable), _BROADCAST, True)


def was_broadcast(variable: Any) -> bool:
    return hasattr(stored(variable), _BROADCAST)


def kept_with(variables: Sequence[Any], purpose: Hashable, make: Callable[[], _Kept]) -> _Kept:
    """`make()`, once for these variables. It is kept on the first, and so goes with the model."""
    kept = vars(stored(variables[0])).setdefault(_KEPT, {})
    key = (purpose, *(id(stored(variable)) for variable in variables))
    if key not in kept:
        kept[key] = make()
    return kept[key]


def note_calls() -> None:
    for module in keras_modules():
        _note_calls_of(module.layers.Layer)


def moving_statistics(trained: Sequence[Any]) -> list[Any]:
    """Those of the batch norms that are trained with `trained`."""
    kinds = tuple(module.layers.BatchNormalization for module in keras_modules())
    own = ids(trained)
    return [
        statistic
        for layer in _layers_beside(trained)
        if isinstance(layer, kinds) and layer.built and layer.trainable
        if ids(layer.trainable_weights) <= own and not is_local(layer.moving_mean)
        for statistic in (layer.moving_mean, layer.moving_variance)
    ]


def frozen_weights(trained: Sequence[Any]) -> list[Any]:
    """Those of the frozen layers in the models that hold `trained`."""
    found = {
        id(weight): weight
        for layer in _layers_beside(trained)
        if not layer.trainable
        for weight in weights_of(layer)
        if not (is_local(weight) or is_moving_statistic(weight) or weight.dtype == "string")
    }
    return list(found.values())


def is_moving_statistic(weight: Any) -> bool:
    return bool(weight.name.rpartition("/")[2].startswith("moving_"))


def _layers_beside(trained: Sequence[Any]) -> Iterator[Any]:
    own = ids(trained)
    holders = [layer for layer in list(_called) if own & ids(weights_of(layer))]
    return iter({id(part): part for h in holders for part in private.all_layers(h)}.values())


@functools.cache
def _note_calls_of(layer_type: type) -> None:
    own = layer_type.__call__

    # With the name of Keras's module, which `wraps` copies, AutoGraph treats it as it does `own`.
    @functools.wraps(own)
    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if private.may_be_differentiated():
            _called[layer] = None
        return own(layer, *args, **kwargs)

    layer_type.__call__ = call  # type: ignore[method-assign]
