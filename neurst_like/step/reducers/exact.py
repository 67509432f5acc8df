"""Exact mode: micro-batches are added as integers, whose sum has no order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.step.core.layout import ALIGNMENT, Layout
from neurst_like.step.core.reducer import AdaptiveReducer, BucketSum, Exchange, Partial
from neurst_like.step.graphs import xla
from neurst_like.step.hooks import per_device

_BIAS = 1023
_NOT_FINITE = 2047
_MARGIN_BITS = 12
_NOTABLE_SHARE = 0.01
_NAN = np.float64("nan")


class _Total(NamedTuple):
    """What a summed buffer holds. The last two have an entry for each segment."""

    floats: tf.Tensor
    flags: tf.Tensor
    is_finite: tf.Tensor
    fits: tf.Tensor
    next_exponents: tf.Tensor
    rounded_to_zero: tf.Tensor


class ExactSum(BucketSum, AdaptiveReducer):
    """Adds int64, on a fixed-point scale of its own for each segment.

    A segment's *peak* is the binary exponent of its largest value in any micro-batch. The last
    step's peaks set this step's scales, and the buffer also carries this step's peaks. If one has
    moved by more than `_MARGIN_BITS`, the integers may have overflowed or be too coarse, so the sum
    is thrown away and made again on the new peaks. Peaks don't depend on which replica held which
    micro-batch, so neither does any of this.

    Exponents are biased as in float64: 0 means all zero, and 2047 a NaN or an infinity.

    Attributes:
        exponents: Each segment's peak at the last step.
        rounded_to_zero: For each segment, how many values were too small for its scale.
    """

    def __init__(
        self, layout: Layout, backend: Backend, most_micro_batches: int, use_xla: bool
    ) -> None:
        super().__init__(layout)
        self._replicas = backend.size
        self._count = len(layout.segments)
        # A value under 2 ** (peak + 1), times the count of micro-batches, must stay in 63 bits.
        self._peak_bit = 61 - (most_micro_batches - 1).bit_length() - _MARGIN_BITS
        self._encode = xla.compiled(self._to_integers, True) if use_xla else self._to_integers
        self._unpack = xla.compiled(self._from_integers, True) if use_xla else self._from_integers
        (self.exponents,) = per_device(backend.devices[:1], np.full(self._count, _BIAS, np.int64))
        (self.rounded_to_zero,) = per_device(backend.devices[:1], np.zeros(self._count, np.int64))

    def zero(self) -> Partial:
        return tuple(tf.zeros([n], tf.int64) for n in (self.layout.size, self._count, self._count))

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        """A sum is the integers, the counts of values that became zero, and the peaks."""
        integers, lost, peaks = self._encode(parts[0], self.exponents.value())
        if partial is None:
            return integers, lost, peaks
        return partial[0] + integers, partial[1] + lost, tf.maximum(partial[2], peaks)

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[_Total]:
        def buffer(local: int, partial: Partial) -> tf.Tensor:
            # BytePS has no maximum, so each replica's peaks travel in a slot of their own.
            replica = exchange.backend.local_replicas[local]
            others = (replica, self._replicas - 1 - replica)
            before, after = (tf.zeros([slots * self._count], tf.int64) for slots in others)
            last = [] if flags is None else [tf.cast(flags, tf.int64)]
            return tf.concat([partial[0], partial[1], before, partial[2], after, *last], 0)

        sums, exponents = exchange.sum(exchange.each(buffer, partials)), self.exponents.value()
        return exchange.each(lambda _, total: self._unpack(total, exponents), sums)

    def is_finite(self, total: _Total) -> tf.Tensor:
        return total.is_finite

    def decode(self, total: _Total) -> tf.Tensor:
        return total.floats

    def flags(self, total: _Total) -> tf.Tensor:
        return total.flags

    def fits(self, total: _Total) -> tf.Tensor:
        return total.fits

    def adapt(self, total: _Total, wanted: tf.Tensor | bool) -> None:
        exponents = tf.where(wanted, total.next_exponents, self.exponents)
        self.exponents.assign(exponents, read_value=False)

    def commit(self, local: int, total: _Total) -> None:
        if local == 0:
            self.exponents.assign(total.next_exponents, read_value=False)
            self.rounded_to_zero.assign_add(total.rounded_to_zero, read_value=False)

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
            is_finite=~tf.reduce_any(at_fault),
            fits=fits,
            next_exponents=moved,
            rounded_to_zero=buffer[lost:slots],
        )

    def _scaled(self, flat: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
        """In float64, each segment times its own scale."""
        rows = tf.cast(tf.reshape(flat, [-1, ALIGNMENT]), tf.float64)
        return tf.reshape(rows * tf.gather(scales, self.layout.row_owners)[:, tf.newaxis], [-1])

    def _shifts(self, exponents: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(self._peak_bit + _BIAS - exponents, 1 - _BIAS, _BIAS - 1)


class Scales:
    """The state of all of a step's `sums`, end to end, as checkpoints hold it. Else it is empty."""

    def __init__(self, sums: Sequence[ExactSum]) -> None:
        self._sums = sums
        self._segments = [segment for each in sums for segment in each.segments]

    def exponents(self) -> tf.Tensor:
        return tf.concat([tf.zeros([0], tf.int64), *(each.exponents for each in self._sums)], 0)

    def restore(self, exponents: np.ndarray) -> None:
        """Does nothing if exact mode has been switched since they were saved."""
        for each in self._sums if len(exponents) == len(self._segments) else ():
            own, exponents = np.split(exponents, [len(each.segments)])
            each.exponents.assign(own)

    def rounded_to_zero(self) -> np.ndarray:
        counts = [each.rounded_to_zero.numpy() for each in self._sums]
        return np.concatenate([np.zeros(0, np.int64), *counts])

    def reset_counts(self) -> None:
        for each in self._sums:
            each.rounded_to_zero.assign(np.zeros(len(each.segments), np.int64))

    def warning(self, micro_batches: int) -> str | None:
        """What to tell the user, if that many micro-batches have lost much of some tensor."""
        added = np.array([segment.size for segment in self._segments]) * micro_batches
        shares = self.rounded_to_zero() / np.maximum(added, 1)
        if shares.max(initial=0) <= _NOTABLE_SHARE:
            return None
        return (
            f"Exact mode added {shares.max():.0%} of the values in "
            f"{self._segments[int(shares.argmax())].label} as zero: they are over ten orders of "
            "magnitude below that tensor's largest. If they matter, rescale inputs."
        )


def _powers_of_two(exponents: tf.Tensor) -> tf.Tensor:
    """Built from their bits, so that they are exact."""
    return tf.bitcast((exponents + _BIAS) * (1 << 52), tf.float64)
