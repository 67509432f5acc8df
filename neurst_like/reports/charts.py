"""Draws curves as inline SVG."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from neurst_like.reports import axes
from neurst_like.reports.runs import Point
from neurst_like.reports.values import escaped, figure

_WIDTH, _HEIGHT = 480, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 462, 10, 224
_COLUMNS = 200
_MAX_DOTS = 40
_LOG_RATIO = 30


@dataclasses.dataclass(frozen=True)
class Curve:
    label: str
    points: Sequence[Point]
    style: str
    """Its CSS classes."""


@dataclasses.dataclass(frozen=True)
class _Frame:
    x_axis: axes.Axis
    y_axis: axes.Axis

    def x(self, step: float) -> str:
        return f"{_LEFT + self.x_axis.share(step) * (_RIGHT - _LEFT):.1f}"

    def y(self, value: float) -> str:
        return f"{_BOTTOM - self.y_axis.share(value) * (_BOTTOM - _TOP):.1f}"


def chart(
    title: str,
    curves: Sequence[Curve],
    restarts: Sequence[tuple[int, str]],
    last: float,
    *,
    unit: str = "step",
    from_zero: bool = False,
    may_be_log: bool = False,
) -> str:
    """A figure by `unit`. Each restart is a step and the CSS classes of its mark."""
    curves = [dataclasses.replace(curve, points=_thinned(curve.points)) for curve in curves]
    values = [value for curve in curves for _, value in curve.points if value is not None]
    low, high = min(values, default=0), max(values, default=0)
    if may_be_log and low > 0 and high > low * _LOG_RATIO:
        y_axis = axes.logarithmic(low, high)
    else:
        y_axis = axes.linear(min(low, 0) if from_zero else low, high)
    frame = _Frame(axes.steps(last), y_axis)
    parts = list(_grid(frame))
    for step, style in restarts:
        parts.append(f'<path class="restart {style}" d="M{frame.x(step)} {_TOP}V{_BOTTOM}"/>')
    parts += [_drawn(curve, frame, unit) for curve in curves]
    notes = ["log scale"] if y_axis.is_log else []
    if any(value is None for curve in curves for _, value in curve.points):
        notes.append("gaps are values that are not finite")
    name = escaped(title, 200)
    return (
        f"<figure><figcaption>{name} <small>{'; '.join(notes)}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{name} by {unit}">'
        f"{''.join(parts)}</svg></figure>"
    )


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps the ends, and each column's extremes and first gap, so that a spike still shows."""
    if len(points) <= 2 * _COLUMNS:
        return points
    size = math.ceil(len(points) / _COLUMNS)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), size):
        column = list(enumerate(points[start : start + size], start))
        if finite := [(value, index) for index, (_, value) in column if value is not None]:
            kept |= {min(finite)[1], max(finite)[1]}
        if len(finite) < len(column):
            kept.add(next(index for index, (_, value) in column if value is None))
    return [points[index] for index in sorted(kept)]


def _grid(frame: _Frame) -> Iterator[str]:
    for tick, label in frame.y_axis.ticks.items():
        yield f'<path class="grid" d="M{_LEFT} {frame.y(tick)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 7}" y="{frame.y(tick)}" dy="4" text-anchor="end">{label}</text>'
    for tick, label in frame.x_axis.ticks.items():
        yield f'<path class="grid" d="M{frame.x(tick)} {_BOTTOM}v5"/>'
        yield f'<text x="{frame.x(tick)}" y="{_BOTTOM + 19}" text-anchor="middle">{label}</text>'


def _drawn(curve: Curve, frame: _Frame, unit: str) -> str:
    path, dots = "", ""
    for _, segment in itertools.groupby(curve.points, lambda point: point[1] is None):
        finite = [(step, value) for step, value in segment if value is not None]
        if finite:  # With "h0", a lone point shows as a round cap.
            path += f"M{' '.join(f'{frame.x(s)},{frame.y(v)}' for s, v in finite)}h0"
        if len(curve.points) <= _MAX_DOTS:
            dots += "".join(
                f'<circle cx="{frame.x(step)}" cy="{frame.y(value)}" r="3">'
                f"<title>{figure(value)} at {unit} {round(step, 1):,}</title></circle>"
                for step, value in finite
            )
    title = f"<title>{escaped(curve.label, 200)}</title>"
    return f'<g class="curve {curve.style}">{title}<path d="{path}"/>{dots}</g>'
