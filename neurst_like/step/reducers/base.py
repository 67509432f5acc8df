"""How a part of the gradient is added up: over a replica's micro-batches, then over replicas."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.step.hooks import StepHook
from neurst_like.step.layout import ALIGNMENT, Layout, Segment

Partial = tuple[tf.Tensor, ...]
"""A reducer's sum over some of one replica's micro-batches."""
Total = Any
"""Its sum over the whole job."""


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The collectives that a reducer may use. Lists have an entry for each local replica.

    Attributes:
        local_weight: Gives the loss's weight over one local replica's own micro-batches.
    """

    backend: Backend
    local_weight: Callable[[int], tf.Tensor]

    def each(self, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        """Calls `function(local replica, its arguments)` on each replica's device."""
        results = []
        for local, device in enumerate(self.backend.devices):
            with tf.device(device):
                results.append(function(local, *(argument[local] for argument in arguments)))
        return results

    def sum(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return vectors if self.backend.size == 1 else self.backend.sum_each(vectors)

    def gather(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return tensors if self.backend.size == 1 else self.backend.gather_each(tensors)


class Reading(NamedTuple):
    """What every replica learns from a total, before it updates anything.

    Attributes:
        finite: Whether all that must be finite is.
        fits, exponents: In exact mode, whether the scales suited the values, and the next ones.
    """

    finite: tf.Tensor
    fits: tf.Tensor | None = None
    exponents: tf.Tensor | None = None


class Reducer(StepHook, abc.ABC):
    """Adds up one bucket, or one table's rows.

    The step calls `encode` on each micro-batch's part and `add`s the results, on each replica. It
    then calls `reduce` once, `read`s the total, and if all is well takes its `values`. Only exact
    mode needs `unpack`, and the argument `exponents`.

    Attributes:
        segments: The tensors that it carries.
        is_mean: Whether its values have been divided by the loss's weight already.
    """

    segments: Sequence[Segment]
    is_mean = False

    def initial_exponents(self) -> np.ndarray:
        """Exact mode's scale for each segment, which goes from step to step."""
        return np.zeros(0, np.int64)

    @abc.abstractmethod
    def nothing(self) -> Partial:
        """The sum of no micro-batches."""

    def shapes(self) -> tuple[tf.TensorShape, ...]:
        """What the shapes of all sums have in common."""
        return tuple(part.shape for part in self.nothing())

    @abc.abstractmethod
    def encode(self, part: Any, exponents: tf.Tensor) -> Partial:
        """The sum of one micro-batch."""

    @abc.abstractmethod
    def add(self, left: Partial, right: Partial) -> Partial:
        """The sum of two sums."""

    @abc.abstractmethod
    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        """Gives each local replica the total over the whole job."""

    def unpack(self, total: Total, exponents: tf.Tensor) -> Total:
        """What `reduce` gave, in the form that the methods below take."""
        return total

    def completed(
        self, totals: Sequence[Total], weight: Callable[[int], tf.Tensor]
    ) -> Sequence[Total]:
        """The totals, after any work that needs the loss's `weight`, which a local replica has."""
        return totals

    @abc.abstractmethod
    def read(self, total: Total) -> Reading:
        """Inspects a total."""

    def fixed(self, total: Total) -> Total:
        """A total in the form that `values` takes, whose shapes are the same at every step."""
        return total

    @abc.abstractmethod
    def values(self, total: Total) -> list[tf.Tensor]:
        """The summed tensor of each segment."""

    def commit(self, replica: int, total: Total) -> None:
        """Updates one local replica's own state, now that the step is being applied."""

    def applied(self, totals: Sequence[Total]) -> None:
        """Makes any update of its own, after the phase's. It takes each local replica's total."""

    def rounded_to_zero(self, total: Total) -> tf.Tensor:
        """For each scaled segment, how many values that were not zero were added as zero."""
        return tf.zeros([0], tf.int64)

    @abc.abstractmethod
    def not_finite(self, total: Total) -> tf.Tensor:
        """For each segment, whether some micro-batch gave it a NaN or an infinity."""


class BucketSum(Reducer):
    """A flat buffer, which one collective sums. Any flags follow the values."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.segments = layout.segments

    @abc.abstractmethod
    def seal(self, partial: Partial, replica: int) -> list[tf.Tensor]:
        """The pieces of one replica's buffer."""

    @abc.abstractmethod
    def decode(self, total: Total) -> tf.Tensor:
        """The summed vector, as floats."""

    def flags(self, total: Total) -> tf.Tensor:
        """The sum of the flags that `reduce` was given."""
        return total[self.layout.size :]

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        def buffer(local: int, partial: Partial) -> tf.Tensor:
            pieces = self.seal(partial, exchange.backend.local_replicas[local])
            if flags is not None:
                pieces.append(tf.cast(flags, pieces[0].dtype))
            return tf.concat(pieces, 0) if len(pieces) > 1 else pieces[0]

        return exchange.sum(exchange.each(buffer, partials))

    def values(self, total: Total) -> list[tf.Tensor]:
        return self.layout.split(self.decode(total))


class FloatSum(BucketSum):
    """The plain all-reduce, and the base of the lossy ones, which override `reduce`."""

    def nothing(self) -> Partial:
        return (tf.zeros([self.layout.size], self.layout.dtype),)

    def encode(self, part: tf.Tensor, exponents: tf.Tensor) -> Partial:
        return (part,)

    def add(self, left: Partial, right: Partial) -> Partial:
        return (left[0] + right[0],)

    def seal(self, partial: Partial, replica: int) -> list[tf.Tensor]:
        return [partial[0]]

    def read(self, total: Total) -> Reading:
        edges = [0]  # Of the stretches that must be finite, which are as few as may be.
        for segment, end in zip(self.segments, self.layout.starts[1:], strict=True):
            if segment.must_be_finite != bool(len(edges) % 2):
                edges.append(end - segment.rows * ALIGNMENT)
        if edges == [0]:
            return Reading(all_finite(total))
        edges.append(self.layout.size)
        sums = [tf.reduce_sum(total[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=False)]
        return Reading(all_finite(sums))

    def decode(self, total: Total) -> tf.Tensor:
        return total

    def not_finite(self, total: Total) -> tf.Tensor:
        return ~tf.math.is_finite(self.sum_of_each(self.decode(total)))

    def sum_of_each(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.reduce_sum(piece) for piece in self.layout.pieces(flat)])


class GatheredRows(Reducer):
    """Joins the micro-batches' rows, and gives every replica all of them, in order."""

    def __init__(self, width: int, dtype: tf.DType) -> None:
        self._row = tf.TensorSpec([width], dtype)

    def nothing(self) -> Partial:
        return (tf.zeros([0, *self._row.shape], self._row.dtype),)

    def shapes(self) -> tuple[tf.TensorShape, ...]:
        return (tf.TensorShape([None, *self._row.shape]),)

    def add(self, left: Partial, right: Partial) -> Partial:
        return (tf.concat([left[0], right[0]], 0),)

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        return [(rows,) for rows in exchange.gather([partial[0] for partial in partials])]


def all_finite(tensor: tf.Tensor) -> tf.Tensor:
    """One pass and no buffer: a sum is finite only if all its terms are."""
    return tf.math.is_finite(tf.reduce_sum(tensor))
