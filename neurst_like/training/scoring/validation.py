"""Evaluates a task on one of its splits."""

import contextlib
from collections.abc import Callable

from neurst_like.api.observer import Observer
from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.data.batches import first_examples
from neurst_like.data.datasets import as_data, in_batches
from neurst_like.training.callbacks.runner import Callbacks, Logs
from neurst_like.training.scoring.evaluation import Evaluation
from neurst_like.training.scoring.predictions import joined, predictions
from neurst_like.training.step_cache import CompiledStepCache


class Validation:
    """Calling it is a collective that scores a task's split, or gives nothing if it has no data.

    `rows` is `settings.rows_at_once`, with the settings given.
    """

    def __init__(
        self,
        task: Task,
        step_cache: CompiledStepCache,
        rows: Callable[..., int],
        observer: Observer,
        split: str = "validation",
    ) -> None:
        given, learner = task.data(split), step_cache.learner
        self.data = None if given is None else as_data(given, split, learner.model)
        self._step_cache = step_cache
        self._task = task
        self._split = split
        self._task_scores = type(task).score is not Task.score
        self._observer = observer
        if self.data is None:
            return
        self._rows = rows(self.data)
        batch_rows = rows(self.data, whole=True)  # A loss or a metric may couple the examples.
        examples = first_examples(self.data, 0) if isinstance(self.data, Source) else None
        batches, cut = in_batches(self.data, batch_rows), (self._rows, None)
        # A run validates at its end and after a resume too, and that must not change its result.
        self._evaluation = Evaluation(
            step_cache,
            batches,
            observer,
            cut,
            split,
            examples,
            self._task_logs,
            keeps_assignments=False,
        )

    def logged_names(self) -> list[str] | None:
        """What callbacks will be given, unless only a validation can tell."""
        learner = self._step_cache.learner
        names = learner.logged_names()
        if self.data is None:
            return names
        if self._task_scores:
            return None
        return [*names, *(f"val_{name}" for name in learner.logged_names(training=False))]

    def __call__(self) -> Logs:
        with self.scored(None) as logs:
            return logs

    def scored(self, callbacks: Callbacks | None) -> contextlib.AbstractContextManager[Logs]:
        """See `Evaluation.scored`."""
        if self.data is None:
            return contextlib.nullcontext({})
        return self._evaluation.scored(callbacks)

    def _task_logs(self) -> Logs:
        if self.data is None or not self._task_scores:
            return {}
        model, backend = self._step_cache.learner.model, self._step_cache.learner.backend
        found = joined(
            predictions(self._task, model, self.data, self._rows, backend, self._observer)
        )
        own = self._task.score(self._split, found) if backend.is_chief else {}
        return backend.peers.broadcast_object({name: float(value) for name, value in own.items()})
