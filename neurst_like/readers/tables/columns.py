"""A table of any format as chunks of columns, so that all go through the same rules."""

import collections
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError, suggest
from neurst_like.readers import other_formats
from neurst_like.readers.files import WORKBOOK_SUFFIXES, File, find
from neurst_like.readers.splits import folder_split
from neurst_like.readers.summary import UNNAMED, Findings, named_as
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.formats.json_records import JsonRecords
from neurst_like.readers.tables.held import Held, Tables, held
from neurst_like.readers.tables.saved_datasets import saved_shards

TEXT_SUFFIXES = (".csv", ".tsv", ".tab")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", ".pq", ".parq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_ARROW_SUFFIXES = (".arrow", ".feather")
_UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods")
_SPLIT_COLUMNS = ("split", "subset")
_SPARK_NULL = "__HIVE_DEFAULT_PARTITION__"

Chunk = tuple[np.ndarray, dict[str, Any]]  # Some rows' numbers, and a `Column` for each name.


def holds_tables(path: Tables) -> bool:
    """Whether its files are named as tables, and so are not plain text."""
    suffixes = {file.suffix for file in find(held(path))}
    known = (*SUFFIXES, *_ARROW_SUFFIXES, *JSON_LINES_SUFFIXES, *WORKBOOK_SUFFIXES)
    return suffixes == {".json"} or not suffixes.isdisjoint((*known, *_UNREAD_SUFFIXES))


def table_files(path: Tables, findings: Findings | None = None) -> list[File]:
    """Those of the first kind that there is: CSV and Parquet, Arrow, JSON Lines or workbooks.

    Beside an earlier kind, a later one is more likely a log, a description or a copy than a part.
    """

    def is_table(file: File) -> bool:
        is_spark = file.path.split("/")[-1].startswith("part-")
        return file.suffix in SUFFIXES or is_spark or isinstance(file, Held)

    files = find(held(path))
    if not any(map(is_table, files)) and (shards := saved_shards(files)):
        return shards
    kinds = (_ARROW_SUFFIXES, JSON_LINES_SUFFIXES, WORKBOOK_SUFFIXES)
    kind = next((kind for kind in kinds if any(file.suffix in kind for file in files)), ())
    fits = is_table if any(map(is_table, files)) else lambda file: file.suffix in kind
    tables = named_as(files, fits, findings or Findings())
    return [f for f in tables if f.size] or tables  # Spark writes a file for an empty partition.


class TableFile:
    """One file of a table, with the columns that Spark keeps in folder names (`year=2020/`).

    With a `split`, only the rows that the column `split` gives to it are read, less that column.
    With `nested`, a cell that holds a list or an object gives its JSON, and is not refused.
    """

    def __init__(
        self,
        file: File,
        expected: Any = (),
        encoding: str | None = None,
        findings: Any = None,
        *,
        header: bool | None = None,
        split: str | None = None,
        nested: bool = False,
    ) -> None:
        self.file, self.findings = file, (findings := findings or Findings())
        wanted = set(map(cells.column_name, expected))
        stored = _opened(file, encoding, wanted, findings, header, nested)
        self.stored, self._places = stored, {name: i for i, name in enumerate(stored.names)}
        self.findings.add(UNNAMED, file.path, stored.names.count(""))
        folders = [part.partition("=") for part in file.name.split("/")[:-1] if "=" in part]
        self._partitions = {
            cells.column_name(name): "" if value == _SPARK_NULL else urllib.parse.unquote(value)
            for name, _, value in folders
            if cells.column_name(name) not in self._places
        }
        # pandas saves its row index without a name, or under this one.
        named = [name for name in stored.names if name and not name.startswith("_index_level_")]
        marks = (name for name in named if name in _SPLIT_COLUMNS and name not in wanted)
        self._split, self.split_column = split, next(marks, None)
        self.names = [x for x in (*named, *self._partitions) if not split or x != self.split_column]

    def splits(self) -> list[str]:
        """Those that a column `split` gives rows to. One that names none is an ordinary column."""
        if not (name := self.split_column):
            return []
        found = {text for _, columns in self.chunks([name]) for text in columns[name].distinct[0]}
        others = sorted(text for text in found if not folder_split(text))
        if others and len(others) < len(found):
            raise ConfigError(
                f"{self.file.path}: the column '{name}' has {others[0]!r}, which is no split, "
                "though others are. Mark each row as train, validation or test, or rename it."
            )
        return sorted({split for text in found if (split := folder_split(text))})

    def require(self, names: Collection[str]) -> None:
        for name in sorted(set(names).difference(self.names, [self.split_column])):
            has = "Its header has" if self.stored.has_header else "It has no header, only"
            raise ConfigError(
                f"{self.file.path} has no column '{name}'.{suggest(name, self.names)} "
                f"{has}: {', '.join(self.names)[:500]}."
            )

    def chunks(self, names: Sequence[str], keep_empty: bool = False) -> Iterator[Chunk]:
        """With `keep_empty`, a CSV's row of empty cells counts, unless no other row follows."""
        from neurst_like.readers.tables.values import Column

        self.require(names)
        counts = collections.Counter(self.names)
        if twice := [name for name in names if counts[name] > 1]:
            raise ConfigError(f"{self.file.path} has two columns '{twice[0]}'. Rename one.")
        places = {name: self._places[name] for name in names if name in self._places}
        for numbers, arrays in self._batches([*places.values()], keep_empty):
            columns = {name: Column([x] * len(numbers)) for name, x in self._partitions.items()}
            yield numbers, columns | dict(zip(places, map(Column, arrays), strict=True))

    def _batches(self, places: list[int], keep_empty: bool) -> Iterator[tuple[Any, list[Any]]]:
        from neurst_like.readers.tables.values import Column

        if not (self._split and self.split_column):
            yield from self.stored.batches(places, keep_empty)
            return
        marks = self._places[self.split_column]
        for numbers, arrays in self.stored.batches([*places, marks], keep_empty):
            texts, indices = Column(arrays.pop()).distinct
            ours = np.array([folder_split(text) == self._split for text in texts])[indices]
            if ours.any():
                yield numbers[ours], [Column(array).rows(ours) for array in arrays]


def _opened(
    file: File,
    encoding: str | None,
    wanted: set[str],
    findings: Findings,
    header: bool | None,
    nested: bool,
) -> Any:
    """The reader of the file's format."""
    # Only now, since every job imports the readers, and pyarrow takes time and memory.
    from neurst_like.readers.tables.formats.arrow import ArrowTable
    from neurst_like.readers.tables.formats.delimited import Delimited
    from neurst_like.readers.tables.formats.parquet import Parquet
    from neurst_like.readers.tables.formats.workbook import Workbook

    if file.suffix in (".json", *JSON_LINES_SUFFIXES):
        return JsonRecords(file, encoding, nested)
    if file.suffix in _ARROW_SUFFIXES:
        return ArrowTable(file, nested)
    with file.open_unpacked() as stream:
        start = stream.read(other_formats.START_BYTES)
    if start.startswith(b"PAR1") or file.suffix == ".parquet":
        return Parquet(file, nested)
    # Some programs give text such a name.
    if file.suffix in WORKBOOK_SUFFIXES and start.startswith(b"PK\3\4"):
        return Workbook(file, wanted, findings, header)
    other_formats.require_delimited(file, start)
    return Delimited(file, encoding, wanted, findings, header)
