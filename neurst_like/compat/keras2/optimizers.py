"""Makes an optimizer of tf_keras, or of `tf.compat.v1`, reduce its gradients over replicas."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError

Reduce = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""Takes gradients, some of them None, and their variables."""

Pairs = list[tuple[Any, Any]]

_no_autograph = tf.autograph.experimental.do_not_convert


def distribute(optimizer: Any, reduce: Reduce, passes: int, average_passes: bool) -> None:
    """As `wrapping.distribute`. With several passes `iterations` counts them, as in Horovod."""
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        if passes > 1:
            raise ConfigError("backward_passes_per_step needs a Keras optimizer.")
        own = functools.partial(type(optimizer).compute_gradients, optimizer)
        optimizer.compute_gradients = lambda *args, **kwargs: _reduced(reduce, own(*args, **kwargs))
        return
    inner = _inner(optimizer)
    tf_keras: Any = sys.modules.get("tf_keras")
    kinds = (
        (tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer) if tf_keras else ()
    )
    if not isinstance(inner, kinds):
        raise ConfigError(
            f"Only a Keras 3 optimizer, or one of tf_keras, can be wrapped, not {optimizer!r}."
        )
    aggregate = _Aggregation(inner, reduce, passes, average_passes)
    # Keras 2 calls it before it clips, and its loss scaler before the test for an overflow.
    setattr(inner, private.aggregation_method(inner), aggregate)
    inner.apply_gradients = aggregate.apply_gradients


def is_distributed(optimizer: Any) -> bool:
    """Whether a tf_keras optimizer has been through `distribute`."""
    method = private.aggregation_method(_inner(optimizer))
    return isinstance(getattr(_inner(optimizer), method, None), _Aggregation)


class _Aggregation:
    """Stands in for the method with which an optimizer sums over a strategy's replicas."""

    def __init__(self, optimizer: Any, reduce: Reduce, passes: int, average_passes: bool) -> None:
        self._optimizer = optimizer
        self._reduce = reduce
        self._passes = passes
        self._divisor = passes if average_passes else 1
        self._sums: dict[int, tf.Variable] = {}
        if passes > 1:
            with tf.init_scope():
                self._calls = tf.Variable(0, dtype=tf.int64, trainable=False)

    @_no_autograph
    def __call__(self, grads_and_vars: Any) -> Pairs:
        if self._passes == 1:
            return _reduced(self._reduce, grads_and_vars)
        pairs = [(g, variable) for g, variable in grads_and_vars if g is not None]
        sums, variables = [self._add(*pair) for pair in pairs], [variable for _, variable in pairs]

        def totals() -> list[tf.Tensor]:
            reduced = self._reduce([total.read_value() for total in sums], variables)
            for total in sums:
                total.assign(tf.zeros_like(total))
            return [total / self._divisor for total in reduced]

        def zeros() -> list[tf.Tensor]:
            return [tf.zeros_like(total) for total in sums]

        due = self._calls.assign_add(1) % self._passes == 0
        return list(zip(tf.nest.flatten(tf.cond(due, totals, zeros)), variables, strict=True))

    @_no_autograph
    def apply_gradients(self, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer
        own = functools.partial(type(optimizer).apply_gradients, optimizer)
        if self._passes == 1:
            return own(grads_and_vars, *args, **kwargs)
        pairs = list(grads_and_vars)
        private.build_tf_keras_optimizer(optimizer, [variable for _, variable in pairs])
        skips = kwargs.pop("skip_gradients_aggregation", False)
        if kwargs.pop("experimental_aggregate_gradients", True) and not skips:
            # A loss scaler reduces the gradients itself, and then turns aggregation off here.
            pairs = self(pairs)

        def update() -> None:
            own(pairs, *args, experimental_aggregate_gradients=False, **kwargs)

        def count() -> None:
            optimizer.iterations.assign_add(1)

        tf.cond(self._calls % self._passes == 0, update, count)
        return tf.no_op()  # A legacy loss scaler needs an op here, to match its other branch.

    def _add(self, gradient: Any, variable: tf.Variable) -> tf.Variable:
        if id(variable) not in self._sums:
            with tf.init_scope():
                zeros = tf.zeros(variable.shape, gradient.dtype)
                self._sums[id(variable)] = tf.Variable(zeros, trainable=False)
        self._sums[id(variable)].assign_add(tf.convert_to_tensor(gradient))
        return self._sums[id(variable)]


def _reduced(reduce: Reduce, grads_and_vars: Any) -> Pairs:
    pairs = list(grads_and_vars)
    variables = [variable for _, variable in pairs]
    return list(zip(reduce([gradient for gradient, _ in pairs], variables), variables, strict=True))


def _inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)
