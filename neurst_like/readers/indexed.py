"""What all file sources share: a look-up, and subsets that keep the source's own attributes."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import optree

from neurst_like.api.source import Batch, Source, digest
from neurst_like.readers.store import key_of
from neurst_like.readers.summary import Summary

LookUp = Callable[[np.ndarray], Batch]
Origins = Callable[[], np.ndarray]
"""Gives an int64 for each example. Two are equal if they are copies of one stored example."""


class Indexed(Source):
    """A source whose fingerprint was worked out, over all its content, when it was indexed."""

    def __init__(
        self,
        length: int,
        look_up: LookUp,
        fingerprint: str,
        lengths: np.ndarray | None = None,
        *,
        summaries: Sequence[Summary] = (),
        places: Callable[[], dict[str, np.ndarray]] = dict,
        origins: Origins | None = None,
    ) -> None:
        self.lengths = lengths
        self.summaries = tuple(summaries)
        self._places = places
        self.stored_origins = origins or functools.partial(_all_distinct, length, fingerprint)
        self._length = length
        self._look_up = look_up
        self._fingerprint = fingerprint
        self._rows: np.ndarray | None = None

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Batch:
        indices = np.asarray(indices, np.int64)
        if indices.size and not 0 <= indices.min() <= indices.max() < self._length:
            raise IndexError(f"Indices must be from 0 to {self._length - 1}.")
        return self._look_up(indices if self._rows is None else self._rows[indices])

    def fingerprint(self) -> str:
        return self._fingerprint

    def places(self) -> dict[str, np.ndarray]:
        """For a table, each example's `row` (in a CSV, its line), and its `file` if several."""
        return {name: self._kept(values) for name, values in self._places().items()}

    def origins(self) -> np.ndarray:
        """Tells which examples are copies of one another, as a mixture's repeats are."""
        return self._kept(self.stored_origins())

    def _kept(self, values: np.ndarray) -> np.ndarray:
        """Takes a value for each stored example, and returns those of this subset."""
        return values if self._rows is None else values[self._rows]

    def subset(self, indices: np.ndarray) -> Self:
        """The examples at `indices`, as a source of the same kind."""
        indices = np.asarray(indices, np.int64)
        part = copy.copy(self)
        part._length = len(indices)
        part._rows = indices if self._rows is None else self._rows[indices]
        part.lengths = None if self.lengths is None else self.lengths[indices]
        part._fingerprint = key_of(self._fingerprint, digest(indices))
        return part


def summaries_of(*data: object) -> tuple[Summary, ...]:
    """What readers said of any of `data`, each thing once."""
    found = (each for source in data if isinstance(source, Indexed) for each in source.summaries)
    once: dict[str, Summary] = {}
    for each in found:  # The parts of a source may have warnings of their own.
        warnings = (*once.get(str(each), each).warnings, *each.warnings)
        once[str(each)] = dataclasses.replace(each, warnings=tuple(dict.fromkeys(warnings)))
    return tuple(once.values())


def origins_of(source: Source) -> Origins:
    if isinstance(source, Indexed):
        return source.origins
    return lambda: _all_distinct(len(source), source.fingerprint())


def _all_distinct(length: int, fingerprint: str) -> np.ndarray:
    """Counts up from a 60-bit hash, so that only sources of the same content share numbers."""
    return int(key_of(fingerprint)[:15], 16) + np.arange(length)


def derived(source: Source, look_up: LookUp, fingerprint: str) -> Indexed:
    """The examples of `source` in another form, with what was said of them and their places."""
    places = source.places if isinstance(source, Indexed) else dict
    said, origins = summaries_of(source), origins_of(source)
    return Indexed(
        len(source), look_up, fingerprint, summaries=said, places=places, origins=origins
    )


def in_order(length: int, batch_size: int) -> Iterator[np.ndarray]:
    """All indices, a batch at a time."""
    for start in range(0, length, batch_size):
        yield np.arange(start, min(start + batch_size, length))


def chain(look_ups: Sequence[LookUp], lengths: Sequence[int]) -> LookUp:
    """One look-up over several, laid end to end."""
    starts = np.cumsum([0, *lengths])

    def look_up(rows: np.ndarray) -> Batch:
        if len(look_ups) == 1 or not len(rows):
            return look_ups[0](rows)
        owners = np.searchsorted(starts, rows, side="right") - 1
        parts = [look_ups[i](rows[owners == i] - starts[i]) for i in np.unique(owners)]
        back = np.argsort(np.argsort(owners, kind="stable"))
        return optree.tree_map(lambda *leaves: _concatenate(leaves)[back], *parts)

    return look_up


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Sequences come padded to the longest of their own part, so they may need more padding."""
    if len({array.shape[1:] for array in arrays}) > 1:
        width = max(array.shape[1] for array in arrays)
        rest = [(0, 0)] * (arrays[0].ndim - 2)
        arrays = [np.pad(array, [(0, 0), (0, width - array.shape[1]), *rest]) for array in arrays]
    return np.concatenate(arrays)


def objects(values: Sequence[object]) -> np.ndarray:
    """Strings or bytes as an array. NumPy's own string types pad, and drop trailing NULs."""
    array = np.empty(len(values), object)
    array[:] = values
    return array
