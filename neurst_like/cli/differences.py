"""Finds where two of `parity`'s runs first differ."""

from typing import NamedTuple

import numpy as np

_OF_CHANGE = 1e-4  # Rounding may explain this share of a value's change since the start,
_OF_VALUE = 1e-6  # this share of the value itself,
_OF_NUDGE = 10  # and this many times what came of a nudge to the first weights.

Steps = dict[int, dict[str, tuple[np.ndarray, int | None]]]
"""By step and name: a sample of a value's numbers, and a checksum if it is a weight."""


class Difference(NamedTuple):
    step: int
    value: str


def bitwise(found: Steps, expected: Steps) -> Difference | None:
    return first_difference(found, expected, by_checksum=True)


def first_difference(
    found: Steps, expected: Steps, nudged: Steps | None = None, by_checksum: bool = False
) -> Difference | None:
    """The first value that rounding doesn't explain, or the first weight of other bits."""

    def change(steps: Steps, step: int, name: str) -> np.ndarray:
        now, checksum = steps[step][name]
        return now - steps[0][name][0] if step and checksum is not None else now

    for step in sorted(found.keys() | expected.keys()):
        if step not in found or step not in expected:
            return Difference(step, "whether training goes on")
        for name, (sample, checksum) in expected[step].items():
            if name not in found[step] or found[step][name][0].shape != sample.shape:
                return Difference(step, name)
            if by_checksum and checksum is not None:
                is_same = found[step][name][1] == checksum
            else:
                theirs = change(expected, step, name)
                allowed = _OF_CHANGE * _size(theirs) + _OF_VALUE * _size(sample)
                if nudged and step and name in nudged.get(step, ()):
                    allowed += _OF_NUDGE * _distance(change(nudged, step, name), theirs)
                is_same = _distance(change(found, step, name), theirs) <= allowed
            if not is_same:
                return Difference(step, name)
    return None


def first_output(found: Steps, expected: Steps, step: int) -> str | None:
    """The first layer's output that differs at `step`, by more than a trace of the worst one."""
    gaps = {
        name: _distance(found[step][name][0], sample) / (_size(sample) or 1)
        for name, (sample, _) in expected.get(step, {}).items()
        if name.startswith("the output of ") and name in found.get(step, ())
    }
    least = max(_OF_CHANGE / 10, max(gaps.values(), default=0) / 100)
    return next((name for name, gap in gaps.items() if gap > least), None)


def largest(found: Steps, expected: Steps) -> str:
    """Among the sampled weights, at the last step that both took."""
    step = min(max(found), max(expected))
    ours, theirs = (
        [s for s, crc in x[step].values() if crc is not None] for x in (found, expected)
    )
    pairs = zip(ours, theirs, strict=False)
    gaps = [np.abs(a - b).max(initial=0) for a, b in pairs if a.shape == b.shape]
    return f"{max(gaps, default=0):.3g}"


def _size(values: np.ndarray) -> float:
    return float(np.linalg.norm(values[np.isfinite(values)]))


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    """A metric may be NaN in both runs, which is no difference."""
    differ = (one != other) & ~(np.isnan(one) & np.isnan(other))
    return float(np.linalg.norm(one[differ] - other[differ]))
