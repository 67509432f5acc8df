"""Writes a run's TensorBoard events. `tf.summary` can't take back steps that a resume redoes."""

import math
import numbers
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.struct_pb2 import Value
from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.hparams import plugin_data_pb2

from neurst_like import files
from neurst_like.readers.records import framing
from neurst_like.redaction import redact_value
from neurst_like.reports.values import plain, scalar

_PREFIX = "events.out.tfevents."
_SUFFIX = ".neurst-like"
_HPARAMS = "_hparams_/session_start_info"
_BUCKETS = 30


class EventWriter:
    """Each call is on the disk when it returns.

    Args:
        folder: The run's `tensorboard` folder.
        first_step: The number of steps already taken. Events of later steps are dropped.
        hyperparameters: For the HParams plugin. They replace those of an earlier start.
    """

    def __init__(
        self, folder: Path, first_step: int, hyperparameters: Mapping[str, bool | int | float | str]
    ) -> None:
        self._train = _EventFolder(folder / "train", first_step)
        # The HParams plugin finds metrics only at or below the folder that has its data, and
        # finds none below the top of the log folder.
        self._validation = _EventFolder(folder / "train" / "validation", first_step)
        self._train.add(0, [_hparams(redact_value(dict(hyperparameters)))])

    def record(self, line: Mapping[str, Any]) -> None:
        """Takes one line of metrics.jsonl. A list is shown as its mean."""
        train: list[dict[str, Any]] = []
        validation: list[dict[str, Any]] = []
        for name, value in line.items():
            if name != "step" and (number := scalar(value)) is not None:
                tag = plain(name.removeprefix("val_"))
                values = validation if name.startswith("val_") else train
                values.append({"tag": tag, "simple_value": number})
        self._train.add(line["step"], train)
        self._validation.add(line["step"], validation)

    def histograms(self, step: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Values that are not finite are left out."""
        values = []
        for name, array in arrays.items():
            flat = np.asarray(array, np.float64).ravel()
            if (finite := flat[np.isfinite(flat)]).size:
                values.append({"tag": plain(name), "histo": _histogram(finite)})
        self._train.add(step, values)

    def close(self) -> None:
        self._train.close()
        self._validation.close()


class _EventFolder:
    """One folder of event files, which TensorBoard draws in one colour."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._first_step = first_step
        self._last_steps: dict[str, int] = {}
        self._file: Any = None
        earlier = sorted(folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))
        # TensorBoard reads files in the order of their names, whatever this host's clock says.
        stamps = [int(path.name.split(".")[3]) + 1 for path in earlier]
        self._path = folder / f"{_PREFIX}{max([int(time.time()), *stamps]):010}{_SUFFIX}"
        with files.writing(folder):
            for path in earlier:
                self._trim(path)
        if earlier:
            self._open()

    def add(self, step: int, values: list[dict[str, Any]]) -> None:
        # A step is recorded twice when a validation follows its summary.
        if new := [value for value in values if step > self._last_steps.get(value["tag"], -1)]:
            self._last_steps |= {value["tag"]: step for value in new}
            if self._file is None:
                self._open()
            self._write(step=step, summary={"value": new})

    def close(self) -> None:
        if self._file:
            with files.writing(self._path):
                self._file.close()

    def _open(self) -> None:
        with files.writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("ab")
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to forget the steps that were trimmed.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write(step=self._first_step + 1, session_log=restart)

    def _write(self, **fields: Any) -> None:
        event = event_pb2.Event(wall_time=time.time(), **fields)
        with files.writing(self._path):
            self._file.write(framing.framed(event.SerializeToString()))
            self._file.flush()

    def _trim(self, path: Path) -> None:
        """Removes the abandoned steps, since not every reader heeds the event of a restart."""
        content = path.read_bytes()
        kept = []
        for payload in framing.whole_payloads(content):
            event = event_pb2.Event.FromString(payload)
            tags = [value.tag for value in event.summary.value]
            if event.step <= self._first_step and _HPARAMS not in tags:
                kept.append(framing.framed(payload))
                self._last_steps |= dict.fromkeys(tags, event.step)
        if (trimmed := b"".join(kept)) != content:
            # Not `files.replacing`: TensorBoard reads any file with "tfevents" in its name.
            aside = path.with_name(f"{files.UNFINISHED}events")
            aside.write_bytes(trimmed)
            files.sync(aside)
            aside.replace(path)


def _hparams(hyperparameters: Mapping[str, bool | int | float | str]) -> dict[str, Any]:
    data = plugin_data_pb2.HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for name, value in hyperparameters.items():
        data.session_start_info.hparams[plain(name)].MergeFrom(Value(**_setting(value)))
    content = data.SerializeToString()
    return {
        "tag": _HPARAMS,
        "tensor": {"dtype": types_pb2.DT_FLOAT, "float_val": [0]},
        "metadata": {"plugin_data": {"plugin_name": "hparams", "content": content}},
    }


def _setting(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"bool_value": value}
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return {"number_value": float(value)}
    return {"string_value": plain(str(value))}  # The plugin can't put infinity in its JSON.


def _histogram(values: np.ndarray) -> dict[str, Any]:
    low, high = float(values.min()), float(values.max())
    edges = np.unique(np.linspace(low, high, _BUCKETS + 1))
    counts = np.histogram(values, edges)[0].tolist() if low < high else [values.size]
    return {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": float(values.sum()),
        "sum_squares": float(np.square(values).sum()),
        "bucket_limit": edges[-len(counts) :].tolist(),
        "bucket": counts,
    }
