"""Turns the step's running totals into what the user sees and metrics.jsonl keeps."""

from collections.abc import Callable, Mapping

import keras
import numpy as np

from neurst_like import private
from neurst_like.api.observer import Observer
from neurst_like.training.callbacks.runner import Logs
from neurst_like.training.step_cache import CompiledStepCache


class Summaries:
    """A line holds means over the steps since the last line; a callback's logs, over the epoch."""

    def __init__(
        self,
        step_cache: CompiledStepCache,
        observer: Observer,
        sink: Callable[[Logs], None] | None = None,
    ) -> None:
        self._step_cache = step_cache
        self._observer = observer
        self._sink = sink
        step_cache.current.clear_totals()  # A `fit` that was interrupted may have left some.
        self._epoch = step_cache.current.totals  # This epoch's steps, up to the last line.

    def show_progress(self, step: int, rate: float) -> None:
        loss = self._step_cache.current.totals.loss
        self._observer.emit("progress", step=step, loss=loss, examples_per_second=rate)

    def epoch_values(self) -> Logs:
        totals = self._epoch + self._step_cache.current.totals
        return totals.logs() if totals else {}

    def logs(self, validation: Logs) -> Logs:
        """What callbacks are given."""
        return self.epoch_values() | _prefixed(validation)

    def end_epoch(self, validation: Logs) -> Logs:
        """Comes after the epoch's last line, and returns its logs."""
        if not validation and (totals := self._epoch + self._step_cache.current.totals):
            totals.leave_in_metrics()
        logs, self._epoch = self.logs(validation), self._epoch.format.empty()
        self._step_cache.current.clear_totals()
        return logs

    def write(self, step: int, pace: Logs, validation: Logs) -> None:
        compiled, learner = self._step_cache.current, self._step_cache.learner
        means = compiled.totals.logs() if compiled.totals else {}
        line = {"step": step, **means, **_prefixed(validation)}
        for name, optimizer in learner.optimizers.items():
            prefix = "" if optimizer is learner.optimizer else f"{name}_"
            # A MultiOptimizer has no rate of its own, only those of the optimizers that it holds.
            held = {f"_{index}": each for index, each in enumerate(private.held_by(optimizer))}
            for suffix, each in (held or {"": optimizer}).items():
                key = f"{prefix}learning_rate{suffix}"
                line[key] = float(keras.ops.convert_to_numpy(each.learning_rate))
        line |= pace
        if hasattr(learner.optimizer, "dynamic_scale"):
            line["loss_scale"] = float(learner.optimizer.dynamic_scale.numpy())
            line["skipped_steps"], compiled.skipped = compiled.skipped, 0
        self._epoch += compiled.take_totals()
        if self._sink:
            self._sink(line)
        self._observer.emit("record", values=line)

    def state(self) -> dict[str, np.ndarray]:
        return {"tallies": np.stack([self._step_cache.current.totals.array, self._epoch.array])}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._step_cache.current.totals, self._epoch = map(self._epoch.like, state["tallies"])


def _prefixed(validation: Logs) -> Logs:
    return {f"val_{name}": value for name, value in validation.items()}
