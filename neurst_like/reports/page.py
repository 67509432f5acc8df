"""report.html: one page, with no script and nothing to fetch."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path

from neurst_like import files
from neurst_like.errors import ConfigError
from neurst_like.redaction import redact
from neurst_like.reports import tables
from neurst_like.reports.charts import Curve, chart
from neurst_like.reports.runs import ELAPSED, Run, read_run
from neurst_like.reports.style import CSS, colour
from neurst_like.reports.values import escaped

MAX_METRICS = 40

_NOT_METRICS = (
    "learning_rate",
    "examples_per_second",
    "loss_scale",
    "skipped_steps",
    "rounded_to_zero",  # A count that older run folders have.
)
_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def write_report(runs: Sequence[Path], output: Path, names: Sequence[str] | None = None) -> None:
    """Writes the page of one run folder, or of several side by side.

    Args:
        runs: The folders.
        output: The file to write.
        names: What to call the runs. By default, the ends of their paths that tell them apart.
    """
    if not runs:
        raise ConfigError("Name at least one run.")
    names = [redact(name) for name in names or _short_names(runs)]
    page = _page([read_run(folder, name) for folder, name in zip(runs, names, strict=True)])
    files.write_text(output, page)


def _short_names(folders: Sequence[Path]) -> list[str]:
    paths = [os.path.abspath(folder) for folder in folders]
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, root) for path in paths]


def _page(runs: Sequence[Run]) -> str:
    title = escaped(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    names = dict.fromkeys(name.removeprefix("val_") for run in runs for name in run.series)
    names.pop(ELAPSED, None)
    metrics = [name for name in names if not _kind(name)]
    others = sorted(filter(_kind, names), key=lambda name: _NOT_METRICS.index(_kind(name)))
    notes = [
        f"{run.unreadable:,} line(s) in the metrics.jsonl of {run.name} could not be read."
        for run in runs
        if run.unreadable
    ]
    if len(metrics) > MAX_METRICS:
        notes.append(f"Only the first {MAX_METRICS} of {len(metrics):,} metrics are shown.")
        del metrics[MAX_METRICS:]
    sections = {
        "Summary": tables.summary(runs, metrics),
        **({"Samples": _samples(runs)} if any(run.samples for run in runs) else {}),
        **({"Data": tables.data(runs)} if any(run.data for run in runs) else {}),
        "Curves, by step": _charts(runs, metrics + others, max(run.step for run in runs), "step"),
        **_by_time(runs, metrics),
        "Restarts": tables.starts(runs),
        "Config": tables.config(runs),
    }
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            f"<title>{title}: training report</title><style>{CSS}</style></head>",
            f"<body><p>Training report</p><h1>{title}</h1>",
            *(f"<p>{escaped(note)}</p>" for note in notes),
            *(f"<section><h2>{name}</h2>{body}</section>" for name, body in sections.items()),
            "</body></html>\n",
        ]
    )


def _kind(name: str) -> str:
    """Which of `_NOT_METRICS` a name is, if any. A further optimizer's rate has a prefix."""
    if name.endswith("_learning_rate"):
        return "learning_rate"
    return name if name in _NOT_METRICS else ""


def _samples(runs: Sequence[Run]) -> str:
    figures = [
        f"<figure><figcaption>{escaped(run.name)}, at step {run.step:,}</figcaption>"
        f'<img alt="Samples" src="data:image/png;base64,{base64.b64encode(run.samples).decode()}">'
        "</figure>"
        for run in runs
        if run.samples
    ]
    return f'<div class="charts">{"".join(figures)}</div>'


def _by_time(runs: Sequence[Run], metrics: Sequence[str]) -> dict[str, str]:
    """A section, if any run has times. Its unit is the largest of which five have passed."""
    seconds = max(run.last(ELAPSED) or 0 for run in runs)
    if seconds <= 0 or not metrics:
        return {}
    unit = ["second", *(name for name, size in _SECONDS_IN.items() if seconds >= 5 * size)][-1]
    timed = [run.by_time(_SECONDS_IN[unit]) for run in runs]
    return {f"Curves, by {unit}": _charts(timed, metrics, seconds / _SECONDS_IN[unit], unit)}


def _charts(runs: Sequence[Run], names: Sequence[str], last: float, unit: str) -> str:
    if not names:
        return "<p>Nothing has been recorded yet.</p>"
    # Colours tell runs apart. With only one run, its validation gets the second colour.
    alone = len(runs) == 1
    restarts = [
        (start["step"], "" if alone else colour(index))
        for index, run in enumerate(runs)
        for start in run.starts[1:][-tables.MAX_STARTS :]
    ]
    figures = []
    for name in names:
        curves = [
            Curve(f"{run.name}: {key}", run.series[key], style)
            for index, run in enumerate(runs)
            for key, style in (
                (name, colour(index)),
                (f"val_{name}", f"validation {colour(index + alone)}"),
            )
            if key in run.series
        ]
        is_list = any(run.lists & {name, f"val_{name}"} for run in runs)
        title = f"{name} (mean)" if is_list else name
        scale = {
            "from_zero": bool(_kind(name)),
            "may_be_log": "loss" in name or "perplexity" in name,
        }
        figures.append(chart(title, curves, restarts, last, unit=unit, **scale))
    validated = any(f"val_{name}" in run.series for run in runs for name in names)
    legend = _legend(runs, validated, bool(restarts))
    return f'<p class="legend">{legend}</p><div class="charts">{"".join(figures)}</div>'


def _legend(runs: Sequence[Run], validated: bool, restarted: bool) -> str:
    alone = len(runs) == 1
    keys = [] if alone else [tables.badge(index, run) for index, run in enumerate(runs)]
    if validated:
        keys.append(f'<span class="key {colour(0) if alone else ""}">training</span>')
        keys.append(f'<span class="key validation {colour(1) if alone else ""}">validation</span>')
    if restarted:
        keys.append('<span class="key restart">restart</span>')
    return "".join(keys)
