"""A source is a length and a look-up, so the order of examples can be a pure function."""

import abc
import hashlib
from typing import Any

import numpy as np
import optree

from neurst_like.errors import ConfigError

Batch = Any
"""Arrays with one row an example, nested in tuples and dicts. Usually `(x, y[, weight])`."""

_SAMPLED_EXAMPLES = 64
_HASHED_BYTES = 256 << 20


class Source(abc.ABC):
    """Examples that can be read in any order. Every replica sees the same source.

    Attributes:
        lengths: For sequences only, the length of each example. `read` then pads axis 1 with
            zeros to the longest in the batch, and gives padding a weight of zero.
    """

    lengths: np.ndarray | None = None

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Batch:
        """Returns the examples at `indices`, in that order, stacked along a first axis.

        It is called off the training thread, and must give the same rows for the same indices.
        """

    def fingerprint(self) -> str:
        """Identifies the content, wherever it is stored. By default, from a sample of it."""
        count = min(len(self), _SAMPLED_EXAMPLES)
        return digest(self.read(np.linspace(0, len(self) - 1, count).astype(np.int64)))


class ArraySource(Source):
    """Examples held in arrays, which may be memory-mapped."""

    def __init__(self, arrays: Batch) -> None:
        self._arrays = _as_arrays(arrays)
        leaves = optree.tree_leaves(self._arrays)
        if not leaves or any(leaf.ndim == 0 for leaf in leaves):
            raise ConfigError("The data must be (x, y[, weight]) arrays with one row an example.")
        lengths = [len(leaf) for leaf in leaves]
        if len(set(lengths)) > 1:
            raise ConfigError(
                f"The data's arrays have {lengths} rows. Give each one row an example."
            )
        self._length = lengths[0]
        self._bytes = sum(leaf.nbytes for leaf in leaves)

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Batch:
        return optree.tree_map(lambda array: array[indices], self._arrays)

    def fingerprint(self) -> str:
        return digest(self._arrays) if self._bytes <= _HASHED_BYTES else super().fingerprint()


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


def _as_arrays(value: Any) -> Batch:
    """Tuples, dicts and lists of arrays are structure; any other list is the rows of an array."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {key: _as_arrays(item) for key, item in value.items()}
    if isinstance(value, tuple) or (isinstance(value, list) and _holds_columns(value)):
        return tuple(_as_arrays(item) for item in value)
    try:
        return np.asanyarray(value)
    except ValueError as error:
        raise ConfigError(f"The data's rows differ in shape. Pad them. ({error})") from error


def _holds_columns(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(i, dict) or getattr(i, "ndim", 0) > 0 for i in items)
