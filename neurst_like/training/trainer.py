"""`Trainer`: from a task and some settings to a trained model."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import keras

from neurst_like.api.backend import Alone, Backend
from neurst_like.api.model_task import ModelTask
from neurst_like.api.observer import Observer, Observers
from neurst_like.api.task import Task
from neurst_like.checkpoints import identity, layer_state
from neurst_like.checkpoints.format import Checkpoint
from neurst_like.checkpoints.lock import locked
from neurst_like.checkpoints.manager import CheckpointManager, RunFacts
from neurst_like.checkpoints.state import TrainState
from neurst_like.checkpoints.store import Store
from neurst_like.console import Console
from neurst_like.data.batches import CONTENT_FACT, Batches
from neurst_like.errors import ConfigError
from neurst_like.readers.indexed import summaries_of
from neurst_like.readers.summary import Summary
from neurst_like.redaction import redact
from neurst_like.remote.mirror import working_folder
from neurst_like.run_folder import assets, data_summary, held_out
from neurst_like.run_folder.outputs import Outputs, Result, weights_sha256
from neurst_like.step.step import Stop
from neurst_like.step.tables import storage
from neurst_like.step.transforms.patterns import base_of
from neurst_like.training import settings
from neurst_like.training.callbacks.runner import Callbacks, as_list
from neurst_like.training.facts import callback_facts, loss_facts, run_facts
from neurst_like.training.feed import TaskFeed
from neurst_like.training.frozen_base import keep_stored_factors, warm_start_base
from neurst_like.training.loop import Cadence, Loop
from neurst_like.training.model import WrappedModel
from neurst_like.training.monitors import require_logged
from neurst_like.training.progress import timing
from neurst_like.training.progress.clock import Clock
from neurst_like.training.progress.goodput import Goodput
from neurst_like.training.progress.journal import Journal
from neurst_like.training.progress.summaries import Summaries
from neurst_like.training.progress.tracing import Trace
from neurst_like.training.recovery.signals import stopping_on_signals
from neurst_like.training.scoring.validation import Validation
from neurst_like.training.startup import announced
from neurst_like.training.step_cache import CompiledStepCache

_HOW_TO_SAVE = "Give train() a model_dir, and it will save before it stops."
_HOW_TO_RESUME = "Start again with the same --model_dir to go on."


class _Job(NamedTuple):
    """Where a run takes place."""

    backend: Backend
    folder: Path | None  # On the chief alone.
    observer: Observer
    resources: contextlib.ExitStack

    @property
    def store(self) -> Store | None:
        return Store(self.folder / "checkpoints") if self.folder else None


class _Prepared(NamedTuple):
    """A run whose data is open and whose step is traced."""

    step_cache: CompiledStepCache
    feed: TaskFeed
    validate: Validation
    facts: RunFacts
    assets: Mapping[str, bytes]
    data_read: Sequence[Summary]


class Trainer(settings.Settings):
    """Trains a task. docs/configuration.md describes each setting."""

    def train(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        *,
        _observer: Observer | None = None,
    ) -> Result:
        """Trains to the last step, from the newest checkpoint in `model_dir` if there is one.

        Args:
            model_dir: The folder or URL for the run's files. With None, nothing is written.
            backend: By default, the one that `get_backend` started, or else a single replica.
        """
        task, backend = settings.checked_task(self), backend or Backend.current or Alone()
        name = os.fspath(model_dir) if model_dir is not None and backend.is_chief else None
        if self.max_minutes and backend.peers.broadcast_object(name is None):
            raise ConfigError(f"With max_minutes, the run's work would be lost. {_HOW_TO_SAVE}")
        trackers = self.trackers if backend.is_chief else ()
        with contextlib.ExitStack() as stack:
            if (observer := _observer) is None:  # Called from a script, not by a command.
                signals = stopping_on_signals(model_dir is not None, _HOW_TO_SAVE)
                observer = stack.enter_context(signals)
                if backend.is_chief:
                    console = stack.enter_context(contextlib.closing(Console(name)))
                    observer = Observers(observer, console)
            folder = None
            if name is not None:
                mirror = working_folder(name, self.keep_checkpoints, observer.warn)
                folder = stack.enter_context(mirror)
                stack.enter_context(locked(folder))
            stack.enter_context(settings.in_precision(self.precision))
            try:
                with contextlib.ExitStack() as resources:
                    everyone = Observers(observer, *trackers)
                    return self._train(task, _Job(backend, folder, everyone, resources))
            except BaseException as error:
                for tracker in trackers:
                    tracker.emit("abort", message=str(error))
                raise

    def _train(self, task: Task, job: _Job) -> Result:
        goodput = Goodput()
        clock = self._clock(goodput.began) if job.folder else Clock()
        run = self._prepare(task, job)
        learner = run.step_cache.learner
        wrapped = WrappedModel(learner.model, job.backend, learner.options)
        wrapped.use(run.step_cache)
        callbacks = self._callbacks(wrapped, run)
        checkpoints = self._checkpoints(run, job)
        found = checkpoints.resume(run.feed.goal)
        journal = self._open_outputs(run, job, found)
        loop = Loop(
            run.step_cache,
            run.feed,
            Cadence(self.summary_steps, self.checkpoint_steps),
            run.validate.scored,
            callbacks,
            Summaries(run.step_cache, job.observer, journal.record),
            job.observer,
            checkpoints,
            _HOW_TO_RESUME,
            journal.notes,
            goodput,
            clock,
        )
        with wrapped.in_training():
            loop.begin(found)
            devices = self._announce_start(run, job, journal, found)
            if loop.run() is Stop.CALLBACK:
                job.observer.notice(f"A callback ended training at step {run.feed.step}.")
            result = self._finish(loop, run, journal, found, devices)
        return self._publish(result, job, journal)

    def _clock(self, launched_at: float) -> Clock:
        """The chief's. As a scheduler's limit does, `max_minutes` counts from the job's launch."""
        deadline = launched_at + 60 * self.max_minutes if self.max_minutes else None
        return Clock(self.checkpoint_minutes, deadline)

    def _prepare(self, task: Task, job: _Job) -> _Prepared:
        """Builds the model, opens the data, takes any warm start, and traces the step."""
        backend, observer = job.backend, job.observer
        resuming = backend.peers.broadcast_object(bool(job.store and job.store.steps()))
        with announced(observer, "loading the data and building the model"):
            files = assets.share(task, job.folder if resuming else None, backend)
            model = settings.built_model(self, task, backend)
            keep_stored_factors(model, job.store, self.warm_start, backend, observer)
            started_weights = self._give_vocabularies(model, resuming, job)
            batches = settings.training_batches(self, task, model, backend, observer)
        if batches.note and backend.topology.processes > 1:
            observer.notice(batches.note)
        learner = settings.learner(self, task, model, backend, batches.varying_axes)
        step_cache = CompiledStepCache(learner)
        rows = batches.cutting(backend.size).rows
        step_cache.build(batches.first_examples(), rows, "train", observer)
        at_once = functools.partial(settings.rows_at_once, self)
        validate = Validation(task, step_cache, at_once, observer)
        for read in (data_read := summaries_of(batches.source, validate.data)):
            observer.notice(str(read))  # The readers have logged their warnings already.
        if self.warm_start and backend.is_chief and not resuming:
            held_out.require_unseen_by(self.warm_start.path, summaries_of(validate.data))
        with announced(observer, "counting the examples"):
            last_step, eval_steps = settings.length(self, batches)
        feed = TaskFeed(batches, last_step, eval_steps, self.seed, backend, observer)
        job.resources.callback(feed.close)
        if started_weights != len(model.weights):
            self._warm_start(model, resuming, job)
        step_cache.step(feed.spec, batches.cutting(backend.size), observer)
        facts = self._facts(task, step_cache, batches, job)
        self._compare_ranks(backend, facts, feed, observer)
        return _Prepared(step_cache, feed, validate, facts, files, data_read)

    def _give_vocabularies(self, model: keras.Model, resuming: bool, job: _Job) -> int | None:
        """Loads and shares layers' state before the data or any call of the model needs it.

        Returns the number of weights that the model had, if that took the warm start.
        """
        weights = None
        has_assets = any(hasattr(x, "save_assets") for x in layer_state.holders(model).values())
        if has_assets and model.weights:
            self._warm_start(model, resuming, job)
            weights = len(model.weights)
        if job.store and not layer_state.is_complete(model):
            newest = job.store.latest(lambda fault: None)  # `resume` warns of any damage.
            state = layer_state.from_arrays(newest.arrays) if newest else {}
            layer_state.load(model, state, "the checkpoint")
        layer_state.share(model, job.backend)
        return weights

    def _warm_start(self, model: keras.Model, resuming: bool, job: _Job) -> None:
        if self.warm_start and self.lora:
            warm_start_base(self.warm_start, model, job.backend, job.observer)
        elif self.warm_start and not resuming:
            load = functools.partial(self.warm_start.load, model, job.observer)
            storage.load_on_chief(model.weights, job.backend, load)

    def _callbacks(self, wrapped: WrappedModel, run: _Prepared) -> Callbacks:
        length, names = run.feed.epoch_length, run.validate.logged_names()
        epochs = -(-run.feed.goal // length)
        callbacks = Callbacks(self.callbacks, wrapped, wrapped.backend, 0, epochs, length)
        callbacks.require_able_to_act(names)
        if self.keep_best and names is not None:
            require_logged("KeepBest", self.keep_best.monitor, names)
        return callbacks

    def _checkpoints(self, run: _Prepared, job: _Job) -> CheckpointManager:
        model, optimizers = run.step_cache.learner.model, run.step_cache.learner.optimizers
        checkpoints = CheckpointManager(
            job.folder,
            self.keep_checkpoints,
            self.keep_best,
            TrainState(model, optimizers, job.backend, base_of(model.weights)),
            run.facts,
            job.backend,
            job.observer,
        )
        job.resources.callback(checkpoints.close)
        return checkpoints

    def _open_outputs(self, run: _Prepared, job: _Job, found: Checkpoint | None) -> Journal:
        """Starts the folder's files, now that no refusal to resume can follow."""
        learner, taken = run.step_cache.learner, found.step if found else 0
        if self.trace_steps is not None:
            Trace.check(self.trace_steps, run.feed.goal)
            if self.trace_steps[0] <= taken:
                job.observer.warn(f"No trace is written: the run is already at step {taken}.")
        xla = {"xla": run.step_cache.current.uses_xla}
        hyperparameters = settings.hyperparameters(self, learner.optimizers) | xla
        if found and found.has_ended(run.feed.goal):  # What is reported is the earlier start's.
            hyperparameters = found.facts.get("hyperparameters", xla)
        if job.folder is None:
            return Journal(None, hyperparameters, found)
        outputs = Outputs(
            job.folder, taken, job.backend, hyperparameters, learner.model, self.histograms
        )
        job.resources.callback(outputs.close)
        assets.write(run.assets, job.folder)
        data_summary.write(run.data_read, job.folder)
        if self.trace_steps is not None:
            trace = Trace(self.trace_steps, job.folder / "tensorboard", job.observer)
            run.step_cache.add_hook(job.resources.enter_context(contextlib.closing(trace)))
        return Journal(outputs, hyperparameters, found)

    def _announce_start(
        self, run: _Prepared, job: _Job, journal: Journal, found: Checkpoint | None
    ) -> list[str]:
        """A collective, which returns each replica's device."""
        devices, taken = job.backend.device_names(), found.step if found else 0
        job.observer.emit(
            "start",
            step=taken,
            last_step=taken if found and found.has_ended(run.feed.goal) else run.feed.goal,
            hyperparameters=journal.notes["hyperparameters"],
            model_dir=job.folder and str(job.folder),
            devices=devices,
        )
        return devices

    def _finish(
        self,
        loop: Loop,
        run: _Prepared,
        journal: Journal,
        found: Checkpoint | None,
        devices: list[str],
    ) -> Result:
        """Ends the callbacks, and scores the final weights."""
        model, backend = run.step_cache.learner.model, run.step_cache.learner.backend
        metrics, before = loop.validation(), weights_sha256(model)
        loop.finish()
        # An average, or the best epoch's weights, may just have been put in place.
        if any(backend.peers.all_gather_object((after := weights_sha256(model)) != before)):
            metrics = run.validate()
        if times := timing.breakdown(loop.speed, run.step_cache.current.delays, backend):
            times["goodput"] = backend.peers.broadcast_object(loop.goodput.share(loop.speed))
        facts = found.facts if found and found.has_ended(run.feed.goal) else vars(run.facts)
        return Result(
            step=run.feed.step,
            backend=backend.name,
            replicas=backend.size,
            weights_sha256=after,
            examples_per_second=loop.speed.rate,
            metrics=metrics,
            exact=facts["arithmetic"]["exact"],
            conditions=facts["conditions"],
            timing=times,
            model=model,
            devices=devices,
            history=backend.peers.broadcast_object(journal.history()),
        )

    def _publish(self, result: Result, job: _Job, journal: Journal) -> Result:
        if journal.outputs:
            journal.outputs.finish(result)
        if self.shard_embeddings:  # The chief reads the other ranks' rows for model.keras.
            job.backend.barrier()
        model_dir = job.folder and str(job.folder)
        job.observer.emit("finish", result=result.as_dict(), model_dir=model_dir)
        return result

    def _facts(
        self, task: Task, step_cache: CompiledStepCache, batches: Batches, job: _Job
    ) -> RunFacts:
        data: dict[str, int | str] = {}
        cut: dict[str, int | str] = {}
        if not self.micro_batch_tokens:
            data["global batch size"] = self.global_batch_size
            fixed = self.micro_batch_size or self.update_cycle
            size = self.global_batch_size // batches.count
            cut["micro_batch_size"] = size if fixed else "one a replica"
        objective = (
            task.objective(step_cache.learner.model) if isinstance(task, ModelTask) else task
        )
        saves = job.backend.peers.broadcast_object(job.folder is not None)
        if saves or job.backend.topology.processes > 1:  # Else nothing will compare it.
            with announced(job.observer, "hashing the training data"):
                content = batches.content(job.observer)
            data |= {CONTENT_FACT: content} if content else {}
        loss = loss_facts(step_cache, objective, self.class_weight, saves)
        names = ("warm_start", "eval_steps", "keep_best")
        others = {name: redact(repr(getattr(self, name))) for name in names}
        others |= callback_facts(as_list(self.callbacks))
        arithmetic = {"precision": repr(self.precision)}
        return run_facts(step_cache, data | batches.identity(), cut, arithmetic, loss, others)

    def _compare_ranks(
        self, backend: Backend, facts: RunFacts, feed: TaskFeed, observer: Observer
    ) -> None:
        shared = {**facts.identity, **facts.arithmetic}
        shared |= {"last_step": feed.goal, "eval_steps": feed.epoch_length}
        shared |= {name: getattr(self, name) for name in ("summary_steps", "checkpoint_steps")}
        shared |= {"learning rate": facts.learning_rate, "bucket size": self.bucket_megabytes}
        shared["freeze_variables"] = self.freeze_variables
        identity.require_same_on_all_ranks(backend, shared)
        if self.exact:
            for change in identity.between_ranks(backend, facts.conditions):
                observer.warn(f"Exact mode can't promise equal bits: {change}.")
