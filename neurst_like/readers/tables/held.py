"""Tables in memory, such as a DataFrame. Each stands in for a file, and follows the same rules."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from neurst_like.data import libraries
from neurst_like.errors import ConfigError
from neurst_like.readers.files import File, Locations

Tables = Any
"""`Locations`, or a table in memory, or a list of such tables, or a dict of them by split."""

_Columns = list[tuple[str, Any]]  # Each is an Arrow array, or a list of values of several types.
_WRITTEN_ROWS = 1000  # Hugging Face stores so many rows together, so taking them copies nothing.


@dataclasses.dataclass(frozen=True, slots=True)
class Held(File):
    """Its `path` is what messages call it, and its `version` is a hash of its `columns`."""

    columns: _Columns = dataclasses.field(repr=False, compare=False)

    @property
    def suffix(self) -> str:
        return ".arrow"

    def __str__(self) -> str:
        return self.path


def held(tables: Tables) -> Locations:
    """`tables`, with each one that is in memory as a `Held`. Paths stay as they are."""
    if isinstance(tables, Mapping) and all(map(_is_table, tables.values())):
        return [_held(table, f"/{split}") for split, table in tables.items()]
    if isinstance(tables, list | tuple):
        return [_held(x, f" {n}") if _is_table(x) else x for n, x in enumerate(tables, 1)]
    return _held(tables, "") if _is_table(tables) else tables


def named_columns(table: Any, kept: Collection[str] | None) -> _Columns:
    """Those of an Arrow table, or the `kept` ones. A Hugging Face `ClassLabel` gives its names."""
    import pyarrow as pa
    import pyarrow.compute as pc

    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})

    def named(name: str, column: Any) -> Any:
        feature = features.get(name)
        if not (isinstance(feature, dict) and feature.get("_type") == "ClassLabel"):
            return column
        known = pc.if_else(pc.less(column, 0), None, column)  # A test set's labels are -1.
        return pa.chunked_array([feature["names"]], pa.string()).take(known)

    pairs = zip(table.column_names, table.columns, strict=True)
    return [(name, named(name, column)) for name, column in pairs if kept is None or name in kept]


def _is_table(data: Any) -> bool:
    return libraries.is_data_frame(data) or libraries.is_map_style(data)


def _held(data: Any, ending: str) -> Held:
    import pyarrow as pa

    path = f"the {type(data).__name__ if libraries.is_data_frame(data) else 'dataset'}{ending}"
    if libraries.is_data_frame(data):
        columns = _of_frame(data)
    elif libraries.is_stored_columns(data) and len(data):
        parts = [part.combine_chunks() for part in data.with_format("arrow").iter(_WRITTEN_ROWS)]
        table = pa.concat_tables(parts).replace_schema_metadata(data.features.arrow_schema.metadata)
        columns = named_columns(table, libraries.shown_columns(data))
    else:
        columns = _of_records(data, path)
    sha = hashlib.sha256(repr([name for name, _ in columns]).encode())
    for _, column in columns:
        for part in [column] if isinstance(column, list) else column.chunks:
            sha.update(_as_bytes(part))
        sha.update(b"\0")
    # Its size says whether `Conversion` may hold all of its cells at once.
    size = sum(getattr(column, "nbytes", len(column)) for _, column in columns)
    return Held(path, path.rpartition("/")[2], size + 1, sha.hexdigest(), columns)


def _as_bytes(values: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, list):
        return ascii(values).encode()
    batch, sink = pa.record_batch([values], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return sink.getvalue()


def _of_frame(frame: Any) -> _Columns:
    """An index is a column if it has a name, as it is in the frame's CSV."""
    levels = [
        (name, frame.index.get_level_values(name).to_series())
        for name in frame.index.names
        if name is not None and name not in frame.columns
    ]
    return [(str(name), _of_series(series)) for name, series in (*levels, *frame.items())]


def _of_series(series: Any) -> Any:
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException, OverflowError):  # Such as text among numbers.
        column = pa.chunked_array(pa.array(series, from_pandas=True))
        kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
        if not isinstance(kind, pa.BaseExtensionType):  # Such as the intervals of `pandas.cut`.
            return column
    return series.astype(object).where(series.notna(), None).tolist()


def _of_records(dataset: Any, path: str) -> _Columns:
    records = [dataset[int(index)] for index in libraries.indices_of(dataset, path)]
    if not records or not all(isinstance(record, Mapping) for record in records):
        raise ConfigError(f"To be a table, {path} needs rows, and each must be a dict of cells.")

    def plain(value: Any) -> Any:
        is_time = isinstance(value, np.datetime64)
        return str(value) if is_time else value.tolist() if hasattr(value, "tolist") else value

    names = dict.fromkeys(name for record in records for name in record)
    return [(str(name), [plain(record.get(name)) for record in records]) for name in names]
