"""Follows a script's updates, to learn whether their gradients were reduced.

If they were, the ranks must hold equal weights, which `collectives.replicated` checks. If not, the
script may mean to train its ranks apart. It is only warned, and only if it broadcast those weights.
"""

import collections
import dataclasses
import functools
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from neurst_like.collectives import wrapping
from neurst_like.collectives.replicated import layers, watch
from neurst_like.compat import stock_fit
from neurst_like.compat.keras2 import optimizers, versions
from neurst_like.private import patches

_MOST_SHAPES = 4096


@dataclasses.dataclass
class _Training:
    """What an optimizer's first update showed.

    Attributes:
        by_hand: Whether the script had just all-reduced tensors of those variables' shapes.
        may_warn: Whether nothing had reduced the gradients, and there has been no warning yet.
    """

    variables: list[Any]
    by_hand: bool = False
    may_warn: bool = False


_trainings: weakref.WeakKeyDictionary[Any, _Training] = weakref.WeakKeyDictionary()
_unclaimed: collections.Counter[Any] = collections.Counter()  # Shapes that were reduced by hand.
_steps_at_broadcast: dict[Any, int] = {}  # Not weak: it is read after the script has ended.


def watch_optimizers() -> None:
    layers.note_calls()
    _watch_once(patches.OPTIMIZER_APPLY)
    if (tf_keras := versions.in_use()) is not keras:
        for owner in (tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer):
            _watch_once(patches.Patch(owner, "apply_gradients"))


def note_broadcast(variables: list[Any]) -> None:
    watch_optimizers()  # The script may have imported tf_keras since `init`.
    watch.forget(variables)
    for variable in variables:
        layers.mark_broadcast(variable)
    if tf.executing_eagerly():
        for optimizer, training in _trainings.items():
            if training.may_warn and any(map(layers.was_broadcast, training.variables)):
                _steps_at_broadcast.setdefault(optimizer, int(optimizer.iterations.numpy()))


def note_reduced(values: Iterable[Any]) -> None:
    """For the script's own all-reduces, which may be of gradients."""
    if len(_unclaimed) < _MOST_SHAPES:
        _unclaimed.update(_shape(value) for value in values)
    if _steps_at_broadcast and tf.executing_eagerly():
        warn_of_traced_steps()


def warn_of_traced_steps() -> None:
    """A `tf.function` that was traced before the broadcast calls no Python after it.

    Only its optimizer's step count shows that it has gone on training.
    """
    for optimizer, steps in list(_steps_at_broadcast.items()):
        if int(optimizer.iterations.numpy()) != steps:
            _warn(optimizer)


def state_of(trained: list[Any]) -> list[Any]:
    """The variables of the optimizers that have updated any of `trained`."""
    ids = layers.ids(trained)
    return [
        variable
        for optimizer, training in _trainings.items()
        if ids >= layers.ids(training.variables) and training.variables
        for variable in stock_fit.optimizer_variables(optimizer)
    ]


def _shape(value: Any) -> tuple[int, ...] | None:
    """None, for a sparse gradient or an unknown shape, may be any variable's."""
    if isinstance(value, tf.IndexedSlices) or value.shape.rank is None:
        return None
    return None if None in (shape := tuple(value.shape)) else shape


@functools.cache
def _watch_once(patch: patches.Patch) -> None:
    patch.install(functools.partial(_noting_updates, patch.name))


def _noting_updates(method: str, own: Callable[..., Any]) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(own)
    def apply(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            args = (list(args[0]), *args[1:])  # It may be a `zip`, which can be read once.
            pairs = args[0]
            if method == "apply":
                given = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
                pairs = list(zip(args[0], given or (), strict=False))
            _note_update(optimizer, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        return own(optimizer, *args, **kwargs)

    return apply


def _note_update(optimizer: Any, gradients: list[Any], variables: list[Any]) -> None:
    if training := _trainings.get(optimizer):
        if training.by_hand:
            _claim_reductions(variables)
    else:
        training = _trainings[optimizer] = _first_update(optimizer, variables)
    if training.by_hand and variables:
        watch.Watch.of(variables, gradients, None).note_update(gradients)
    elif training.may_warn and any(map(layers.was_broadcast, variables)):
        _warn(optimizer)


def _first_update(optimizer: Any, variables: list[Any]) -> _Training:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("neurst_like.step.") for name in callers):  # Our step reduces.
        return _Training([])
    is_wrapped = wrapping.is_distributed(optimizer) or optimizers.is_distributed(optimizer)
    if is_wrapped or watch.are_reduced(variables):
        return _Training(variables)
    by_hand = _claim_reductions(variables)
    return _Training(variables, by_hand, may_warn=not by_hand)


def _claim_reductions(variables: list[Any]) -> bool:
    """Whether any was of these variables' gradients. It then stands for no later update."""
    shapes = [tuple(variable.shape) for variable in variables]
    joined = (sum(tf.TensorShape(shape).num_elements() or 0 for shape in shapes),)
    claimed = _unclaimed & collections.Counter([*shapes, joined, *[None] * len(shapes)])
    _unclaimed.subtract(claimed)
    return bool(claimed)


def _warn(optimizer: Any) -> None:
    _trainings[optimizer].may_warn = False
    _steps_at_broadcast.pop(optimizer, None)
    warnings.warn(
        f"This script broadcast its weights, and trains them with {type(optimizer).__name__}, "
        "which is not wrapped, on gradients that were not reduced. The ranks will drift apart. "
        "Wrap the optimizer in DistributedOptimizer, or the tape in DistributedGradientTape.",
        stacklevel=2,
    )
