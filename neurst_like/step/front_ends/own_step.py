"""The step of a compiled model that has its own `train_step`, `compute_loss` or the like."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.class_weights import ClassWeights
from neurst_like.step.core import loss_scale
from neurst_like.step.core.layout import LOSS, WEIGHT, Segment
from neurst_like.step.core.merge import Across
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import (
    KEY,
    REPORT,
    Carried,
    Finish,
    PartialGradient,
    Phase,
    StepPlan,
    Update,
    Values,
    shared,
)
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.front_ends.base import FrontEnd, Mapped, Mode, build_optimizer
from neurst_like.step.front_ends.tapes import TapeCapture
from neurst_like.step.options import StepOptions
from neurst_like.step.planning.metrics import MetricState
from neurst_like.step.planning.phases import Scaling
from neurst_like.step.tracing import batch_norm
from neurst_like.step.tracing.scope import KeyedScope
from neurst_like.step.transforms.patterns import frozen_ids


class ModelStep(FrontEnd):
    """Trains by the model's `train_step`, and scores by its `test_step`."""

    def __init__(
        self, parameters: Parameters, options: StepOptions, class_weights: ClassWeights | None
    ) -> None:
        super().__init__(parameters, options, class_weights)
        if not self.model.compiled:
            raise ConfigError(
                f"Compile {type(self.model).__name__} first: it has no optimizer yet."
            )
        self.optimizers = _optimizers(self.model)
        self._applied: dict[int, dict[int, keras.Variable]] = {}  # By the id of each optimizer.
        self._logs: dict[bool, Mapping[str, tf.Tensor]] = {}  # Of evaluation, and of training.

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self.model.metrics

    def logged_names(self, training: bool) -> list[str]:
        return list(self._logs.get(training, ()))

    def run(
        self, mode: Mode, mapping: Mapped, batch: Any, key: tf.Tensor
    ) -> tuple[TapeCapture, Mapping]:
        common = self.parameters, mapping, key, mode.groups, self._metric_variables, self.frozen
        with TapeCapture(self.optimizers.values(), *common) as capture:
            logs = self._call(batch, mode.training)
            capture.note_metrics(v for metric in self._all_metrics() for v in metric.variables)
            capture.finish()
        for optimizer, variables in capture.applied:
            if not mode.training:
                raise ConfigError(
                    "The model's test_step applies an optimizer. Evaluation never trains."
                )
            self._applied.setdefault(id(optimizer), {}).update({id(v): v for v in variables})
        return capture, logs

    @property
    def _variables(self) -> list[keras.Variable]:
        """The weights, and optimizers' counts and rates."""
        built = [optimizer for optimizer in self.optimizers.values() if optimizer.built]
        scalars = [v for each in built for v in private.optimizer_state(each) if not len(v.shape)]
        return list({id(v): v for v in [*self.model.weights, *scalars]}.values())

    @property
    def _trained(self) -> list[keras.Variable]:
        applied = {key for variables in self._applied.values() for key in variables} - self.frozen
        return [weight for weight in self.model.weights if id(weight) in applied]

    @property
    def _scales_loss(self) -> bool:
        """Whether an optimizer has a dynamic loss scale, and so deals with overflows itself."""
        return any(map(loss_scale.is_dynamic, self.optimizers.values()))

    def _all_metrics(self) -> Sequence[keras.Metric]:
        found = [*self.model.metrics, *private.layer_metrics(self.model, compiled_too=True)]
        return list({id(metric): metric for metric in found}.values())

    def _call(self, batch: Any, training: bool) -> Mapping[str, tf.Tensor]:
        method = "train_step" if training else "test_step"
        if self._class_weights and training:
            batch = self._class_weights.as_sample_weights(batch)
        logs = getattr(self.model, method)(batch)
        if logs is not None and not isinstance(logs, Mapping):
            raise ConfigError(f"The model's {method} must return a dict of logs, not {logs!r}.")
        return {name: tf.convert_to_tensor(value) for name, value in (logs or {}).items()}

    def _build(self, examples: Batch, training: bool) -> None:
        if training in self._logs:
            return
        with self.parameters.building():
            _, logs = self._rehearse(examples, training)
            self._initialize_new_variables()
        if training:
            self._build_optimizers()
        self._logs[training] = logs

    def _build_optimizers(self) -> None:
        """Builds those that the step applies, and forgets the others, such as compile's default."""
        self.frozen = frozen_ids(self.model.weights, self.options.freeze_variables)
        self.optimizers = {k: o for k, o in self.optimizers.items() if id(o) in self._applied}
        if not self._trained:
            raise ConfigError(
                f"{type(self.model).__name__}.train_step applies no optimizer to a weight that is "
                "not frozen, so there is nothing to train."
            )
        for optimizer in self.optimizers.values():
            applied = self._applied[id(optimizer)]
            variables = [variable for key, variable in applied.items() if key not in self.frozen]
            build_optimizer(optimizer, variables, self.parameters, self.options)
        compression = self.options.compression
        if compression and (self._scales_loss or not compression.shares_gradients):
            raise ConfigError(
                f"compression = {compression} can't go with a model's own train_step"
                f"{' under a dynamic loss scale' if self._scales_loss else ''}. Turn it off."
            )

    def _prepare_training(self) -> None:
        """`_build` has done it all."""

    def _totals(
        self,
        training: bool,
        state: MetricState,
        logs: Sequence[Segment],
        read_logs: Callable[..., Logs],
    ) -> TotalsFormat:
        # As in Keras, a log that is no metric's result is that of the last step.
        segments, across = [*state.segments, *logs], [*state.across, *[Across.LAST] * len(logs)]
        return TotalsFormat(segments, across, state.starts, read_logs, state.paired, has_loss=False)

    def _training_plan(
        self, make: Callable[[Scaling], list[Any]], totals: TotalsFormat
    ) -> StepPlan:
        return StepPlan(make(Scaling(True, self._scales_loss, False)), totals, self._trained)

    def _eager_plan(self, mode: Mode, spec: BatchSpec) -> StepPlan:
        """The method runs on the real variables, in a finish, since a stop must come before it."""
        state, batch = self._metric_state(), list[tf.Tensor]()
        sample = self._logs[mode.training]
        logs = [Segment("metric", name, tuple(value.shape)) for name, value in sample.items()]
        totals = self._totals(
            mode.training,
            state,
            logs,
            lambda values: {s.label: np.asarray(values[s]).tolist() for s in logs},
        )

        def step(arrays: Sequence[tf.Tensor], key: tf.Tensor, report: tf.Tensor) -> Values:
            before = state.before({s: totals.layout.value(report, s) for s in state.segments})
            for variable, value in zip(state.variables, before, strict=True):
                variable.assign(value)
            scope = _SeedsOnly([], key)
            scope.intercept_optimizers(self.optimizers.values(), self._apply_now)
            scope.intercept(
                patches.BATCH_NORM_CALL, functools.partial(batch_norm.call, scope, mode.groups)
            )
            with scope:
                found = self._call(spec.nest(arrays), mode.training)
            after = state.reported(list(map(tf.convert_to_tensor, state.variables)))
            return after | {segment: found[segment.label] for segment in logs}

        def contribute(inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], _: Any) -> Values:
            batch[:] = arrays
            values = {LOSS: tf.zeros([]), WEIGHT: tf.cast(tf.shape(arrays[0])[0], tf.float32)}
            return values if mode.training else values | step(arrays, *inputs)

        def update(values: Values, carried: Carried) -> tuple[Update, Carried]:
            return Update(), step(batch, carried[KEY], carried[REPORT])

        phase = Phase(contribute, [], shared(totals), None, [Finish(update)], trains=True)
        return StepPlan([phase], totals, self._trained)

    def _apply_now(self, optimizer: keras.Optimizer, grads: Any, variables: list[Any]) -> None:
        """At once, since the method goes on from the new weights."""
        gradients = [
            (v, PartialGradient(g.values, g.indices))
            if self.parameters.is_table(v)
            else (v, tf.convert_to_tensor(g))
            for g, v in zip(grads, variables, strict=True)
            if g is not None and id(v) not in self.frozen
        ]
        if gradients:
            finish = Finish(optimizer=optimizer, scaled=True)
            with private.outside_stateless_scope():
                self.parameters.apply(finish, lambda _: (Update(gradients=gradients), {}), False)


class _SeedsOnly(KeyedScope):
    """Seeds follow the key, and every other variable is its real self."""

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        return private.storage(variable) if value is None else value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if private.is_seed_state(update[0]):
            super().add_update(update)
        else:
            private.storage(update[0]).assign(update[1])


def _optimizers(model: keras.Model) -> dict[str, keras.Optimizer]:
    def within(name: str, value: Any) -> Iterator[tuple[str, keras.Optimizer]]:
        if isinstance(value, keras.Optimizer):
            yield name, value
        elif isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from within(f"{name}.{key}", item)

    found: dict[int, tuple[str, keras.Optimizer]] = {}
    for index, layer in enumerate(private.all_layers(model)):
        # By place, not by the layer's name, which Keras numbers as it goes.
        prefix = f"layer_{index}." if index else ""
        for key in sorted(vars(layer), key=lambda key: (key != "optimizer", key.startswith("_"))):
            for name, optimizer in within(prefix + key, vars(layer)[key]):
                found.setdefault(id(optimizer), (name, optimizer))
    return dict(found.values())
