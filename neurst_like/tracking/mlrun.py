"""The context of an MLRun job."""

import math
import os
from pathlib import Path
from typing import Any

from neurst_like.errors import ConfigError
from neurst_like.tracking.tracker import MODEL, Line, Start, Tracker, numbers

_JOB = "MLRUN_EXEC_CONFIG"


class MLRun(Tracker):
    """Sends results and files to MLRun, which itself decides how its job has ended.

    Args:
        context: The one that a handler was given. By default, that of the job around this process.
        timeout: Seconds to wait, after training, for what is still to be sent.
    """

    def __init__(self, context: Any = None, timeout: float = 120.0) -> None:
        super().__init__(timeout)
        self._context = context
        self._mlrun: Any = None
        if context is None and _JOB in os.environ:
            try:
                import mlrun
            except ImportError as error:
                raise ConfigError(
                    f"This is an MLRun job, but mlrun can't be imported ({error}). "
                    "Run `pip install mlrun`."
                ) from error
            self._mlrun = mlrun

    def emit(self, event: str, **fields: Any) -> None:
        if self._context is not None or self._mlrun:
            super().emit(event, **fields)
        elif event == "start":
            self._complain(f"is sent nothing, since this is not one of its jobs ({_JOB} is unset)")

    def open(self, start: Start) -> None:
        if self._context is None:
            self._context = self._mlrun.get_or_create_ctx("neurst-like")
        for name, value in start.hyperparameters.items():
            self._context.get_param(name, value)  # The way to record a parameter's default.
        self._context.commit()

    def log(self, lines: list[Line]) -> None:
        """MLRun keeps one value of each result, so the curves are only in the files."""
        latest = {name: value for line in lines for name, value in line.numbers.items()}
        self._context.log_results(_finite(latest) | {"step": lines[-1].step}, commit=True)

    def upload(self, file: Path) -> None:
        if file.name == MODEL:
            self._context.log_model(
                "model", model_dir=str(file.parent), model_file=file.name, framework="keras"
            )
        else:
            self._context.log_artifact(file.stem, local_path=str(file))

    def finish(self, result: dict[str, Any]) -> None:
        final = {f"final_{name}": value for name, value in numbers(result["metrics"]).items()}
        facts = {key: result[key] for key in ("step", "backend", "replicas", "weights_sha256")}
        self._context.log_results(_finite(final) | facts)
        self._context.commit()

    def abort(self, message: str) -> None:
        self._context.commit(message)


def _finite(values: dict[str, float]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if math.isfinite(value)}
