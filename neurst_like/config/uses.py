"""What a worker does for `evaluate`, `predict`, `export` and `average`."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.task import Task
from neurst_like.config import files as gin_files
from neurst_like.config import load, trust
from neurst_like.config.targets import configured_trainer, warnings_to
from neurst_like.data.datasets import as_data
from neurst_like.errors import ConfigError
from neurst_like.private.deserialization import only_modelling_code
from neurst_like.readers.indexed import Indexed
from neurst_like.remote.folder import local_path
from neurst_like.reports import predictions as tables
from neurst_like.run_folder import adapter, assets, held_out, outputs
from neurst_like.run_folder.weights import has_lora, load_mean
from neurst_like.step.learner import Learner
from neurst_like.tasks.pretrained.base import PUBLISHED
from neurst_like.tasks.pretrained.causal_lm import CausalLMTask
from neurst_like.tasks.pretrained.export import peft_adapter, whole_model
from neurst_like.tasks.pretrained.huggingface import hub
from neurst_like.training import settings, trained
from neurst_like.training.scoring.predictions import predictions, with_places
from neurst_like.training.scoring.validation import Validation
from neurst_like.training.step_cache import CompiledStepCache

# Merely building these may write files, connect to a server, or need a secret.
_TRAINING_ONLY = ("Trainer.callbacks = ()", "Trainer.trackers = ()")


def evaluate(backend: Backend, observer: Observer, split: str, **run: Any) -> dict[str, Any]:
    with _opened(backend, observer, **run) as (chosen, task, learner):
        held_out.require_own_split(task, split, Path(run["model_dir"]))
        rows = functools.partial(settings.rows_at_once, chosen)
        if not (results := Validation(task, CompiledStepCache(learner), rows, observer, split)()):
            raise ConfigError(f"The task has no {split} data. Choose another --split.")
        return results


def predict(
    backend: Backend, observer: Observer, split: str, path: str | None, output: str, **run: Any
) -> int:
    with _opened(backend, observer, **run) as (chosen, task, learner):
        if path is None:
            held_out.require_own_split(task, split, Path(run["model_dir"]))
            data = trained.split_data(task, split, learner.model)
        else:
            data = as_data(task.inputs(path), "input", learner.model)
        rows = settings.rows_at_once(chosen, data)
        batches = predictions(task, learner.model, data, rows, backend, observer)
        if isinstance(data, Indexed):
            batches = with_places(batches, data.places())
        if backend.is_chief:
            return tables.write(batches, Path(output))
        collections.deque(batches, maxlen=0)  # Each batch is a collective.
        return 0


def export(backend: Backend, observer: Observer, output: str, **run: Any) -> None:
    with _opened(backend, observer, **run) as (_, task, learner):
        if (serve := task.serving(learner.model)) is None:
            learner.model.export(output, verbose=False)
        else:
            archive = keras.export.ExportArchive()
            for resource in (learner.model, *getattr(serve, "resources", ())):
                archive.track(resource)
            archive.add_endpoint("serve", _as_function(serve))
            archive.write_out(output, verbose=False)
        assets.write(task.assets(), Path(output))


def export_transformers(
    backend: Backend, observer: Observer, output: str, **run: Any
) -> str | None:
    """Returns the name of the run's base, if the task has one."""
    with _opened(backend, observer, **run) as (_, task, learner):
        published, base = {}, None
        if isinstance(task, CausalLMTask):
            published, base = task.published, task.base.name
            if published:
                _require_no_link_in_base(task, run["model_dir"], run.get("trusted", False))
        whole_model.write(learner.model, published, Path(output))
        return base


def export_peft(
    backend: Backend, observer: Observer, output: str, model_dir: str, weights: str, **run: Any
) -> str:
    """Returns the name of the run's base."""
    source = Path(weights)
    with _configured(backend, observer, **run) as chosen:
        if not isinstance(task := chosen.task, CausalLMTask):
            raise ConfigError(
                f"--format=peft takes a run of CausalLMTask, and this is one of "
                f"{type(task).__name__}. Use --format=saved_model."
            )
        if not chosen.lora:
            peft_adapter.refuse("the run has no Trainer.lora")
        if source.suffix == ".keras":
            peft_adapter.refuse(f"{source.name} has the factors merged into its kernels")
        source = source / adapter.NAME if outputs.is_finished(source) else source
        # PEFT will load the base by its name. Without the warm start, the base's hash shows
        # whether the factors were trained on that.
        chosen.warm_start = None
        _, learner = trained.opened(chosen, Path(model_dir), source, backend, observer)
        name = task.base.repository or str(local_path(task.base.name).absolute())
        _require_no_link_in_base(task, model_dir, run.get("trusted", False))
        published = task.published or hub.published_files(task.base.pinned)  # 0.1 kept none.
        peft_adapter.write(learner.model, name, task.base.commit, published, Path(output))
        return task.base.name


def _require_no_link_in_base(task: CausalLMTask, model_dir: str, trusted: bool) -> None:
    """Where the run has no copy of its base's files, an export copies them from the base's folder.

    That folder may have come with the run, and its links may lead to the user's secrets.
    """
    has_copy = any(Path(model_dir, "assets", PUBLISHED).glob("*"))
    if not (trusted or has_copy or task.base.repository):
        advice = f"Put the file itself there. {trust.ADVICE}"
        trust.require_no_link_out(local_path(task.base.name), "", advice)


def average(
    backend: Backend, observer: Observer, count: int, best: bool, output: str, **run: Any
) -> list[int]:
    folders = trained.checkpoints(Path(run["model_dir"]), count, best)
    if has_lora(folders[0]):  # model.keras may have no place for the factors; the config's has.
        run["weights"] = str(folders[0])
    with _opened(backend, observer, **run) as (_, _, learner):
        load_mean(learner.model, folders)
        outputs.save_model(learner.model, Path(output))
    return sorted(int(folder.name) for folder in folders)


def _as_function(serve: Any) -> Any:
    if not getattr(serve, "input_signature", None):
        raise ConfigError("A task's `serving` must return a tf.function with an input signature.")
    serve.get_concrete_function()
    return serve


@contextlib.contextmanager
def _opened(
    backend: Backend, observer: Observer, model_dir: str, weights: str, **config: Any
) -> Iterator[tuple[settings.Settings, Task, Learner]]:
    with _configured(backend, observer, **config) as chosen:
        yield chosen, *trained.opened(chosen, Path(model_dir), Path(weights), backend, observer)


@contextlib.contextmanager
def _configured(
    backend: Backend, observer: Observer, files: list[str], params: list[str], trusted: bool = False
) -> Iterator[settings.Settings]:
    guard = contextlib.nullcontext() if trusted else only_modelling_code(trust.ADVICE)
    with warnings_to(observer), guard:
        chosen = configured_trainer(backend, gin_files.read(files, [*params, *_TRAINING_ONLY]))
        with load.plain_errors(), settings.in_precision(chosen.precision):
            yield chosen
