"""Opens a trained run, for the commands that use one."""

import contextlib
import functools
from pathlib import Path

import keras

from neurst_like.api.backend import Backend
from neurst_like.api.model_task import ModelTask
from neurst_like.api.observer import Observer
from neurst_like.api.task import Task
from neurst_like.checkpoints import layer_state
from neurst_like.checkpoints.best import Best
from neurst_like.checkpoints.state import share
from neurst_like.checkpoints.store import Store
from neurst_like.data.datasets import Data, as_data, one_pass
from neurst_like.errors import ConfigError
from neurst_like.readers.models import lacks_secrets, open_model
from neurst_like.run_folder import assets, outputs, weights
from neurst_like.step.learner import Learner
from neurst_like.step.tables import storage
from neurst_like.training import settings
from neurst_like.training.frozen_base import keep_stored_factors


def opened(
    chosen: settings.Settings, run: Path, source: Path, backend: Backend, observer: Observer
) -> tuple[Task, Learner]:
    """A collective: the run's task and model, with the chief's weights from `source`."""
    task = settings.checked_task(chosen)
    assets.share(task, run, backend)
    file = source / outputs.MODEL if outputs.is_finished(source) else source
    model = None
    is_whole = file.is_file() and not lacks_secrets(file)
    is_everywhere = all(backend.peers.all_gather_object(is_whole))
    if is_everywhere and not (isinstance(task, ModelTask) and task.needs_compiled_model):
        # Opening the file needs neither the backbone nor the data, as building the model may. But
        # Keras can't open every model that it saves: then the config's model takes its weights.
        with contextlib.suppress(ConfigError), settings.model_scope(chosen, backend):
            model = open_model(file)
    # A file that lacks its vocabularies is of use too, if the config's model makes them again.
    is_usable = model is not None and layer_state.is_complete(model)
    if not all(backend.peers.all_gather_object(is_usable)):
        model = None
    if from_config := model is None:
        model = settings.built_model(chosen, task, backend)
        keep_stored_factors(model, str(file), None, backend, observer)
    learner = settings.learner(chosen, task, model, backend)
    if from_config:
        if not learner.model.built or not learner.model.weights:
            data = split_data(task, "train", learner.model)
            learner.build(next(one_pass(data, 8)), chosen.global_batch_size, "train")
        if chosen.lora and chosen.warm_start and file.suffix != ".keras":
            # The file has only what LoRA trained. The frozen base came from the warm start.
            load = functools.partial(chosen.warm_start.load, learner.model, observer)
            storage.load_on_chief(learner.model.weights, backend, load)
        load = functools.partial(weights.load_all, learner.model, file, observer)
        storage.load_on_chief(learner.model.weights, backend, load)
    share(learner.model.weights, backend)
    layer_state.refresh(learner.model)
    layer_state.share(learner.model, backend)
    return task, learner


def split_data(task: Task, split: str, model: keras.Model) -> Data:
    if (data := task.data(split)) is None:
        raise ConfigError(f"The task has no {split} data. Choose another --split.")
    return as_data(data, split, model)


def checkpoints(run: Path, count: int, best: bool) -> list[Path]:
    """The folders of the `count` newest checkpoints, newest first, or else of the best."""
    folder = run / ("best" if best else "checkpoints")
    steps = Best(folder).ranked() if best else Store(folder).steps()[::-1]
    if len(steps) < count:
        setting = "Trainer.keep_best" if best else "Trainer.keep_checkpoints"
        raise ConfigError(
            f"{folder.name}/ holds {len(steps)} checkpoint(s), not {count}. Lower --count, or "
            f"train with a higher {setting}."
        )
    return [folder / str(step) for step in steps[:count]]
