"""The files of a run, other than its checkpoints. Only the chief writes them."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any

import keras

from neurst_like import files

METRICS = "metrics.jsonl"
MODEL = "model.keras"
RESULT = "result.json"


@dataclasses.dataclass(frozen=True)
class Result:
    """What a run ends with. All but `model` is also in result.json.

    Attributes:
        step: The number of steps taken, earlier starts included.
        backend: The backend's name.
        replicas: The number of replicas.
        weights_sha256: The hash of the bytes of `model.get_weights()`, in order.
        examples_per_second: The speed of the steps, without compiling, validating or saving.
        metrics: The last validation's loss and metrics, by Keras name.
        exact: Whether exact mode was on.
        conditions: What exact mode's bits depend on.
        model: The task's own model, trained.
    """

    step: int
    backend: str
    replicas: int
    weights_sha256: str
    examples_per_second: float
    metrics: dict[str, Any]
    exact: bool
    conditions: dict[str, Any]
    model: keras.Model = dataclasses.field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}


def weights_sha256(model: keras.Model) -> str:
    sha = hashlib.sha256()
    for weight in model.weights:
        sha.update(keras.ops.convert_to_numpy(weight).tobytes())
    return sha.hexdigest()


class Outputs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._metrics = folder / METRICS
        self._last: dict[str, Any] = {}

    def go_on_from(self, step: int) -> None:
        """Drops the lines of steps that will be taken again, and one that a crash cut short."""
        self._rewrite([record for record in read_metrics(self.folder) if record["step"] <= step])

    def record(self, values: dict[str, Any]) -> None:
        """Adds a line to metrics.jsonl, or adds to the last line if it is of the same step."""
        if values["step"] == self._last.get("step"):
            self._rewrite([*read_metrics(self.folder)[:-1], self._last | values])
            return
        with files.writing(self._metrics), self._metrics.open("a", encoding="utf-8") as file:
            file.write(_json(values) + "\n")
        self._last = values

    def finish(self, result: Result) -> None:
        with files.replacing(self.folder / MODEL) as aside:
            result.model.save(aside)
        files.write_text(self.folder / RESULT, _json(result.as_dict(), indent=2) + "\n")

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        files.write_text(self._metrics, "".join(_json(record) + "\n" for record in records))
        self._last = records[-1] if records else {}


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def _json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null where Python would write NaN."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)
