"""Makes a Keras optimizer reduce its gradients over replicas, and leaves its saved form plain.

`Backend.wrap_optimizer` and `hvd.DistributedOptimizer` both come here.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives.peers import Peers
from neurst_like.collectives.replicated import batch_norm, layers, watch
from neurst_like.collectives.transport import Adapter
from neurst_like.errors import ConfigError
from neurst_like.private import patches

Reduce = Callable[[list[Any]], Sequence[Any]]
"""Gives the value over all replicas of each of a list of gradients."""

_WRAPPED = "wrapped_for"


class Job(Adapter, Protocol):
    """What a wrapped optimizer needs of a `Backend`, which describes each member."""

    peers: Peers

    @property
    def devices(self) -> Sequence[str]: ...

    def all_reduce(self, value: Any, op: str = "sum") -> Any: ...

    def broadcast(self, value: Any, root: int = 0) -> Any: ...

    def _average_gradients(self, gradients: list[Any]) -> list[tf.Tensor]: ...

    def __hash__(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class Wrapped:
    """What stock `fit` must know of a wrapped optimizer, to keep the ranks in step.

    Attributes:
        backend: Gives the `Backend` that it reduces over, or None if this rank has no peers.
        as_in_horovod: Whether logs stay each rank's own, and a rank may leave early for `join`.
    """

    backend: Callable[[], Any]
    as_in_horovod: bool


def mark_wrapped(optimizer: Any, wrapped: Wrapped) -> None:
    vars(_inner(optimizer))[_WRAPPED] = wrapped


def wrapped_for(optimizer: Any) -> Wrapped | None:
    return getattr(_inner(optimizer), _WRAPPED, None)


def distribute(
    optimizer: keras.Optimizer,
    reduce: Callable[..., Sequence[Any]],
    passes: int = 1,
    average_passes: bool = False,
    before_first_update: Callable[[list[Any]], Any] | None = None,
    takes_variables: bool = False,
) -> keras.Optimizer:
    """Puts `reduce` in front of `optimizer.apply`, in place of any earlier one.

    Args:
        passes: How many calls of `apply` add their gradients up, on each rank, for one update.
        average_passes: Whether that sum is divided by `passes`.
        before_first_update: Is given the variables to be trained, and the optimizer's own.
        takes_variables: Whether `reduce` takes all the gradients, None too, and their variables.
    """

    def of_present(gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        return where_present(reduce, gradients)

    if not isinstance(optimizer, keras.Optimizer):
        raise ConfigError(f"Only a Keras 3 optimizer can be wrapped, not {optimizer!r}.")
    inner = _inner(optimizer)
    if passes > 1 and inner.gradient_accumulation_steps:
        raise ConfigError(
            "Set backward_passes_per_step or the optimizer's gradient_accumulation_steps, not both."
        )
    of_all = reduce if takes_variables else of_present
    inner.apply = _ReducingApply(inner, of_all, passes, average_passes, before_first_update)
    _intercept_loss_scalers()
    return optimizer


def average_over(backend: Job, optimizer: keras.Optimizer) -> keras.Optimizer:
    """`Backend.wrap_optimizer`."""
    has_peers = backend.topology.processes > 1

    def reduce(gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        means = where_present(backend._average_gradients, gradients)
        after_reduction(backend, means, variables)
        return means

    def share(variables: list[Any]) -> None:
        backend.broadcast([*variables, *layers.frozen_weights(variables)])

    distribute(
        optimizer, reduce, before_first_update=share if has_peers else None, takes_variables=True
    )
    if backend.size > 1:
        layers.note_calls()
    if has_peers:
        private.turn_off_auto_xla()
        batch_norm.synchronize(_pooling_over(backend))
        mark_wrapped(optimizer, Wrapped(lambda: backend, as_in_horovod=False))
    if len(backend.devices) > 1:
        private.skip_optimizer_sum(optimizer)
    return optimizer


def after_reduction(backend: Job, gradients: Sequence[Any], variables: Sequence[Any]) -> None:
    """A collective: `watch.after_reduction`, for gradients that all replicas have reduced."""
    if backend.topology.processes > 1:
        group = watch.Group(tuple(range(backend.size)), backend.peers, backend.all_reduce)
        watch.after_reduction(gradients, variables, group)
    elif backend.size > 1 and variables:  # Replicas in one process can't differ in anything else.
        find = functools.partial(layers.moving_statistics, variables)
        watch.average(layers.kept_with(variables, "statistics", find), backend.all_reduce)


def is_distributed(value: Any) -> bool:
    """Whether `value` is an optimizer that has been through `distribute`."""
    return isinstance(value, keras.Optimizer) and isinstance(_inner(value).apply, _ReducingApply)


def where_present(function: Reduce, gradients: Sequence[Any]) -> list[Any]:
    """Applies `function` to the list of the gradients that are not None."""
    results = iter(function([gradient for gradient in gradients if gradient is not None]))
    return [None if gradient is None else next(results) for gradient in gradients]


class _ReducingApply:
    """Stands in for one optimizer's `apply`."""

    def __init__(
        self,
        optimizer: keras.Optimizer,
        reduce: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]],
        passes: int,
        average_passes: bool,
        before_first_update: Callable[[list[Any]], Any] | None,
    ) -> None:
        self._optimizer = optimizer
        self._reduce = reduce
        self._passes = passes
        self._divisor = passes if average_passes else 1
        self._before_first_update = before_first_update
        self._in_scaler = 0  # A count, since a strategy's replicas take turns in one call.
        # Not the optimizer's variables: plain Keras could not load it with more than its own.
        self._sums: dict[int, tf.Variable] = {}
        if passes > 1 or before_first_update:
            with tf.init_scope():
                self._calls = tf.Variable(0, dtype=tf.int64, trainable=False)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        apply = type(self._optimizer).apply
        if self._in_scaler:
            apply(self._optimizer, grads, trainable_variables)
        else:
            self._reduce_and_apply(self._optimizer, apply, grads, trainable_variables)

    @tf.autograph.experimental.do_not_convert
    def for_scaler(self, *call: Any) -> None:
        self._in_scaler += 1
        try:
            self._reduce_and_apply(*call)
        finally:
            self._in_scaler -= 1

    def _reduce_and_apply(
        self, outer: keras.Optimizer, apply: Callable[..., Any], grads: Any, given: Any
    ) -> None:
        """`outer` is the optimizer or its loss scaler, and `apply` is that one's own method."""
        if not len(grads) or (given is None and not outer.built):
            apply(outer, grads, given)  # Keras does nothing, or says what is wrong.
            return
        variables = private.optimized_variables(outer) if given is None else list(given)
        if not outer.built:
            with keras.name_scope(outer.name):
                outer.build(variables)
        if self._passes > 1 or self._before_first_update:
            calls = self._calls.assign_add(1)
        if self._before_first_update:
            first = functools.partial(self._before_first_update, [*variables, *outer.variables])
            _when(calls == 1, first)
        if self._passes == 1:
            apply(outer, self._reduce(grads, variables), variables)
            return
        sums = [
            None if gradient is None else self._add(gradient, variable)
            for gradient, variable in zip(grads, variables, strict=True)
        ]
        update = functools.partial(self._update, sums, variables, functools.partial(apply, outer))
        tf.cond(calls % self._passes == 0, update, self._count_pass)

    def _add(self, gradient: Any, variable: Any) -> tf.Variable:
        if id(variable) not in self._sums:
            with tf.init_scope():
                zeros = tf.zeros(variable.shape, variable.dtype)
                self._sums[id(variable)] = tf.Variable(zeros, trainable=False)
        total = self._sums[id(variable)]
        total.assign_add(tf.cast(tf.convert_to_tensor(gradient), total.dtype))
        return total

    def _count_pass(self) -> None:
        """As in Horovod, `iterations`, and so a learning-rate schedule, counts passes."""
        optimizer = self._optimizer
        if optimizer.use_ema:  # `fit` ends by copying the average, even if no update has come.
            _when(optimizer.iterations.value == 0, lambda: private.start_moving_average(optimizer))
        optimizer.iterations.assign_add(1)

    def _update(self, sums: list[Any], variables: list[Any], apply: Callable[..., Any]) -> None:
        """Applies the sums while `iterations` counts updates.

        Keras takes it for that count in its moving average, in Adam's bias correction and in the
        first step of other optimizers. If a loss scaler skips the update, its passes don't count.
        """
        own = [None if total is None else total.read_value() for total in sums]
        totals = self._reduce(own, variables)
        iterations = self._optimizer.iterations
        earlier_passes = tf.maximum(iterations.value - (self._passes - 1), 0)
        updates = earlier_passes // self._passes
        with private.held_learning_rate(self._optimizer):
            iterations.assign(updates)
            apply([None if total is None else total / self._divisor for total in totals], variables)
        iterations.assign(earlier_passes + (iterations.value - updates) * self._passes)
        for total in sums:
            if total is not None:
                total.assign(tf.zeros_like(total))


@functools.cache
def _pooling_over(backend: Job) -> Callable[[], batch_norm.DifferentiableSum | None]:
    @tf.custom_gradient
    def total(tensor: tf.Tensor) -> tuple[tf.Tensor, batch_norm.DifferentiableSum]:
        return backend.all_reduce(tf.stop_gradient(tensor)), lambda g: backend.all_reduce(g)

    # Our own step runs a model in a stateless scope, on micro-batches that ranks don't pair up.
    return lambda: None if private.current_scope() else total


def _inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _when(condition: tf.Tensor, action: Callable[[], Any]) -> None:
    def act() -> None:
        action()

    tf.cond(condition, act, lambda: None)


@functools.cache
def _intercept_loss_scalers() -> None:
    """Moves the reduction in front of a `LossScaleOptimizer`'s test for an overflow.

    Behind it, a rank whose own gradient overflowed would skip the collective. It is done on the
    class because `compile` adds a scaler unasked, and the inner optimizer never learns of that.
    """
    scalers_apply = patches.OPTIMIZER_APPLY._replace(owner=keras.optimizers.LossScaleOptimizer)
    scalers_apply.install(_reducing_first)


def _reducing_first(own: Callable[..., Any]) -> Callable[..., None]:
    @functools.wraps(own)
    def apply(scaler: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> None:
        if is_distributed(scaler):
            scaler.inner_optimizer.apply.for_scaler(scaler, own, grads, trainable_variables)
        else:
            own(scaler, grads, trainable_variables)

    return apply
