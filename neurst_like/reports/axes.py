"""Chooses the range and the ticks of an axis."""

import dataclasses
import math

# Beyond these, the arithmetic of an axis overflows or underflows.
_LARGEST = 1e300
_SMALLEST = 1e-300


@dataclasses.dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        value = min(max(value, self.low), self.high)
        if self.is_log:
            value, low, high = (math.log(number) for number in (value, self.low, self.high))
            return (value - low) / (high - low)
        return (value - self.low) / (self.high - self.low)


def steps(last: float) -> Axis:
    last = max(last, 1)
    gap = max(_round_gap(last / 6), 1)
    ticks = [gap * n for n in range(int(last / gap) + 1)]
    return Axis(0, last, {tick: _label(tick, gap) for tick in ticks})


def linear(low: float, high: float) -> Axis:
    low, high = (min(max(value, -_LARGEST), _LARGEST) for value in (low, high))
    if high - low <= max(abs(high) * 1e-6, _SMALLEST):
        margin = abs(high) / 10 if abs(high) > _SMALLEST else 1
        low, high = low - margin, high + margin
    gap = _round_gap((high - low) / 5)
    # With some slack, since a float32 of 0.003 is a little more than 0.003.
    first, last = math.floor(low / gap + 1e-4), math.ceil(high / gap - 1e-4)
    ticks = [gap * n for n in range(first, last + 1)]
    return Axis(ticks[0], ticks[-1], {tick: _label(tick, gap) for tick in ticks})


def logarithmic(low: float, high: float) -> Axis:
    low, high = (min(max(value, _SMALLEST), _LARGEST) for value in (low, high))
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    ticks = [10.0**power for power in range(first, last + 1, (last - first) // 6 + 1)]
    return Axis(10.0**first, 10.0**last, {tick: f"{tick:g}" for tick in ticks}, is_log=True)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * 0.999)


def _label(tick: float, gap: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if tick and size <= gap < 1e9:
            return f"{tick / size:.7g}{suffix}"
    return f"{tick:.7g}"
