"""Converts a column's cells, all at once, to numbers or to their distinct texts."""

import contextlib
import functools
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from neurst_like.readers.tables import cells, times

_GAPS = pa.array(["", "NA", "N/A", "NaN", "nan", "NULL", "null", "?"])
_LARGEST = float(np.finfo(np.float32).max)


class Column:
    """Some rows of a column. `values` is text, or an Arrow array of numbers."""

    def __init__(self, values: Any) -> None:
        self.values = pa.array(values, pa.string()) if isinstance(values, list) else values
        self._listed = values if isinstance(values, list) else None
        self.is_text = pa.types.is_string(self.values.type)
        self._parts: dict[tuple[str, str], Any] = {}

    @functools.cached_property
    def plain(self) -> np.ndarray | None:
        """The numbers, if each cell is a gap or a number as a program writes it."""
        if not self.is_text:
            return _floats(self.values)
        with contextlib.suppress(pa.ArrowInvalid):
            for texts in (self.values[:20], self.values):  # Failing is slow, so a few go first.
                gaps = pc.is_in(texts, _GAPS)
                values = _floats(pc.if_else(gaps, None, texts) if gaps.true_count else texts)
            return values if np.isfinite(values).sum() + gaps.true_count == len(values) else None
        return None

    @functools.cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """Each text once, in the order of first appearance, and each row's index among them."""
        encoded = self.values.dictionary_encode(null_encoding="encode")
        texts, indices = encoded.dictionary, encoded.indices.to_numpy()
        if self.is_text:
            return texts.to_pylist(), indices
        spelt = texts.fill_null(0).to_numpy().astype(str)
        return np.where(texts.is_null(nan_is_null=True), "", spelt).tolist(), indices

    @functools.cached_property
    def is_typed(self) -> np.ndarray:
        """For each row of text, whether someone typed it, and it was not stored as a number."""
        if self._listed is None:
            return np.ones(len(self.values), bool)
        return np.array([not isinstance(cell, cells.Number) for cell in self._listed], bool)

    def rows(self, kept: np.ndarray) -> Any:
        """The values of the rows that are `kept`, for another `Column`."""
        if self._listed is None:
            return self.values.filter(kept)
        return list(itertools.compress(self._listed, kept))

    def text(self) -> list[str]:
        return [self.distinct[0][index].lstrip(" ") for index in self.distinct[1].tolist()]

    def cell(self, row: int | np.integer) -> str:
        return self.distinct[0][self.distinct[1][row]].lstrip(" ")

    def matches(self, pattern: str) -> np.ndarray:
        flags = pc.match_substring_regex(self._folded, f"^(?:{pattern})$")
        return flags.to_numpy(zero_copy_only=False)[self.distinct[1]]

    def numbers(self, mark: str) -> np.ndarray:
        """As float64, given the decimal mark: NaN where missing, infinity where it is no number."""
        if self.plain is not None and (mark == "." or not self.is_text):
            return self.plain
        valid = pc.match_substring_regex(self._folded, f"^{cells.NUMBER[mark]}$")
        bare = pc.replace_substring_regex(self._folded, f"[^0-9e{mark}-]", "")
        values = _floats(pc.if_else(valid, pc.replace_substring(bare, ",", "."), "inf"))
        values = np.where(self.matches(cells.GAP), np.nan, values[self.distinct[1]])
        if mark == "." or self.is_typed.all():
            return values
        return np.where(self.is_typed, values, self.numbers("."))

    def seconds(self, form: str) -> np.ndarray:
        """Dates or times in the format `form`: NaN where missing, infinity where it is none."""
        values, valid = times.seconds(self._rewritten, form, np.where)
        values = np.where(valid, values, np.inf)[self.distinct[1]]
        return np.where(self.matches(cells.GAP), np.nan, values)

    def _rewritten(self, rewrite: times.Rewrite) -> np.ndarray:
        (first, *rules), replace = rewrite.rules, pc.replace_substring_regex
        if first not in self._parts:
            # The first rule leaves only the date or only the time, of which far fewer are distinct.
            self._parts[first] = replace(self._folded, *first).dictionary_encode()
        texts = self._parts[first].dictionary
        for rule in rules:
            texts = replace(texts, *rule)
        fits = pc.match_substring_regex(texts, f"^{rewrite.result}$")
        words = pc.split_pattern(
            pc.utf8_slice_codeunits(pc.if_else(fits, texts, rewrite.otherwise), 1), " "
        )
        numbers = _floats(words.flatten()).reshape(len(texts), -1)
        return numbers[self._parts[first].indices.to_numpy()].T

    @functools.cached_property
    def _folded(self) -> Any:
        return pa.array(map(cells.fold, self.distinct[0]), pa.string())


def _floats(values: Any) -> np.ndarray:
    """As float64, with infinity for what a model's float32 can't hold."""
    wide = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    # Every NaN gets the same bits, since they are hashed.
    return np.where(np.isnan(wide), np.nan, np.where(abs(wide) > _LARGEST, np.inf, wide))
