"""Exact mode: micro-batches are added as integers, whose sum has no order."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.step import xla
from neurst_like.step.layout import ALIGNMENT, Layout
from neurst_like.step.reducers.base import BucketSum, Partial, Reading

_BIAS = 1023
_NOT_FINITE = 2047
_MARGIN_BITS = 12
_NAN = np.float64("nan")


class _Total(NamedTuple):
    """What a summed buffer holds. The last two have an entry for each segment."""

    floats: tf.Tensor
    flags: tf.Tensor
    reading: Reading
    rounded_to_zero: tf.Tensor
    not_finite: tf.Tensor


class ExactSum(BucketSum):
    """Adds int64, on a fixed-point scale of its own for each segment.

    A segment's *peak* is the binary exponent of its largest value in any micro-batch. The last
    step's peaks set this step's scales, and the buffer also carries this step's peaks. If one has
    moved by more than `_MARGIN_BITS`, the integers may have overflowed or be too coarse, so the sum
    is thrown away and made again on the new peaks. Peaks don't depend on which replica held which
    micro-batch, so neither does any of this.

    Exponents are biased as in float64: 0 means all zero, and 2047 a NaN or an infinity.
    """

    def __init__(
        self, layout: Layout, replicas: int, most_micro_batches: int, use_xla: bool
    ) -> None:
        super().__init__(layout)
        self._replicas = replicas
        self._count = len(layout.segments)
        # A value under 2 ** (peak + 1), times the count of micro-batches, must stay in 63 bits.
        self._peak_bit = 61 - (most_micro_batches - 1).bit_length() - _MARGIN_BITS
        self._encode = xla.compiled(self._to_integers, True) if use_xla else self._to_integers
        self._unpack = xla.compiled(self._from_integers, True) if use_xla else self._from_integers

    def initial_exponents(self) -> np.ndarray:
        return np.full(self._count, _BIAS, np.int64)

    def nothing(self) -> Partial:
        return tuple(tf.zeros([n], tf.int64) for n in (self.layout.size, self._count, self._count))

    def encode(self, flat: tf.Tensor, exponents: tf.Tensor) -> Partial:
        return self._encode(flat, exponents)

    def add(self, left: Partial, right: Partial) -> Partial:
        return left[0] + right[0], left[1] + right[1], tf.maximum(left[2], right[2])

    def seal(self, partial: Partial, replica: int) -> list[tf.Tensor]:
        # BytePS has no maximum, so each replica's peaks travel in a slot of their own.
        others = (replica, self._replicas - 1 - replica)
        before, after = (tf.zeros([slots * self._count], tf.int64) for slots in others)
        return [partial[0], partial[1], before, partial[2], after]

    def unpack(self, buffer: tf.Tensor, exponents: tf.Tensor) -> _Total:
        return self._unpack(buffer, exponents)

    def read(self, total: _Total) -> Reading:
        return total.reading

    def decode(self, total: _Total) -> tf.Tensor:
        return total.floats

    def flags(self, total: _Total) -> tf.Tensor:
        return total.flags

    def rounded_to_zero(self, total: _Total) -> tf.Tensor:
        return total.rounded_to_zero

    def not_finite(self, total: _Total) -> tf.Tensor:
        return total.not_finite

    def _to_integers(self, flat: tf.Tensor, exponents: tf.Tensor) -> Partial:
        scales = _powers_of_two(self._shifts(exponents))
        integers = tf.cast(tf.math.rint(self._scaled(flat, scales)), tf.int64)
        return integers, *self._measures(flat, tf.cast(0.5 / scales, flat.dtype))

    def _measures(self, flat: tf.Tensor, halves: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each segment: how many values are within `halves` of zero, and its peak."""
        lost, largest, owners = [], [], []
        infinity = tf.constant(np.inf, flat.dtype)
        for rows, owner in self.layout.in_blocks(flat):
            sizes = tf.abs(rows)
            is_lost = (sizes != 0) & (sizes <= tf.gather(halves, np.maximum(owner, 0)[:, None]))
            # Counted in floats at first: a GPU would copy every value to the host to add int32.
            lost.append(tf.reduce_sum(tf.cast(is_lost, tf.float32), 1))
            # A maximum may drop a NaN. An infinity has the same exponent.
            largest.append(tf.reduce_max(tf.where(tf.math.is_nan(sizes), infinity, sizes), 1))
            owners.append(owner)
        segments = np.concatenate(owners), self._count
        counts = tf.math.unsorted_segment_sum(tf.cast(tf.concat(lost, 0), tf.int32), *segments)
        peaks = tf.maximum(tf.math.unsorted_segment_max(tf.concat(largest, 0), *segments), 0)
        bits = tf.bitcast(tf.abs(tf.cast(peaks, tf.float64)), tf.int64)
        return tf.cast(counts, tf.int64), tf.bitwise.right_shift(bits, 52)

    def _from_integers(self, buffer: tf.Tensor, exponents: tf.Tensor) -> _Total:
        lost = self.layout.size
        slots = lost + self._count
        flags = slots + self._replicas * self._count
        peaks = tf.reduce_max(tf.reshape(buffer[slots:flags], [self._replicas, self._count]), 0)
        not_finite = peaks == _NOT_FINITE
        moved = tf.where(not_finite | (peaks == 0), exponents, peaks)
        fits = tf.reduce_all(tf.abs(moved - exponents) <= _MARGIN_BITS)
        at_fault = not_finite & np.array([segment.must_be_finite for segment in self.segments])
        # An integer has no NaN, so a segment that met one becomes NaN as a whole.
        scales = tf.where(not_finite, _NAN, _powers_of_two(-self._shifts(exponents)))
        return _Total(
            floats=tf.cast(self._scaled(buffer[:lost], scales), self.layout.dtype),
            flags=buffer[flags:],
            reading=Reading(~tf.reduce_any(at_fault), fits, moved),
            rounded_to_zero=buffer[lost:slots],
            not_finite=not_finite,
        )

    def _scaled(self, flat: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
        """In float64, each segment times its own scale."""
        rows = tf.cast(tf.reshape(flat, [-1, ALIGNMENT]), tf.float64)
        return tf.reshape(rows * tf.gather(scales, self.layout.row_owners)[:, tf.newaxis], [-1])

    def _shifts(self, exponents: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self._peak_bit + _BIAS - exponents, 1 - _BIAS, _BIAS - 1)


def _powers_of_two(exponents: tf.Tensor) -> tf.Tensor:
    """Built from their bits, so that they are exact."""
    return tf.bitcast((exponents + _BIAS) * (1 << 52), tf.float64)
