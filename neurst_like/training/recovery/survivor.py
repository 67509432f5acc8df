"""Where in the loop one replica's state is a whole checkpoint, and how it is read from there."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from neurst_like.checkpoints.manager import CheckpointManager
from neurst_like.checkpoints.store import Store
from neurst_like.errors import TrainingError
from neurst_like.training.callbacks.runner import Callbacks, writes_files
from neurst_like.training.recovery import rescue
from neurst_like.training.recovery.comparison import Comparison
from neurst_like.training.recovery.rescue import Rescue
from neurst_like.training.step_cache import CompiledStepCache


class LoopState(NamedTuple):
    """What a checkpoint holds beside the variables and the step's own state."""

    step: int
    facts: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Survivor:
    """Each method wraps a part of the loop that has a collective. This base class saves nothing."""

    @staticmethod
    def of(
        checkpoints: CheckpointManager,
        step_cache: CompiledStepCache,
        callbacks: Callbacks,
        state: Callable[[int | None], LoopState],
    ) -> "Survivor":
        """A collective: this process's survivor, which saves if it holds a whole checkpoint."""
        backend = step_cache.learner.backend
        if backend.topology.processes == 1:
            return Survivor()
        store = checkpoints.chiefs_store()
        own = rescue.with_state(callbacks.hooks.callbacks)
        only_on_chief = backend.peers.broadcast_object(any(map(writes_files, own)))
        is_whole = (
            not checkpoints.variables.sharded
            and rescue.keep_no_state(step_cache.current.hooks)
            and (backend.is_chief or not only_on_chief)
        )
        saves = bool(Rescue.current and store and is_whole)
        everyone = backend.peers.all_gather_object((saves, rescue.act_between_steps(own)))
        any_saves, any_acts = map(any, zip(*everyone, strict=True))
        if not any_saves:
            return Survivor()
        comparison = Comparison(checkpoints.variables, backend, callbacks.train_interval, any_acts)
        if not (saves and Rescue.current and store):
            return _Comparing(comparison)
        return _Saving(comparison, Rescue.current, checkpoints, store, step_cache, callbacks, state)

    def compare_if_due(self, step: int) -> None:
        """A collective, between calls of the step: raises if the replicas have drifted apart."""

    def steps_to_pause(self, step: int) -> list[int]:
        """How soon the next call must end for that, if there is a limit."""
        return []

    def training(self) -> AbstractContextManager[None]:
        """Wraps the whole loop."""
        return contextlib.nullcontext()

    def idle(self) -> AbstractContextManager[None]:
        """Between steps, in a block that changes nothing."""
        return contextlib.nullcontext()

    def holding(self) -> AbstractContextManager[None]:
        """Between steps, in a block that may change anything. What came before it is saved."""
        return contextlib.nullcontext()

    def stepping(self, first_step: int, begin: int) -> AbstractContextManager[None]:
        """In a call that takes steps from `begin`, of a block that starts at `first_step`."""
        return contextlib.nullcontext()


@dataclasses.dataclass
class _Comparing(Survivor):
    """For a process that can't save, in a job in which another can."""

    _comparison: Comparison

    def compare_if_due(self, step: int) -> None:
        if self._comparison.is_due(step):
            with self.idle():
                self._comparison.compare(step)

    def steps_to_pause(self, step: int) -> list[int]:
        return self._comparison.steps_until_due(step)

    def holding(self) -> AbstractContextManager[None]:
        self._comparison.make_due()
        return contextlib.nullcontext()


@dataclasses.dataclass
class _Saving(_Comparing):
    _rescue: Rescue
    _checkpoints: CheckpointManager
    _store: Store
    _step_cache: CompiledStepCache
    _callbacks: Callbacks
    _state: Callable[[int | None], LoopState]

    def __post_init__(self) -> None:
        self._acts_before_steps = rescue.act_before_steps(self._callbacks.hooks.callbacks)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self._rescue.training = True
        try:
            yield
        finally:
            self._rescue.training = False

    def idle(self) -> AbstractContextManager[None]:
        return self._rescue.offering(lambda: self._save_of_present_state()())

    def holding(self) -> AbstractContextManager[None]:
        self._comparison.make_due()
        return self._rescue.offering(self._save_of_present_state())

    @contextlib.contextmanager
    def stepping(self, first_step: int, begin: int) -> Iterator[None]:
        position = self._step_cache.current.position

        def save() -> int | None:
            if not position or (index := position.index()) is None:
                return None
            if self._callbacks.train_interval and index != begin:
                return None  # A resume from here would call the batch hooks at other steps.
            state, values = self._read(first_step + index)
            state.arrays["tallies"][0] = position.totals()
            return self._save(state, values) if position.index() == index else None

        cannot_save = self._acts_before_steps or self._callbacks.stop_training
        with contextlib.nullcontext() if cannot_save else self._rescue.offering(save):
            yield
        self._comparison.note_steps()

    def _save_of_present_state(self) -> rescue.Save:
        """Between steps: a function that saves the state as it is now. Nothing is copied yet."""
        if self._comparison.changed_between_steps():
            return _refuse
        return functools.partial(self._save, *self._read())

    def _read(self, step: int | None = None) -> tuple[LoopState, dict[str, Any]]:
        state = self._state(step)
        state.arrays.update(self._step_cache.current.state())
        return state, self._checkpoints.variables.own_values()

    def _save(self, state: LoopState, values: dict[str, Any]) -> int:
        self._checkpoints.save_alone(self._store, state.step, state.facts, values, state.arrays)
        return state.step


def _refuse() -> None:
    raise TrainingError(
        "A callback had changed the weights, and they could not be compared with the other ranks'."
    )
