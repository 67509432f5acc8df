"""Reads what a run has left in its folder, whether it has ended or not."""

import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

from neurst_like.errors import ConfigError
from neurst_like.redaction import redact, redact_gin
from neurst_like.reports.values import scalar

SAMPLES = "samples.png"
DATA = "data.txt"
ELAPSED = "elapsed_seconds"
_TEXTS = ("metrics.jsonl", "starts.jsonl", "result.json", "config.gin", DATA)
FILES = (*_TEXTS, SAMPLES)

Point = tuple[float, float | None]
"""A step and a value. None is a value that was not finite."""

_BINDING = re.compile(r"([\w./-]+)\s*=\s*(.*)")


@dataclasses.dataclass(frozen=True)
class Run:
    """One run.

    Attributes:
        name: What the page calls it.
        step: The last step that was recorded.
        series: The points of each name in metrics.jsonl.
        lists: The names whose values are lists, and whose points are their means.
        unreadable: How many lines were cut short or garbled.
        starts: The lines of starts.jsonl.
        result: result.json, or nothing if the run has not ended or has been taken further since.
        config: config.gin, without its secrets, or nothing.
        samples: samples.png, or nothing if there is none or it is of an earlier end of the run.
        data: data.txt, which says what the readers found, or nothing.
    """

    name: str
    step: int
    series: dict[str, list[Point]]
    lists: set[str]
    unreadable: int
    starts: list[dict[str, Any]]
    result: dict[str, Any]
    config: str
    samples: bytes = b""
    data: str = ""

    def bindings(self) -> dict[str, str]:
        """The config's values by name. Gin wraps a long one onto indented lines."""
        joined = re.sub(r"\\?\r?\n[ \t]+", " ", self.config)
        return {m[1]: m[2].strip() for line in joined.splitlines() if (m := _BINDING.match(line))}

    def last(self, name: str) -> float | None:
        return self.series[name][-1][1] if name in self.series else None

    def by_time(self, unit_seconds: float) -> "Run":
        """Its curves and starts, with times in place of steps. Older runs' lines have no time."""
        times = {step: s / unit_seconds for step, s in self.series.get(ELAPSED, []) if s}
        timed = {
            name: [(times[step], value) for step, value in points if step in times]
            for name, points in self.series.items()
        }
        series = {name: points for name, points in timed.items() if points}
        return dataclasses.replace(self, series=series, starts=[])


def read_run(folder: Path, name: str) -> Run:
    metrics, starts, result, config, data = (_text(folder / file) for file in _TEXTS)
    if metrics is None and starts is None and result is None:
        raise ConfigError(f"{name} is not a run: it has no {FILES[0]}. Name a run's model_dir.")
    lines, unreadable = _lines(metrics or "")
    series: dict[str, list[Point]] = {}
    lists = set()
    for line in lines:
        for key, value in line.items():
            number = value if type(value) is float else scalar(value)
            if key != "step" and number is not None:
                point = line["step"], number if math.isfinite(number) else None
                series.setdefault(key, []).append(point)
                if isinstance(value, list):
                    lists.add(key)
    ended = {} if result is None else _record(result)
    if ended is None:
        raise ConfigError(f"The result.json of {name} is damaged. Restore it, or remove it.")
    step = max((record["step"] for record in (*lines, ended) if record), default=0)
    if ended and ended["step"] < step:
        ended = {}
    # An earlier release wrote secrets into these.
    config, data = redact(redact_gin(config or "")), redact(data or "")
    samples = (ended and _read(folder / SAMPLES)) or b""
    started = _lines(starts or "")[0]
    return Run(name, step, series, lists, unreadable, started, ended, config, samples, data)


def _lines(text: str) -> tuple[list[dict[str, Any]], int]:
    records = [_record(line) for line in text.split("\n") if line.strip()]
    return [record for record in records if record], records.count(None)


def _record(text: str) -> dict[str, Any] | None:
    try:
        record = json.loads(text)
    except ValueError:
        return None
    step = record.get("step") if isinstance(record, dict) else None
    return record if isinstance(step, int) and 0 <= step < 1 << 63 else None


def _text(path: Path) -> str | None:
    content = _read(path)
    return None if content is None else content.decode("utf-8-sig", errors="replace")


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}.") from error
