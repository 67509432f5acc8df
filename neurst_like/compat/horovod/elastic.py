"""State that outlives a failure.

Horovod keeps the surviving processes, and their last commit in memory. Here `--max_restarts`
starts the script again in new ones, so rank 0 also writes each commit to a file.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from neurst_like import files, private
from neurst_like.compat import stock_fit
from neurst_like.compat.horovod import collectives, errors
from neurst_like.compat.horovod.errors import NotOfferedError
from neurst_like.compat.horovod.session import rank
from neurst_like.errors import ConfigError

__all__ = [
    "CommitStateCallback",
    "KerasState",
    "ObjectState",
    "State",
    "TensorFlowKerasState",
    "TensorFlowState",
    "UpdateBatchStateCallback",
    "UpdateEpochStateCallback",
    "run",
]

Logs = dict[str, Any] | None

_commit_files: Iterator[Path | None] = itertools.repeat(None)


def keep_commits_in(folder: Path) -> None:
    """Numbers a file there for each call of a `run` function, so a restart finds each again."""
    global _commit_files
    _commit_files = (folder / f"commit-{number}.pickle" for number in itertools.count())


class State:
    """What `run` keeps. A subclass has `save`, `restore` and `sync`."""

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._reset_callbacks: list[Callable[[], Any]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], Any]]) -> None:
        """Adds functions to call after a restart, between `restore` and `sync`."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def reset(self) -> None:
        """Is called after a restart, before the reset callbacks."""

    def commit(self) -> None:
        """Keeps the present values, for `restore`."""
        self.save()

    def check_host_updates(self) -> None:
        """Finds none: a job's hosts are fixed."""

    def save(self) -> None:
        """Keeps the present values in memory, for `restore`."""
        raise NotImplementedError

    def restore(self) -> None:
        """Goes back to the last commit."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives every rank rank 0's state."""
        raise NotImplementedError

    def _begin(self, file: Path | None) -> None:
        if collectives.broadcast_object(file):  # Only rank 0 is given one.
            raise NotOfferedError(
                f"restarts for a {type(self).__name__}, whose commits it can't write to a file",
                "Derive it from ObjectState, or drop --max_restarts.",
            )
        self.sync()


class ObjectState(State):
    """Each keyword argument as an attribute, that can be committed and restored."""

    variables: Sequence[Any] = ()

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._names = list(kwargs)
        self._file: Path | None = None
        vars(self).update(kwargs)
        ObjectState.save(self)

    def save(self) -> None:
        self._arrays = [np.array(variable.numpy()) for variable in self.variables]
        self._attributes = collectives.dumps({name: getattr(self, name) for name in self._names})

    def commit(self) -> None:
        """Keeps the present values, for `restore` and for a restart."""
        self.save()
        if self._file:
            with files.replacing(self._file) as aside, aside.open("wb") as stream:
                pickle.dump((self._arrays, self._attributes), stream)

    def restore(self) -> None:
        for variable, array in zip(self.variables, self._arrays, strict=True):
            variable.assign(array)
        vars(self).update(pickle.loads(self._attributes))

    def sync(self) -> None:
        """Gives every rank rank 0's variables, and its attributes as last committed."""
        collectives.broadcast_variables(self.variables, 0)
        vars(self).update(pickle.loads(self._bcast_object(self._attributes)))
        self.save()

    def _begin(self, file: Path | None) -> None:
        """Takes up the commit that an earlier attempt left in `file`, if any. Rank 0 reads it."""
        self._file = file if rank() == 0 else None
        found = self._file.read_bytes() if self._file and self._file.exists() else None
        if found := collectives.broadcast_object(found):
            self._arrays, self._attributes = pickle.loads(found)
            self.restore()
            self.on_reset()
        self.sync()


class TensorFlowState(ObjectState):
    """Variables, and each keyword argument as an attribute, that can be committed and restored."""

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        errors.refuse_sessions()
        self.variables = [] if variables is None else list(variables)
        super().__init__(collectives.broadcast_object, rank, **kwargs)


class TensorFlowKerasState(TensorFlowState):
    """The state of a built model and of its optimizer, which is by default the compiled one."""

    def __init__(
        self, model: keras.Model, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        if not model.built:
            raise ConfigError("Build the model first: call it once, or call model.build(shape).")
        self.model = model
        self.optimizer = optimizer or getattr(model, "optimizer", None)
        if self.optimizer is None:
            raise ConfigError("KerasState needs an optimizer. Pass one, or compile the model.")
        # Or else a restore would leave the slots as they were.
        stock_fit.build_optimizer(self.optimizer, model.trainable_variables)
        slots = self.optimizer.variables
        super().__init__([*model.weights, *(slots() if callable(slots) else slots)], **kwargs)


class KerasState(TensorFlowKerasState):
    """`TensorFlowKerasState`, under the name that Horovod's Keras modules give it."""

    def __init__(self, model: keras.Model, optimizer: Any = None, **kwargs: Any) -> None:
        super().__init__(model, optimizer, **kwargs)


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `func(state, ...)` start from rank 0's state: after a restart, its last commit."""

    @functools.wraps(func)
    def resumed(state: Any, *args: Any, **kwargs: Any) -> Any:
        state._begin(next(_commit_files))
        result = func(state, *args, **kwargs)
        state.commit()  # A failure later in the script must not repeat this work.
        state._file = None
        return result

    return resumed


class _StateCallback(private.CallbackForBoth):
    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state


class CommitStateCallback(_StateCallback):
    """Commits `state` after every `batches_per_commit` batches, and after each epoch."""

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = batches_per_commit
        self._batches = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._batches = 0

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._batches += 1
        if self._batches == self.batches_per_commit:
            self._batches = 0
            self.state.commit()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Keeps the last finished batch's index in `state.batch`, and 0 between epochs."""

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = batch

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Keeps the number of finished epochs in `state.epoch`, across restarts."""

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
