"""Pairs of texts that belong together, from a table of pairs or from one of labelled texts."""

import dataclasses
from typing import Self

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers.files import Locations
from neurst_like.readers.listings import TextTable
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import table_files
from neurst_like.readers.text.columns import LABEL_NAMES

_GRADES = ("label", "score")  # In a table of pairs, these say how well the two texts match.


@dataclasses.dataclass(frozen=True)
class PairColumns:
    """The columns that `EmbeddingTask` reads. None is one that is absent, or not yet looked for."""

    text: str | None
    positive: str | None
    negative: str | None
    label: str | None

    @property
    def texts(self) -> list[str]:
        return [name for name in (self.text, self.positive, self.negative) if name]

    def text_in(self, path: Locations, encoding: str | None) -> str:
        """The column of the texts to embed."""
        return self.text or ("anchor" if "anchor" in self._header(path, encoding) else "text")

    def found_in(self, path: Locations, encoding: str | None) -> Self:
        """With the usual names in place of those that were not given."""
        header, text = self._header(path, encoding), self.text_in(path, encoding)
        if self.label and (self.positive or self.negative):
            raise ConfigError(
                "EmbeddingTask.label makes pairs of its own, so it can't go with `positive` or "
                "`negative`. Set one or the other."
            )
        if not self.label and (self.positive or self.negative or "positive" in header):
            negative = self.negative or ("negative" if "negative" in header else None)
            found = type(self)(text, self.positive or "positive", negative, None)
            for name in sorted({*_GRADES} & {*header} - {*map(column_name, found.texts)}):
                raise ConfigError(
                    f"{path} has the column '{name}', but every row is trained on as a pair that "
                    "belongs together. Keep only such rows, and drop that column."
                )
            return found
        labels = [self.label] if self.label else [name for name in header if name in LABEL_NAMES]
        if len(labels) != 1:
            raise ConfigError(
                f"Can't tell how to make pairs from {path}, which has {', '.join(header)[:200]}. "
                "Name the texts as EmbeddingTask.text, and either the texts that go with them as "
                "EmbeddingTask.positive, or their labels as EmbeddingTask.label."
            )
        return type(self)(text, None, None, labels[0])

    def _header(self, path: Locations, encoding: str | None) -> list[str]:
        usual = ["anchor", "text", "positive", *LABEL_NAMES]
        expected = [*self.texts, *([self.label] if self.label else []), *usual]
        return list(TextTable(table_files(path)[0], expected, encoding=encoding).names)


def partners(labels: np.ndarray) -> np.ndarray:
    """For each row, another one with its label, or itself if there is none. Each is taken once."""
    # NumPy has frozen RandomState's stream, so an upgrade changes no pair.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, firsts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    following = np.arange(1, len(labels) + 1)
    following[firsts + counts - 1] = firsts
    return order[following][np.argsort(order)]
