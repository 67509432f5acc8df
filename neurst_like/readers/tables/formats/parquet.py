"""Parquet files, as columns of numbers or of text."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File
from neurst_like.readers.store import local_path
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.formats.arrow import cells_of


class Parquet:
    """One file. It offers what `Delimited` does."""

    has_header = True

    def __init__(self, file: File, nested: bool) -> None:
        self._nested = nested
        self._file, self.separator, self.where = file, "", lambda row: f"{file.path}, row {row}"
        with self._opened() as parquet:
            self.header = parquet.schema_arrow.names
        self.names = [cells.column_name(name) for name in self.header]

    def batches(self, indices: Sequence[int], _: bool) -> Iterator[tuple[Any, list[Any]]]:
        names, start = [self.header[i] for i in indices], 1
        with self._opened() as parquet:
            for batch in parquet.iter_batches(1000 + 400_000 // len(self.names), columns=names):
                numbers = np.arange(start, start := start + batch.num_rows)
                yield numbers, [cells_of(batch[x], self._nested, self._file.path, x) for x in names]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(local_path(self._file), page_checksum_verification=True) as parquet:
                yield parquet
        except (pa.ArrowException, OSError) as error:
            raise ConfigError(
                f"{self._file.path} is cut off, damaged or not Parquet ({error}). Copy it again."
            ) from error
