"""Parquet files, as columns of numbers or of text."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File
from neurst_like.readers.store import local_path
from neurst_like.readers.tables import cells


class Parquet:
    """One file. It offers what `Delimited` does."""

    has_header = True

    def __init__(self, file: File) -> None:
        self._file, self.separator, self.where = file, "", lambda row: f"{file.path}, row {row}"
        with self._opened() as parquet:
            self.header = parquet.schema_arrow.names
        self.names = [cells.column_name(name) for name in self.header]

    def batches(self, indices: Sequence[int], _: bool) -> Iterator[tuple[Any, list[Any]]]:
        names, start = [self.header[i] for i in indices], 1
        with self._opened() as parquet:
            for batch in parquet.iter_batches(1000 + 400_000 // len(self.names), columns=names):
                numbers = np.arange(start, start := start + batch.num_rows)
                yield numbers, [self._values(batch.column(name), name) for name in names]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(local_path(self._file), page_checksum_verification=True) as parquet:
                yield parquet
        except (pa.ArrowException, OSError) as error:
            raise ConfigError(
                f"{self._file.path} is cut off, damaged or not Parquet ({error}). Copy it again."
            ) from error

    def _values(self, column: Any, name: str) -> Any:
        column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
        if pa.types.is_decimal(kind := column.type) or pa.types.is_float16(kind):
            return column.cast(pa.float64())
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            return column
        if pa.types.is_timestamp(kind):  # Python's datetime has no nanoseconds.
            column = column.cast(pa.timestamp("us", kind.tz), safe=False)
        spelt = str, bool, datetime.date, datetime.time  # As a CSV export would spell them.
        try:
            values = ("" if value is None else value for value in column.to_pylist())
            return [str(value) if isinstance(value, spelt) else value.decode() for value in values]
        except (AttributeError, ValueError, OverflowError) as error:
            raise ConfigError(
                f"{self._file.path}: the column '{name}' holds {str(kind)[:80]}, which is "
                "neither a number nor text. Flatten it, or list it in `exclude`."
            ) from error
