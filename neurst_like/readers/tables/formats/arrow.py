"""Arrow's columns: in a file, as Hugging Face saves a dataset, or held in memory."""

import datetime
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File
from neurst_like.readers.store import local_path
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.held import Held, named_columns
from neurst_like.readers.tables.saved_datasets import Shard


class ArrowTable:
    """One file, or one table in memory. It offers what `Delimited` does."""

    has_header = True
    separator = ""

    def __init__(self, file: File, nested: bool) -> None:
        self._path, self._nested = file.path, nested
        columns = file.columns if isinstance(file, Held) else _mapped(file)
        self.header, self._columns = [name for name, _ in columns], [x for _, x in columns]
        if not columns:
            raise ConfigError(f"{file.path} has no columns.")
        self.names = [cells.column_name(name) for name in self.header]

    def where(self, row: int) -> str:
        return f"{self._path}, row {row}"

    def batches(self, indices: Sequence[int], _: bool) -> Iterator[tuple[Any, list[Any]]]:
        count, step = len(self._columns[0]), 1000 + 400_000 // len(self.names)
        for start in range(0, count, step):
            stop = min(start + step, count)
            yield np.arange(start, stop) + 1, [self._cells(i, start, stop) for i in indices]

    def _cells(self, index: int, start: int, stop: int) -> Any:
        column, name = self._columns[index][start:stop], self.header[index]
        if isinstance(column, list):
            return [cells.of_value(value, self._nested, self._path, name) for value in column]
        return cells_of(column.combine_chunks(), self._nested, self._path, name)


def cells_of(column: Any, nested: bool, path: str, name: str) -> Any:
    """An Arrow array as numbers, or else as the text that a CSV export would have."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if pa.types.is_decimal(kind := column.type) or pa.types.is_float16(kind):
        return column.cast(pa.float64())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    if pa.types.is_timestamp(kind):  # Python's datetime has no nanoseconds.
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    spelt = str, bool, datetime.date, datetime.time
    try:
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            column.validate(full=True)  # That it is UTF-8.
            return pc.fill_null(column.cast(pa.string()), "")
        if nested and pa.types.is_nested(kind):
            return ["" if x is None else json.dumps(x, default=str) for x in column.to_pylist()]
        values = ("" if value is None else value for value in column.to_pylist())
        return [str(value) if isinstance(value, spelt) else value.decode() for value in values]
    except (AttributeError, ValueError, OverflowError) as error:
        raise cells.neither_number_nor_text(path, name, str(kind)[:80]) from error


def _mapped(file: File) -> list[tuple[str, Any]]:
    """The columns of Arrow's format for files, which is also Feather's, or of that for streams."""
    try:
        stream = pa.memory_map(local_path(file))
        is_file = stream.read_at(6, 0) == b"ARROW1"
        table = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream).read_all()
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(
            f"{file.path} is cut off, damaged or not Arrow ({error}). Copy it again."
        ) from error
    return named_columns(table, file.columns if isinstance(file, Shard) else None)
