"""A source's texts as token ids, worked out once a host."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.readers.indexed import in_order
from neurst_like.readers.store import Blobs, cached, key_of

_ROWS_AT_ONCE = 1024


class Encoded:
    """The ids of each text of a source, on disk."""

    def __init__(self, blobs: Blobs, fingerprint: str) -> None:
        self.lengths = blobs.sizes() // 4
        self.fingerprint = fingerprint
        self._blobs = blobs

    @classmethod
    def of(cls, source: Source, encode: Callable[[Batch], Iterable[Any]], *key: object) -> Self:
        """From the cache, where `key` must tell `encode` from any other."""

        def rows() -> Iterator[bytes]:
            for indices in in_order(len(source), _ROWS_AT_ONCE):
                yield from (
                    np.array(ids, np.int32).tobytes() for ids in encode(source.read(indices))
                )

        name = key_of(source.fingerprint(), *key)
        folder, _ = cached("preset-tokens", name, lambda draft: Blobs.write(draft / "ids", rows()))
        return cls(Blobs(folder / "ids"), name)

    def read(self, rows: np.ndarray) -> list[list[int]]:
        return [np.frombuffer(blob, np.int32).tolist() for blob in self._blobs.read(rows)]
