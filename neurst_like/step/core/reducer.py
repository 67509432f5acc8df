"""The interface of a reducer: how some values are added up, over micro-batches and replicas."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.collectives import ops
from neurst_like.collectives.transport import from_bytes, to_bytes
from neurst_like.step.core.layout import Layout, Segment
from neurst_like.step.core.order import Schedule
from neurst_like.step.core.phase import Values
from neurst_like.step.core.replicas import on_each
from neurst_like.step.hooks import StepHook

Partial = tuple[tf.Tensor, ...]
"""A reducer's sum over some of one replica's micro-batches."""
Total = Any
"""Its sum over the whole job."""


@dataclasses.dataclass(frozen=True)
class Exchange:
    """The collectives that a reducer may use. Lists have an entry for each local replica.

    Attributes:
        local_weight: Gives the loss's weight over one local replica's own micro-batches.
        merged: For a reducer that `follows_loss`: takes a local replica, a segment and its sum,
            and divides that as the segment's `merge` says.
    """

    backend: Backend
    local_weight: Callable[[int], tf.Tensor] = NotImplemented
    merged: Callable[[int, Segment, tf.Tensor], tf.Tensor] = NotImplemented

    def each(self, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
        """Calls `function(local replica, its arguments)` on each replica's device."""
        return on_each(self.backend, function, *arguments)

    def sum(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return vectors if self.backend.size == 1 else self.backend.sum_each(vectors)

    def gather(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        return tensors if self.backend.size == 1 else self.backend.gather_each(tensors)

    def stack(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Gives each a matrix of all replicas' vectors, which have one static length."""
        if self.backend.topology.processes == 1:
            return self.each(lambda _: tf.stack(vectors))
        size = self.backend.size
        rows = ops.all_gather(self.backend.transport, vectors[0][None], tf.ones([size], tf.int64))
        return [tf.ensure_shape(rows, [size, None])]

    def reduce_scatter(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Gives each its share of the sum of vectors whose length the replicas divide."""
        size = self.backend.size
        if self.backend.topology.processes > 1:
            share = self.backend.transport.reduce_scatter(vectors[0])
            return [tf.ensure_shape(share, [vectors[0].shape[0] // size])]
        dealt = self.each(lambda _, vector: tf.split(vector, size), vectors)
        return self.each(lambda local: tf.add_n([shares[local] for shares in dealt]))

    def deal(self, tensors: Sequence[tf.Tensor], counts: tf.Tensor) -> Sequence[tf.Tensor]:
        """An all-to-all: replica `r` has `counts[r]` rows for each, as [replicas, rows, width].

        Gives each the rows that were for it, in order of their senders.
        """
        if self.backend.topology.processes == 1:
            return self.each(lambda local: tf.concat([tensor[local] for tensor in tensors], 0))
        (own,), size = tensors, self.backend.size
        lengths = tf.cast(counts, tf.int64)[:, None] * ([own.shape[2] * own.dtype.size] * size)
        data = self.backend.transport.all_to_all(to_bytes(own), lengths)
        return [tf.reshape(from_bytes(data, own.dtype), [-1, own.shape[2]])]


class Reducer(StepHook, abc.ABC):
    """Adds up some segments. The step calls the methods in the order in which they stand here.

    Any state is the reducer's own, and goes into checkpoints through `state` and `restore`.

    Attributes:
        segments: The tensors that it carries.
        takes_rows: Whether it joins rows, so that its sums grow. It gets sparse gradients as such.
        is_merged: Whether its values have been divided by the loss's weight already.
        follows_loss: Whether it must come after the bucket that has the loss's weight.
        suits_xla: False if an update would see shapes that change from step to step.
    """

    segments: Sequence[Segment]
    takes_rows = False
    is_merged = False
    follows_loss = False
    suits_xla = True

    @abc.abstractmethod
    def pack(self, values: Values) -> list[Any]:
        """In a micro-batch's compiled function: parts, each of which may leave once it is made."""

    def begin(self, replica: int, schedule: Schedule | None) -> Partial | None:
        """What a replica's first micro-batch is added to, if the sum must know the step's order."""
        return None

    @abc.abstractmethod
    def zero(self) -> Partial:
        """The sum of no micro-batches."""

    @abc.abstractmethod
    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        """`partial`, if there is one, with one more micro-batch."""

    @abc.abstractmethod
    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Total]:
        """Gives each local replica the total over the whole job."""

    @abc.abstractmethod
    def is_finite(self, total: Total) -> tf.Tensor:
        """Whether all segments that must be finite are. Every replica must find the same."""

    @abc.abstractmethod
    def values(self, total: Total) -> list[Any]:
        """The sum of each segment."""

    def commit(self, local: int, total: Total) -> None:
        """Updates one local replica's state, now that the step has been applied."""


class BucketSum(Reducer):
    """A flat buffer, which one collective sums. The one with the loss also carries the flags."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.segments = layout.segments

    def pack(self, values: Values) -> list[Any]:
        return [self.layout.join([values[segment] for segment in self.segments])]

    @abc.abstractmethod
    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        """Also sums `flags`, if there are any."""

    def decode(self, total: Total) -> tf.Tensor:
        """The summed vector, as floats. Any flags follow the values."""
        return total

    def flags(self, total: Total) -> tf.Tensor:
        """The sum of the flags that `reduce` was given."""
        return total[self.layout.size :]

    def values(self, total: Total) -> list[tf.Tensor]:
        return self.layout.split(self.decode(total))


def all_finite(tensor: tf.Tensor) -> tf.Tensor:
    """One pass and no buffer: a sum is finite only if all its terms are."""
    return tf.math.is_finite(tf.reduce_sum(tensor))
