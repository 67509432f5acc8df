"""MLflow's tracking API."""

import json
import os
import posixpath
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neurst_like import extras, files, redaction
from neurst_like.errors import ConfigError, MissingSecretError
from neurst_like.tracking.tracker import Line, Start, Tracker, numbers

_RUN_FILE = "mlflow.json"
_SENT = "neurst_like.step"
_MESSAGE = "neurst_like.message"
_RESULT_TAGS = ("backend", "replicas", "weights_sha256")
_LONGEST_VALUE = 500


class MLflow(Tracker):
    """Sends a run to MLflow. A resume goes on in the same MLflow run.

    Args:
        tracking_uri: By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
        experiment: Made if it is missing. By default the one that `MLFLOW_EXPERIMENT_ID` or
            `MLFLOW_EXPERIMENT_NAME` names, or "Default".
        run_name: By default, MLflow makes one up.
        tags: Put on the run.
        timeout: Seconds to wait, after training, for what is still to be sent.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 120.0,
    ) -> None:
        super().__init__(timeout)
        self._mlflow = extras.require("mlflow", "mlflow")
        self._uri = tracking_uri or self._mlflow.get_tracking_uri()
        if redaction.MASK in (secrets := redaction.secrets_in_urls(self._uri)):
            raise MissingSecretError(self._uri)
        redaction.remember(secrets)
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._run_name = redaction.redact_value(run_name)
        self._tags = redaction.redact_value(dict(tags or {}))
        self._refused_metrics: set[str] = set()
        self._client: Any = None
        self._run = ""
        self._last_sent = -1
        try:
            self._client = self._mlflow.MlflowClient(self._uri)
        except self._mlflow.MlflowException as error:
            raise ConfigError(f"MLflow can't use its tracking URI: {error}") from None
        except Exception:  # A database that is down. `open` tries again, and reports it.
            pass

    def open(self, start: Start) -> None:
        self._client = self._client or self._mlflow.MlflowClient(self._uri)
        run = self._run_to_use(start)
        self._run = run.info.run_id
        self._last_sent = int(run.data.tags.get(_SENT, -1)) if start.step else -1
        self._client.update_run(self._run, status="RUNNING")
        if _MESSAGE in run.data.tags:
            self._client.delete_tag(self._run, _MESSAGE)
        given = {_key(name): _value(value) for name, value in start.hyperparameters.items()}
        stored = run.data.params
        new = [
            self._mlflow.entities.Param(*item) for item in given.items() if item[0] not in stored
        ]
        # MLflow never lets a parameter change, and a resume may change some.
        changed = {
            f"resumed.{key}": value
            for key, value in given.items()
            if stored.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        with self.unless_refused():
            self._client.log_batch(self._run, params=new, synchronous=True)
        self._write([], self._tags | changed)

    def log(self, lines: list[Line]) -> None:
        if new := [line for line in lines if line.step > self._last_sent]:
            self._write(new, {_SENT: new[-1].step})

    def upload(self, file: Path) -> None:
        self._client.log_artifact(self._run, str(file))

    def finish(self, result: dict[str, Any]) -> None:
        # Not always the last validation's: averaged or best weights may have been put in place.
        final = {f"final_{name}": value for name, value in numbers(result["metrics"]).items()}
        tags = {key: result[key] for key in _RESULT_TAGS}
        self._end("FINISHED", [Line(result["step"], final)], tags)

    def abort(self, message: str) -> None:
        self._end("FAILED", [], {_MESSAGE: message})

    def is_permanent(self, error: Exception) -> bool:
        if not isinstance(error, self._mlflow.MlflowException):
            return False
        # The file store keeps a metric as a file, so it can't have both `recall` and `recall/cat`.
        clash = isinstance(
            error.__context__, FileExistsError | NotADirectoryError | IsADirectoryError
        )
        return clash or error.get_http_status_code() == 400

    def _end(self, status: str, lines: list[Line], tags: Mapping[str, Any]) -> None:
        self._write(lines, tags)
        self._client.set_terminated(self._run, status)

    def _run_to_use(self, start: Start) -> Any:
        if given := os.environ.get("MLFLOW_RUN_ID"):  # Set by `mlflow run`.
            return self._client.get_run(given)
        run_file = start.folder / _RUN_FILE if start.folder else None
        earlier = self._find(run_file) if run_file else None
        if earlier and start.step:
            return earlier
        if earlier and earlier.info.status == "RUNNING":  # It died before its first checkpoint.
            self._client.set_terminated(earlier.info.run_id, "KILLED")
        run = self._client.create_run(self._experiment_to_use(), run_name=self._run_name)
        if run_file:
            files.write_text(run_file, json.dumps({"run_id": run.info.run_id}) + "\n")
        return run

    def _experiment_to_use(self) -> str:
        if self._experiment_id:
            found = self._client.get_experiment(self._experiment_id)
            if self._experiment and self._experiment != found.name:
                raise ConfigError(
                    f"MLFLOW_EXPERIMENT_ID is that of '{found.name}', and MLFLOW_EXPERIMENT_NAME "
                    f"is '{self._experiment}'. Unset one"
                )
            return found.experiment_id
        found = self._client.get_experiment_by_name(name := self._experiment or "Default")
        return found.experiment_id if found else self._client.create_experiment(name)

    def _find(self, run_file: Path) -> Any:
        """The run that `run_file` names, unless it has been deleted or was on another server."""
        try:
            run = self._client.get_run(json.loads(run_file.read_text())["run_id"])
        except (FileNotFoundError, json.JSONDecodeError, KeyError):
            return None
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _write(self, lines: list[Line], tags: Mapping[str, Any]) -> None:
        entities, now = self._mlflow.entities, int(time.time() * 1000)
        metrics = [
            entities.Metric(key, value, now, line.step)
            for line in lines
            for name, value in line.numbers.items()
            if (key := _key(name)) not in self._refused_metrics
        ]
        if not self._takes(metrics):  # One bad metric fails its whole batch.
            for key in dict.fromkeys(metric.key for metric in metrics):
                stored = {m.step for m in self._history(key)}
                if not self._takes([m for m in metrics if m.key == key and m.step not in stored]):
                    self._refused_metrics.add(key)
        run_tags = [entities.RunTag(_key(name), _value(value)) for name, value in tags.items()]
        # The tags come last, since one of them says which metrics are there.
        with self.unless_refused():
            self._client.log_batch(self._run, tags=run_tags, synchronous=True)

    def _takes(self, metrics: list[Any]) -> bool:
        with self.unless_refused():
            self._client.log_batch(self._run, metrics=metrics, synchronous=True)
            return True
        return False

    def _history(self, key: str) -> list[Any]:
        """A batch that was refused may have been written in part."""
        is_known = key in self._client.get_run(self._run).data.metrics
        return self._client.get_metric_history(self._run, key) if is_known else []


def _key(name: str) -> str:
    """MLflow takes a name only if it is a plain relative path, which `recall/` is not."""
    key = re.sub(r"[^\w./ -]", "_", str(name))[:240]
    is_plain = key == posixpath.normpath(key) and key != "." and not key.startswith(("/", ".."))
    return key if is_plain else re.sub(r"[./]", "_", key) or "_"


def _value(value: Any) -> str:
    return str(value)[:_LONGEST_VALUE]
