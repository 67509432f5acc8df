"""Which values stand for black and white, in images that are stored as arrays of numbers."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.readers.indexed import in_order
from neurst_like.readers.store import cached

PixelRange = tuple[float, float]

BYTE_RANGE = (0.0, 255.0)

_USUAL_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), BYTE_RANGE)
_SLACK = 1e-6


class Values(NamedTuple):
    """The least and the greatest value in a set of images, and whether all are whole numbers."""

    low: float
    high: float
    whole: bool

    @classmethod
    def of(cls, raw: Source) -> "Values":
        def measure(_: object) -> list[float]:
            low, high, whole = np.inf, -np.inf, True
            for rows in in_order(len(raw), 64):
                batch = raw.read(rows).astype(np.float64)
                low, high = np.minimum(low, batch.min()), np.maximum(high, batch.max())
                whole = whole and np.array_equal(batch, np.rint(batch))
            return [float(low), float(high), whole]

        return cls(*cached("pixel-values", raw.fingerprint(), measure)[1])

    def usual_range(self) -> PixelRange | None:
        return next(filter(self._are_within, _USUAL_RANGES), None)

    def pixel_range(self, given: Sequence[float] | None, where: str) -> PixelRange:
        """`given`, or else the first usual range that holds the values. They must suit it."""
        chosen = self.usual_range() if given is None else _checked(given)
        found = f"{where} has pixels from {self.low:g} to {self.high:g}"
        mend = "Save them as uint8, or set `pixel_range` to their black and white."
        if chosen is None:
            raise ConfigError(f"{found}, which is no usual range. {mend}")
        span = f"{chosen[0]:g} to {chosen[1]:g}"
        if not self._are_within(chosen):
            origin = "`pixel_range`, or else the training set's"
            raise ConfigError(f"{found}, outside the range {span} ({origin}). {mend}")
        # Such values are nearly always on another scale, such as 0 to 1 with an overshoot.
        if chosen == BYTE_RANGE and 0 < self.high <= (1 if self.whole else 16):
            raise ConfigError(f"{found}, which would be black in the range {span}. {mend}")
        return chosen

    def _are_within(self, bounds: PixelRange) -> bool:
        return bounds[0] - _SLACK <= self.low and self.high <= bounds[1] + _SLACK


def _checked(given: Sequence[float]) -> PixelRange:
    is_pair = isinstance(given, list | tuple) and len(given) == 2
    if is_pair and all(isinstance(end, numbers.Real) for end in given):
        low, high = map(float, given)
        if 0 < high - low < math.inf:
            return low, high
    raise ConfigError(f"`pixel_range` is {given!r}. Give (black, white), such as (-1, 1).")
