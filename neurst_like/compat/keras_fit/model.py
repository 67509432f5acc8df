"""`GradAccumModel`: Keras's `compile` and `fit`, on the loop and the step that `Trainer` uses."""

import contextlib
import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from neurst_like import private
from neurst_like.api.backend import Alone, Backend
from neurst_like.api.observer import Observer, Observers
from neurst_like.api.task import Objective
from neurst_like.checkpoints import identity, layer_state
from neurst_like.compat.keras_fit.backup import Backup
from neurst_like.compat.keras_fit.feed import KerasFeed
from neurst_like.data import libraries
from neurst_like.data.reading.epochs import Epochs, within
from neurst_like.errors import ConfigError, require_positive
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.step.learner import Learner, own_methods
from neurst_like.step.options import StepOptions
from neurst_like.training.callbacks.runner import Callbacks, Logs, as_list
from neurst_like.training.facts import callback_facts, loss_facts
from neurst_like.training.frozen_base import keep_stored_factors, share_all_but_base
from neurst_like.training.loop import Cadence, Loop
from neurst_like.training.model import WrappedModel
from neurst_like.training.progress.script import ScriptObserver
from neurst_like.training.progress.summaries import Summaries
from neurst_like.training.recovery.signals import stopping_on_signals
from neurst_like.training.scoring.evaluation import Evaluation
from neurst_like.training.step_cache import CompiledStepCache, compiled_learner

_HOW_TO_RUN = ("jit_compile", "run_eagerly", "steps_per_execution")
_HOW_TO_SAVE = "Give fit a keras.callbacks.BackupAndRestore, and it will save before it stops."


class GradAccumModel(WrappedModel):
    """Wraps `model`, and trains it on fixed micro-batches shared among a backend's replicas.

    `compile`, `fit`, `evaluate` and `predict` take Keras's arguments, and a batch is the global
    one. Every rank must call `fit` and `evaluate`. docs/library.md has the differences.

    Args:
        model: Any Keras model, built in `backend.scope()`. If it is compiled, `fit` needs no more.
        backend: By default, the one that `get_backend` started, or else a single replica.
        **options: The step's, such as `micro_batch_size`, `clip_norm` or `exact`, as on `Trainer`.
    """

    def __init__(self, model: keras.Model, backend: Backend | None = None, **options: Any) -> None:
        if not isinstance(model, keras.Model):
            raise ConfigError(f"GradAccumModel wraps a keras.Model of Keras 3, not {model!r}.")
        super().__init__(model, backend or Backend.current or Alone(), StepOptions(**options))
        if self.options.lora:
            with self.backend.scope():
                self.options.lora.apply(model)
        self._compile_arguments: Callable[[], dict[str, Any]] | None = None
        self._objective: Objective | None = None  # Unless the inner model was compiled.
        self._compile_mark: object | None = None
        self._shared_weights = False
        self._batch_feed: KerasFeed | None = None  # That of the last `train_on_batch`.

    @property
    def step_cache(self) -> CompiledStepCache:
        """Follows the inner model's own `compile`, unless this model's has stood in for it."""
        mark = private.compile_mark(self.model)
        if self._compile_arguments is None and mark is not self._compile_mark:
            self._use_compiled(jit_compile=self.model.jit_compile)
        return super().step_cache

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As in Keras. `loss` may also be a `Task`, which then gives the metrics too.

        A model with a `compile` or a step of its own is passed the arguments, whatever they are.
        """
        super().compile()
        is_stock = type(self.model).compile is keras.Model.compile and not own_methods(self.model)
        # With no optimizer the model can only be evaluated, which its own test_step does.
        trains = kwargs.get("optimizer", [*args, "rmsprop"][0]) is not None
        if (is_stock and trains) or isinstance(
            kwargs.get("loss", [*args, None, None][1]), Objective
        ):
            self._compile_objective(*args, **kwargs)
            return
        takes = inspect.signature(self.model.compile).parameters
        ours = {name: kwargs[name] for name in _HOW_TO_RUN if name in kwargs}
        with self.backend.scope():
            self.model.compile(
                *args, **{k: v for k, v in kwargs.items() if k in takes or k not in ours}
            )
        self._compile_arguments = None
        self._use_compiled(**ours)

    def _use_compiled(
        self,
        jit_compile: bool | str = "auto",
        run_eagerly: bool = False,
        steps_per_execution: int | None = None,
    ) -> None:
        options = self._options_with(run_eagerly)
        learner = compiled_learner(self.model, self.backend, options, jit_compile)
        self._compile_mark, self._objective = private.compile_mark(self.model), None
        self._use_learner(learner, steps_per_execution or self.model.steps_per_execution)

    def _options_with(self, run_eagerly: bool) -> StepOptions:
        return dataclasses.replace(self.options, run_eagerly=True) if run_eagerly else self.options

    def _use_learner(self, learner: Learner, steps_per_execution: int) -> None:
        require_positive(True, steps_per_execution=steps_per_execution or 0)
        self.steps_per_execution = steps_per_execution
        self._shared_weights, self._batch_feed = False, None
        self.use(CompiledStepCache(learner))

    def _compile_objective(
        self,
        optimizer: keras.Optimizer | str = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        terms: dict[str, Any] = {}
        if not isinstance(loss, Objective):
            terms = {"loss": loss, "loss_weights": loss_weights}
            terms |= {"metrics": metrics, "weighted_metrics": weighted_metrics}
            loss = KerasObjective(self.model, **terms)
        elif loss_weights or metrics or weighted_metrics:
            raise ConfigError("A task weighs its own loss and names its own metrics.")
        options = self._options_with(run_eagerly)
        learner = Learner(
            self.model, loss, optimizer, self.backend, options, jit_compile, auto_scale_loss
        )
        self._use_learner(learner, steps_per_execution)
        self._objective = loss
        # `predict` is the inner model's.
        self.model.run_eagerly, self.model.steps_per_execution = run_eagerly, steps_per_execution
        self.model.make_predict_function(force=True)
        # A function, since Keras would track the metrics in a dict as this model's own.
        self._compile_arguments = lambda: {"optimizer": learner.optimizer, **terms}

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool | str = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | Sequence[int] = 1,
    ) -> keras.callbacks.History:
        """Trains as Keras would on each whole batch, from rank 0's weights."""
        step_cache, epochs = self.step_cache, within(epochs, keras.config.max_epochs(), "epochs")
        backup, callbacks = Backup.among(as_list(callbacks))
        validated = validation_freq
        if not isinstance(validated, list | tuple):
            require_positive(True, validation_freq=validated or 0)
            validated = range(validated, epochs + 1, validated)  # type: ignore[arg-type]
        if validation_split and validation_data is None:
            (x, y, sample_weight), validation_data = _split((x, y, sample_weight), validation_split)
        arguments = {"shuffle": shuffle, "class_weight": class_weight, "resumable": bool(backup)}
        layer_state.share(self.model, self.backend)
        data = Epochs.of(self.model, x, y, sample_weight, batch_size, steps_per_epoch, **arguments)

        with stopping_on_signals(backup is not None, _HOW_TO_SAVE) as signals, self.in_training():
            observer = Observers(signals, ScriptObserver(self.backend, verbose))
            if backup:
                keep_stored_factors(self.model, backup.store, None, self.backend, observer)
            feed = self._feed(data, range(initial_epoch, epochs), observer)
            if self.backend.topology.processes > 1:
                identity.require_same_on_all_ranks(self.backend, identity.of_model(self.model))
            evaluation = None
            if validation_data is not None:
                x, y, weight = keras.utils.unpack_x_y_sample_weight(validation_data)
                rows = validation_batch_size or batch_size
                held_out = Epochs.of(self.model, x, y, weight, rows, validation_steps)
                evaluation = Evaluation(step_cache, held_out, observer)
            runner = Callbacks(callbacks, self, self.backend, verbose, epochs, feed.epoch_length)

            def validate(hooks: Callbacks) -> contextlib.AbstractContextManager[Logs]:
                if evaluation and feed.epoch + 1 in validated:
                    return evaluation.scored(hooks)
                return contextlib.nullcontext({})

            summaries = Summaries(step_cache, observer)
            if backup:
                sizes = {"batch size": batch_size} | feed.identity()
                loss = loss_facts(step_cache, self._objective, class_weight, saves=True)
                facts = (sizes, loss, callback_facts(callbacks))
                with backup.resumed(step_cache, *facts, observer) as (checkpoints, found):
                    parts = (backup.cadence, validate, runner, summaries, observer, checkpoints)
                    backup.train(Loop(step_cache, feed, *parts, backup.how_to_resume), found)
            else:
                self._share_weights()
                loop = Loop(step_cache, feed, Cadence(), validate, runner, summaries, observer)
                loop.begin(None)
                loop.run()
                loop.finish()
        return self.history

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Takes one step on a global batch. The first call starts from rank 0's weights."""
        step_cache, observer = self.step_cache, ScriptObserver(self.backend, 0)
        data = Epochs.of(self.model, x, y, sample_weight, steps=1, class_weight=class_weight)
        if not ((feed := self._batch_feed) and feed.restart_on(data)):
            feed = self._batch_feed = self._feed(data, range(1), observer)
        if not self._shared_weights or step_cache.is_stale:
            self._share_weights()
            step_cache.follow_layer_state()
            step_cache.retrace_if_stale(observer)
        of_fit = step_cache.current.totals.array  # A callback may call this within an epoch.
        summaries = Summaries(step_cache, observer)
        # Looking for a second batch would take another collective.
        for chunk in itertools.islice(feed.rest_of_epoch(1), 1):
            step = step_cache.step(chunk.spec, chunk.cutting, observer)
            step_cache.learner.begin_metrics()
            step.run(chunk.blocks, 0, 1, chunk.first)
            step.settle()
        logs, step = summaries.epoch_values(), step_cache.current
        step.totals = step.totals.like(of_fit)
        return self._as_returned(logs, return_dict)

    def save(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending_optimizer():
            return super().save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending_optimizer():
            return super().save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        with self._lending_optimizer():
            return super().load_weights(*args, **kwargs)

    def _feed(self, data: Epochs, epochs: range, observer: Observer) -> KerasFeed:
        """A collective, which also traces the step for the first batch."""
        feed = KerasFeed(data, epochs, self.step_cache, observer)
        self.step_cache.step(feed.spec, feed.cutting, observer)
        return feed

    def _share_weights(self) -> None:
        optimizers = self.step_cache.learner.optimizers.values()
        slots = [slot for optimizer in optimizers for slot in private.optimizer_state(optimizer)]
        share_all_but_base(self.model, self.backend, slots)
        self._shared_weights = True

    @contextlib.contextmanager
    def _lending_optimizer(self) -> Iterator[None]:
        """Makes the inner model look as if `compile` had been its own, for Keras's file formats."""
        lent, attributes = {}, vars(self.model)
        if self._compile_arguments and (config := _portable(self._compile_arguments())):
            lent = {"optimizer": self.optimizer, "get_compile_config": lambda: config}
        own = {name: attributes[name] for name in lent if name in attributes}
        attributes.update(lent)
        try:
            yield
        finally:
            for name in lent:
                del attributes[name]
            attributes.update(own)


def _portable(arguments: dict[str, Any]) -> dict[str, Any]:
    """The config of those of `compile`'s arguments that `load_model` can rebuild with no help."""
    config = {}
    for name, value in arguments.items():
        try:
            keras.saving.deserialize_keras_object(
                part := keras.saving.serialize_keras_object(value)
            )
            config[name] = part
        except (NotImplementedError, TypeError, ValueError):
            warnings.warn(
                f"The file leaves out compile's `{name}`, which Keras could not load. To keep it, "
                "mark your class or function with @keras.saving.register_keras_serializable().",
                stacklevel=5,
            )
    if "loss" not in config:
        config.pop("loss_weights", None)
    return config if "optimizer" in config else {}


def _split(arrays: tuple[Any, Any, Any], fraction: float) -> list[tuple[Any, Any, Any]]:
    """Keras's `validation_split`: the first rows, and the last `fraction` of them."""
    leaves = [leaf for leaf in keras.tree.flatten(arrays) if leaf is not None]
    if not all(hasattr(leaf, "shape") and not libraries.is_map_style(leaf) for leaf in leaves):
        raise ConfigError("validation_split needs arrays. Give validation_data instead.")
    rows = leaves[0].shape[0]
    edge = int(rows * (1 - fraction))
    if not 0 < edge < rows:
        raise ConfigError(f"validation_split = {fraction} leaves one part of {rows} rows empty.")
    return [
        keras.tree.map_structure(lambda a, part=part: None if a is None else a[part], arrays)
        for part in (slice(edge), slice(edge, None))
    ]
