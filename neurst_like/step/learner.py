"""`Learner`: a model, with all that turns batches into its updates and its scores."""

import contextlib
import functools
import re
import traceback
from collections.abc import Iterator, Sequence
from typing import Self

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.api.task import Objective
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step import diagnosis
from neurst_like.step.assembly import Assembler
from neurst_like.step.class_weights import ClassWeight, ClassWeights
from neurst_like.step.core import loss_scale
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.evaluator import Evaluator
from neurst_like.step.front_ends.base import FrontEnd
from neurst_like.step.front_ends.objective import ObjectiveStep
from neurst_like.step.front_ends.own_step import ModelStep
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.options import StepOptions
from neurst_like.step.sharding.parameters import ShardedParameters
from neurst_like.step.step import Step
from neurst_like.step.tables import storage
from neurst_like.step.tables.parameters import TableParameters

_OWN_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


def own_methods(model: keras.Model) -> list[str]:
    """The parts of Keras's step that `model` has replaced."""
    return [
        name
        for name in _OWN_METHODS
        if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name)
    ]


class _ShardedWithTables(TableParameters, ShardedParameters):
    """Tables go by rows, and the optimizer's state for the other weights is sharded."""


def _parameters(model: keras.Model, backend: Backend, options: StepOptions) -> Parameters:
    if not options.shard_embeddings and any(map(storage.of, model.weights)):
        raise ConfigError(
            "This model's tables are split over the replicas, so it needs shard_embeddings=True. "
            "To have it whole, save it and load it again."
        )
    shards = options.shard_optimizer and backend.size > 1
    if options.sparse_updates:
        return (_ShardedWithTables if shards else TableParameters)(model, backend, options)
    return (ShardedParameters if shards else Parameters)(model, backend, options)


def _as_run(spec: BatchSpec, cutting: Cutting) -> tuple[BatchSpec, Cutting]:
    """An eager step joins its micro-batches, so that a debugger shows the whole batch."""
    if not tf.config.functions_run_eagerly():
        return spec, cutting
    shapes = [(None, *shape[1:]) for shape in spec.shapes]
    return BatchSpec(spec.sample, shapes=shapes), Cutting(cutting.rows, 1, None, True, False)


class Learner:
    """Trains `model` on `objective`. Both `Trainer` and `GradAccumModel` stand on it.

    Call `build` for each split of the data, and then `make_step` or `make_evaluator`.
    """

    def __init__(
        self,
        model: keras.Model,
        objective: Objective,
        optimizer: keras.Optimizer | str,
        backend: Backend,
        options: StepOptions,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
        class_weight: ClassWeight | None = None,
    ) -> None:
        self._start(model, backend, options, jit_compile, class_weight)
        if (optimizer := keras.optimizers.get(optimizer)) is None:
            raise ConfigError("A task's loss needs an optimizer, and optimizer is None.")
        halves = any(layer.compute_dtype == "float16" for layer in private.all_layers(model))
        if auto_scale_loss and halves and not loss_scale.is_dynamic(optimizer):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        common = self._parameters, options, self._class_weights
        self._front_end: FrontEnd = ObjectiveStep(*common, objective, optimizer)

    @classmethod
    def of_compiled(
        cls,
        model: keras.Model,
        backend: Backend,
        options: StepOptions,
        jit_compile: bool | str = "auto",
        class_weight: ClassWeight | None = None,
    ) -> Self:
        """Trains a compiled model by its `train_step`, and scores it by its `test_step`."""
        learner = cls.__new__(cls)
        learner._start(model, backend, options, jit_compile, class_weight)
        learner._front_end = ModelStep(learner._parameters, options, learner._class_weights)
        return learner

    def _start(
        self,
        model: keras.Model,
        backend: Backend,
        options: StepOptions,
        jit_compile: bool | str,
        class_weight: ClassWeight | None,
    ) -> None:
        if not isinstance(jit_compile, bool) and jit_compile != "auto":
            raise ConfigError(f"jit_compile must be True, False or 'auto', not {jit_compile!r}.")
        self.model = model
        self.backend = backend
        self.options = options
        self._jit_compile = jit_compile
        self._class_weights = None if class_weight is None else ClassWeights(class_weight)
        self._parameters = _parameters(model, backend, options)
        self._trained: Sequence[keras.Variable] = ()
        if options.exact and xla.on_gpu():
            # Before anything is traced or compiled, since that is when kernels are chosen.
            tf.config.experimental.enable_op_determinism()

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        return self._front_end.optimizers

    @property
    def optimizer(self) -> keras.Optimizer:
        """The first, or None for a model that was compiled only to be evaluated."""
        return next(iter(self.optimizers.values()), None)

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self._front_end.metrics

    def logged_names(self, training: bool = True) -> list[str]:
        """The keys of a step's logs, or of an evaluation's."""
        return self._front_end.logged_names(training)

    def build(self, examples: Batch, rows: int, split: str) -> None:
        """A collective: builds what waits for shapes, and finds out now if the data doesn't fit.

        `examples` are the first few of the split, whose batches have `rows`.
        """
        for_training = split.startswith("train")
        self._refuse_stateful_layers()
        if for_training:
            self._require_trainable()
        try:
            with xla.without_breakpoints():
                self._front_end.build(examples, rows, for_training)
        except ConfigError:
            raise
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            shapes = [
                tuple(leaf.shape[1:]) for leaf in keras.tree.flatten(examples) if leaf is not None
            ]
            line = users_line(traceback.extract_tb(error.__traceback__))
            cause = re.sub(r"\x1b\[\d+m", "", str(error)).split("\n\nArguments received")[0]
            raise ConfigError(
                f"The {split} data, whose examples have shapes {shapes}, doesn't fit the model, "
                f"the loss or a metric{line}: {' '.join(cause.split())}"
            ) from error

    def make_step(self, spec: BatchSpec, cutting: Cutting, observer: Observer) -> Step:
        """A collective: the step for batches that are cut so, into micro-batches of `spec`."""
        if self.options.sparse_updates and not self._parameters.tables:
            observer.warn(
                "sparse_updates and shard_embeddings do nothing here, since the model has no "
                "keras.layers.Embedding, or only in LoRA's frozen base."
            )
        self._announce_batch_norm(cutting, observer)
        with self._mode():
            spec, cutting = _as_run(spec, cutting)
            plan = self._front_end.plan(spec, cutting, training=True)
            self._trained = plan.trained
            settings = (self._parameters, self.options, self._jit_compile)
            explain = functools.partial(
                diagnosis.explain, self._front_end.replay, self.model, spec, self.backend
            )
            return Assembler(*settings, spec, cutting, observer).step(plan, explain)

    def make_evaluator(self, spec: BatchSpec, cutting: Cutting) -> Evaluator:
        with self._mode():
            spec, cutting = _as_run(spec, cutting)
            plan = self._front_end.plan(spec, cutting, training=False)
            return Evaluator(plan, spec, self._parameters, self.options.seed)

    def begin_metrics(self) -> None:
        """As an epoch or an evaluation begins. An eager metric may keep state in Python."""
        if self._is_eager:
            self._front_end.reset_metrics()

    def finalize(self) -> None:
        """Puts an optimizer's moving averages in place of the weights, as Keras's `fit` does."""
        if self._trained:
            for optimizer in self.optimizers.values():
                optimizer.finalize_variable_values(private.optimized_variables(optimizer))

    def _announce_batch_norm(self, cutting: Cutting, observer: Observer) -> None:
        layers = private.all_layers(self.model)
        norms = [
            x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable
        ]
        is_apart = any(not layer.synchronized for layer in norms) and not cutting.is_whole
        if is_apart and self.options.normalises_by_micro_batch:
            observer.notice(
                "Batch norm takes its statistics over each micro-batch. To choose how many "
                "examples share them, set batch_norm_size."
            )

    @property
    def _is_eager(self) -> bool:
        return bool(self.options.run_eagerly or tf.config.functions_run_eagerly())

    @contextlib.contextmanager
    def _mode(self) -> Iterator[None]:
        eager = self._is_eager
        if eager and self.backend.size > 1:
            raise ConfigError(
                f"The step runs eagerly on one replica only, and this job has {self.backend.size}. "
                "Use --replicas=1, or turn off run_eagerly and tf.config.run_functions_eagerly."
            )
        if eager and self.options.recompute:
            raise ConfigError("recompute needs a traced step, so it can't go with run_eagerly.")
        quiet = xla.without_breakpoints() if eager else contextlib.nullcontext()
        sums = private.sums_in_fixed_order() if self.options.exact else contextlib.nullcontext()
        with xla.running_eagerly(eager), quiet, sums, private.repeatable_function_names():
            yield

    def _refuse_stateful_layers(self) -> None:
        """In an evaluation too, where each batch would start from the same state."""
        for layer in private.all_layers(self.model):
            if getattr(layer, "stateful", False):
                raise ConfigError(
                    f"The layer {layer.name} is stateful, which is not supported: its state "
                    "belongs to the rows of one fixed batch, and a step is cut into micro-batches. "
                    "Pass the state in as an input, with initial_state, or use stateful=False."
                )

    def _require_trainable(self) -> None:
        methods = [
            name for name in own_methods(self.model) if name in ("train_step", "compute_loss")
        ]
        if methods and isinstance(self._front_end, ObjectiveStep):
            raise ConfigError(
                f"{type(self.model).__name__} has a {methods[0]} of its own, which a task's loss "
                "would replace. Compile the model, and train it as it is with KerasTask."
            )
