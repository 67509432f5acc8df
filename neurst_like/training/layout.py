"""Where each tensor lies in the flat buffer that one all-reduce carries."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

ALIGNMENT = 16
"""Segments start at multiples of this, so slices are aligned and each row has one owner."""

Kind = Literal["loss", "weight", "count", "gradient", "state", "metric"]


@dataclasses.dataclass(frozen=True)
class Segment:
    """One tensor. `index` is its variable's place among the model's weights, where it has one."""

    kind: Kind
    label: str
    shape: tuple[int, ...] = ()
    index: int = -1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return -(-self.size // ALIGNMENT)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The loss, its weight, the micro-batch count and metric state first; then the model's."""

    segments: tuple[Segment, ...]
    dtype: tf.DType

    @functools.cached_property
    def starts(self) -> list[int]:
        rows = [segment.rows for segment in self.segments]
        return (np.cumsum([0, *rows]) * ALIGNMENT).tolist()

    @property
    def size(self) -> int:
        return self.starts[-1]

    @property
    def tally_size(self) -> int:
        """The length of the leading part that holds no gradient or model state."""
        return self.starts[sum(segment.index < 0 for segment in self.segments)]

    @property
    def row_owners(self) -> tf.Tensor:
        """For each row of `ALIGNMENT` values, the segment that it belongs to."""
        return tf.repeat(tf.range(len(self.segments)), [segment.rows for segment in self.segments])

    def join(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        pieces = []
        for segment, tensor in zip(self.segments, tensors, strict=True):
            pieces.append(tf.reshape(tf.cast(tensor, self.dtype), [segment.size]))
            if padding := -segment.size % ALIGNMENT:
                pieces.append(tf.zeros([padding], self.dtype))
        return tf.concat(pieces, 0)

    def parts(self, flat: tf.Tensor | np.ndarray, kind: Kind) -> list[tuple[Segment, tf.Tensor]]:
        """The segments of one kind, each with its value in a tensor or an array."""
        reshape = np.reshape if isinstance(flat, np.ndarray) else tf.reshape
        return [
            (segment, reshape(flat[start : start + segment.size], segment.shape))
            for segment, start in zip(self.segments, self.starts, strict=False)
            if segment.kind == kind
        ]

    def scalar(self, flat: tf.Tensor | np.ndarray, kind: Kind) -> tf.Tensor:
        return self.parts(flat, kind)[0][1]

    def first_not_finite(self, flat: np.ndarray) -> Segment | None:
        for segment, start in zip(self.segments, self.starts, strict=False):
            if not np.isfinite(flat[start : start + segment.size]).all():
                return segment
        return None
