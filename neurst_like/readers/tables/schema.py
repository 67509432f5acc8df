"""What a model must remember of its training table, and how rows become its inputs."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError, suggest
from neurst_like.readers.indexed import derived, in_order, summaries_of
from neurst_like.readers.store import cached, key_of
from neurst_like.readers.summary import TableSummary, counted, warned
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.measuring import BATCH, is_text, measure

SIGMAS = {0x3C2: 0x3C3}  # The final form of the small sigma, and the usual one.


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """Plain JSON values: save `dataclasses.asdict(schema)`, load `TableSchema(**saved)`."""

    numeric: list[str]
    """The columns of numbers, dates and times."""
    means: list[float]
    deviations: list[float]
    categorical: list[str]
    vocabularies: list[list[str]]
    """A category's id is its position plus one. Id 0 is for empty and unseen ones."""
    classes: list[str] | None = None
    """The target's classes, or None if it is a number or absent."""
    target_mean: float = 0.0
    target_deviation: float = 1.0
    # Version 1 lacked the rest. They stay out of `repr`, which is hashed, so that its runs resume.
    origins: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    """What is subtracted from each float64 column before it becomes float32, and from its mean."""
    target_origin: float | None = dataclasses.field(default=None, repr=False)
    """The same for the target, which `encoded` leaves to the caller. None unless it is float64."""
    dates: dict[str, str] = dataclasses.field(default_factory=dict, repr=False)
    """The format of each column of dates or times."""
    cycles: dict[str, list[float]] = dataclasses.field(default_factory=dict, repr=False)
    """The periods, in seconds, for which such a column adds a sine and a cosine."""
    merge_spellings: bool = dataclasses.field(default=True, repr=False)
    version: int = dataclasses.field(default=1, repr=False)

    @classmethod
    def fit(cls, source: Source, max_categories: int | None = None) -> Self:
        """Measures the rows of `source`, which should be the training rows alone.

        Every category is kept, unless `max_categories` limits each column to its commonest.
        """
        if not len(source) or (max_categories is not None and max_categories < 1):
            raise ConfigError("A schema needs at least one row, and `max_categories` of 1 or more.")
        tables = _tables_of(source)
        dates = {name: form for table in tables for name, form in table.dates}
        key = key_of(source.fingerprint(), max_categories, dates)
        _, measured = cached("schema", key, lambda _: measure(source, max_categories, dates))
        words = (word for vocabulary in measured["vocabularies"] for word in vocabulary)
        folded = [table.merged for table in tables] or (x == cells.category(x) for x in words)
        return cls(**measured, dates=dates, merge_spellings=all(folded), version=2)

    def encode(self, columns: Mapping[str, Any], standardise: bool = True) -> dict[str, np.ndarray]:
        """Gives `numeric`, float32 [n, k], standardised and 0 where empty; and `categorical`,
        int32 ids [n, m]. Either may have no columns."""
        for i, name in enumerate((*self.numeric, *self.categorical)):
            if name not in columns or is_text(columns[name]) != (i >= len(self.numeric)):
                raise _other_kind(name)
        count = len(next(iter(columns.values())))
        numbers = {
            name: np.asarray(columns[name], "f8" if name in self.origins else "f4").astype("f8")
            for name in self.numeric
        }
        features = self.features(numbers, np)
        numeric = np.reshape(features, (len(features), count)).T
        if standardise:
            means, deviations = self.standardisation
            numeric = np.nan_to_num((numeric - means) / deviations)
        categorical = np.empty((count, len(self.categorical)), np.int32)
        for i, (name, ids) in enumerate(zip(self.categorical, self.ids, strict=True)):
            categorical[:, i] = [ids.get(x) or ids.get(self.key(x), 0) for x in columns[name]]
        return {"numeric": numeric.astype(np.float32, "C"), "categorical": categorical}

    def encoded(self, source: Source, *, standardise: bool = True) -> Source:
        """`source` with its inputs encoded, and its target as a class id or in its own units.

        Without `standardise`, numbers keep their units and their NaNs, for the model to handle.
        """

        def look_up(rows: np.ndarray) -> Batch:
            if isinstance(batch := source.read(rows), Mapping):
                return self.encode(batch, standardise)
            return self.encode(batch[0], standardise), self._targets(batch[1]), *batch[2:]

        later = [self.origins, self.target_origin, self.cycles]
        key = key_of(source.fingerprint(), self, standardise, *(later if any(later) else ()))
        encoded = derived(source, look_up, key)
        unknown = cached("checked", key_of(key, self.version), lambda _: self._check(source))[1]
        if unknown and encoded.summaries:
            encoded.summaries = (warned(encoded.summaries[0], unknown), *encoded.summaries[1:])
        return encoded

    def features(self, numbers: Mapping[str, Any], library: Any) -> list[Any]:
        """The columns of `numeric`, from float64 vectors. `library` is NumPy or TensorFlow."""
        features = [numbers[name] - self.origins.get(name, 0.0) for name in self.numeric]
        for name, periods in self.cycles.items():
            for period in periods:
                angle = numbers[name] % period * (math.tau / period)
                features += [library.sin(angle), library.cos(angle)]
        return features

    @property
    def standardisation(self) -> tuple[list[float], list[float]]:
        """The mean and the deviation of each of `features`."""
        waves = 2 * sum(map(len, self.cycles.values()))
        return self.means + [0.0] * waves, self.deviations + [1.0] * waves

    @functools.cached_property
    def ids(self) -> list[dict[str, int]]:
        """For each categorical column, the id that each `key` stands for."""
        return [self._numbered(words) for words in self.vocabularies]

    def key(self, text: str) -> str:
        """What a cell is looked up by. An export can't tell where a sigma takes its final form."""
        return (
            cells.category(text).translate(SIGMAS) if self.merge_spellings else cells.spelling(text)
        )

    @functools.cached_property
    def _class_ids(self) -> dict[str, int]:
        return self._numbered(self.classes or [])

    def _numbered(self, words: list[str]) -> dict[str, int]:
        if not self.merge_spellings:
            return {word: number for number, word in enumerate(words, 1)}
        ids = {word.translate(SIGMAS): number for number, word in enumerate(words, 1)}
        for word, number in list(ids.items()) if self.version == 1 else ():
            # Such a model was trained with `1,500` and `1.500` read as `1.5`.
            if found := re.fullmatch(r"(-?[1-9][0-9]{0,2})(?:\.([0-9]{1,3}))?", word):
                for mark in ".,":
                    ids.setdefault(f"{found[1]}{mark}{found[2] or '':0<3}", number)
        return ids

    def _check(self, source: Source) -> list[str]:
        """Refuses now what would be refused in the middle of training. Warns of new categories."""
        dated = {name for table in _tables_of(source) for name, _ in table.dates}
        doubtful = dated.symmetric_difference(self.dates).intersection(self.numeric)
        unknown = {name: collections.Counter[str]() for name in self.categorical}
        for rows in in_order(len(source), BATCH):
            if not isinstance(columns := source.read(rows), Mapping):
                self._targets(columns[1])
                columns = columns[0]
            ids = self.encode(columns, standardise=False)["categorical"]
            for name in doubtful if _tables_of(source) else ():
                if not np.isnan(columns[name]).all():
                    raise _other_kind(name)
            for name, column in zip(self.categorical, ids.T, strict=True):
                unknown[name].update(filter(None, columns[name][column == 0]))
        return [
            f"In {counted(found.total(), 'row')} of {len(source):,}, the column '{name}' has a "
            f"category that the model doesn't know, such as {next(iter(found))[:60]!r}. It counts "
            "as empty."
            for name, found in unknown.items()
            if found
        ]

    def _targets(self, values: np.ndarray) -> np.ndarray:
        if is_text(values) != bool(ids := self._class_ids):
            raise ConfigError(
                "The target is not of the kind that the model was trained on. "
                f"Read the table with classify={bool(ids)}."
            )
        if not ids:
            return values.astype(np.float64 if self.target_origin else np.float32)
        found = np.array([ids.get(x) or ids.get(self.key(x), 0) for x in values], np.int32)
        for unknown in values[found == 0]:
            raise ConfigError(
                f"The target class '{unknown}' is in no training row."
                f"{suggest(unknown, ids)} Correct it, or add training rows of it."
            )
        return found - 1


def _other_kind(name: str) -> ConfigError:
    return ConfigError(
        f"The column '{name}' is missing, or not of the kind that the model was trained on. "
        "Read the table with `read_table(path, schema=schema)`."
    )


def _tables_of(source: Source) -> list[TableSummary]:
    return [summary for summary in summaries_of(source) if isinstance(summary, TableSummary)]
