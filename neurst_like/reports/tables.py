"""The page's tables: the summary, the starts and the config."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import tqdm

from neurst_like.reports.runs import ELAPSED, Run
from neurst_like.reports.style import colour
from neurst_like.reports.values import escaped, figure

MAX_STARTS = 50

_NONE = figure(None)
_PARTS = ("input", "compute", "communication", "waiting")


def summary(runs: Sequence[Run], metrics: Sequence[str]) -> str:
    facts = [_facts(run) for run in runs]
    known = [name for name in facts[0] if any(each[name] != _NONE for each in facts)]
    rows = [_row(name, [escaped(each[name]) for each in facts]) for name in known]
    for name in (key for metric in metrics for key in (metric, f"val_{metric}")):
        if any(name in run.series for run in runs):
            label = f"{name} (mean)" if any(name in run.lists for run in runs) else name
            rows.append(_row(label, [figure(run.last(name)) for run in runs]))
    heads = ["", *(badge(index, run) for index, run in enumerate(runs))]
    return _table(heads if len(runs) > 1 else [], rows)


def data(runs: Sequence[Run]) -> str:
    parts = []
    for index, run in enumerate(runs):
        if len(runs) > 1:
            parts.append(f"<h3>{badge(index, run)}</h3>")
        lines = run.data.splitlines() or ["Nothing was recorded."]
        parts += [f"<p>{escaped(line)}</p>" for line in lines]
    return "".join(parts)


def starts(runs: Sequence[Run]) -> str:
    parts = []
    for index, run in enumerate(runs):
        if len(runs) > 1:
            parts.append(f"<h3>{badge(index, run)}</h3>")
        if not run.starts:
            parts.append("<p>No starts were recorded.</p>")
            continue
        if len(run.starts) > MAX_STARTS:
            parts.append(f"<p>The last {MAX_STARTS} of {len(run.starts):,} starts.</p>")
        rows = [
            _row(
                f"Restart {number}" if number else "First start",
                [figure(start["step"])]
                + [escaped(start.get(key, _NONE)) for key in ("time", "backend", "replicas")],
            )
            for number, start in list(enumerate(run.starts))[-MAX_STARTS:]
        ]
        parts.append(_table(["", "From step", "Time", "Backend", "Replicas"], rows))
    return "".join(parts)


def config(runs: Sequence[Run]) -> str:
    known = [(index, run) for index, run in enumerate(runs) if run.config]
    parts = [f"<p>{escaped(run.name)} has no config.gin.</p>" for run in runs if not run.config]
    if len(known) == 1:
        parts.append(f"<pre>{escaped(_without_ruled_lines(known[0][1].config), 100_000)}</pre>")
    elif known:
        bindings = [run.bindings() for _, run in known]
        differing, shared = [], []
        for name in sorted({name for each in bindings for name in each}):
            values = [each.get(name, _NONE) for each in bindings]
            if len(set(values)) > 1:
                differing.append(_row(name, [f"<mark>{escaped(v)}</mark>" for v in values]))
            else:
                shared.append(_row(name, [escaped(values[0])]))
        heads = ["Bindings that differ", *(badge(index, run) for index, run in known)]
        parts.append(_table(heads, differing, "gin") if differing else "<p>No binding differs.</p>")
        parts.append(
            f"<details><summary>Bindings that are the same ({len(shared)})</summary>"
            f"{_table([], shared, 'gin')}</details>"
        )
    return "".join(parts)


def badge(index: int, run: Run) -> str:
    return f'<span class="badge {colour(index)}">{escaped(run.name)}</span>'


def _facts(run: Run) -> dict[str, Any]:
    known = (run.starts[-1] if run.starts else {}) | run.result
    speed = known.get("examples_per_second", run.last("examples_per_second"))
    timing = known.get("timing") or {}
    times, straggler = timing.get("milliseconds", {}), timing.get("straggler")
    goodput, seconds = timing.get("goodput"), run.last(ELAPSED)
    return {
        "State": "Finished" if run.result else "Not finished",
        "Step": figure(run.step),
        "Duration": tqdm.tqdm.format_interval(seconds) if seconds else _NONE,
        "Backend": known.get("backend", _NONE),
        "Replicas": known.get("replicas", _NONE),
        "Devices": _devices(known.get("devices") or []),
        "Exact mode": ("On" if known["exact"] else "Off") if "exact" in known else _NONE,
        "Examples a second": figure(speed),
        **{f"{part.capitalize()}, ms a step": figure(times.get(part)) for part in _PARTS},
        "Straggler": _NONE if straggler is None else f"rank {straggler}",
        "Time in kept steps": f"{goodput:.0%}" if isinstance(goodput, float) else _NONE,
        "Restarts": len(run.starts) - 1 if run.starts else _NONE,
        "Weights' SHA-256 begins": str(known.get("weights_sha256", _NONE))[:16],
    }


def _devices(names: Sequence[str]) -> str:
    """Each device once, with the number of replicas that name it if there are several."""
    counts = collections.Counter(names).items()
    shown = [name if n == 1 else f"{n} \N{MULTIPLICATION SIGN} {name}" for name, n in counts]
    return ", ".join(shown) or _NONE


def _without_ruled_lines(config: str) -> str:
    return "\n".join(line for line in config.splitlines() if not line.startswith("# ====="))


def _row(name: str, cells: Iterable[str]) -> str:
    """`name` is text, and the cells are HTML."""
    data = "".join(f"<td>{cell}</td>" for cell in cells)
    return f'<tr><th scope="row">{escaped(name, 200)}</th>{data}</tr>'


def _table(heads: Sequence[str], rows: Iterable[str], style: str = "") -> str:
    cells = "".join(f'<th scope="col">{head}</th>' for head in heads)
    head = f"<thead><tr>{cells}</tr></thead>" if heads else ""
    return f'<div class="card {style}"><table>{head}<tbody>{"".join(rows)}</tbody></table></div>'
