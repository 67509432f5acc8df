"""CSV and TSV files: finds the separator and the header, and gives the rows below.

pyarrow parses while the lines are regular. It neither numbers lines nor checks quotes, so from the
first block with anything else, such as a comment or a cell of several lines, `csv` takes over.
"""

import contextlib
import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from neurst_like.errors import ConfigError
from neurst_like.readers import summary
from neurst_like.readers.decoding import read_blocks
from neurst_like.readers.files import File
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.formats import headers
from neurst_like.readers.tables.formats.headers import Row
from neurst_like.readers.tables.formats.rows import TOTALS, TypedRows, is_filler

_SEPARATORS = "\t;,|"  # The earlier wins a tie, since a comma may be a decimal mark.


class Delimited(TypedRows):
    """One file. `expected` holds column names that help to tell the header from a title.

    `header` is whether the file has one, or None to find that out.
    """

    def __init__(
        self,
        file: File,
        encoding: str | None,
        expected: set[str],
        findings: Any,
        header: bool | None = True,
    ) -> None:
        self.where = lambda line: f"{file.path}, line {line}"
        self._blocks = functools.partial(read_blocks, file, encoding, findings)
        head = list(itertools.islice(io.StringIO(next(self._blocks(), "")), 100))
        if declared := head and re.fullmatch(r'"?sep=(.)"?\s*', head[0]):
            head[0] = "\n"
        self.separator = declared[1] if declared else _separator(head, expected)
        sample = _sample(head, self.separator)
        super().__init__(file.path, sample, expected, findings, header, int(bool(declared)))

    def below_header(self) -> Iterator[str]:
        blocks, above = self._blocks(), self.header_line
        return itertools.chain(next(blocks).split("\n", above)[above:], blocks)

    def batches(self, indices: Sequence[int], keep_empty: bool) -> Iterator[tuple[Any, list[Any]]]:
        """The line numbers of some rows, and the text of their columns at `indices`."""
        blocks, line = self.below_header(), self.header_line + 1
        # Each batch costs a little for each column, so a wide table gets longer ones.
        while text := "".join(itertools.islice(blocks, min(2 + len(self.names) // 100, 200))):
            if not (table := self._parse_regular(text)):
                break
            yield np.arange(line, line := line + len(table)), [table[i].chunk(0) for i in indices]
        rows = self.rows(itertools.chain([text], blocks), line, keep_empty)
        yield from self._batched(rows, indices)

    def _parse_regular(self, text: str) -> Any:
        """A table with a row for each line, or None if any line needs a closer look."""
        mark, name = re.escape(self.separator), next(filter(None, self.header)).split('"')[0]
        words = "|".join([*TOTALS, re.escape(name.strip())])
        odd = rf'(?im)^[^0-9a-z\n]*(?:$|(?:{words})[ :]*(?:["{mark}]|$))|^[ "]*#'
        cell = rf'(?:"(?:[^"\n]|"")*"| *(?:[^" \n{mark}][^\n{mark}]*)?)'
        whole, names = pa.scalar(text.removesuffix("\n")), list(map(str, range(len(self.header))))
        search, quoted = pc.match_substring_regex, f"^{cell}(?:[\n{mark}]{cell})*$"
        if search(whole, odd).as_py() or ('"' in text and not search(whole, quoted).as_py()):
            return None
        with contextlib.suppress(ValueError):  # Such as a row of another width.
            table = pyarrow.csv.read_csv(
                pa.BufferReader(whole.as_buffer()),
                pyarrow.csv.ReadOptions(block_size=len(text) // 4 + 2**18, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ).combine_chunks()
            longest = [pc.max(pc.binary_length(column)).as_py() for column in table.columns]
            if max(longest) <= csv.field_size_limit() and not any(longest[len(self.names) :]):
                return table
        return None

    def rows(
        self, blocks: Iterable[str], first_line: int, keep_empty: bool = False
    ) -> Iterator[Row]:
        return self._data(self._records(blocks, first_line), keep_empty)

    def _records(self, blocks: Iterable[str], first_line: int) -> Iterator[Row]:
        lines, line = itertools.chain.from_iterable(map(io.StringIO, blocks)), first_line
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        try:
            for row in reader:
                if first_line + reader.line_num > line + 1:  # Stray quotes may have joined rows.
                    joined = self.separator.join(map(str.strip, row))
                    parts = [part.split(self.separator) for part in joined.split("\n")]
                    if len(parts) > 1 and {*map(len, parts)} == {len(row)} != {1}:
                        # Prose has commas, but hardly ever a tab on each line.
                        if self.separator == "\t" or any(
                            all(map(cells.looks_numeric, x)) for x in zip(*parts, strict=True)
                        ):
                            raise csv.Error("a stray quote folds rows together")
                        self._findings.add(summary.FOLDED, self.where(line))
                yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise ConfigError(
                f"{self.where(line)} can't be read as CSV ({error}). "
                "Close its quotes, and double any quote inside a quoted cell."
            ) from error


def _sample(lines: list[str], separator: str) -> list[Row]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), list[Row]()
    with contextlib.suppress(csv.Error):  # An overlong cell, which reading the rows will report.
        rows.extend((reader.line_num, row) for row in reader if not is_filler(row))
    return rows


def _separator(lines: list[str], expected: set[str]) -> str:
    def score(separator: str) -> tuple[int, int]:
        width, count = headers.usual_width(rows := _sample(lines, separator))
        return max((headers.matches(row, expected) for _, row in rows), default=0), count * (
            width > 1
        )

    return max(_SEPARATORS, key=score)
