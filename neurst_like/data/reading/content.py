"""Tells whether data that can only be read in passes is what an earlier run read.

A loader may shuffle without a seed, so the hashes here are sums over examples, which no order
changes. It may also augment without one, so each array of a batch has a hash of its own.
"""

import collections
import functools
import itertools
import os
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from neurst_like.api.source import Batch, digest
from neurst_like.cluster import processor
from neurst_like.data.order import scramble

_REMEMBERED_BATCHES = 1 << 16  # More than are ever read ahead of training.
_HASHED_BYTES = 64 << 20


class PassRecord:
    """The hashes of one pass's examples, up to each batch that has been read of late.

    There is a *column* for each array of a batch, and a last one for whole examples.
    """

    def __init__(self) -> None:
        self.is_whole = False
        self.batches = 0
        self.floats: list[bool] = []
        self._sums: collections.deque[Any] = collections.deque([0], _REMEMBERED_BATCHES)
        self._lock = threading.Lock()  # One thread reads ahead while another saves.

    def add(self, batch: Batch) -> None:
        leaves = optree.tree_leaves(batch)
        floats = [leaf.dtype.kind in "fVc" for leaf in leaves]
        sums = self._sums[-1] + _column_sums(leaves)
        with self._lock:
            self.floats, self.batches = [*floats, any(floats)], self.batches + 1
            self._sums.append(sums)

    def start_again(self, batch: Batch) -> None:
        """Takes `batch` for the only one so far."""
        self.batches = 0
        self._sums = collections.deque([0], _REMEMBERED_BATCHES)
        self.add(batch)

    def columns(self, batches: int | None = None) -> list[int]:
        """The hashes of the first `batches`, or of all that have been read."""
        with self._lock:
            back = 0 if batches is None else max(0, self.batches - batches)
            sums = self._sums[-1 - back] if back < len(self._sums) else 0
        return sums.tolist() if isinstance(sums, np.ndarray) else []


class Content:
    """What a run has seen of its data: the first pass, and which columns the second shows random.

    Attributes:
        form: What the batches hold, such as encoded rows or one shard. Only like is compared.
    """

    def __init__(self) -> None:
        self.first = PassRecord()
        self.form = ""
        self._random: list[int] | None = None
        self._head: list[str] = []

    def recorded(
        self, batches: Iterator[Batch], is_first: bool, count: int | None
    ) -> Iterator[Batch]:
        """A pass's batches, of which there are `count`, if that is known."""
        if not is_first and self._random is not None:
            return batches
        record = PassRecord()
        if is_first:
            self.first = record

        def end() -> None:
            record.is_whole = True
            if not is_first and self.first.is_whole:
                self._random = _unequal(self.first.columns(), record.columns())

        def passing() -> Iterator[Batch]:
            for batch in batches:
                record.add(batch)
                if record.batches == count:
                    end()
                yield batch
            end()

        return passing()

    def note_head(self, rows: Batch, examples: Batch) -> None:
        """Takes the first few rows and what they decode to, to show a change to a deferred map."""
        self._head = [digest(rows), digest(examples)]

    def state(self, batches: int | None) -> dict[str, Any]:
        """The record of the first pass's first `batches`, or of all that was read of it."""
        first = self.first
        is_whole = first.is_whole and (batches is None or batches >= first.batches)
        count = None if is_whole else min(first.batches, batches if batches is not None else 2**62)
        return {
            "batches": count,
            "columns": first.columns(count),
            "random": self._random,
            "head": self._head,
            "form": self.form,
            "machine": _machine(),
        }

    def decodes_otherwise(self, saved: Mapping[str, Any]) -> bool:
        same_rows = saved["head"][:1] == self._head[:1] and saved["machine"] == _machine()
        return same_rows and saved["head"] != self._head

    def suspects(self, saved: Mapping[str, Any]) -> list[int]:
        """The columns that differ from `saved`, but for those that may by chance or by rounding."""
        if saved["form"] != self.form or not saved["columns"]:
            return []
        if saved["random"] is not None:
            self._random = saved["random"]
        moved = saved["machine"] != _machine()
        rounded = [
            column for column, is_float in enumerate(self.first.floats) if is_float and moved
        ]
        unequal = _unequal(self.first.columns(saved["batches"]), saved["columns"])
        return [c for c in unequal if c not in (saved["random"] or ()) and c not in rounded]


def _unequal(first: Sequence[int], second: Sequence[int]) -> list[int]:
    pairs = enumerate(itertools.zip_longest(first, second))
    return [column for column, (one, other) in pairs if one != other]


def unordered_digest(tables: Iterable[Sequence[Any]]) -> str | None:
    """A hash of the rows of some groups of arrays, or None if there are none."""
    sums = []
    for table in tables:
        arrays = [_as_rows(part) for part in table if getattr(part, "dtype", None) != tf.variant]
        together = len({len(array) for array in arrays}) == 1
        for group in [arrays] if together else [[array] for array in arrays]:
            rows = max(1, _HASHED_BYTES // max(1, sum(array[:1].nbytes for array in group)))
            parts = [slice(start, start + rows) for start in range(0, len(group[0]), rows)]
            each = [_column_sums([array[part] for array in group]) for part in parts]
            sums.append(np.sum(each, 0, np.uint64))
    return digest(sums) if sums else None


def _as_rows(value: Any) -> np.ndarray:
    return np.atleast_1d(np.asarray(value, object if value.dtype is tf.string else None))


def _column_sums(leaves: Sequence[np.ndarray]) -> np.ndarray:
    columns = [_row_hashes(leaf) for leaf in leaves]
    return np.stack([*columns, scramble(*columns)]).sum(axis=1)


def _row_hashes(array: np.ndarray) -> np.ndarray:
    if not array.size:
        return np.zeros(len(array), np.uint64)
    if array.dtype.kind in "OSU":
        items = [item if isinstance(item, bytes) else str(item).encode() for item in array.flat]
        values = np.array(list(map(_file_token, items)) if _is_path(items[0]) else items, object)
    else:
        values = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    with tf.device("CPU:0"):
        return tf.fingerprint(values.reshape(len(array), -1)).numpy().view(np.uint64)[:, 0]


def _is_path(text: bytes) -> bool:
    return text.partition(b"://")[0] in (b"gs", b"s3", b"hdfs") or os.path.isfile(text)


def _file_token(path: bytes) -> bytes:
    """A file's name and size, without its folder, since data may move between two starts."""
    size = os.path.getsize(path) if os.path.isfile(path) else 0
    return b"%s %d" % (os.path.basename(path), size)


@functools.cache
def _machine() -> int:
    """A hash of what decides how a pipeline's floats are rounded: the CPU and the libraries."""
    return zlib.crc32(f"{processor.description()} {tf.__version__} {np.__version__}".encode())
