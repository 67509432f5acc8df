"""`Trainer`: from a task and some settings to a trained model."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import keras

from neurst_like.checkpoints.lock import locked
from neurst_like.console import Console
from neurst_like.contracts.backend import Alone, Backend
from neurst_like.contracts.observer import Observer
from neurst_like.contracts.task import Task
from neurst_like.data.batches import Batches, SourceBatches
from neurst_like.data.cut import Cut
from neurst_like.data.prefetch import prefetched
from neurst_like.data.source import Source
from neurst_like.errors import ConfigError, require_positive, suggest
from neurst_like.training import callbacks as hooks
from neurst_like.training import identity
from neurst_like.training.datasets import as_data
from neurst_like.training.feed import stretches
from neurst_like.training.keeper import Keeper, RunFacts
from neurst_like.training.loop import Cadence, Loop
from neurst_like.training.model import GradAccumModel
from neurst_like.training.options import StepOptions
from neurst_like.training.outputs import Outputs, Result, weights_sha256
from neurst_like.training.summaries import Summaries
from neurst_like.training.validation import Validation
from neurst_like.training.variables import Variables

_EVAL_STEPS = 1000


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """Trains a task. docs/configuration.md describes each setting."""

    task: Task | None = dataclasses.field(default=None, kw_only=False)
    optimizer: keras.Optimizer | str = "adam"
    global_batch_size: int = 32
    micro_batch_size: int | None = None
    update_cycle: int | None = None
    train_steps: int | None = None
    train_epochs: float | None = None
    seed: int = 0
    exact: bool = False
    clip_norm: float | None = None
    clip_value: float | None = None
    freeze_variables: str | None = None
    jit_compile: bool | str = "auto"
    summary_steps: int = 100
    eval_steps: int | None = None
    checkpoint_steps: int = 1000
    keep_checkpoints: int = 5
    callbacks: Sequence[keras.callbacks.Callback] = ()

    def train(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        *,
        _observer: Observer | None = None,
    ) -> Result:
        """Trains to the last step, from the newest checkpoint in `model_dir` if there is one.

        Args:
            model_dir: Where the run's files go. With None, nothing is written.
            backend: By default, the one that `get_backend` started, or else a single replica.
        """
        task, backend = self._checked_task(), backend or Backend.current or Alone()
        folder = Path(model_dir) if model_dir is not None and backend.is_chief else None
        with contextlib.ExitStack() as stack:
            observer = _observer or Observer()
            if _observer is None and backend.is_chief:
                observer = stack.enter_context(contextlib.closing(Console()))
            if folder:
                stack.enter_context(locked(folder))

            model = self._model(task, backend)
            batches = self._batches(task, model, observer)
            sample = batches.sample()
            model.rehearse(sample, "train")
            validate = Validation(task, model, self._eval_rows(), observer)
            cadence = self._cadence(batches)
            step = model.make_step(sample, batches.varying_axes, batches.count, observer)
            facts = self._facts(model, batches)
            self._compare_ranks(backend, facts, cadence, observer)

            variables = Variables(model.model, model.optimizer, backend)
            keeper = Keeper(folder, self.keep_checkpoints, variables, facts, backend, observer)
            stack.callback(keeper.close)
            found = keeper.resume(cadence.last_step, model.optimizer)
            outputs = Outputs(folder) if folder else None
            if outputs:
                outputs.go_on_from(found.step if found else 0)
            callbacks = hooks.Callbacks(
                hooks.check(self.callbacks),
                model,
                backend.is_chief,
                steps=cadence.eval_steps,
                epochs=-(-cadence.last_step // cadence.eval_steps),
            )
            summaries = Summaries(model, step, observer, [outputs.record] if outputs else [])
            loop = Loop(
                model, step, batches, cadence, validate, callbacks, keeper, summaries, observer
            )
            loop.begin(found)

            steps = range(loop.step, cadence.last_step)
            feed = stretches(
                batches, step.spec, steps, self.seed, backend.local_replicas, backend.size
            )
            metrics = loop.run(stack.enter_context(prefetched(feed)))

            result = Result(
                step=loop.step,
                backend=backend.name,
                replicas=backend.size,
                weights_sha256=weights_sha256(model.model),
                examples_per_second=loop.speed.rate,
                metrics=metrics,
                exact=self.exact,
                conditions=facts.conditions,
                model=model.model,
            )
            if outputs:
                outputs.finish(result)
            observer.emit("finish", result=result.as_dict(), model_dir=folder and str(folder))
            return result

    def _checked_task(self) -> Task:
        required = ("global_batch_size", "summary_steps", "checkpoint_steps", "keep_checkpoints")
        require_positive(True, **{name: getattr(self, name) or 0 for name in required})
        require_positive(True, train_steps=self.train_steps, eval_steps=self.eval_steps)
        require_positive(False, train_epochs=self.train_epochs)
        if (self.train_steps is None) == (self.train_epochs is None):
            raise ConfigError(
                "Set one of Trainer.train_steps and Trainer.train_epochs, and the other to None."
            )
        hooks.check(self.callbacks)
        if not isinstance(self.task, Task):
            raise ConfigError(
                f"Trainer.task must be a Task, not {self.task!r}. "
                "In gin, write Trainer.task = @SupervisedTask(), with the brackets."
            )
        return self.task

    def _model(self, task: Task, backend: Backend) -> GradAccumModel:
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(StepOptions)}
        StepOptions(**options)  # Refuses a bad one before the model takes its time to build.
        keras.utils.set_random_seed(self.seed)
        with backend.scope():
            inner = task.build_model()
        if not isinstance(inner, keras.Model):
            raise ConfigError(f"The task built {inner!r}, which is not a keras.Model.")
        model = GradAccumModel(inner, backend, **options)
        model.compile(self._fresh_optimizer(), task, jit_compile=self.jit_compile)
        return model

    def _fresh_optimizer(self) -> keras.Optimizer:
        optimizer = self.optimizer
        if isinstance(optimizer, keras.Optimizer):
            # One that has been used is bound to another model's variables.
            return (
                type(optimizer).from_config(optimizer.get_config())
                if optimizer.built
                else optimizer
            )
        try:
            if isinstance(optimizer, str):
                return keras.optimizers.get(optimizer)
            hint = " In gin, write @keras.optimizers.Adam(), with the brackets."
        except ValueError:
            hint = suggest(optimizer, dir(keras.optimizers))
        raise ConfigError(f"Trainer.optimizer = {optimizer!r} is not a Keras optimizer.{hint}")

    def _batches(self, task: Task, model: GradAccumModel, observer: Observer) -> Batches:
        replicas = model.backend.size
        cut = Cut.whole(self.global_batch_size, self.micro_batch_size, self.update_cycle, replicas)
        if len(cut.sizes) < replicas:
            observer.warn(
                f"A step has {len(cut.sizes)} micro-batch(es) for {replicas} replicas, so some "
                "replicas will be idle. Make the micro-batches smaller to use them all."
            )
        data = as_data(task.data("train"), "train", model.model)
        if isinstance(data, Source):
            return SourceBatches(data, cut, self.seed)
        return data.batches(cut, self.seed)

    def _eval_rows(self) -> int:
        return self.micro_batch_size or self.global_batch_size // (self.update_cycle or 1)

    def _cadence(self, batches: Batches) -> Cadence:
        last_step = self.train_steps or max(1, batches.steps_in(self.train_epochs or 0))
        eval_steps = self.eval_steps or (batches.steps_in(1) if self.train_epochs else _EVAL_STEPS)
        return Cadence(last_step, self.summary_steps, eval_steps, self.checkpoint_steps)

    def _facts(self, model: GradAccumModel, batches: Batches) -> RunFacts:
        fixed_cut = self.micro_batch_size or self.update_cycle
        cut = {"micro-batch size": self._eval_rows() if fixed_cut else "one a replica"}
        rate = model.optimizer.learning_rate
        return RunFacts(
            identity={
                "global batch size": self.global_batch_size,
                **(cut if self.exact else {}),
                "seed": self.seed,
                **batches.identity(),
                **identity.of_model(model.model),
                **identity.of_optimizer(model.optimizer),
            },
            arithmetic={
                **cut,
                **{name: getattr(self, name) for name in ("exact", "clip_norm", "clip_value")},
            },
            conditions=identity.conditions(model.uses_xla),
            learning_rate=float(rate.numpy()) if isinstance(rate, keras.Variable) else None,
        )

    def _compare_ranks(
        self, backend: Backend, facts: RunFacts, cadence: Cadence, observer: Observer
    ) -> None:
        settings = {**facts.identity, **facts.arithmetic, **dataclasses.asdict(cadence)}
        settings["learning rate"] = facts.learning_rate
        identity.require_same_on_all_ranks(backend, settings)
        if self.exact:
            for change in identity.between_ranks(backend, facts.conditions):
                observer.warn(f"Exact mode can't promise equal bits: {change}.")
