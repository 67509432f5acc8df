"""A `Source` over arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from neurst_like.api.source import Batch, Source, digest
from neurst_like.errors import ConfigError

_HASHED_BYTES = 256 << 20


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

    def whole_digest(self, tick: Callable[[], None]) -> str | None:
        return None if self._bytes <= _HASHED_BYTES else self._read_digest(tick)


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
