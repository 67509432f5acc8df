"""What all trackers share: training never waits for one, and never fails with it."""

import abc
import collections
import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from neurst_like.api.observer import Observer
from neurst_like.console import show
from neurst_like.errors import require_positive
from neurst_like.redaction import redact, redact_value
from neurst_like.reports.runs import read_run
from neurst_like.reports.values import scalar
from neurst_like.tracking.retry_queue import RetryQueue

MODEL = "model.keras"
ARTIFACTS = ("result.json", "metrics.jsonl", "config.gin", "report.html", MODEL)

_ABORT_SECONDS = 5.0  # A scheduler's grace period is for the checkpoint.
_LINES_PER_CALL = 200


class Line(NamedTuple):
    step: int
    numbers: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Start:
    step: int
    hyperparameters: dict[str, Any]
    folder: Path | None


class Tracker(Observer, abc.ABC):
    """The abstract methods run on a thread, in order, and are called again if they raise."""

    def __init__(self, timeout: float) -> None:
        require_positive(False, **{f"{type(self).__name__}.timeout": timeout or 0})
        self._timeout = timeout
        self._queue: RetryQueue | None = None
        self._folder: Path | None = None
        self._unsent: collections.deque[Line] = collections.deque()
        self._warned = False
        self._refusals: list[str] = []
        self._refusals_shown = 0

    @abc.abstractmethod
    def open(self, start: Start) -> None:
        """Begins the tracker's run, or takes it up again."""

    @abc.abstractmethod
    def log(self, lines: list[Line]) -> None:
        """Takes metrics. After a resume, it is given the earlier ones again."""

    @abc.abstractmethod
    def upload(self, file: Path) -> None:
        """Takes one of `ARTIFACTS`."""

    @abc.abstractmethod
    def finish(self, result: dict[str, Any]) -> None:
        """Ends the run as a success."""

    @abc.abstractmethod
    def abort(self, message: str) -> None:
        """Ends the run as unfinished."""

    def is_permanent(self, error: Exception) -> bool:
        """Whether the call that raised `error` would be refused again, however long we waited."""
        return False

    @contextlib.contextmanager
    def unless_refused(self) -> Iterator[None]:
        """Turns a permanent error into a warning, so that it holds up nothing that follows."""
        try:
            yield
        except Exception as error:
            if not self.is_permanent(error):
                raise
            if _cause(error) not in self._refusals:
                self._refusals.append(_cause(error))

    def emit(self, event: str, **fields: Any) -> None:
        if event == "start":
            self._start(**fields)
        if (queue := self._queue) is None:
            return
        if event == "record":
            self._unsent.append(Line(fields["values"]["step"], numbers(fields["values"])))
            queue.send(self._flush)
            self._warn_of_refusals()
            if queue.fault and not self._warned:
                self._warn(
                    f"is failing ({_cause(queue.fault)}). Training goes on, and it is retried"
                )
            self._warned = queue.fault is not None
        elif event == "finish":
            for name in ARTIFACTS:
                if self._folder and (file := self._folder / name).is_file():
                    queue.send(self.unless_refused()(functools.partial(self.upload, file)))
            queue.send(self.unless_refused()(functools.partial(self.finish, fields["result"])))
            self._close(queue, self._timeout)
        elif event == "abort":
            abort = functools.partial(self.abort, redact(fields["message"]))
            queue.send(self.unless_refused()(abort))
            self._close(queue, min(self._timeout, _ABORT_SECONDS))

    def _start(
        self, step: int, hyperparameters: dict[str, Any], model_dir: str | None, **_: Any
    ) -> None:
        self._folder = Path(model_dir) if model_dir else None
        self._unsent = collections.deque(_earlier(self._folder) if step and self._folder else ())
        start = Start(step, redact_value(hyperparameters), self._folder)
        self._queue = RetryQueue(functools.partial(self.open, start))
        self._queue.send(self._flush)

    def _flush(self) -> None:
        while count := min(len(self._unsent), _LINES_PER_CALL):
            with self.unless_refused():
                self.log([self._unsent[index] for index in range(count)])
            for _ in range(count):
                self._unsent.popleft()

    def _close(self, queue: RetryQueue, seconds: float) -> None:
        self._queue = None
        is_all_sent = queue.close(seconds)
        self._warn_of_refusals()
        if not is_all_sent:
            self._warn(
                f"has not taken all of this run ({_cause(queue.fault)}). The run's own files are "
                "whole, and the same command with the same --model_dir sends the rest"
            )

    def _warn_of_refusals(self) -> None:
        for cause in self._refusals[self._refusals_shown :]:
            self._refusals_shown += 1
            self._warn(f"has refused a part of this run ({cause}). The run's own files are whole")

    def _warn(self, text: str) -> None:
        # The chief's standard output is what reaches the user.
        show(f"warning: {type(self).__name__} {text}.", sys.stdout)


def numbers(values: dict[str, Any]) -> dict[str, float]:
    """Those values that are numbers, and the mean of each list. Not the step."""
    found = {name: scalar(value) for name, value in values.items() if name != "step"}
    return {name: number for name, number in found.items() if number is not None}


def _earlier(folder: Path) -> list[Line]:
    if not (folder / "metrics.jsonl").is_file():
        return []
    by_step: dict[int, dict[str, float]] = collections.defaultdict(dict)
    for name, points in read_run(folder, str(folder)).series.items():
        for step, value in points:
            by_step[int(step)][name] = math.nan if value is None else value
    return [Line(*item) for item in sorted(by_step.items())]


def _cause(fault: Exception | None) -> str:
    if fault is None:
        return "no answer"
    return " ".join(redact(f"{type(fault).__name__}: {fault}").split())[:400]
