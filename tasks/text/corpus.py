"""A task's text: the lines of text files, or a table's columns, and never a record's syntax."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers import read_text, splits
from neurst_like.readers.files import File, Locations, find
from neurst_like.readers.indexed import derived, in_order
from neurst_like.readers.tables.columns import holds_tables
from neurst_like.readers.text.columns import read_text_columns

_RECORD = re.compile(rb'\s*\[?\s*\{\s*"[^"\n]*"\s*:')
_NULS_AND_BOMS = b"\0\xef\xbb\xbf\xfe\xff"  # Without these, UTF-16's ASCII is plain ASCII.
_ROWS_AT_ONCE = 4096


def lines_of(path: Locations, split: str, encoding: str | None) -> Source | None:
    """The lines that are not blank, of the text files that hold `split`."""
    files = splits.corpus_files(find(path), split)
    require_plain_text(files)
    paths = [file.path for file in files]
    return read_text(paths, skip_empty=True, encoding=encoding) if paths else None


def columns_of(
    path: Locations, columns: Sequence[str], split: str, encoding: str | None, skip_empty: bool
) -> Source | None:
    """The rows of `split`, as the readers of lines give theirs: one array, or a tuple of them."""
    if (table := read_text_columns(path, columns, split, encoding=encoding)) is None:
        return None
    if skip_empty:
        batches = map(table.read, in_order(len(table), _ROWS_AT_ONCE))
        filled = [np.all([batch[name] != "" for name in columns], 0) for batch in batches]
        table = table.subset(np.flatnonzero(np.concatenate(filled)))
        if not len(table):
            raise ConfigError(f"No {split} row of {path} has text in {' and '.join(columns)}.")
    return _as_lines(table, columns)


def rows_to_predict(path: str, column: str, encoding: str | None) -> Source:
    """A table, which gives `column` and `row`, or else every line of text files."""
    if not holds_tables(path):
        require_plain_text(find(path))
        return read_text(path, encoding=encoding)
    table = read_text_columns(path, [column], encoding=encoding)
    assert table is not None
    return table


def lines_to_predict(path: str, column: str, encoding: str | None) -> Source:
    """`rows_to_predict`, with only the strings of a table."""
    rows = rows_to_predict(path, column, encoding)
    return _as_lines(rows, [column]) if holds_tables(path) else rows


def require_plain_text(files: Sequence[File]) -> None:
    for file in filter(holds_records, files):
        raise ConfigError(
            f"{file.path} holds JSON records, whose braces and keys would be taken for text. To "
            "have the records read, name it .jsonl. Or else leave it out of the path."
        )


@functools.cache
def holds_records(file: File) -> bool:
    with file.open_unpacked() as stream:
        return bool(_RECORD.match(stream.read(1024).translate(None, _NULS_AND_BOMS)))


def _as_lines(table: Source, columns: Sequence[str]) -> Source:
    def look_up(rows: np.ndarray) -> Batch:
        sides = tuple(map(table.read(rows).__getitem__, columns))
        return sides if len(sides) > 1 else sides[0]

    return derived(table, look_up, table.fingerprint())
