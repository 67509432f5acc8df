"""Settles each column's kind and each file's decimal mark, and writes the rows to the cache."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers import summary
from neurst_like.readers.files import File
from neurst_like.readers.tables import cells, times
from neurst_like.readers.tables.columns import TEXT_SUFFIXES, Chunk, TableFile
from neurst_like.readers.tables.kinds import Tally
from neurst_like.readers.tables.labels import require_one_common_spelling

_PARSED_ONCE_BYTES = 64 << 20  # A larger table is parsed again, so that memory stays bounded.
_MOST_SIZES = 32  # `16GB` and `32GB` make good categories, but a column of weights doesn't.


@dataclasses.dataclass
class Conversion:
    """Each row is stored as four-byte cells: a category's code, a float32, or half a float64."""

    target: str | None
    kinds: dict[str, bool | None]  # True for a category, False for a number, None to infer it.
    exclude: list[str] | None  # Every other column is inferred, unless this is None.
    decimal: str | None
    encoding: str | None
    merge_spellings: bool | None
    date_order: str | None
    header: bool | None
    dates: dict[str, str] | None = None  # Each column of dates' format. None infers them.
    precise: list[str] | None = None  # The columns of float64. None infers them.

    def run(self, files: dict[File, str | None], folder: Path) -> dict[str, Any]:
        """`files` have the split whose rows to take from each, or None for all of them."""
        kinds, self._findings = self.kinds, summary.Findings()
        tables = [
            TableFile(file, kinds, self.encoding, self._findings, header=self.header, split=split)
            for file, split in files.items()
        ]
        self._path = tables[0].file.path
        if self.exclude is not None:
            tables[0].require([*kinds, *self.exclude])  # A misspelt name would exclude nothing.
            found = {name for table in tables for name in table.names} - set(self.exclude)
            kinds = dict.fromkeys(sorted(found)) | kinds
        predicting = self.exclude is None and not self.target  # Even an empty row gets an answer.
        chunks: Any = functools.partial(TableFile.chunks, names=[*kinds], keep_empty=predicting)
        # Compressed bytes may grow tenfold.
        size = sum(f.size * (1 if f.name.lower().endswith(TEXT_SUFFIXES) else 10) for f in files)
        if size <= _PARSED_ONCE_BYTES:
            chunks = {table: list(chunks(table)) for table in tables}.get
        tallies = _tallies(kinds, (chunk for table in tables for chunk in chunks(table)))
        columns = self._settle(kinds, tallies)
        numeric = [name for name in columns if name not in self._codes and name not in self._dates]
        plain = all(tallies[name].plain for name in numeric)
        sha, counts = hashlib.sha256(), dict.fromkeys(tables, 0)
        with (folder / "rows").open("wb") as rows, (folder / "numbers").open("wb") as numbers:
            for table in tables:
                sure = plain and table.stored.separator != ";"
                mark = self.decimal or _decimal_mark(table, () if sure else chunks(table), numeric)
                for chunk in chunks(table):
                    block = [part for x in columns for part in self._cells(table, chunk, x, mark)]
                    sha.update(data := np.array(block).T.tobytes())
                    rows.write(data)
                    counts[table] += numbers.write(chunk[0].data) // chunk[0].itemsize
        if not (count := sum(counts.values())):
            raise ConfigError(f"{self._path} has no rows below its header. Check the file.")
        if not set(columns) - {self.target}:
            raise ConfigError(f"{self._path} has no column left to learn from. Name one.")
        for name in self._codes:
            self._check_categories(name, tallies.get(name))
        # A run resumes only if these facts, whose hash is the fingerprint, are the same.
        words = {name: list(found) for name, found in self._codes.items()}
        facts = {"rows": count, "columns": columns, "categories": words, "sha": sha.hexdigest()}
        return {
            "facts": facts | ({"precise": sorted(self._precise)} if self._precise else {}),
            "dates": self._dates,
            "counts": [*counts.values()],
            "warnings": self._findings.warnings,
        }

    def _settle(self, kinds: dict[str, bool | None], tallies: dict[str, Tally]) -> list[str]:
        """Decides which columns are categories, dates and float64, and returns those to keep."""
        self._dates: dict[str, str] = {}
        is_category = {name: kind for name, kind in kinds.items() if kind is not None}
        for name, tally in sorted(tallies.items()):
            # By majority, so that one typing slip is refused instead of changing the column's kind.
            numbers = tally.numbers + tally.quantities * (name == self.target)
            if tally.filled < 2 * tally.dates if self.dates is None else name in self.dates:
                self._dates[name], is_category[name] = self._date_format(name, tally), False
            elif tally.filled or name == self.target:
                is_category.setdefault(name, tally.filled > 2 * numbers)
            self._findings.add(summary.EMPTY, name, name not in is_category)
        columns = sorted(is_category)
        self._codes: dict[str, Any] = {name: {} for name in columns if is_category[name]}
        self._texts = {name: collections.Counter[str]() for name in self._codes}
        self._code_of = functools.cache(self._code)
        wide = self.precise
        if wide is None:
            wide = [name for name, tally in tallies.items() if tally.needs_float64]
        self._precise = {*wide, *self._dates}.intersection(columns).difference(self._codes)
        return columns

    def _date_format(self, name: str, tally: Tally) -> str:
        if (known := (self.dates or {}).get(name, times.EVIDENT)) != times.EVIDENT:
            return known if known == times.CLOCK else self.date_order or known
        if not (form := tally.date_format(self.date_order)):
            raise ConfigError(
                f"{self._path}, column '{name}': nothing shows which part of {tally.needs_order!r} "
                "is the day. Set `date_order` to 'dmy', 'mdy' or 'ymd'."
            )
        return times.EVIDENT if self.dates and form == times.CLOCK else form

    def _cells(self, table: TableFile, chunk: Chunk, name: str, mark: str) -> np.ndarray:
        """A column's four-byte cells, as [1 or 2, rows]."""
        numbers, column, where = chunk[0], chunk[1][name], table.stored.where
        if name in self._codes:
            texts, indices = column.distinct
            self._texts[name].update(dict(zip(texts, np.bincount(indices).tolist(), strict=True)))
            values = np.array([self._code_of(name, text) for text in texts], np.int32)[indices]
            empty = values == self._codes[name].get("", [-1])[0]
        else:
            form = self._dates.get(name)
            values = column.seconds(form) if form else column.numbers(mark)
            empty = np.isnan(values := values.astype("f8" if name in self._precise else "f4"))
        for row in np.flatnonzero(np.isinf(values)):
            mend = "set `classify` to True" if name == self.target else "list it in `categorical`"
            wanted = f"a finite number with '{mark}' as its decimal mark"
            if name in self._dates:
                wanted = times.described(self._dates[name])
            raise ConfigError(
                f"{where(numbers[row])}, column '{name}': '{column.cell(row)[:60]}' is not "
                f"{wanted}. Correct the column, or {mend}."
            )
        for row in np.flatnonzero(empty) if name == self.target else ():
            mend = "Fill it in, or delete the row."
            raise ConfigError(f"{where(numbers[row])}: the target '{name}' is empty. {mend}")
        return values.view(np.int32).reshape(len(values), -1).T

    def _code(self, name: str, text: str) -> int:
        codes, spelt = self._codes[name], cells.spelling(text)
        category = spelt if self.merge_spellings is False else cells.category(text)
        code, first = codes.setdefault(category, (len(codes), spelt))
        if spelt != first:
            self._findings.add(summary.MERGED, f"{spelt!r} with {first!r} in the column '{name}'")
        return code

    def _check_categories(self, name: str, tally: Tally | None) -> None:
        """`tally` is None for a column that was listed as categorical."""
        texts, where = self._texts[name], f"{self._path}, column '{name}'"
        if self.merge_spellings is None and len(texts) > len(self._codes[name]):
            codes = {text: self._code_of(name, text) for text in texts}
            require_one_common_spelling(texts, codes, lambda _: where)
        if tally and self.dates is None and tally.filled < 2 * tally.quantities:
            self._findings.add(summary.UNITS, name)
            if len(self._codes[name]) > _MOST_SIZES:
                raise ConfigError(
                    f"{where} holds numbers with units, such as {texts.most_common(1)[0][0]!r}. "
                    "Take the units out, or list it in `categorical`."
                )


def _tallies(kinds: dict[str, bool | None], chunks: Iterable[Chunk]) -> dict[str, Tally]:
    tallies = {name: Tally() for name, kind in kinds.items() if not kind}
    for _, columns in chunks:
        for name, tally in tallies.items():
            tally.add(columns[name])
    return tallies


def _decimal_mark(table: TableFile, chunks: Iterable[Chunk], numeric: list[str]) -> str:
    """The decimal mark of the file's numbers. Raises if it is ambiguous and changes a value."""
    # Semicolons come from places that write a thousand as 1.000. Elsewhere a point is decimal.
    doubtful = ".*[,.].*" if table.stored.separator == ";" else ".*,.*"
    votes, doubt = collections.Counter[str](), ""
    for numbers, columns in chunks:
        for name in (name for name in numeric if columns[name].is_text):
            typed = columns[name].is_typed
            point, comma = (columns[name].matches(cells.NUMBER[mark]) & typed for mark in ".,")
            votes.update({".": (point & ~comma).sum(), ",": (comma & ~point).sum()})
            for row in np.flatnonzero(point & comma & columns[name].matches(doubtful))[:1]:
                where = f"{table.stored.where(numbers[row])}, column '{name}'"
                doubt = doubt or f"{where}: {columns[name].text()[row]!r}"
        if votes.total():
            return "," if votes[","] > votes["."] else "."
    if doubt:
        raise ConfigError(f"{doubt} may have decimals or thousands. Set `decimal` to '.' or ','.")
    return "."
