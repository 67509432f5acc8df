"""Which examples make up each micro-batch of each step. Replicas don't come into it."""

import abc
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import optree

from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch, Source
from neurst_like.data import ragged
from neurst_like.data.cut import Cut, Cutting
from neurst_like.data.order import stream_indices, with_draws

REHEARSED_ROWS = 8
"""How many examples a model is tried on, eagerly, before anything is traced."""

CONTENT_FACT = "content of the training data"
"""What a refusal to resume calls the hash of all the examples."""

Shapes = tuple[tuple[int | None, ...], ...]
"""The shape of each array of a batch. None is a length that varies."""


class Batches(abc.ABC):
    """An endless supply of training steps, each of `count` micro-batches.

    Attributes:
        count: The number of micro-batches in a step.
        varying_axes: The axes whose length may differ between micro-batches.
        note: What to tell the user if there are several processes.
        source: Where the examples come from, if that is a `Source`.
    """

    note: str | None = None
    source: Source | None = None
    count: int
    varying_axes: tuple[int, ...]

    @abc.abstractmethod
    def sample(self) -> Batch:
        """A micro-batch that shows the structure, dtypes and shapes of them all."""

    @abc.abstractmethod
    def first_examples(self) -> Batch:
        """Up to `REHEARSED_ROWS` distinct examples, which the size of a batch does not change."""

    @abc.abstractmethod
    def cutting(self, replicas: int) -> Cutting:
        """What holds for every step."""

    @abc.abstractmethod
    def examples(self, first_step: int, end_step: int) -> int:
        """The number of examples in those steps."""

    @abc.abstractmethod
    def steps_in(self, epochs: float) -> int:
        """The steps that it takes to see each example `epochs` times, rounded up."""

    @abc.abstractmethod
    def identity(self) -> dict[str, str | int]:
        """What must not change between a run and its resumption."""

    def content(self, observer: Observer) -> str | None:
        """A hash of whatever `identity` leaves out of the data. It may have to read it all."""
        return self.source.whole_digest(observer.tick) if self.source is not None else None

    def example_numbers(self, step: int, rows: Sequence[int]) -> list[int] | None:
        """Where these rows of a recent step are in the user's data, if that can be known."""
        return None

    def state(self, step: int) -> dict[str, Any]:
        """What `restore` needs, beyond the step, to go on from `step`."""
        return {}

    def restore(self, step: int, state: Mapping[str, Any], observer: Observer) -> None:  # noqa: B027
        """A collective: takes what `state` gave for `step` in an earlier run."""


class RandomAccess(Protocol):
    """`Batches` of which a process reads only its own micro-batches, with no word to the others."""

    count: int

    def read(self, step: int, indices: Sequence[int]) -> list[Batch]:
        """Those micro-batches of `step`, which counts from 0. Steps are asked for in order."""

    def starts(self, step: int) -> Sequence[int]:
        """Where each micro-batch of `step` starts in its batch, and where the last one ends."""

    def cutting(self, replicas: int) -> Cutting:
        """What holds for every step."""


class FixedBatches(Batches):
    """Every step takes the next `sum(cut.sizes)` examples, across the ends of epochs."""

    def __init__(self, cut: Cut) -> None:
        self.count = len(cut.sizes)
        self.varying_axes = () if len(set(cut.sizes)) == 1 else (0,)
        self._cut, self._starts = cut, cut.starts
        self._rows = cut.starts[-1]

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples in an epoch."""

    def starts(self, step: int) -> Sequence[int]:
        return self._starts

    def cutting(self, replicas: int) -> Cutting:
        return self._cut.cutting(replicas)

    def examples(self, first_step: int, end_step: int) -> int:
        return (end_step - first_step) * self._rows

    def steps_in(self, epochs: float) -> int:
        return -(-round(epochs * len(self)) // self._rows)


class SourceBatches(FixedBatches):
    """Looks up only the examples that this process needs, in an order that the seed fixes."""

    def __init__(self, source: Source, cut: Cut, seed: int) -> None:
        super().__init__(cut)
        self.source = self._source = source
        self._seed = seed
        if source.lengths is not None:
            self.varying_axes += (1,)

    def __len__(self) -> int:
        return len(self._source)

    def read(self, step: int, indices: Sequence[int]) -> list[Batch]:
        lengths, position = self._source.lengths, step * self._rows
        if lengths is None or self.count == 1:
            return [self._source.read(self._examples(position, index)) for index in indices]
        # Each is read beside the batch's longest example, so that all are padded as the batch is.
        batch = stream_indices(position, position + self._rows, len(self), self._seed)
        longest = batch[lengths[batch].argmax()]
        rows = (np.append(self._examples(position, index), longest) for index in indices)
        return [take(self._source.read(each), slice(-1)) for each in rows]

    def sample(self) -> Batch:
        return self._source.read(self._examples(0, 0))

    def first_examples(self) -> Batch:
        return first_examples(self._source, self._seed)

    def example_numbers(self, step: int, rows: Sequence[int]) -> list[int]:
        start = step * self._rows
        return stream_indices(start, start + self._rows, len(self), self._seed)[list(rows)].tolist()

    def identity(self) -> dict[str, str | int]:
        return {"number of examples": len(self), "training data": self._source.fingerprint()}

    def _examples(self, position: int, index: int) -> np.ndarray:
        start, stop = (position + edge for edge in self._starts[index : index + 2])
        indices = stream_indices(start, stop, size := len(self), self._seed)
        if not self._source.is_redrawn:
            return indices
        return with_draws(indices, size, self._seed, np.arange(start, stop) // size)


def first_examples(source: Source, seed: int) -> Batch:
    """The first few of a shuffled epoch: in a sorted file, the first few are all alike."""
    return source.read(stream_indices(0, min(REHEARSED_ROWS, len(source)), len(source), seed))


def in_order(source: Source, rows: int) -> Iterator[Batch]:
    """One pass in batches of `rows`, the last perhaps short."""
    for start in range(0, len(source), rows):
        yield source.read(np.arange(start, min(start + rows, len(source))))


def rows_of(batch: Batch) -> int:
    return len(optree.tree_leaves(batch)[0])


def shapes_of(batch: Batch) -> Shapes:
    return tuple(np.shape(array) for array in optree.tree_leaves(batch))


def take(batch: Batch, rows: slice | np.ndarray) -> Batch:
    return optree.tree_map(lambda array: array[rows], batch)


def concatenate(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]

    def joined(*parts: Any) -> Any:
        return padded_together(parts) if ragged.is_pair(parts[0]) else np.concatenate(parts)

    return optree.tree_map(joined, *batches, is_leaf=ragged.is_pair)


def padded_together(batches: Sequence[Batch]) -> Batch:
    """One batch of them all. Where their second axes differ, the shorter get zeros."""

    def joined(*arrays: np.ndarray) -> np.ndarray:
        shape = np.max([array.shape[1:] for array in arrays], 0).astype(int)
        widths = [[(0, 0), *((0, n) for n in shape - array.shape[1:])] for array in arrays]
        pad = functools.partial(np.pad, constant_values=b"" if arrays[0].dtype == object else 0)
        return np.concatenate(list(map(pad, arrays, widths)))

    return optree.tree_map(joined, *batches)


def regrouped(batches: Iterable[Batch], rows: int) -> Iterator[Batch]:
    """The same examples in batches of `rows`, or of fewer where the examples' shape changes.

    Examples of two lengths are never padded to one, since padding can change a model's result.
    """

    def example_shapes(batch: Batch) -> list[tuple[int, ...]]:
        arrays, structure = optree.tree_flatten(batch)
        pairs = zip(arrays, ragged.padded_leaves(structure), strict=True)
        return [np.shape(array)[1 + is_padded :] for array, is_padded in pairs]

    for _, alike in itertools.groupby(batches, example_shapes):
        held: list[Batch] = []
        count = 0
        for batch in alike:
            held.append(batch)
            count += rows_of(batch)
            while count >= rows:
                joined = concatenate(held)
                yield take(joined, slice(rows))
                held, count = [take(joined, slice(rows, None))], count - rows
        if count:
            yield concatenate(held)
