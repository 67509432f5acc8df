"""Where each tensor lies in the flat buffers that the all-reduce carries."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like.step.core.merge import Merge

ALIGNMENT = 16
"""Segments start at multiples of this, so that slices are aligned."""

_GROWTH = 0.4

Kind = Literal["loss", "weight", "count", "meeting", "gradient", "state", "metric"]


class AppliedBy(NamedTuple):
    """The optimizer that takes a gradient, and whether that still has its loss scale."""

    optimizer: keras.Optimizer
    scaled: bool


@dataclasses.dataclass(frozen=True)
class Segment:
    """One tensor that every micro-batch gives to its step.

    Attributes:
        label: What messages call it.
        index: Tells it from the others of its kind. For a weight, its place in the model's.
        merge: How the micro-batches' values combine.
        may_overflow: Whether a NaN or an infinity in it is for an optimizer's loss scale to handle.
        variable: The one whose gradient or new value it is.
        applied_by: Set if the gradient goes to an optimizer untouched, and nothing else reads it.
            A replica then needs only the rows that it updates.
        name, dtype: For a meeting, those of the tensor that takes its result. Its shape may vary.
    """

    kind: Kind
    label: str
    shape: tuple[int, ...] = ()
    index: int = -1
    merge: Merge = Merge.SUM
    may_overflow: bool = False
    variable: keras.Variable | None = dataclasses.field(default=None, compare=False)
    applied_by: AppliedBy | None = dataclasses.field(default=None, compare=False)
    name: str = ""
    dtype: tf.DType = tf.float32

    @classmethod
    def of(
        cls, kind: Kind, variable: keras.Variable, index: int, merge: Merge, **fields: Any
    ) -> "Segment":
        """The gradient or the new value of `variable`."""
        label = f"the gradient of {variable.path}" if kind == "gradient" else variable.path
        return cls(kind, label, tuple(variable.shape), index, merge, variable=variable, **fields)

    def restored(self, value: tf.Tensor) -> tf.Tensor:
        """A meeting's result, in its own dtype. An integer has been summed as a float."""
        if value.dtype != self.dtype:
            value = tf.cast(value if self.dtype.is_floating else tf.round(value), self.dtype)
        return value if self.dtype == tf.variant else tf.ensure_shape(value, self.shape)

    @property
    def is_flat(self) -> bool:
        """Whether it is a sum of a fixed size, which a bucket can carry."""
        return self.merge in (Merge.SUM, Merge.WEIGHTED) and None not in self.shape

    @property
    def must_be_finite(self) -> bool:
        """A metric may be 0/0 in a healthy run."""
        return self.kind != "metric" and not self.may_overflow

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return -(-self.size // ALIGNMENT)


LOSS = Segment("loss", "the loss")
WEIGHT = Segment("weight", "the loss's weight")
COUNT = Segment("count", "the count of micro-batches and examples", (2,))

# The unit in which `COUNT` has the examples. Checkpoints hold such counts, so it can't change.
EXAMPLE = 2.0**-24


def count_of(examples: tf.Tensor) -> tf.Tensor:
    """The value of `COUNT` for one micro-batch."""
    return tf.stack([1.0, tf.cast(examples, tf.float32) * EXAMPLE])


def examples_in(count: Any) -> Any:
    return count[1] / EXAMPLE


@dataclasses.dataclass(frozen=True)
class Layout:
    """One bucket: the segments that one all-reduce carries, end to end."""

    segments: tuple[Segment, ...]
    dtype: tf.DType

    @functools.cached_property
    def starts(self) -> list[int]:
        rows = [segment.rows for segment in self.segments]
        return (np.cumsum([0, *rows]) * ALIGNMENT).tolist()

    @property
    def size(self) -> int:
        return self.starts[-1]

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        pieces = []
        for segment, tensor in zip(self.segments, tensors, strict=True):
            pieces.append(tf.reshape(tf.cast(tensor, self.dtype), [segment.size]))
            if padding := -segment.size % ALIGNMENT:
                pieces.append(tf.zeros([padding], self.dtype))
        return tf.concat(pieces, 0) if len(pieces) > 1 else pieces[0]

    def pieces(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """The vector of each segment. `flat` may have more at its end."""
        sizes = [n for s in self.segments for n in (s.size, -s.size % ALIGNMENT)]
        return tf.split(flat, np.array([*sizes, flat.shape[0] - self.size]))[:-1:2]

    def split(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Undoes `join`."""
        pairs = zip(self.segments, self.pieces(flat), strict=True)
        return [tf.reshape(piece, segment.shape) for segment, piece in pairs]

    def value(self, flat: Any, segment: Segment) -> Any:
        """One segment's value, from a tensor or an array."""
        start = self.starts[self.segments.index(segment)]
        reshape = np.reshape if isinstance(flat, np.ndarray) else tf.reshape
        return reshape(flat[start : start + segment.size], segment.shape)


def sum_dtype(weights: Sequence[Any]) -> tf.DType:
    """The dtype of the buffers in which a model with these weights is summed."""
    return tf.float64 if any(weight.dtype == "float64" for weight in weights) else tf.float32


def in_buckets(
    segments: Sequence[Segment],
    dtype: tf.DType,
    most_bytes: float,
    apart: Callable[[Segment], bool] | None,
    grows: bool = True,
) -> list[Layout]:
    """Fills buckets with gradients from the last back, as the backward pass makes them.

    The first bucket in the result holds the loss, the metrics and whatever else is left over.

    Args:
        most_bytes: The size at which a bucket is full.
        apart: Picks the gradients that can't share the first bucket, such as compressed ones. The
            others then all go into that one.
        grows: Whether the earliest buckets are a quarter of `most_bytes`, and later ones larger.
            The network then starts early, and still has work while the next bucket is being made.
    """
    movable = [s for s in segments if s.kind == "gradient" and (apart is None or apart(s))]
    several = sum(segment.size for segment in movable) * dtype.size > most_bytes
    least_bytes = most_bytes / 4 if several and grows else most_bytes
    groups: list[list[Segment]] = [[]]
    placed = closed = 0
    for segment in reversed(movable):
        size = segment.size * dtype.size
        if groups[0] and size >= most_bytes:  # Alone in a bucket, a large tensor needs no copy.
            groups.insert(0, [])
            closed = placed
        groups[0].insert(0, segment)
        placed += size
        full = placed - closed >= min(most_bytes, max(least_bytes, closed * _GROWTH))
        if full and (size >= most_bytes or segment != movable[0]):  # Else it joins the loss.
            groups.insert(0, [])
            closed = placed
    groups = [group for group in groups[0 if apart else 1 :] if group]
    moved = {segment for group in groups for segment in group}
    first = [segment for segment in segments if segment not in moved]
    return [Layout(tuple(group), dtype) for group in (first, *groups)]
