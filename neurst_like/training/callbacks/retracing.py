"""Traces the step again when callbacks have changed the model, at the points where Keras would."""

from collections.abc import Mapping
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.training.callbacks.model_edits import Edits, ModelEdits
from neurst_like.training.step_cache import CompiledStepCache


class Retracer:
    """Knows which of the callbacks' edits the step has been traced with, also over a resume."""

    def __init__(self, step_cache: CompiledStepCache, observer: Observer) -> None:
        self._step_cache, self._observer = step_cache, observer
        self._edits = ModelEdits(step_cache.learner)
        self._traced: Edits = {}
        self._is_first_step = True

    @property
    def is_needed(self) -> bool:
        # Keras traces at the first batch, so what callbacks have set by then needs no request.
        is_edited = self._is_first_step and self._edits.so_far() != self._traced
        return is_edited or self._step_cache.is_stale

    def before_step(self) -> None:
        if self.is_needed:
            self._step_cache.mark_stale()
        self._is_first_step = False

    def retrace(self) -> bool:
        """A collective: traces the step again if a callback has asked for that on any rank."""
        if retraced := self._step_cache.retrace_if_stale(self._observer):
            self._traced = self._edits.so_far()
        return retraced

    def state(self) -> dict[str, Any]:
        return {"traced": self._traced, "all": self._edits.so_far(), "stale": self.is_needed}

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """A collective: traces the step with the edits that it had, and then makes later ones."""
        self._is_first_step = False
        if saved:
            self._edits.apply(saved["traced"])
            if saved["traced"]:
                self._step_cache.mark_stale()
        self.retrace()
        if saved:
            self._edits.apply(saved["all"])
            if saved["stale"]:
                self._step_cache.mark_stale()
