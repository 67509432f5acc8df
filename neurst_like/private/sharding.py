"""Private names by which a Keras optimizer is made to update only a share of its weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.private.distribute import outside_strategy

_ELEMENTWISE = (
    *("SGD", "RMSprop", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "Nadam", "Ftrl", "Lion"),
    "ScheduleFreeAdamW",
)
_UPDATE_METHODS = (
    *("apply", "update_step", "_apply_weight_decay", "_clip_gradients"),
    *("_backend_apply_gradients", "_backend_update_step"),
)


def optimizer_for(optimizer: keras.Optimizer, weight: keras.Variable) -> keras.Optimizer:
    """The one that updates `weight`, inside any `LossScaleOptimizer` and `MultiOptimizer`."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    is_several = isinstance(optimizer, keras.optimizers.MultiOptimizer)
    return optimizer._optimizer_map(weight) if is_several else optimizer


def held_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers in a `MultiOptimizer`, which may be in a `LossScaleOptimizer`. Else none."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return list(inner.optimizers) if isinstance(inner, keras.optimizers.MultiOptimizer) else []


def optimizer_state(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """`optimizer.variables`, and then those of wrapped optimizers that it leaves out.

    A `LossScaleOptimizer` builds its inner one with Keras's tracking off, and so misses any
    variable that is merely set as an attribute, such as Nadam's running product.
    """
    listed = set(map(id, optimizer.variables))
    parts = (getattr(optimizer, "inner_optimizer", None), *held_by(optimizer))
    held = (value for part in parts if part is not None for value in vars(part).values())
    unlisted = [v for v in held if isinstance(v, keras.Variable) and id(v) not in listed]
    return [*optimizer.variables, *unlisted]


@contextlib.contextmanager
def all_outside_strategy(optimizer: keras.Optimizer) -> Iterator[None]:
    """`outside_strategy`, for `optimizer` and for those that it wraps."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    with contextlib.ExitStack() as stack:
        for part in (optimizer, inner, *held_by(optimizer)):
            stack.enter_context(outside_strategy(part))
        yield


def is_elementwise(optimizer: keras.Optimizer) -> bool:
    """Whether it is known to update each value of a weight without looking at the others."""
    return any(
        all(getattr(type(optimizer), name) is getattr(kind, name) for name in _UPDATE_METHODS)
        for kind in (getattr(keras.optimizers, name) for name in _ELEMENTWISE)
    )


def updates_by_update_step(optimizer: keras.Optimizer) -> bool:
    """Whether `update_step` is the only part of Keras's update that its class has replaced."""
    others = (name for name in _UPDATE_METHODS if name != "update_step")
    return all(getattr(type(optimizer), n) is getattr(keras.Optimizer, n) for n in others)


def take_empty_step(optimizer: keras.Optimizer) -> None:
    """Does what `apply` does once a step, such as counting it. With no weights, `apply` doesn't."""
    optimizer._backend_update_step([], [], optimizer.learning_rate)
    optimizer._iterations.assign_add(1)


def finalizes_nothing(optimizer: keras.Optimizer) -> bool:
    """Whether its `finalize_variable_values` is known to leave the weights as they are."""
    is_stock = type(optimizer).finalize_variable_values is keras.Optimizer.finalize_variable_values
    return is_stock and not optimizer.use_ema


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """With `use_ema`, the average of each of `optimized_variables`."""
    return list(getattr(optimizer, "_model_variables_moving_average", ()))


def pass_for(variable: tf.Variable, weight: keras.Variable) -> None:
    """Makes an optimizer find `weight`'s slots and weight decay when it is given `variable`."""
    variable._unique_id = weight._value._unique_id
    variable._handle_name = weight._value.name


@contextlib.contextmanager
def reshaped_into(
    variables: Sequence[keras.Variable], parts: Sequence[tf.Variable]
) -> Iterator[None]:
    """Like `stored_in`, for storage of another shape."""
    with contextlib.ExitStack() as stack:
        for variable, part in zip(variables, parts, strict=True):
            stack.enter_context(overridden(variable, _value=part, _shape=part.shape))
        yield


def refillable(variable: tf.Variable) -> contextlib.AbstractContextManager[None]:
    """In the block, a variable whose storage has been emptied can be assigned a whole value."""
    return overridden(variable, _validate_shape=False)


def before_each_update(optimizer: keras.Optimizer, check: Callable[[], None]) -> None:
    """Has `optimizer` call `check` before it changes anything."""

    def apply(*arguments: Any) -> None:
        check()
        type(optimizer)._backend_apply_gradients(optimizer, *arguments)

    vars(optimizer)["_backend_apply_gradients"] = apply


def narrowed(
    optimizer: keras.Optimizer,
    owns: Callable[[keras.Variable], bool],
    own_part: Callable[[tf.Tensor, keras.Variable], tf.Tensor],
) -> contextlib.AbstractContextManager[None]:
    """In the block, `optimizer` clips all gradients, but changes only the weights that it `owns`.

    `own_part` makes the gradient for the update from a weight's clipped one.
    """
    decay, update = optimizer._apply_weight_decay, optimizer._backend_update_step

    def update_owned(gradients: Any, weights: Any, learning_rate: Any) -> None:
        pairs = [(g, w) for g, w in zip(gradients, weights, strict=True) if owns(w)]
        update([own_part(*pair) for pair in pairs], [w for _, w in pairs], learning_rate)

    def with_own_averages(method: Callable[[Any], None]) -> Callable[[Any], None]:
        def call(weights: Any) -> None:
            pairs = zip(weights, moving_averages(optimizer), strict=True)
            owned = [(weight, average) for weight, average in pairs if owns(weight)]
            with overridden(optimizer, _model_variables_moving_average=[a for _, a in owned]):
                method([weight for weight, _ in owned])

        return call

    averaging = (
        "_update_model_variables_moving_average",
        "_overwrite_model_variables_with_average_value",
    )
    return overridden(
        optimizer,
        _apply_weight_decay=lambda weights: decay([w for w in weights if owns(w)]),
        _backend_update_step=update_owned,
        **{name: with_own_averages(getattr(optimizer, name)) for name in averaging},
    )


@contextlib.contextmanager
def overridden(owner: Any, /, **attributes: Any) -> Iterator[None]:
    """Sets attributes for the length of a block, unseen by Keras's tracking of variables."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)
