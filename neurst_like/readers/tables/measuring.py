"""Measures a table's training rows, for its schema."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.readers.files import natural_order
from neurst_like.readers.indexed import in_order
from neurst_like.readers.tables import times

BATCH = 8192

_MOST_CATEGORIES, _MOST_CLASSES = 1_000_000, 10_000
_FAR = 8  # In deviations from zero. Nearer than this, float32 loses at most three bits.


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OU"


class _Numbers:
    """One column's statistics, gathered a piece at a time."""

    def __init__(self) -> None:
        self.is_float64 = False
        self._pieces: list[tuple[int, float, float]] = []
        self._ranges: list[list[float]] = []

    def add(self, values: np.ndarray, is_date: bool) -> None:
        self.is_float64 |= values.dtype == np.float64
        if (known := values[~np.isnan(values)].astype(np.float64)).size:
            self._pieces.append((known.size, known.mean(), known.var()))
            if is_date:
                phases = np.stack([known, *(known % period for period in times.CYCLES)])
                self._ranges += [phases.min(1), phases.max(1)]

    def moments(self) -> tuple[float, float, float]:
        """What to subtract first, the mean of what is left, and the standard deviation."""
        counts, means, variances = np.transpose(self._pieces or [(1, 0, 0)])
        mean = means[0] + np.average(means - means[0], weights=counts)  # Exact if all are equal.
        deviation = np.sqrt(np.average(variances + (means - mean) ** 2, weights=counts)) or 1.0
        origin = mean if self.is_float64 and abs(mean) > _FAR * deviation else 0.0
        return origin, mean - origin, deviation

    def cycles(self) -> list[float]:
        """Of day, week and year, those that the dates vary in, and cover at least half of."""
        if not self._ranges:
            return []
        span, *variations = np.ptp(self._ranges, axis=0)
        pairs = zip(times.CYCLES, variations, strict=True)
        return [period for period, variation in pairs if variation and span >= period / 2]


def measure(source: Source, max_categories: int | None, dates: Collection[str]) -> dict[str, Any]:
    """The fields of a `TableSchema` that follow from the values."""
    # In both, the target's name is None.
    words: dict[str | None, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    numbers: dict[str | None, _Numbers] = collections.defaultdict(_Numbers)
    for rows in in_order(len(source), BATCH):
        inputs, *rest = batch if isinstance(batch := source.read(rows), tuple) else [batch]
        if not isinstance(inputs, Mapping):
            raise ConfigError("A schema needs a source of named columns, such as read_table.")
        for name, values in (*sorted(inputs.items()), *((None, target) for target in rest[:1])):
            if is_text(values):
                words[name].update(filter(None, values.tolist()))
            else:
                numbers[name].add(values, name in dates)
    classes, target = words.pop(None, None), numbers.pop(None, _Numbers())
    if classes and len(classes) > (limit := max(max_categories or 0, _MOST_CLASSES)):
        raise ConfigError(
            f"The target has {len(classes):,} classes, over the limit of {limit:,}. "
            "Check that it is the right column, or raise `max_categories`."
        )
    for name, counts in words.items():
        if max_categories is None and len(counts) > _MOST_CATEGORIES:
            raise ConfigError(
                f"The column '{name}' has {len(counts):,} categories. If it is an id, list it in "
                "`exclude`. Otherwise set `max_categories` to how many of the commonest to keep."
            )
    moments = {name: column.moments() for name, column in numbers.items()}
    target_origin, target_mean, target_deviation = target.moments()
    return {
        "numeric": list(numbers),
        "means": [mean for _, mean, _ in moments.values()],
        "deviations": [deviation for _, _, deviation in moments.values()],
        "origins": {name: moments[name][0] for name in numbers if numbers[name].is_float64},
        "cycles": {name: found for name, column in numbers.items() if (found := column.cycles())},
        "categorical": list(words),
        "vocabularies": [_commonest(counts, max_categories) for counts in words.values()],
        "classes": _commonest(classes, None) if classes else None,
        "target_origin": target_origin if target.is_float64 else None,
        "target_mean": target_mean,
        "target_deviation": target_deviation,
    }


def _commonest(counts: collections.Counter[str], limit: int | None) -> list[str]:
    kept = sorted(counts, key=lambda word: (-counts[word], word))[:limit]
    return sorted(kept, key=natural_order)
