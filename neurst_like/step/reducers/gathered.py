"""The reducers for what no flat sum can carry: tensors that are joined, and those that stay."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.parameters import stand_in
from neurst_like.step.core.phase import Values
from neurst_like.step.core.reducer import Exchange, Partial, Reducer, Total

_UNEVEN = "The examples of a batch meet in the model or its loss, but differ in length."


@contextlib.contextmanager
def refusing_uneven_lengths() -> Iterator[None]:
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if _UNEVEN not in error.message:
            raise
        raise ConfigError(
            f"{_UNEVEN} Pad all examples to one length, or reduce over the tokens first. With "
            "micro_batch_tokens, set length_buckets = 1."
        ) from None


class Gathered(Reducer):
    """Gives every replica all micro-batches' tensors of one segment, in their order.

    The segment may be a sum, whose shape varies or whose order matters. Tensors travel flat, with
    their shapes beside them.

    Args:
        in_order: Whether a sum's terms are added only once all are there, as exact mode needs.
    """

    takes_rows = True
    suits_xla = False

    def __init__(self, segment: Segment, in_order: bool) -> None:
        self.segments = (segment,)
        self._dtype, self._is_sum = segment.dtype, segment.merge is Merge.SUM
        self._shape = segment.shape if self._is_sum else segment.shape[1:]  # Of one term or row.
        self._adds_early = self._is_sum and not in_order
        with tf.device("CPU:0"):
            self._zero = tf.Variable(0, dtype=tf.int64, trainable=False)

    def pack(self, values: Values) -> list[Any]:
        tensor = values[self.segments[0]]
        shape = tf.shape(tensor[tf.newaxis] if self._is_sum else tensor, tf.int64)
        return [(tf.reshape(tensor, [-1]), shape[tf.newaxis])]

    def zero(self) -> Partial:
        # Not a constant 0: the graph optimiser has taken that for the length after the loop, too.
        length = self._zero.read_value()
        return tf.zeros([length], self._dtype), tf.zeros([length, 1 + len(self._shape)], tf.int64)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        flat, shapes = parts[0]
        if partial is None:
            return flat, shapes
        shapes = tf.concat([partial[1], shapes], 0)
        if not self._adds_early:
            return tf.concat([partial[0], flat], 0), shapes
        so_far = tf.concat([partial[0], tf.zeros_like(flat)], 0)[: tf.size(flat)]
        return so_far + flat, shapes

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        own, shapes = zip(*partials, strict=True)
        if self._dtype == tf.string and exchange.backend.topology.processes > 1:
            flats = _gathered_texts(own, exchange)
        else:
            flats = exchange.gather(own)
        if None in self._shape or 0 in self._shape:
            return exchange.each(self._shaped, flats, exchange.gather(shapes))
        return exchange.each(lambda _, flat: self._folded(flat, [-1, *self._shape]), flats)

    def is_finite(self, total: Total) -> tf.Tensor:
        if not (self.segments[0].must_be_finite and self._dtype.is_floating):
            return tf.constant(True)
        return tf.reduce_all(tf.math.is_finite(total))

    def values(self, total: Total) -> list[tf.Tensor]:
        return [total]

    def _shaped(self, _: int, flat: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
        row = tf.reduce_max(
            tf.concat([shapes[:, 1:], tf.zeros([1, len(self._shape)], tf.int64)], 0), 0
        )
        count = tf.reduce_sum(shapes[:, 0])
        if self._adds_early:  # There is one term for each replica that had a micro-batch.
            count = tf.size(flat, tf.int64) // tf.maximum(tf.reduce_prod(row), 1)
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.reduce_all(shapes[:, 1:] == row), [_UNEVEN])]
        ):
            return self._folded(flat, tf.concat([[count], row], 0))

    def _folded(self, flat: tf.Tensor, shape: Any) -> tf.Tensor:
        rows = tf.reshape(flat, shape)
        return tf.reduce_sum(rows, 0) if self._is_sum else rows


class Kept(Reducer):
    """Hands the activations of a replica's only micro-batch to its next pass."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments

    def pack(self, values: Values) -> list[Any]:
        return [tuple(values[segment] for segment in self.segments)]

    def zero(self) -> Partial:
        return tuple(stand_in(tf.TensorSpec(s.shape, s.dtype)) for s in self.segments)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        return parts[0]

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        return partials

    def is_finite(self, total: Total) -> tf.Tensor:
        return tf.constant(True)

    def values(self, total: Total) -> list[tf.Tensor]:
        return list(total)


def _gathered_texts(texts: Sequence[tf.Tensor], exchange: Exchange) -> Sequence[tf.Tensor]:
    """Engines carry only numbers, so the texts go as their bytes and their lengths."""
    (own,) = texts
    (lengths,) = exchange.gather([tf.strings.length(own)])
    (data,) = exchange.gather([tf.io.decode_raw(tf.strings.reduce_join(own), tf.uint8)])
    letters = np.array([bytes([number]) for number in range(256)], object)
    joined = tf.strings.reduce_join(tf.gather(letters, tf.cast(data, tf.int32)))
    return [tf.strings.substr(joined, tf.cumsum(lengths, exclusive=True), lengths)]
