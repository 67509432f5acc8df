"""Has an optimizer's own `update_step` update some rows of a table, as if they were all of it.

On the whole table it would rewrite every row: a moment decays whether its row was used or not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError

_ELEMENTWISE_OPS = {
    *("Abs", "Add", "AddN", "AddV2", "Cast", "ClipByValue", "DivNoNan", "Equal", "Exp", "Expm1"),
    *("Greater", "GreaterEqual", "Identity", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd"),
    *("LogicalNot", "LogicalOr", "Maximum", "Minimum", "Mul", "Neg", "NotEqual", "OnesLike", "Pow"),
    *("RealDiv", "Reciprocal", "Relu", "Rsqrt", "SelectV2", "Sigmoid", "Sign", "Sqrt", "Square"),
    *("SquaredDifference", "StopGradient", "Sub", "Tanh", "ZerosLike", "Atan2"),
}


class HeldValue:
    """Takes the place of the TensorFlow variable behind a Keras one, and holds a mere tensor."""

    def __init__(self, read: Callable[[], tf.Tensor], shape: Sequence[Any], dtype: Any) -> None:
        self.shape, self.dtype = tf.TensorShape(shape), tf.as_dtype(dtype)
        self.value: tf.Tensor | None = None  # Until it is used.
        self._read = read

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        self.value = self._read() if self.value is None else self.value
        return self.value

    def assign(self, value: tf.Tensor) -> None:
        self.value = value

    def assign_add(self, value: tf.Tensor) -> None:
        self.value = self.__tf_tensor__() + value

    def assign_sub(self, value: tf.Tensor) -> None:
        self.value = self.__tf_tensor__() - value


class Clock(NamedTuple):
    """An optimizer's count of steps and its learning rate, as they were when this step began."""

    steps: tf.Tensor
    rate: tf.Tensor

    @classmethod
    def of(cls, updater: keras.Optimizer) -> "Clock":
        """`updater` has already counted this step, when it updated the other weights."""
        counter = private.step_count(updater)
        steps = tf.convert_to_tensor(counter) - 1
        with private.stored_in([counter], [_holding(steps)]):
            return cls(steps, tf.convert_to_tensor(updater.learning_rate))


def updated(
    updater: keras.Optimizer,
    clock: Clock,
    variables: Sequence[keras.Variable],
    rows: Sequence[tf.Tensor],
    gradient: tf.Tensor,
) -> list[tf.Tensor | None]:
    """The new `rows` of a table and its slots, or None for one that the update never touches."""
    table, held = variables[0], [*map(_holding, rows), _holding(clock.steps)]
    private.pass_as(held[0], table, updater)
    if bound := updater.clipvalue:
        gradient = tf.clip_by_value(gradient, -bound, bound)
    if private.decays(updater, table):
        held[0].assign_sub(rows[0] * updater.weight_decay * tf.cast(clock.rate, table.dtype))
    with private.reshaped_into([*variables, private.step_count(updater)], held):
        updater.update_step(gradient, table, clock.rate)
    return [each.value for each in held[:-1]]


def slots_of(updater: keras.Optimizer, table: keras.Variable) -> list[keras.Variable]:
    """Traces the update of `table` to find its slots, and to prove that it keeps rows apart."""
    alike = [variable for variable in updater.variables if variable.shape == table.shape]
    refusal = functools.partial(_not_by_rows, updater)
    is_known = private.is_elementwise(updater)
    if not (is_known or private.updates_by_update_step(updater)):
        raise refusal("replaces more of Keras's update than update_step")
    touched: list[bool] = []

    def update(rows: list[tf.Tensor], gradient: tf.Tensor) -> None:
        new = updated(updater, Clock.of(updater), [table, *alike], rows, gradient)
        touched[:] = [each is not None for each in new]

    specs = [tf.TensorSpec([None, table.shape[1]], each.dtype) for each in (table, *alike)]
    try:
        with private.outside_strategy():
            graph = (
                tf.function(update, autograph=False).get_concrete_function(specs, specs[0]).graph
            )
    except (TypeError, ValueError, AttributeError) as error:
        raise refusal(f"fails on some rows ({str(error).strip().splitlines()[0]})") from error
    follows_rows = {tensor.op for tensor in graph.inputs if tensor.dtype != tf.resource}
    for op in () if is_known else graph.get_operations():
        if any(tensor.op in follows_rows for tensor in op.inputs):
            follows_rows.add(op)
            if op.type not in _ELEMENTWISE_OPS:
                raise refusal(f"is not element-wise (it has the op {op.type})")
        elif op.op_def.is_stateful and op.type != "ReadVariableOp":
            raise refusal(f"has a side effect (the op {op.type})")
    return [slot for slot, is_own in zip(alike, touched[1:], strict=True) if is_own]


def _holding(value: tf.Tensor) -> HeldValue:
    return HeldValue(lambda: value, value.shape, value.dtype)


def _not_by_rows(updater: keras.Optimizer, cause: str) -> ConfigError:
    return ConfigError(
        f"{type(updater).__name__} can't update only some rows of a table, as sparse_updates and "
        f"shard_embeddings need: it {cause}. Use an element-wise optimizer, such as Adagrad or "
        "Adam, at least for the tables, through a keras.optimizers.MultiOptimizer."
    )
