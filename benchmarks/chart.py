"""Draws the speed benchmark as SVG: a panel for each model, and a bar for each loop."""

import statistics
from collections.abc import Collection, Mapping, Sequence

_LABELS, _PANEL, _BAR, _ROW, _TOP = 230, 230, 165, 22, 56


def bars(panels: Mapping[str, Mapping[str, Sequence[float]]], ours: Collection[str]) -> str:
    names = list(next(iter(panels.values())))
    width, height = _LABELS + _PANEL * len(panels), _TOP + _ROW * len(names) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="8" y="18">Milliseconds a step: median and range. Shorter is better, '
        "and ours are blue.</text>",
    ]
    for row, name in enumerate(names):
        y = _TOP + row * _ROW + 12
        parts.append(f'<text x="{_LABELS - 10}" y="{y}" text-anchor="end">{name}</text>')
    for column, (title, times) in enumerate(panels.items()):
        left, scale = _LABELS + column * _PANEL, _BAR / max(map(max, times.values()))
        parts.append(f'<text x="{left}" y="{_TOP - 10}" font-weight="bold">{title}</text>')
        for row, (name, values) in enumerate(times.items()):
            y, median = _TOP + row * _ROW, statistics.median(values)
            low, high = left + min(values) * scale, left + max(values) * scale
            colour = "#2f6fde" if name in ours else "#aab0b8"
            parts += [
                f'<path d="M{left} {y}h{median * scale:.1f}v16H{left}" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="black"/>',
                f'<text x="{high + 5:.1f}" y="{y + 12}">{median:.3g}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])
