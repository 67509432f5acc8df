"""A source is a length and a look-up, so the order of examples can be a pure function."""

import abc
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from neurst_like.errors import ConfigError

Batch = Any
"""Arrays with one row an example, nested in tuples and dicts. Usually `(x, y[, weight])`."""

MAX_HASHED_EXAMPLES = 1 << 30
_HASHED_AT_ONCE = 4 << 20  # Bytes.
_SAMPLED_EXAMPLES = 64


class Source(abc.ABC):
    """Examples that can be read in any order. Every replica sees the same source.

    Attributes:
        lengths: For sequences only, the length of each example. `read` then pads axis 1 with
            zeros to the longest in the batch, and gives padding a weight of zero.
        is_redrawn: Whether its examples may be random. In training, `read` is then given each
            index plus a multiple of the length, which seeds the draws and is new in each epoch.
    """

    lengths: np.ndarray | None = None
    is_redrawn = False

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Batch:
        """Returns the examples at `indices`, in that order, stacked along a first axis.

        It is called off the training thread, and must give the same rows for the same indices.
        """

    def fingerprint(self) -> str:
        """Identifies the content, wherever it is stored, so that a resume can refuse other data.

        The default is a hash of a sample. A run that saves checkpoints, or has several processes,
        then also reads every example at its start. Override it to spare that.
        """
        count = min(len(self), _SAMPLED_EXAMPLES)
        return digest(self.read(np.linspace(0, len(self) - 1, count).astype(np.int64)))

    def whole_digest(self, tick: Callable[[], None]) -> str | None:
        """A hash of every example, or None if `fingerprint` stands for them all."""
        return self._read_digest(tick) if type(self).fingerprint is Source.fingerprint else None

    def _read_digest(self, tick: Callable[[], None]) -> str:
        if len(self) > MAX_HASHED_EXAMPLES:
            raise ConfigError(
                f"{type(self).__name__} has {len(self):,} examples, too many to read at each "
                "start. Give it a fingerprint() method, so that a resume can refuse other data."
            )
        sha, first = hashlib.sha256(), self.read(np.zeros(1, np.int64))
        example_bytes = sum(np.asarray(leaf).nbytes for leaf in optree.tree_leaves(first))
        rows = max(1, _HASHED_AT_ONCE // max(example_bytes, 256))
        for start in range(0, len(self), rows):
            sha.update(digest(self.read(np.arange(start, min(start + rows, len(self))))).encode())
            tick()
        return sha.hexdigest()


def digest(arrays: Batch) -> str:
    """The SHA-256 of nested arrays: their dtypes, shapes and values."""
    sha = hashlib.sha256()
    for leaf in optree.tree_leaves(arrays):
        array = np.asarray(leaf)
        sha.update(f"{array.dtype}{array.shape}".encode())
        if array.dtype == object:
            sha.update(repr(array.tolist()).encode())
        else:
            sha.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return sha.hexdigest()
