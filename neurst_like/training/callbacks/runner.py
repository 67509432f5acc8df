"""Runs Keras callbacks on every rank, for training and for evaluation, and saves their state."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.errors import ConfigError
from neurst_like.step.sharding.optimizer import sharding_of
from neurst_like.training.callbacks.state import CallbackState
from neurst_like.training.monitors import StopAtTarget, require_logged

Logs = dict[str, Any]

_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.OrbaxCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_MONITORS = (keras.callbacks.EarlyStopping, keras.callbacks.ReduceLROnPlateau, StopAtTarget)
_RATE_SETTERS = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_BATCH_HOOKS = {
    "train": ("on_train_batch_begin", "on_train_batch_end", "on_batch_begin", "on_batch_end"),
    "test": ("on_test_batch_begin", "on_test_batch_end"),
}


def writes_files(callback: keras.callbacks.Callback) -> bool:
    """Whether only the chief runs it. A callback of one's own says so with `chief_only = True`."""
    return bool(getattr(callback, "chief_only", isinstance(callback, _WRITERS)))


def by_name(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, keras.callbacks.Callback]:
    """Under names that are the same after a restart, such as `EarlyStopping.0`."""
    named = {}
    for index, callback in enumerate(callbacks):
        same_type = sum(type(other) is type(callback) for other in callbacks[:index])
        named[f"{type(callback).__name__}.{same_type}"] = callback
    return named


def _has_batch_hooks(callbacks: Sequence[keras.callbacks.Callback], mode: str) -> bool:
    """Whether any acts between batches, so that the compiled loop has to stop for it."""
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for callback in callbacks
        if not (type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch")
        for hook in _BATCH_HOOKS[mode]
    )


class _OtherVariables(keras.callbacks.Callback):
    """Holds variables as a callback would, for `CallbackState`. It is never called."""

    def __init__(self, variables: Sequence[Any]) -> None:
        super().__init__()
        for index, variable in enumerate(variables):
            setattr(self, f"variable_{index}", variable)


class Callbacks:
    """This rank's callbacks. Those that write files, and the progress bar, are the chief's alone.

    Making one is a collective.

    Args:
        given: What the user passed as `callbacks`.
        model: What they get as `self.model`: a `WrappedModel`.
        backend: The job.
        verbose: As for Keras's `fit`.
        epochs: The number that training is to reach, or None for an evaluation.
        steps: The batches in an epoch, if that is known.

    Attributes:
        hooks: Calls a hook on each callback.
        train_interval, test_interval: The steps between batch hooks, or None if no rank has a
            callback that needs them.
    """

    def __init__(
        self,
        given: Any,
        model: keras.Model,
        backend: Backend,
        verbose: int | str,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        listed = check(given)
        swaps = any(isinstance(callback, keras.callbacks.SwapEMAWeights) for callback in listed)
        if swaps and sharding_of(model.optimizer):
            raise ConfigError(
                "SwapEMAWeights needs the whole moving averages, which shard_optimizer splits over "
                "the replicas. Remove one of them. The averages replace the weights at the end of "
                "training all the same."
            )
        self._model = model
        self._named = {
            name: callback
            for name, callback in by_name(listed).items()
            if backend.is_chief or not writes_files(callback)
        }
        mine = list(self._named.values())
        self._verbose = (1 if verbose == "auto" else verbose) if backend.is_chief else 0
        self.hooks = keras.callbacks.CallbackList(
            mine,
            add_history=epochs is not None,
            add_progbar=self._verbose != 0,
            model=model,
            verbose=self._verbose,
            epochs=epochs or 1,
            steps=steps,
        )
        for callback in mine:
            # It draws only a Functional or a Sequential model, and was given the wrapper.
            if isinstance(callback, keras.callbacks.TensorBoard) and callback.write_graph:
                private.write_layer_graph(callback, model.model)
        kind = CollectiveKind.EVALUATE if epochs is None else CollectiveKind.FIT
        needs = [_has_batch_hooks(mine, mode) for mode in ("train", "test")]
        self.train_interval, self.test_interval = (
            model.steps_per_execution if any(ranks) else None
            for ranks in zip(*backend.peers.all_gather_object(needs, kind), strict=True)
        )
        self._strict = False
        self._state: CallbackState | None = None

    @property
    def stop_training(self) -> bool:
        return bool(self._model.stop_training)

    @stop_training.setter
    def stop_training(self, value: bool) -> None:
        self._model.stop_training = value

    def require_able_to_act(self, names: Collection[str] | None) -> None:
        """Refuses a callback that could never act, of which Keras would only warn, or fail late.

        `names` are those of an epoch's logs. If they are None, the first epoch's are checked.
        """
        self._strict = True
        for callback in self._named.values():
            if isinstance(callback, _RATE_SETTERS) and not isinstance(
                self._model.optimizer.learning_rate, keras.Variable
            ):
                raise ConfigError(
                    f"{type(callback).__name__} can't change a learning rate that follows a "
                    "schedule. Give the optimizer a number."
                )
            if names is not None and isinstance(callback, _MONITORS):
                require_logged(type(callback).__name__, callback.monitor, names)

    def begin(
        self, resuming: bool, saved: Iterable[keras.Variable] | None, others: Sequence[Any] = ()
    ) -> None:
        """Calls `on_train_begin`.

        Args:
            saved: The variables in checkpoints, if any are written.
            others: Further ones that the step reads. They are saved if a callback changes them.
        """
        for callback in self._named.values():
            if resuming and isinstance(callback, keras.callbacks.CSVLogger):
                callback.append = True
        self.stop_training = False
        holder = {"OtherVariables.0": _OtherVariables(others)} if others and self._named else {}
        self._state = None if saved is None else CallbackState(self._named | holder, saved)
        self.hooks.on_train_begin()
        if self._state:
            self._state.begun()

    def before_steps(self, batch: int) -> None:
        if self.train_interval:
            self.hooks.on_train_batch_begin(batch)

    def after_steps(self, batch: int, logs: Callable[[], Logs]) -> None:
        """The logs take time to compute, so they are left empty if nothing will read them."""
        if self.train_interval or self._verbose:
            wanted = self.train_interval or self._verbose == 1
            self.hooks.on_train_batch_end(batch, logs() if wanted else {})

    def after_failed_step(self, batch: int, logs: Logs) -> bool:
        """Calls the batch hooks for a step that was not finite, and says whether it did.

        In `fit`, one such as `TerminateOnNaN`'s may answer by ending training, and the script goes
        on. Under `Trainer` the job fails, since its folder must not pass for a finished run's.
        """
        if self._strict or not self.train_interval:
            return False
        self.hooks.on_train_batch_end(batch, logs)
        return True

    def end_epoch(self, epoch: int, logs: Logs) -> None:
        if self._strict:
            self.require_able_to_act(logs)
        self.hooks.on_epoch_end(epoch, logs)

    def require_savable(self) -> None:
        """Refuses a callback whose state is sure to be lost at a resume."""
        if self._state:
            self._state.require_savable()

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The changed attributes, and the arrays that they refer to."""
        return self._state.saved() if self._state else ({}, {})

    def restore(self, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        if self._state:
            self._state.restore(state, arrays)


def as_list(callbacks: Any) -> list[Any]:
    """Keras takes None, one callback, a list or a `CallbackList`."""
    callbacks = getattr(callbacks, "callbacks", callbacks) or []
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]


def check(callbacks: Any) -> list[keras.callbacks.Callback]:
    """`callbacks` as a list, unless it holds something that the loop can't run."""
    listed = as_list(callbacks)
    for callback in listed:
        if not isinstance(callback, keras.callbacks.Callback):
            raise ConfigError(
                f"callbacks holds {callback!r}, which is not a Keras callback. "
                "In gin, write @keras.callbacks.EarlyStopping(), with the brackets."
            )
        if isinstance(callback, keras.callbacks.BackupAndRestore):
            raise ConfigError(
                "Remove BackupAndRestore, which only `fit` takes. `Trainer` resumes from the "
                "checkpoints in its model_dir."
            )
        if isinstance(callback, keras.callbacks.OrbaxCheckpoint) and not callback.save_weights_only:
            raise ConfigError(
                "OrbaxCheckpoint can't save the whole model, since callbacks get a wrapper of it. "
                "Set save_weights_only=True, or use ModelCheckpoint."
            )
    return listed
