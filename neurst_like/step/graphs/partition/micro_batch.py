"""Gives any tensor in the form that an op needs: whole, as rows, or as a part of a sum."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.step.graphs.partition import lengths, shapes
from neurst_like.step.graphs.partition.lengths import Length, tensor_of, times
from neurst_like.step.graphs.partition.origins import Follows, Origin, Origins
from neurst_like.step.graphs.partition.values import (
    Dims,
    Fold,
    Own,
    Rows,
    Unsplittable,
    Value,
    dims_of,
    entries_of,
)

_SUMMED_AS_FLOATS = (tf.int32,)


class Meeting(NamedTuple):
    """A point at which all micro-batches have to combine a tensor.

    Attributes:
        local: What each gives.
        merged: A placeholder for the result.
        is_sum: Whether that is their sum. If not, they are joined in order along the first axis.
        cause: The op of the whole batch's graph that needed it, if one did.
        gathers_rows: Whether the examples' own values travel, and not a reduction of them.
    """

    local: tf.Tensor
    merged: tf.Tensor
    is_sum: bool
    cause: tf.Operation | None
    gathers_rows: bool = False


class MicroBatch:
    """A micro-batch's place in its batch, in the graph that is being built for it.

    Args:
        size: Its number of examples.
        start: The number of examples before it.
        total: The number in the batch.
        is_whole: Whether it is the batch's only micro-batch.

    Attributes:
        meetings: Those so far. Some may turn out not to be needed.
        current: The op that is being partitioned.
    """

    def __init__(
        self, size: Length, start: tf.Tensor, total: Length, is_whole: bool, origins: Origins
    ) -> None:
        self.size, self.total, self.is_whole, self.origins = size, total, is_whole, origins
        self._start = start
        self._graph = tf.compat.v1.get_default_graph()
        self.meetings: list[Meeting] = []
        self.current: tf.Operation | None = None

    def of_whole(self, tensor: tf.Tensor, dims: Sequence[Length | None] | None = None) -> Value:
        """The value of a tensor that is not split."""
        if tensor.dtype == tf.variant:
            return Value(tensor.dtype, None, whole=tensor)
        value = Value(tensor.dtype, dims_of(tensor, dims), whole=tensor)
        is_small = tensor.shape.is_fully_defined() and shapes.holds_lengths(tensor)
        if is_small and tensor.dtype != tf.bool and not self.is_whole:
            value.entries = entries_of(lambda: tensor, np.full(tensor.shape.as_list(), None))
        return value

    def of_rows(self, tensor: tf.Tensor, rows: Rows, known: Sequence[Length | None]) -> Value:
        """The value of which `tensor` is the micro-batch's rows. `known` is the whole's shape."""
        dims = dims_of(tensor, known) or ()
        return Value(tensor.dtype, dims, rows, with_dims(tensor, self.local_shape(dims, rows)))

    def whole(self, value: Value) -> tf.Tensor:
        """All of the tensor. It may take a meeting."""
        waiting = [value]
        while waiting:
            last = waiting[-1]
            maker = last.maker if last.is_remade or last.is_list else None
            if last.whole is not None:
                waiting.pop()
            elif maker and (missing := [each for each in maker.inputs if each.whole is None]):
                waiting += missing
            elif maker:
                with last.graph.as_default():
                    made = private.copy_op(maker.op, [each.whole for each in maker.inputs])
                for output, tensor in zip(maker.outputs, made.outputs, strict=True):
                    output.whole = tensor if output.whole is None else output.whole
            else:
                with last.graph.as_default():
                    last.whole = self._merged(last)
        return value.whole

    def rows(self, value: Value, rows: Rows, length: Length, depth: int = 0) -> tf.Tensor:
        """The micro-batch's entries along an axis of `length`, or a tensor that broadcasts there.

        `depth` is the number of meetings that the op which asks waits for anyway.
        """
        if value.is_blank:
            return self.whole(value)
        is_cached = value.is_cached and self.origins.of(value.whole).depth <= depth
        if value.split == rows and not is_cached:
            return value.local
        if value.is_list:
            raise Unsplittable
        whole = self.whole(value)
        if value.shape[rows.axis] == 1:
            return whole
        if value.shape[rows.axis] != length:  # It fails as the op would, unless that is 1 or equal.
            wanted = [length if axis == rows.axis else n for axis, n in enumerate(value.shape)]
            whole = tf.broadcast_to(whole, tensor_of(wanted))
        return tf.gather(whole, self.indices(rows.outer, length), axis=rows.axis)

    def part(self, value: Value) -> tf.Tensor:
        """What the micro-batch adds to a sum that is to be the tensor."""
        if value.split is Fold.SUM:
            return value.local
        return self.share_of(self.whole(value))

    def settled(self, value: Value) -> tf.Tensor:
        """The whole tensor, in a form that can be computed with no micro-batch at hand."""
        whole = self.whole(value)
        if not self.origins.of(whole).is_local:
            return whole
        if whole.dtype.is_floating and whole.shape.is_fully_defined():
            return self.meet(self.share_of(whole), is_sum=True)
        return self.meet(whole[tf.newaxis], is_sum=False)[0]  # The first micro-batch's.

    def share_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """`tensor` times the micro-batch's share of the examples."""
        if self.is_whole:
            return tensor
        size, total = (tf.cast(tensor_of(n), tf.float64) for n in (self.size, self.total))
        if tensor.shape.rank == 0:  # In this order, a count of examples or tokens stays exact.
            return tf.cast(tf.cast(tensor, tf.float64) * size / total, tensor.dtype)
        return tensor * tf.cast(size / total, tensor.dtype)

    def per_example(self, length: Length, outer: Length = 1) -> Length:
        """How many entries each example has along an axis, in each of `outer` blocks."""
        if (inner := lengths.quotient(length, times(outer, self.total))) is None:
            raise Unsplittable
        return inner

    def local_length(self, length: Length) -> Length:
        """The micro-batch's part of a multiple of the batch's size."""
        return times(self.per_example(length), self.size)

    def local_shape(self, dims: Dims, split: object) -> list[Length]:
        axis = split.axis if isinstance(split, Rows) else None
        return [self.local_length(n) if index == axis else n for index, n in enumerate(dims)]

    def indices(self, outer: Length, length: Length) -> tf.Tensor:
        """The micro-batch's places along an axis of `length`."""
        inner = self.per_example(length, outer)
        first = self._start if inner == 1 else self._start * tensor_of(inner)
        own = tf.range(tensor_of(times(self.size, inner))) + first
        if outer == 1:
            return own
        blocks = tf.range(tensor_of(outer)) * tensor_of(times(self.total, inner))
        return tf.reshape(blocks[:, tf.newaxis] + own, [-1])

    def meet(self, local: tf.Tensor, is_sum: bool) -> tf.Tensor:
        if local.graph is not self._graph or local.shape.rank is None:
            raise Unsplittable  # In a loop or a branch, micro-batches can't wait for each other.
        shape = local.shape if is_sum else [None, *local.shape[1:]]
        merged = tf.compat.v1.placeholder(local.dtype, shape, "merged")
        origin, selects = self.origins.of(local), local.dtype.is_floating and not is_sum
        self.origins.set(
            merged, Origin(Follows.BATCH, origin.depth + 1, origin.level, origin.level, selects)
        )
        self.meetings.append(Meeting(local, merged, is_sum, self.current))
        return merged

    def _merged(self, value: Value) -> tf.Tensor:
        split, local = value.split, value.local
        if value.entries is not None:
            return tensor_of(value.entries, value.dtype)
        if isinstance(split, Rows) and not value.is_list:
            whole = with_dims(self._gathered(value, split), value.shape)
            self.meetings[-1] = self.meetings[-1]._replace(gathers_rows=True)
            return whole
        if split is Fold.SUM and (local.dtype.is_floating or local.dtype in _SUMMED_AS_FLOATS):
            return self.meet(local, is_sum=True)
        if isinstance(split, Fold):
            each = self.meet(local[tf.newaxis], is_sum=False)
            return getattr(tf, f"reduce_{split.value}")(each, 0)
        assert isinstance(split, Own | Rows)
        raise Unsplittable

    def _gathered(self, value: Value, rows: Rows) -> tf.Tensor:
        """Examples travel along the first axis, so that any other length is compared on arrival."""
        inner = self.per_example(value.shape[rows.axis], rows.outer)
        if rows == Rows(0) and inner == 1:
            return self.meet(value.local, is_sum=False)
        before, after = value.shape[: rows.axis], value.shape[rows.axis + 1 :]
        blocks = [times(*before, rows.outer), self.size, times(inner, *after)]
        local = with_dims(tf.reshape(value.local, tensor_of(blocks)), blocks)
        merged = tf.transpose(self.meet(tf.transpose(local, [1, 0, 2]), is_sum=False), [1, 0, 2])
        if lengths.are_numbers([*before, *after]):  # Then no micro-batch is needed for the shape.
            return tf.reshape(merged, [*before, -1, *after])
        return tf.reshape(merged, tensor_of(list(value.shape)))


def with_dims(tensor: tf.Tensor, dims: Sequence[Length]) -> tf.Tensor:
    """`tensor`, whose static shape is told the lengths that are numbers."""
    if tensor.dtype != tf.variant and not tensor.shape.is_fully_defined():
        with contextlib.suppress(ValueError):  # The op will say what doesn't fit, when it runs.
            tensor.set_shape([length if isinstance(length, int) else None for length in dims])
    return tensor
