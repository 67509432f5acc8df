"""What is known of a tensor of the whole batch, and what stands for it in a micro-batch."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.step.graphs.partition import lengths
from neurst_like.step.graphs.partition.lengths import Length
from neurst_like.step.graphs.partition.shapes import BroadcastAxes

Dims = tuple[Length, ...]


class Rows(NamedTuple):
    """A micro-batch has some entries along `axis`, which runs over `[outer, examples, inner]`.

    So a batch that is flattened together with its tokens, or joined to another, still has rows.
    """

    axis: int
    outer: Length = 1


class Fold(enum.Enum):
    """The tensor is the micro-batches' partial results, combined by `tf.reduce_<value>`."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    PRODUCT = "prod"
    ALL = "all"
    ANY = "any"


@dataclasses.dataclass(frozen=True)
class Own:
    """The tensor exists only for each micro-batch by itself: see `markers`."""


Split = Rows | Fold | Own | None
"""None is a tensor that is whole."""


class Unsplittable(Exception):
    """An op has to run on the whole batch after all."""


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor. A list or an optional is described by its elements.

    Attributes:
        dims: The whole tensor's shape, if its rank is known.
        local: What a micro-batch has, if the tensor is split.
        whole: The whole tensor, once it has been needed.
        entries: For a shape or the like, its value. It then needs no ops until it is used.
        summed_axes: For an output of `BroadcastGradientArgs`, what is known of it.
        item_entries: For a list of shapes, the value of each. None stands for an unknown length.
        is_blank: Whether it is a list with no elements yet, which suits rows of any kind.
        maker: The op that gave it, with that op's inputs and outputs.
        is_remade: Whether the whole is best computed by `maker`, from its inputs' wholes.
        is_cached: Whether rows are best cut from the whole, which has been gathered anyway.
    """

    dtype: tf.DType
    dims: Dims | None
    split: Split = None
    local: tf.Tensor = None
    whole: tf.Tensor = None
    entries: np.ndarray | None = None
    summed_axes: BroadcastAxes | None = None
    item_entries: np.ndarray | None = None
    is_blank: bool = False
    maker: "Maker | None" = None
    is_remade: bool = False
    is_cached: bool = False
    graph: tf.Graph = dataclasses.field(default_factory=tf.compat.v1.get_default_graph)

    @property
    def is_list(self) -> bool:
        return bool(self.dtype == tf.variant)

    @property
    def is_at_hand(self) -> bool:
        """Whether the whole can be had without another meeting of rows."""
        return self.split is None or self.whole is not None or self.is_remade

    @property
    def shape(self) -> Dims:
        if self.dims is None:
            raise Unsplittable
        return self.dims

    @property
    def rows(self) -> Rows:
        if not isinstance(self.split, Rows):
            raise Unsplittable
        return self.split

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def lengths(self) -> list[Length]:
        """The entries of a vector or a scalar."""
        if self.entries is None:
            raise Unsplittable
        return list(self.entries.flat)

    @property
    def numbers(self) -> list[int]:
        found = [length for length in self.lengths if isinstance(length, int)]
        if len(found) < len(self.lengths):
            raise Unsplittable
        return found


class Maker(NamedTuple):
    op: tf.Operation
    inputs: Sequence[Value]
    outputs: Sequence[Value]


def dims_of(tensor: tf.Tensor, known: Sequence[Length | None] | None = None) -> Dims | None:
    """The lengths in `known`, then any static ones, and a new symbol for each of the rest."""
    rank = tensor.shape.rank if known is None else len(known)
    if rank is None:
        return None
    static: list[Any] = tensor.shape.as_list() if tensor.shape.rank == rank else [None] * rank

    def length(axis: int) -> Length:
        if known is not None and (found := known[axis]) is not None:
            return found
        return (
            lengths.unknown(lambda: tf.shape(tensor)[axis])
            if static[axis] is None
            else static[axis]
        )

    return tuple(map(length, range(rank)))


def fully_known(dims: Sequence[Length | None] | None) -> Dims | None:
    known = tuple(length for length in dims or () if length is not None)
    return known if dims is not None and len(known) == len(dims) else None


def entries_of(read: Callable[[], tf.Tensor], known: np.ndarray) -> np.ndarray:
    """`known`, with a new symbol in place of each None."""
    entries = known.copy()
    for index in np.ndindex(known.shape):
        if known[index] is None:
            entries[index] = lengths.unknown(lambda at=index: read()[at])  # type: ignore[misc]
    return entries
