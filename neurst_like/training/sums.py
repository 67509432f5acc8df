"""Two ways to add micro-batches up: as floats, or exactly, as integers on a shared grid."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.training.layout import ALIGNMENT, Layout, Segment

Partial = tuple[tf.Tensor, ...]

_BIAS = 1023
_NOT_FINITE = 2047
_MARGIN_BITS = 12


class Reading(NamedTuple):
    """What every replica learns from the reduced buffer, before it updates anything."""

    stop: tf.Tensor
    finite: tf.Tensor
    fits: tf.Tensor
    grid: tf.Tensor


class Summation(abc.ABC):
    """Adds vectors on a replica, then seals them in the buffer that is summed over replicas."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abc.abstractmethod
    def initial_grid(self) -> np.ndarray:
        """The state that is carried from step to step, and in checkpoints."""

    @abc.abstractmethod
    def nothing(self) -> Partial:
        """The sum of no micro-batches."""

    @abc.abstractmethod
    def encode(self, flat: tf.Tensor, grid: tf.Tensor) -> Partial:
        """The sum of one micro-batch."""

    @abc.abstractmethod
    def add(self, left: Partial, right: Partial) -> Partial:
        """The sum of two sums."""

    @abc.abstractmethod
    def seal(self, partial: Partial, replica: int, stop: tf.Tensor) -> tf.Tensor:
        """One replica's buffer. `stop` holds its wishes to stop, as zeros and ones."""

    @abc.abstractmethod
    def read(self, buffer: tf.Tensor, grid: tf.Tensor) -> Reading:
        """Inspects the sum of all the buffers."""

    @abc.abstractmethod
    def decode(self, buffer: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
        """The summed vector, as floats."""

    @abc.abstractmethod
    def rounded_to_zero(self, buffer: tf.Tensor) -> tf.Tensor:
        """For each segment, how many values that were not zero were added as zero."""

    @abc.abstractmethod
    def first_not_finite(self, buffer: np.ndarray) -> Segment | None:
        """The first segment to which some micro-batch gave a NaN or an infinity."""


class FloatSum(Summation):
    def initial_grid(self) -> np.ndarray:
        return np.zeros(0, np.int64)

    def nothing(self) -> Partial:
        return (tf.zeros([self.layout.size], self.layout.dtype),)

    def encode(self, flat: tf.Tensor, grid: tf.Tensor) -> Partial:
        return (flat,)

    def add(self, left: Partial, right: Partial) -> Partial:
        return (left[0] + right[0],)

    def seal(self, partial: Partial, replica: int, stop: tf.Tensor) -> tf.Tensor:
        return tf.concat([partial[0], tf.cast(stop, self.layout.dtype)], 0)

    def read(self, buffer: tf.Tensor, grid: tf.Tensor) -> Reading:
        finite = tf.reduce_all(tf.math.is_finite(buffer))
        return Reading(buffer[self.layout.size :] > 0, finite, tf.constant(True), grid)

    def decode(self, buffer: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
        return buffer

    def rounded_to_zero(self, buffer: tf.Tensor) -> tf.Tensor:
        return tf.zeros([len(self.layout.segments)], tf.int64)

    def first_not_finite(self, buffer: np.ndarray) -> Segment | None:
        return self.layout.first_not_finite(buffer)


class ExactSum(Summation):
    """Adds int64, whose sum has no order, on a grid of its own for each segment.

    A segment's grid is the binary exponent of its largest value in any micro-batch of the last
    step: its *peak*. The buffer also carries this step's peaks. If one has moved by more than
    `_MARGIN_BITS`, the integers may have overflowed or be too coarse, so the sum is thrown away
    and the step is taken again on the new peaks. Peaks don't depend on which replica held which
    micro-batch, so neither does any of this.

    Exponents are biased as in float64: 0 means all zero, and 2047 a NaN or an infinity.
    """

    def __init__(self, layout: Layout, replicas: int, most_micro_batches: int) -> None:
        super().__init__(layout)
        self._replicas = replicas
        self._count = len(layout.segments)
        # A value under 2 ** (peak + 1), times the count of micro-batches, must stay in 63 bits.
        self._peak_bit = 61 - (most_micro_batches - 1).bit_length() - _MARGIN_BITS

    def initial_grid(self) -> np.ndarray:
        return np.full(self._count, _BIAS, np.int64)

    def nothing(self) -> Partial:
        return tuple(tf.zeros([n], tf.int64) for n in (self.layout.size, self._count, self._count))

    def encode(self, flat: tf.Tensor, grid: tf.Tensor) -> Partial:
        rows = tf.reshape(flat, [-1, ALIGNMENT])
        owners = self.layout.row_owners
        scaled = tf.cast(rows, tf.float64) * self._per_row(self._shifts(grid), owners)
        integers = tf.cast(tf.math.rint(scaled), tf.int64)
        lost = tf.cast((rows != 0) & (tf.abs(scaled) <= 0.5), tf.int32)
        lost = tf.math.unsorted_segment_sum(tf.reduce_sum(lost, 1), owners, self._count)
        return tf.reshape(integers, [-1]), tf.cast(lost, tf.int64), self._peaks(rows, owners)

    def add(self, left: Partial, right: Partial) -> Partial:
        return left[0] + right[0], left[1] + right[1], tf.maximum(left[2], right[2])

    def seal(self, partial: Partial, replica: int, stop: tf.Tensor) -> tf.Tensor:
        # BytePS has no maximum, so each replica's peaks travel in a slot of their own.
        slot = [replica * self._count, (self._replicas - 1 - replica) * self._count]
        return tf.concat([partial[0], partial[1], tf.pad(partial[2], [slot]), stop], 0)

    def read(self, buffer: tf.Tensor, grid: tf.Tensor) -> Reading:
        _, _, slots, stop = self._fields(buffer)
        peaks = tf.reduce_max(tf.reshape(slots, [self._replicas, self._count]), 0)
        moved = tf.where(peaks == 0, grid, peaks)
        fits = tf.reduce_all(tf.abs(moved - grid) <= _MARGIN_BITS)
        return Reading(stop > 0, tf.reduce_all(peaks < _NOT_FINITE), fits, moved)

    def decode(self, buffer: tf.Tensor, grid: tf.Tensor) -> tf.Tensor:
        rows = tf.cast(tf.reshape(self._fields(buffer)[0], [-1, ALIGNMENT]), tf.float64)
        rows *= self._per_row(-self._shifts(grid), self.layout.row_owners)
        return tf.reshape(tf.cast(rows, self.layout.dtype), [-1])

    def rounded_to_zero(self, buffer: tf.Tensor) -> tf.Tensor:
        return self._fields(buffer)[1]

    def first_not_finite(self, buffer: np.ndarray) -> Segment | None:
        bad = (self._fields(buffer)[2].reshape(self._replicas, -1) == _NOT_FINITE).any(axis=0)
        return self.layout.segments[int(bad.argmax())] if bad.any() else None

    def _fields(self, buffer: tf.Tensor | np.ndarray) -> Sequence[tf.Tensor]:
        """The integers, the counts of values rounded to zero, the peaks and the stop flags."""
        lost = self.layout.size
        peaks = lost + self._count
        stop = peaks + self._replicas * self._count
        return buffer[:lost], buffer[lost:peaks], buffer[peaks:stop], buffer[stop:]

    def _shifts(self, grid: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self._peak_bit + _BIAS - grid, 1 - _BIAS, _BIAS - 1)

    def _per_row(self, exponents: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        """Two to the power of each row's exponent, built from its bits so that it is exact."""
        powers = tf.bitcast((exponents + _BIAS) * (1 << 52), tf.float64)
        return tf.gather(powers, owners)[:, tf.newaxis]

    def _peaks(self, rows: tf.Tensor, owners: tf.Tensor) -> tf.Tensor:
        # Compared as integers, magnitudes keep their order, and NaN is above all and not dropped.
        bits = tf.int64 if rows.dtype == tf.float64 else tf.int32
        magnitudes = tf.bitwise.bitwise_and(tf.bitcast(rows, bits), bits.max)
        largest = tf.math.unsorted_segment_max(tf.reduce_max(magnitudes, 1), owners, self._count)
        wide = tf.cast(tf.bitcast(tf.maximum(largest, 0), rows.dtype), tf.float64)
        return tf.bitwise.right_shift(tf.bitcast(tf.abs(wide), tf.int64), 52)
