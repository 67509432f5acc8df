"""`Trainer`'s settings, and what follows from them before any step is traced."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.model_task import ModelTask
from neurst_like.api.observer import Observer
from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.checkpoints import store
from neurst_like.data.batches import Batches, SourceBatches
from neurst_like.data.buckets import TokenBatches
from neurst_like.data.cut import Cut
from neurst_like.data.datasets import Data, as_data, served
from neurst_like.data.service import DataService
from neurst_like.errors import ConfigError, require_kind, require_positive, suggest
from neurst_like.run_folder.weights import WarmStart
from neurst_like.step.learner import Learner
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.compression import Compression
from neurst_like.step.tables.layers import sharded_embeddings
from neurst_like.step.transforms.lora import LoRA
from neurst_like.step.transforms.pruning import Pruning
from neurst_like.training.callbacks import runner
from neurst_like.training.monitors import KeepBest
from neurst_like.training.step_cache import compiled_learner

_EVAL_STEPS = 1000
_PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
_COUNTS = (
    "global_batch_size",
    "length_buckets",
    "summary_steps",
    "checkpoint_steps",
    "keep_checkpoints",
)


@dataclasses.dataclass(kw_only=True)
class Settings:
    """docs/configuration.md describes each."""

    task: Task | None = dataclasses.field(default=None, kw_only=False)
    optimizer: keras.Optimizer | str = "adam"
    global_batch_size: int = 32
    micro_batch_size: int | None = None
    micro_batch_tokens: int | None = None
    length_buckets: int = 4
    update_cycle: int | None = None
    batch_norm_size: int | None = None
    train_steps: int | None = None
    train_epochs: float | None = None
    seed: int = 0
    exact: bool = False
    clip_norm: float | None = None
    clip_value: float | None = None
    freeze_variables: str | None = None
    class_weight: Mapping[int, float] | Sequence[float] | None = None
    precision: str | None = None
    warm_start: WarmStart | None = None
    pruning: Pruning | None = None
    compression: Compression | None = None
    bucket_megabytes: float = StepOptions.bucket_megabytes
    jit_compile: bool | str = "auto"
    run_eagerly: bool = False
    shard_optimizer: bool = False
    sparse_updates: bool = False
    shard_embeddings: bool = False
    lora: LoRA | None = None
    recompute: bool = False
    summary_steps: int = 100
    eval_steps: int | None = None
    checkpoint_steps: int = 1000
    checkpoint_minutes: float | None = None
    max_minutes: float | None = None
    keep_checkpoints: int = store.KEEP
    keep_best: KeepBest | None = None
    histograms: bool = False
    trace_steps: tuple[int, int] | None = None
    callbacks: Sequence[keras.callbacks.Callback] = ()
    trackers: Sequence[Observer] = ()


def checked_task(settings: Settings) -> Task:
    """Refuses any setting that can be judged before the model takes its time to build."""
    s = settings
    require_positive(True, **{name: getattr(s, name) or 0 for name in _COUNTS})
    require_positive(True, train_steps=s.train_steps, eval_steps=s.eval_steps)
    require_positive(True, micro_batch_tokens=s.micro_batch_tokens)
    require_positive(False, train_epochs=s.train_epochs)
    require_positive(False, checkpoint_minutes=s.checkpoint_minutes, max_minutes=s.max_minutes)
    if s.train_epochs == math.inf:
        raise ConfigError(
            "train_epochs must be finite. To stop by a callback, give a large number."
        )
    if (s.train_steps is None) == (s.train_epochs is None):
        raise ConfigError(
            "Set one of Trainer.train_steps and Trainer.train_epochs, and the other to None."
        )
    if s.micro_batch_tokens and (s.micro_batch_size or not s.update_cycle):
        raise ConfigError(
            "With micro_batch_tokens, a step is update_cycle micro-batches of that many tokens. "
            "Set update_cycle, and leave micro_batch_size at None."
        )
    if s.precision not in (None, *_PRECISIONS):
        raise ConfigError(
            f"precision must be one of {', '.join(_PRECISIONS)}, not {s.precision!r}."
        )
    require_kind("warm_start", s.warm_start, WarmStart)
    require_kind("keep_best", s.keep_best, KeepBest)
    for tracker in s.trackers if isinstance(s.trackers, list | tuple) else [[s.trackers]]:
        require_kind("An item of the list `trackers`", tracker, Observer, "MLflow")
    StepOptions(**step_options(s)).check_batch_size(s.global_batch_size)
    if s.checkpoint_minutes and s.compression and not s.compression.shares_gradients:
        raise ConfigError(
            "checkpoint_minutes can't go with LocalSteps: a save ends a round, so the clock would "
            "change the result. Use checkpoint_steps."
        )
    runner.check(s.callbacks)
    if not isinstance(s.task, Task):
        raise ConfigError(
            f"Trainer.task must be a Task, not {s.task!r}. "
            "In gin, write Trainer.task = @SupervisedTask(), with the brackets."
        )
    return s.task


def step_options(settings: Settings) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in dataclasses.fields(StepOptions)}


@contextlib.contextmanager
def in_precision(precision: str | None) -> Iterator[None]:
    """Layers take Keras's global policy when they are made, which may be at their first call."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision or before)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


@contextlib.contextmanager
def model_scope(settings: Settings, backend: Backend) -> Iterator[None]:
    """The context in which every rank builds or loads the model."""
    splits = settings.shard_embeddings
    with backend.scope(), sharded_embeddings(backend) if splits else contextlib.nullcontext():
        yield


def built_model(settings: Settings, task: Task, backend: Backend) -> keras.Model:
    keras.utils.set_random_seed(settings.seed)
    with model_scope(settings, backend):
        model = task.build_model()
    if not isinstance(model, keras.Model):
        raise ConfigError(f"The task built {model!r}, which is not a keras.Model of Keras 3.")
    policies = {layer.dtype_policy.name for layer in private.all_layers(model)}
    if settings.precision and settings.precision not in policies:
        raise ConfigError(
            f"precision is '{settings.precision}', but every layer has a dtype of its own, as "
            "those of a loaded model do. Build the model anew, and use Trainer.warm_start."
        )
    if settings.lora:
        with backend.scope():
            settings.lora.apply(model)
    return model


def learner(
    settings: Settings,
    task: Task,
    model: keras.Model,
    backend: Backend,
    varying_axes: Sequence[int] = (),
) -> Learner:
    """What trains and scores `model`, on training batches that vary along `varying_axes`."""
    s, options = settings, StepOptions(**step_options(settings))
    jit_compile = s.jit_compile
    if jit_compile == "auto" and 1 in varying_axes and not s.micro_batch_tokens:
        jit_compile = False  # XLA would compile again for each new length.
    objective = task.objective(model) if isinstance(task, ModelTask) else task
    if objective is not task:
        _refuse_unused(s, own_optimizer=objective is None)
    if objective is None:
        return compiled_learner(model, backend, options, jit_compile, s.class_weight)
    optimizer = _fresh_optimizer(s.optimizer)
    return Learner(
        model, objective, optimizer, backend, options, jit_compile, class_weight=s.class_weight
    )


def _refuse_unused(settings: Settings, own_optimizer: bool) -> None:
    """For a task whose loss Keras or the model reduces, and not the task."""
    instead = {
        "micro_batch_tokens": "Its rows of padding would count as examples. Use micro_batch_size.",
    }
    if own_optimizer:
        instead["optimizer"] = "Give the optimizer to the model's compile()."
    what = type(settings.task).__name__ + ("" if own_optimizer else " with such a loss")
    for name, advice in instead.items():
        if getattr(settings, name) != getattr(Settings, name):
            raise ConfigError(f"Trainer.{name} can't apply to a {what}. {advice}")


def _fresh_optimizer(optimizer: keras.Optimizer | str) -> keras.Optimizer:
    if isinstance(optimizer, keras.Optimizer):
        # One that has been used is bound to another model's variables.
        return type(optimizer).from_config(optimizer.get_config()) if optimizer.built else optimizer
    try:
        if isinstance(optimizer, str):
            return keras.optimizers.get(optimizer)
        hint = " In gin, write @keras.optimizers.Adam(), with the brackets."
    except ValueError:
        hint = suggest(optimizer, dir(keras.optimizers))
    raise ConfigError(f"Trainer.optimizer = {optimizer!r} is not a Keras optimizer.{hint}")


def training_batches(
    settings: Settings, task: Task, model: keras.Model, backend: Backend, observer: Observer
) -> Batches:
    """A collective."""
    s, given, replicas = settings, task.data("train"), backend.size
    if s.exact and isinstance(given, DataService):
        raise ConfigError(
            "Exact mode can't be used with a DataService, where timing decides which examples "
            "make up a step. Set Trainer.exact = False, or train on the dataset itself."
        )
    data = (
        served(given, model) if isinstance(given, DataService) else as_data(given, "train", model)
    )
    batches: Batches
    if s.micro_batch_tokens and s.update_cycle:
        batches = TokenBatches(data, s.micro_batch_tokens, s.update_cycle, s.length_buckets, s.seed)
    else:
        cut = Cut.whole(s.global_batch_size, s.micro_batch_size, s.update_cycle, replicas)
        if isinstance(data, Source):
            batches = SourceBatches(data, cut, s.seed)
        else:
            batches = data.batches(cut, s.seed, backend)
    if batches.count < replicas:
        observer.warn(
            f"A step has {batches.count} micro-batch(es) for {replicas} replicas, so some "
            "replicas will be idle. Make more and smaller micro-batches to use them all."
        )
    return batches


def rows_at_once(settings: Settings, data: Data, whole: bool = False) -> int:
    """The rows to evaluate or predict on at once, or those of a `whole` global batch.

    No replica count changes either.
    """
    lengths = getattr(data, "lengths", None)
    if settings.micro_batch_tokens and lengths is not None:
        return max(1, int(settings.micro_batch_tokens // max(1, lengths.mean())))
    if whole:
        return settings.global_batch_size
    count = settings.update_cycle or 1
    return settings.micro_batch_size or max(1, settings.global_batch_size // count)


def length(settings: Settings, batches: Batches) -> tuple[int, int]:
    """The run's last step, and the steps between validations."""
    s = settings
    last_step = s.train_steps or max(1, batches.steps_in(s.train_epochs or 0))
    eval_steps = s.eval_steps or (batches.steps_in(1) if s.train_epochs else _EVAL_STEPS)
    return last_step, eval_steps


def hyperparameters(
    settings: Settings, optimizers: Mapping[str, keras.Optimizer]
) -> dict[str, Any]:
    """The plain settings, and each optimizer's, in one flat dict."""

    def flat(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for key, item in value.get("config", value).items():
                yield from flat(f"{prefix}.{key}".lstrip("."), item)
        elif isinstance(value, bool | int | float | str):
            yield prefix, value

    found = dict(flat("", vars(settings) | {"task": type(settings.task).__name__}))
    found.pop("optimizer", None)
    for name, optimizer in optimizers.items():
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        found[name] = type(inner).__name__
        # A schedule of the user's own need not describe itself.
        with contextlib.suppress(NotImplementedError):
            found.update(flat(name, inner.get_config()))
    return found
