"""The files of a run, other than its checkpoints. Only the chief writes them."""

import contextlib
import dataclasses
import datetime
import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from neurst_like import files
from neurst_like.api.backend import Backend
from neurst_like.checkpoints.state import sha256_of
from neurst_like.checkpoints.store import Store
from neurst_like.errors import ConfigError, TrainingError
from neurst_like.readers.models import WITHOUT_SECRETS
from neurst_like.redaction import redact_model_config
from neurst_like.reports.events import EventWriter
from neurst_like.reports.page import write_report
from neurst_like.reports.runs import SAMPLES
from neurst_like.run_folder import adapter
from neurst_like.run_folder.samples import write_samples
from neurst_like.step.sharding import shards
from neurst_like.step.transforms.patterns import base_of

METRICS = "metrics.jsonl"
MODEL = "model.keras"
REPORT = "report.html"
RESULT = "result.json"
STARTS = "starts.jsonl"


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run ends with. All but `model` and `history` is also in result.json.

    Attributes:
        step: The number of steps taken, earlier starts included.
        backend: The backend's name.
        replicas: The number of replicas.
        weights_sha256: The hash of the bytes of `model.get_weights()`, in order.
        examples_per_second: The speed of the steps, without compiling, validating or saving.
        metrics: The last validation's loss and metrics, by Keras name.
        exact: Whether exact mode was on.
        conditions: What exact mode's bits depend on.
        timing: `milliseconds` for a step's input, compute, communication and waiting, and the
            `straggler`: the rank that the others wait for, if there is one.
        model: The task's own model, trained.
        devices: The device of each replica, in order of rank.
        history: The lines of metrics.jsonl: a dict for each summary or validation.
    """

    step: int
    backend: str
    replicas: int
    weights_sha256: str
    examples_per_second: float
    metrics: dict[str, Any]
    exact: bool
    conditions: dict[str, Any]
    timing: dict[str, Any] = dataclasses.field(compare=False)
    model: keras.Model = dataclasses.field(repr=False, compare=False)
    devices: list[str] = dataclasses.field(default_factory=list)
    history: list[dict[str, Any]] = dataclasses.field(
        default_factory=list, repr=False, compare=False
    )

    def as_dict(self) -> dict[str, Any]:
        """The content of result.json."""
        return {key: value for key, value in vars(self).items() if key not in ("model", "history")}


def weights_sha256(model: keras.Model) -> str:
    """A collective, if a weight is sharded."""
    return sha256_of(model.weights)


class Outputs:
    """Writes a run's files from `step` on.

    Lines of later steps are dropped from metrics.jsonl, and so is one that a crash cut short. But a
    run that finished at `step` keeps its metrics, events, model and result until it takes another
    step, since this start's settings had no part in them.
    """

    def __init__(
        self,
        folder: Path,
        step: int,
        backend: Backend,
        hyperparameters: dict[str, Any],
        model: keras.Model,
        histograms: bool,
    ) -> None:
        if step == 0 and (folder / MODEL).exists():
            raise ConfigError(
                f"{folder} holds a {MODEL} but no checkpoint to go on from. "
                "Use another --model_dir, or move that file away."
            )
        _require_savable(model)
        files.clear_unfinished(folder)
        self.folder = folder
        self._metrics = folder / METRICS
        self._model = model
        self._histograms = histograms
        self._finished = False
        self._last: dict[str, Any] = {}
        self._rewrite([record for record in _read_lines(self._metrics) if record["step"] <= step])
        now = datetime.datetime.now(datetime.UTC).strftime("%F %T UTC")
        start = {"step": step, "time": now, "backend": backend.name, "replicas": backend.size}
        _write_lines(folder / STARTS, [*_read_lines(folder / STARTS), start])
        self._first_step = step
        self._hyperparameters = hyperparameters
        self._events = None if _final_step(folder) == step else self._open_events()

    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, those of earlier starts included."""
        return _read_lines(self._metrics)

    def record(self, values: dict[str, Any]) -> None:
        """Adds a line to metrics.jsonl, or adds to the last line if it is of the same step."""
        if self._events is None:
            if values["step"] == self._first_step:
                return
            self._events = self._open_events()
        self._events.record(values)
        if self._histograms:
            arrays = {weight.path: _own_values(weight) for weight in self._model.weights}
            self._events.histograms(values["step"], arrays)
        if values["step"] == self._last.get("step"):
            self._rewrite([*_read_lines(self._metrics)[:-1], self._last | values])
            return
        with files.writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(files.strict_json(values) + "\n")
        self._last = values

    def finish(self, result: Result) -> None:
        if self._events or result.step > self._first_step:
            save_model(result.model, self.folder / MODEL)
            if base_of(result.model.weights):
                adapter.save_adapter(result.model, self.folder / adapter.NAME)
            text = files.strict_json(result.as_dict(), indent=2)
            files.write_text(self.folder / RESULT, text + "\n")
            write_samples(result.model, self.folder / SAMPLES)
        write_report([self.folder], self.folder / REPORT)
        self._finished = True

    def close(self) -> None:
        if self._events:
            self._events.close()
        if not self._finished:
            with contextlib.suppress(TrainingError):  # The run's own error matters more.
                write_report([self.folder], self.folder / REPORT)

    def _open_events(self) -> EventWriter:
        return EventWriter(self.folder / "tensorboard", self._first_step, self._hyperparameters)

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        _write_lines(self._metrics, records)
        self._last = records[-1] if records else {}


def is_finished(folder: Path) -> bool:
    """Whether a run has a final model, and has not been taken further since."""
    return _final_step(folder) is not None


def _final_step(folder: Path) -> int | None:
    try:
        step = json.loads((folder / RESULT).read_bytes())["step"]
    except (OSError, ValueError, KeyError):
        return None
    later = [saved for saved in Store(folder / "checkpoints").steps() if saved > step]
    return step if (folder / MODEL).exists() and not later else None


def save_model(model: keras.Model, path: Path) -> None:
    """Saves to a folder and zips that, since Keras would build the whole archive in memory."""
    # Given a relative folder, Keras writes the assets into a temporary one, and deletes them.
    parts = path.absolute().with_name(f"{files.UNFINISHED}{path.stem}")
    shutil.rmtree(parts, ignore_errors=True)
    try:
        with files.replacing(path) as aside, zipfile.ZipFile(aside, "w") as archive:
            keras.saving.save_model(model, parts, zipped=False)
            config = json.loads((parts / "config.json").read_bytes())
            # As text, since NaN is not equal to itself.
            if (masked := json.dumps(redact_model_config(config))) != json.dumps(config):
                (parts / "config.json").write_text(masked)
                archive.comment = WITHOUT_SECRETS
            for part in sorted(part for part in parts.rglob("*") if part.is_file()):
                archive.write(part, part.relative_to(parts))
    finally:
        shutil.rmtree(parts, ignore_errors=True)


def _require_savable(model: keras.Model) -> None:
    """So that a run doesn't learn only at its end that Keras can't write the model's config."""
    try:
        json.dumps(keras.saving.serialize_keras_object(model))
    except (NotImplementedError, TypeError) as error:
        cause = " ".join(str(error).partition("Example:")[0].split())
        raise ConfigError(
            f"Keras can't save this model as {MODEL}, so the run could not end. {cause}"
        ) from error


def _own_values(weight: keras.Variable) -> np.ndarray:
    """Of a weight that is split over the replicas, the first one's rows stand for all."""
    split = shards.of(weight)
    return split.values()[0] if split else weight.numpy()


def _write_lines(path: Path, records: list[dict[str, Any]]) -> None:
    files.write_text(path, "".join(files.strict_json(record) + "\n" for record in records))


def _read_lines(path: Path) -> list[dict[str, Any]]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records
