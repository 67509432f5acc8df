"""Exact mode's sums: floats, added in the fixed order of `step.core.order`.

An engine adds in an order of its own. But two terms have only one sum, and zeros change nothing,
so the engine's sum will do while at most two replicas have a term. With more, each replica is sent
a share of every term, adds those in order, and sends its share of the total to all.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.collectives.transport import padded
from neurst_like.step.core.layout import ALIGNMENT, Layout
from neurst_like.step.core.order import Schedule, SumOrder
from neurst_like.step.core.phase import Values
from neurst_like.step.core.reducer import Exchange, Partial, Total
from neurst_like.step.reducers.base import FloatSum

Arrange = Callable[[tf.Tensor], tf.Tensor]
"""Lays a bucket out as equal shares, one for each replica."""


def exact_sum(layout: Layout, order: SumOrder) -> "ExactSum":
    return ExactSum(layout) if order.is_plain else TreeSum(layout, order)


class ExactSum(FloatSum):
    """For an order that the plain sum keeps."""

    def pack(self, values: Values) -> list[Any]:
        # On a CPU, TensorFlow's kernels and XLA's have flushed their results already.
        parts = super().pack(values)
        return list(map(flushed, parts)) if tf.config.get_visible_devices("GPU") else parts

    def values(self, total: Total) -> list[tf.Tensor]:
        return list(map(flushed, super().values(total)))

    def shares(
        self, partials: Sequence[Partial], exchange: Exchange, arrange: Arrange
    ) -> Sequence[tf.Tensor]:
        """A reduce-scatter in the place of `reduce`: each local replica's share of the total."""
        return exchange.reduce_scatter(exchange.each(lambda _, own: arrange(own[0]), partials))


class _Stack(NamedTuple):
    """A replica's sums of subtrees so far, as a tensor list, and the micro-batch that is next."""

    sums: tf.Tensor
    leaf: tf.Tensor
    additions: tf.Tensor
    subtrees: tf.Tensor
    last_additions: tf.Tensor


class TreeSum(ExactSum):
    """For any order. Its partial sums are `_Stack`s, about log2(micro-batches) buffers deep."""

    def __init__(self, layout: Layout, order: SumOrder) -> None:
        super().__init__(layout)
        self._order = order

    def begin(self, replica: int, schedule: Schedule | None) -> Partial:
        assert schedule
        places = schedule.firsts[replica], *schedule[:3]
        return (_empty(self.layout.size, self.layout.dtype), *map(tf.convert_to_tensor, places))

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        stack = _Stack(*partial or ())
        sums = _pushed(stack.sums, parts[0], tf.gather(stack.additions, stack.leaf))
        return (sums, stack.leaf + 1, *stack[2:])

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        size, replicas = self.layout.size, exchange.backend.size
        share = -(-size // (replicas * ALIGNMENT)) * ALIGNMENT
        extra = [] if flags is None else [tf.cast(flags, self.layout.dtype)]

        def joined(_: int, rows: tf.Tensor) -> tf.Tensor:
            flat = tf.reshape(rows[:, :share], [-1])[:size]
            return tf.concat([flat, tf.reduce_sum(rows[:, share:], 0)], 0) if extra else flat

        def by_shares() -> Sequence[Total]:
            shares = self._in_order(partials, exchange, lambda flat: padded(flat, share * replicas))
            shares = exchange.each(lambda _, own: tf.concat([own, *extra], 0), shares)
            return exchange.each(joined, exchange.stack(shares))

        def by_engine() -> Sequence[Total]:
            return FloatSum.reduce(self, exchange.each(self._only_sum, partials), exchange, flags)

        return self._either(partials, by_engine, by_shares)

    def shares(
        self, partials: Sequence[Partial], exchange: Exchange, arrange: Arrange
    ) -> Sequence[tf.Tensor]:
        def by_engine() -> Sequence[tf.Tensor]:
            return ExactSum.shares(self, exchange.each(self._only_sum, partials), exchange, arrange)

        return self._either(
            partials, by_engine, lambda: self._in_order(partials, exchange, arrange)
        )

    def _either(
        self, partials: Sequence[Partial], by_engine: Callable[[], Any], other: Callable[[], Any]
    ) -> Any:
        if (fixed := self._order.fixed) is not None:
            return by_engine() if fixed.subtrees.sum() <= 2 else other()
        if self._order.backend.size == 1:
            return by_engine()
        are_few = tf.reduce_sum(_Stack(*partials[0]).subtrees) <= 2
        return tf.cond(are_few, lambda: list(by_engine()), other)

    def _only_sum(self, _: int, partial: Partial) -> Partial:
        """A replica's one sum, or zeros if it had no micro-batch."""
        sums = _Stack(*partial).sums
        is_empty = tf.raw_ops.TensorListLength(input_handle=sums) == 0
        return tf.cond(is_empty, self.zero, lambda: (self._item(sums, 0),))

    def _in_order(
        self, partials: Sequence[Partial], exchange: Exchange, arrange: Arrange
    ) -> Sequence[tf.Tensor]:
        """Each local replica's share of the total, from its share of every subtree's sum."""
        stacks, replicas = [_Stack(*partial) for partial in partials], exchange.backend.size
        subtrees = (self._order.fixed or stacks[0]).subtrees

        def by_receiver(_: int, stack: _Stack) -> tf.Tensor:
            def shares(index: tf.Tensor) -> tf.Tensor:
                flat = arrange(self._item(stack.sums, index))
                return tf.reshape(flat, [replicas, flat.shape[0] // replicas])

            indices = tf.range(tf.raw_ops.TensorListLength(input_handle=stack.sums))
            each = tf.map_fn(shares, indices, fn_output_signature=self.layout.dtype)
            return tf.transpose(each, [1, 0, 2])

        def added(_: int, terms: tf.Tensor, stack: _Stack) -> tf.Tensor:
            def push(index: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                return index + 1, _pushed(sums, terms[index], stack.last_additions[index])

            start = 0, _empty(terms.shape[1], terms.dtype)
            _, sums = tf.while_loop(lambda index, _: index < tf.shape(terms)[0], push, start)
            return _popped(sums, terms.shape[1], terms.dtype)[1]

        dealt = exchange.deal(exchange.each(by_receiver, stacks), subtrees)
        return exchange.each(added, dealt, stacks)

    def _item(self, sums: tf.Tensor, index: tf.Tensor | int) -> tf.Tensor:
        return tf.raw_ops.TensorListGetItem(
            input_handle=sums,
            index=index,
            element_shape=[self.layout.size],
            element_dtype=self.layout.dtype,
        )


def flushed(values: tf.Tensor) -> tf.Tensor:
    """With +0 for -0 and for subnormal numbers, which some engines keep and others don't."""
    smallest = np.finfo(values.dtype.as_numpy_dtype).smallest_normal
    return tf.where(tf.abs(values) < smallest, tf.zeros([], values.dtype), values)


def _empty(size: int, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.EmptyTensorList(
        element_shape=[size], max_num_elements=-1, element_dtype=dtype
    )


def _popped(sums: tf.Tensor, size: int, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.raw_ops.TensorListPopBack(
        input_handle=sums, element_shape=[size], element_dtype=dtype
    )


def _pushed(sums: tf.Tensor, term: tf.Tensor, additions: tf.Tensor) -> tf.Tensor:
    """The stack `sums`, once `term` is pushed and the top two are added so many times."""

    def add(left: tf.Tensor, sums: tf.Tensor, top: tf.Tensor) -> tuple[tf.Tensor, ...]:
        sums, below = _popped(sums, term.shape[0], term.dtype)
        return left - 1, sums, below + top

    _, sums, top = tf.while_loop(lambda left, *_: left > 0, add, (additions, sums, term))
    return tf.raw_ops.TensorListPushBack(input_handle=sums, tensor=top)
