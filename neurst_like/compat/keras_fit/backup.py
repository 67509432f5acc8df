"""Honours `keras.callbacks.BackupAndRestore` with our own checkpoints."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from neurst_like.api.observer import Observer
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.lock import locked
from neurst_like.checkpoints.manager import CheckpointManager
from neurst_like.checkpoints.state import TrainState
from neurst_like.checkpoints.store import Store
from neurst_like.errors import ConfigError, require_positive
from neurst_like.remote.mirror import is_url
from neurst_like.step.transforms.patterns import base_of
from neurst_like.training.facts import run_facts
from neurst_like.training.loop import Cadence, Loop
from neurst_like.training.step_cache import CompiledStepCache

_KERAS_BACKUP = "latest.weights.h5"


class Backup:
    """The callback is never called. Its settings say where and when the loop saves.

    Keras's own would hold neither the place in the data nor other callbacks' state, and would
    have every rank write one file.
    """

    def __init__(self, callback: keras.callbacks.BackupAndRestore) -> None:
        if type(callback).__module__.partition(".")[0] not in ("keras", "gin"):
            raise ConfigError(
                f"The methods of {type(callback).__name__} would never be called, since `fit` "
                "saves its own checkpoints. Use keras.callbacks.BackupAndRestore itself."
            )
        name = os.fspath(callback.backup_dir)
        if is_url(name):
            raise ConfigError(
                f"backup_dir is {name}, and must be a local or mounted folder. `Trainer` can keep "
                "its checkpoints at a URL."
            )
        steps = None if callback.save_freq == "epoch" else callback.save_freq
        require_positive(True, save_freq=steps)
        self.cadence = Cadence(checkpoint_steps=steps, checkpoint_each_epoch=steps is None)
        self._folder = Path(name)
        self.store = Store(self._folder / "checkpoints")
        self.how_to_resume = f"Run the script again to go on from {self._folder}."
        self._keep = 2 if callback.double_checkpoint else 1
        self._deletes = callback.delete_checkpoint

    @classmethod
    def among(cls, callbacks: list[Any]) -> tuple["Backup | None", list[Any]]:
        """The backup that `callbacks` ask for, if any, and the other callbacks."""
        found = [c for c in callbacks if isinstance(c, keras.callbacks.BackupAndRestore)]
        if len(found) > 1:
            raise ConfigError("callbacks holds more than one BackupAndRestore. Keep one.")
        return cls(found[0]) if found else None, [c for c in callbacks if c not in found]

    @contextlib.contextmanager
    def resumed(
        self,
        step_cache: CompiledStepCache,
        data: dict[str, Any],
        loss: dict[str, Any],
        settings: dict[str, Any],
        observer: Observer,
    ) -> Iterator[tuple[CheckpointManager, Checkpoint | None]]:
        """A collective: loads any checkpoint. The dicts are as for `run_facts`.

        If the block succeeds, the checkpoints are deleted, unless the callback says to keep them.
        """
        learner = step_cache.learner
        backend, options, model = learner.backend, learner.options, learner.model
        cut = {"micro_batch_size": options.micro_batch_size, "update_cycle": options.update_cycle}
        variables = TrainState(model, learner.optimizers, backend, base_of(model.weights))
        facts = run_facts(step_cache, data, cut, {}, loss, settings)
        with self._opened(backend.is_chief) as folder:
            manager = CheckpointManager(
                folder, self._keep, None, variables, facts, backend, observer, "backup_dir"
            )
            with contextlib.closing(manager):
                yield manager, manager.resume(sys.maxsize)
            if folder and self._deletes:
                shutil.rmtree(self.store.folder)
                (folder / ".lock").unlink(missing_ok=True)
                with contextlib.suppress(OSError):  # Files of the user's own stay.
                    folder.rmdir()

    def train(self, loop: Loop, found: Checkpoint | None) -> None:
        """Runs `loop` from the checkpoint that `resumed` has loaded."""
        learner, observer = loop.step_cache.learner, loop.observer
        loop.begin(found)
        if found and loop.checkpoints and (loop.feed.finished or loop.callbacks.stop_training):
            loop.checkpoints.require_unchanged(found)
            observer.warn(
                f"No step is taken: the run in {self._folder} had already ended, after "
                f"{loop.feed.epoch} epoch(s). To train anew, use another backup_dir."
            )
        loop.run()
        # The script may be ended before it saves the model, so the backup has to stay.
        if any(learner.backend.peers.all_gather_object(bool(observer.stop_requested))):
            raise loop.stopped()
        loop.finish()

    @contextlib.contextmanager
    def _opened(self, is_chief: bool) -> Iterator[Path | None]:
        if not is_chief:
            yield None
            return
        if (self._folder / _KERAS_BACKUP).exists():
            raise ConfigError(
                f"{self._folder} holds a backup that Keras wrote, which GradAccumModel can't go on "
                f"from. Call load_weights on its {_KERAS_BACKUP}, and use another backup_dir."
            )
        with locked(self._folder):
            yield self._folder
