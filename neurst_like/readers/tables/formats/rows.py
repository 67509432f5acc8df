"""Tables that people type: a title may come before the header, and notes among the rows."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers import summary
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.formats import headers
from neurst_like.readers.tables.formats.headers import Row

TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt")

_RULE = re.compile(r"\s*[-=_]{3,}[-=_\s]*")


class TypedRows:
    """What a CSV and a sheet share: finding the header, and telling the rows of data below it.

    Args:
        path: The file's.
        sample: Its first rows that hold something.
        expected: Column names that help to tell the header from a title.
        header: Whether it has one, or None to find that out.
        preamble: How many of its first lines are known to be no rows.
    """

    separator = ""
    where: Callable[[int], str]

    def __init__(
        self,
        path: str,
        sample: list[Row],
        expected: set[str],
        findings: Any,
        header: bool | None,
        preamble: int = 0,
    ) -> None:
        if not sample:
            raise ConfigError(f"{path} is empty. Check the path.")
        self._findings = findings
        self.header_line, self.header = headers.header(sample, expected)
        if header is None:
            header = headers.is_header(sample, self.header_line, expected, self.where)
        self.has_header = header
        if not header:
            above = headers.titles(sample, self.header_line)
            self.header_line = above[-1] if above else preamble
            self.header = headers.numbered(sample)
            findings.add(summary.HEADLESS, path, not expected)
        for title in (line for line, _ in sample if line < self.header_line + (not header)):
            findings.add(summary.SKIPPED, self.where(title))
        self.names = names = list(map(cells.column_name, self.header))
        while names and not names[-1]:
            names.pop()
        if names and names[0] not in expected and names[0].lstrip("#_") in expected - {*names}:
            names[0] = names[0].lstrip("#_")  # `numpy.savetxt` starts its header with a #.

    def _data(self, records: Iterable[Row], keep_empty: bool) -> Iterator[Row]:
        """Those of `records`, which are below the header, that are data."""
        width, totals, last = len(self.names), [], 0
        empty: list[Row] = []  # Held back until it is clear that another row follows.
        for line, row in records:
            hashed = (first := next(filter(str.strip, row), "")).startswith("#")
            if keep_empty and not first and max(1, len(row)) >= width:
                empty.append((line, row or [""]))
            elif is_filler(row) or row == self.header or (hashed and len(row) == 1 < width):
                self._findings.add(summary.SKIPPED, self.where(line), bool(row))
            elif len(row) < width or any(map(str.strip, row[width:])):
                model = f"the header on line {self.header_line}" if self.has_header else "a row"
                raise ConfigError(
                    f"{self.where(line)} has {len(row)} cells, but {model} has {width}. If the "
                    "file is not cut off, add the missing cells or put quotes round those that "
                    f"hold {self.separator!r}."
                )
            else:
                yield from (*empty, (line, row))
                empty, last = [], line
                if first.strip(" :").lower() in TOTALS:
                    totals.append(line)
                if hashed and first == row[0] and first.upper() != "#N/A":
                    self._findings.add(summary.HASHED, self.where(line))
        if totals == [last]:
            raise ConfigError(f"{self.where(last)} is a row of totals. Delete it.")
        for line, _ in empty:
            self._findings.add(summary.SKIPPED, self.where(line))

    def _batched(self, rows: Iterator[Row], indices: Sequence[int]) -> Iterator[tuple[Any, Any]]:
        while batch := dict(itertools.islice(rows, 200 + 400_000 // len(self.header))):
            yield np.array([*batch]), [[row[i] for row in batch.values()] for i in indices]


def is_filler(row: list[str]) -> bool:
    joined = "".join(row)
    return not joined.strip() or bool(_RULE.fullmatch(joined) and _RULE.fullmatch(row[0]))
