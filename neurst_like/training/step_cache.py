"""A learner's traced functions, made once for each shape of batch."""

import dataclasses
from collections.abc import Mapping

import keras

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.checkpoints import identity, layer_state
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step.class_weights import ClassWeight
from neurst_like.step.evaluator import Evaluator
from neurst_like.step.hooks import StepHook
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.step.learner import Learner, own_methods
from neurst_like.step.options import StepOptions
from neurst_like.step.step import Step
from neurst_like.step.transforms.patterns import listed
from neurst_like.training.startup import announced

_Key = tuple[BatchSpec, Cutting, int | None]


def compiled_learner(
    model: keras.Model,
    backend: Backend,
    options: StepOptions,
    jit_compile: bool | str,
    class_weight: ClassWeight | None = None,
) -> Learner:
    """What trains a model as it was compiled.

    Keras's stock step is taken as if `GradAccumModel.compile` had been given the arguments, so it
    doesn't matter which of the two models the user compiles.
    """
    if model.run_eagerly:
        options = dataclasses.replace(options, run_eagerly=True)
    if own_methods(model) or getattr(model, "optimizer", None) is None:
        return Learner.of_compiled(model, backend, options, jit_compile, class_weight)
    objective = KerasObjective.of_compiled(model)
    return Learner(
        model,
        objective,
        model.optimizer,
        backend,
        options,
        jit_compile,
        auto_scale_loss=False,
        class_weight=class_weight,
    )


class CompiledStepCache:
    """Tracing takes seconds, so a model keeps these from one `fit` to the next, until `compile`.

    They are traced again after Keras's `make_train_function(force=True)` or `make_test_function`,
    and when a layer's vocabulary or other constants have changed.

    Attributes:
        current: The step that was asked for last. It holds the state of any earlier ones.
    """

    current: Step

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._built: set[tuple[str, BatchSpec]] = set()
        self._steps: dict[_Key, Step] = {}
        self._evaluators: dict[_Key, Evaluator] = {}
        self._hooks: list[StepHook] = []
        self._current_key: tuple[BatchSpec, Cutting] | None = None
        self._stale = False
        self._layer_digest: str | None = None
        self._train_function = self._test_function = None  # Keras's, which only mark a request.
        self._once_trainable: set[int] = set()

    @property
    def is_stale(self) -> bool:
        """Whether the model has changed on this rank, so that the step must be traced again."""
        asked = self.learner.model.train_function is not self._train_function
        return bool(self._steps) and (self._stale or asked)

    def mark_stale(self) -> None:
        self._stale = True

    def follow_layer_state(self) -> None:
        """Drops the functions that hold layers' old constants, if those have changed."""
        model = self.learner.model
        if (digest := layer_state.digest(model)) != self._layer_digest:
            self._layer_digest, self._stale, model.predict_function = digest, True, None
            self._evaluators.clear()

    def retrace_if_stale(self, observer: Observer) -> bool:
        """A collective: traces `current` again if any rank needs that, and says whether it did."""
        model, backend = self.learner.model, self.learner.backend
        stale = any(backend.peers.all_gather_object(self.is_stale, CollectiveKind.FIT))
        if not (stale and self._current_key):
            return False
        frozen = [number for number, weight in enumerate(model.weights) if not weight.trainable]
        identity.require_same_on_all_ranks(backend, {"list of frozen weights": frozen})
        self._require_optimizer_state()
        self._steps.clear()
        self._evaluators.clear()
        self.step(*self._current_key, observer)
        return True

    def build(self, examples: Batch, rows: int, split: str, observer: Observer) -> None:
        """Builds what waits for shapes, and refuses data that doesn't fit. A batch has `rows`."""
        if (key := (split, BatchSpec(examples, (0,)))) not in self._built:
            with announced(observer, f"trying the model on the {split} data"):
                self.learner.build(examples, rows, split)
            self._built.add(key)

    def step(self, spec: BatchSpec, cutting: Cutting, observer: Observer) -> Step:
        """A collective: the step for batches that are cut so, into micro-batches of `spec`."""
        previous = self.current if self._current_key else None
        if not self._steps:
            self.follow_layer_state()
            self._stale, self._train_function = False, self.learner.model.train_function
            self._once_trainable.update(map(id, self.learner.model.trainable_weights))
        key = self._key(spec, cutting, self._steps)
        if (step := self._steps.get(key)) is None:
            with announced(observer, "tracing the step"):
                step = self.learner.make_step(spec, cutting, observer)
            step.hooks += self._hooks
            self._steps[key] = step
        if previous is not None and previous is not step:
            previous.settle()
            step.restore(previous.state())
            step.totals = step.totals.like(previous.take_totals().array)
        self.current, self._current_key = step, (spec, cutting)
        return step

    def add_hook(self, hook: StepHook) -> None:
        """Gives `hook` to every step, those still to be traced included."""
        self._hooks.append(hook)
        for step in self._steps.values():
            step.hooks.append(hook)

    def evaluator(self, spec: BatchSpec, cutting: Cutting) -> Evaluator:
        if self.learner.model.test_function is not self._test_function:
            self._test_function = self.learner.model.test_function
            self._evaluators.clear()
        key = self._key(spec, cutting, self._evaluators)
        if key not in self._evaluators:
            self._evaluators[key] = self.learner.make_evaluator(spec, cutting)
        return self._evaluators[key]

    def _key(
        self, spec: BatchSpec, cutting: Cutting, made: Mapping[_Key, Step | Evaluator]
    ) -> _Key:
        """The size of a batch is part of it only where the traced function follows that."""
        group = self.learner.options.batch_norm_size
        key = (
            spec,
            dataclasses.replace(cutting, rows=int(group is None or group >= cutting.rows)),
            None,
        )
        if key in made and made[key].fixed_size not in (None, cutting.rows):
            return spec, key[1], cutting.rows
        return key

    def _require_optimizer_state(self) -> None:
        optimizers = self.learner.optimizers.values()
        known = {id(weight) for each in optimizers for weight in private.optimized_variables(each)}
        known |= self._once_trainable
        if new := [w.path for w in self.learner.model.trainable_weights if id(w) not in known]:
            raise ConfigError(
                f"{listed(new)} became trainable, but the optimizer was built without them. Leave "
                "them trainable at first, and have a callback freeze them in on_train_begin. Or "
                "compile the model with a new optimizer, between two calls of fit."
            )
