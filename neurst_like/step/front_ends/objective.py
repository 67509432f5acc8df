"""The step that we write for a model: one loss, from an `Objective`, and one optimizer."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.api.task import Objective
from neurst_like.data.feed import BatchSpec, as_tensors
from neurst_like.errors import ConfigError
from neurst_like.step.class_weights import ClassWeights
from neurst_like.step.core import loss_scale
from neurst_like.step.core.layout import LOSS, WEIGHT, AppliedBy, Segment, sum_dtype
from neurst_like.step.core.merge import Across, Merge
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import Carried, Finish, Phase, StepPlan, Update, Values, shared
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.front_ends import penalties
from neurst_like.step.front_ends.base import FrontEnd, Mapped, Mode, build_optimizer
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.partition import markers
from neurst_like.step.graphs.traced import has_custom_gradients
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.step.options import StepOptions
from neurst_like.step.planning.capture import Capture, Score
from neurst_like.step.planning.metrics import MetricState
from neurst_like.step.planning.phases import Scaling
from neurst_like.step.tracing.scope import KeyedScope, private_generator
from neurst_like.step.transforms.patterns import frozen_ids


class ObjectiveStep(FrontEnd):
    """`class_weights` apply in training only."""

    def __init__(
        self,
        parameters: Parameters,
        options: StepOptions,
        class_weights: ClassWeights | None,
        objective: Objective,
        optimizer: keras.Optimizer,
    ) -> None:
        super().__init__(parameters, options, class_weights)
        self.optimizers = {"optimizer": optimizer}
        self._objective, self._optimizer = objective, optimizer
        with private.outside_strategy():
            self._own_metrics = list(objective.metrics())
            # The step sums the loss itself. This only holds the result, as Keras's tracker does.
            given = objective.loss_tracker if isinstance(objective, KerasObjective) else None
            self._loss_tracker = given or keras.metrics.Mean("loss")
        self._seed = private_generator()
        self._layer_metrics: list[keras.Metric] = []

    @property
    def metrics(self) -> list[keras.Metric]:
        objective, own = self._objective, self._own_metrics
        own = objective.listed_metrics() if isinstance(objective, KerasObjective) else own
        return [self._loss_tracker, *own, *self._layer_metrics]

    def logged_names(self, training: bool) -> list[str]:
        starts = [start for _, start in self._metric_starts.values()]
        return ["loss", *self._metric_results(self._metric_variables, starts)]

    def run(
        self, mode: Mode, mapping: Mapped, batch: Any, key: tf.Tensor
    ) -> tuple[Capture, Mapping]:
        metrics, trained = self._metric_variables, self._trained if mode.training else []
        with Capture(self.parameters, mapping, key, mode.groups, metrics, self.frozen) as capture:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                capture.watch(tape, trained)
                capture.score = target, weight = self._score(capture, batch, mode.training)
                # A backward pass is linear, so the summed loss's gradient can be divided later,
                # when the batch's weight is known. A custom gradient or float16 needs the true one.
                scale = loss_scale.current(self._optimizer) if self._optimizer.built else None
                is_true = mode.training and (
                    scale is not None or has_custom_gradients(markers.SCOPE)
                )
                if is_true:
                    scale = tf.cast(1 if scale is None else scale, target.dtype)
                    target = tf.math.divide_no_nan(target, weight) * scale
            if mode.training:
                gradients = capture.gradients(functools.partial(tape.gradient, target), trained)
                self._require_a_gradient(gradients)
                summed = list(zip(gradients, trained, strict=True))
                if is_true:
                    factor = weight / scale
                    summed = [(_times(g, v, factor), v) for g, v in summed]
                capture.apply(self._optimizer, summed, Merge.WEIGHTED)
            capture.finish()
        return capture, {}

    @property
    def _variables(self) -> list[keras.Variable]:
        is_scaled = loss_scale.is_dynamic(self._optimizer) and self._optimizer.built
        return [*self.model.weights, *([self._optimizer.dynamic_scale] if is_scaled else [])]

    @property
    def _trained(self) -> list[keras.Variable]:
        return [w for w in self.model.trainable_weights if id(w) not in self.frozen]

    def _all_metrics(self) -> Sequence[keras.Metric]:
        return [*self._own_metrics, *self._layer_metrics]

    def _score(self, capture: Capture, batch: Any, training: bool) -> Score:
        """Calls the model, and updates the metrics."""
        objective, class_weights = self._objective, self._class_weights if training else None
        if class_weights and isinstance(objective, KerasObjective):
            batch, class_weights = class_weights.as_sample_weights(batch), None
        x, y, sample_weight = objective.prepare(batch, self._seed, training)
        prediction = self.model(x, training=training)
        loss_weight = (
            class_weights(y, prediction, sample_weight) if class_weights else sample_weight
        )
        loss, weight = objective.loss(y, prediction, loss_weight)
        weight = tf.stop_gradient(tf.cast(weight, loss.dtype))
        if added := [tf.reduce_sum(tf.cast(each, loss.dtype)) for each in capture.losses]:
            loss += weight * sum(added[1:], added[0])
        objective.update_metrics(self._own_metrics, y, prediction, sample_weight)
        return Score(loss, weight)

    def _require_a_gradient(self, gradients: Sequence[Any]) -> None:
        if all(gradient is None for gradient in gradients):
            raise ConfigError(
                "The loss depends on no weight that is trainable and not frozen, so there is "
                "nothing to train. Check the loss and freeze_variables."
            )

    def _build(self, examples: Batch, training: bool) -> None:
        batch = as_tensors(examples)
        with self.parameters.building():
            with private.outside_strategy():
                x, y, weight = self._objective.prepare(batch, self._seed, False)
            if not self.model.built or not self.model.weights:
                with self.parameters.backend.scope():
                    self.model(x, training=False)
            with private.outside_strategy():
                with keras.StatelessScope():
                    prediction = self.model(x, training=False)
                self._objective.loss(y, prediction, weight)
                self._objective.update_metrics(self._own_metrics, y, prediction, weight)
            if training:  # Some layers are called only then, and so are not built yet.
                scope = KeyedScope([], tf.zeros([2], tf.int64))
                scope.initialize_variables = False
                with private.outside_strategy(), scope:
                    self.model(self._objective.prepare(batch, self._seed, True)[0], training=True)
                self._initialize_new_variables()
        self._layer_metrics = private.layer_metrics(self.model)

    def _prepare_training(self) -> None:
        self.frozen = frozen_ids(self.model.weights, self.options.freeze_variables)
        build_optimizer(self._optimizer, self._trained, self.parameters, self.options)

    def _totals(
        self, training: bool, state: MetricState, logs: Sequence[Segment], *_: Any
    ) -> TotalsFormat:
        results = functools.partial(self._metric_results, state.variables)
        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in state.variables]
        # Keras traces the results of `compile`'s metrics too. A task's may need to run eagerly.
        is_traced = bool(specs) and isinstance(self._objective, KerasObjective)
        is_traced = is_traced and not tf.config.functions_run_eagerly()

        @functools.cache
        def traced() -> Any:
            try:
                return xla.trace(results, [specs]) if is_traced else None
            except tf.errors.OperatorNotAllowedInGraphError:  # An adjusted R2Score raises it.
                return None

        def mean_loss(values: Mapping[Segment, np.ndarray]) -> float:
            loss = float(values[LOSS] / values[WEIGHT]) if values[WEIGHT] else 0.0
            weights = [] if training else self.model.trainable_weights
            if regularised := [weight for weight in weights if weight.regularizer is not None]:
                loss += float(penalties.penalty(regularised, regularised))
            return loss

        def read(values: Mapping[Segment, np.ndarray]) -> Logs:
            found: Mapping[str, Any] = {segment.label: values[segment] for segment in logs}
            if not logs:
                given = [value for _, value in state.paired(values)]
                found = private.call_flat(traced(), given) if traced() else results(given)
            plain = {name: np.asarray(value).tolist() for name, value in found.items()}
            return {"loss": mean_loss(values), **plain}

        def metric_values(values: Mapping[Segment, np.ndarray]) -> list[tuple[Any, Any]]:
            tracker, weight = self._loss_tracker, float(values[WEIGHT])
            own = [(tracker.total, mean_loss(values) * weight), (tracker.count, weight)]
            return [*own, *state.paired(values)]

        segments, across = [*state.segments, *logs], [*state.across, *[Across.LAST] * len(logs)]
        return TotalsFormat(segments, across, state.starts, read, metric_values)

    def _training_plan(
        self, make: Callable[[Scaling], list[Any]], totals: TotalsFormat
    ) -> StepPlan:
        (phase,) = make(Scaling(is_scaled=False, may_overflow=False, adds_penalties=True))
        first, *others = phase.finishes
        first = penalties.added_to(
            first._replace(optimizer=self._optimizer), self.model, self._trained
        )
        phase = dataclasses.replace(phase, finishes=[first, *others], trains=True)
        back_off = functools.partial(loss_scale.back_off, self._optimizer)
        return StepPlan([phase], totals, self._trained, back_off)

    def _eager_plan(self, mode: Mode, spec: BatchSpec) -> StepPlan:
        state, variables = self._metric_state(), self._variables
        # A metric may keep its state in Python here, so each batch reports the results so far.
        results = functools.partial(self._metric_results, state.variables)
        logs = [Segment("metric", name, np.shape(v)) for name, v in results(state.starts).items()]
        totals = self._totals(mode.training, state, logs)
        assignments: list[tuple[keras.Variable, tf.Tensor]] = []

        def contribute(inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], _: Any) -> Values:
            *values, key, report = inputs
            before = state.before({s: totals.layout.value(report, s) for s in state.segments})
            mapping = list(zip([*variables, *state.variables], [*values, *before], strict=True))
            capture, _ = self.run(mode, mapping, spec.nest(arrays), key)
            assignments[:] = [
                (m.variable, m.value) for write in capture.writes for m in write.state
            ]
            found = dict(zip((LOSS, WEIGHT), capture.score or (), strict=True))
            after = [capture.state_mapping[id(v)] for v in state.variables]
            found |= state.reported(after)
            found |= zip(logs, map(tf.convert_to_tensor, results(after).values()), strict=True)
            found |= {} if mode.training else dict(capture.last_assignments())
            for index, mark in enumerate(capture.gradient_marks):
                applied_by = (
                    None if mark.variable.regularizer else AppliedBy(self._optimizer, False)
                )
                segment = Segment.of(
                    "gradient", mark.variable, index, mark.merge, applied_by=applied_by
                )
                found[segment] = mark.marked
            return found

        def update(values: Values, carried: Carried) -> tuple[Update, Carried]:
            pairs = [(s.variable, value) for s, value in values.items() if s.kind == "gradient"]
            cast = [
                (v, tf.cast(g, v.dtype) if tf.is_tensor(g) else g)
                for v, g in pairs
                if v is not None
            ]
            return Update(assignments, cast), {}

        phase = Phase(
            contribute, variables, shared(totals), None, [Finish(update)], sum_dtype(variables)
        )
        if not mode.training:
            return StepPlan([phase], totals)
        return self._training_plan(lambda _: [phase], totals)

    def _metric_results(
        self, variables: Sequence[keras.Variable], values: Sequence[Any]
    ) -> Mapping[str, Any]:
        """Each metric's result, in order, were its `variables` to hold `values`."""
        results: dict[str, Any] = collections.OrderedDict()  # A trace would sort a dict.
        with private.outside_strategy(), keras.StatelessScope(zip(variables, values, strict=True)):
            for metric in self._all_metrics():
                result = metric.result()
                results |= result if isinstance(result, dict) else {metric.name: result}
            # A result may be the variable itself, which has the given value only in this scope.
            return tf.nest.map_structure(_read_if_variable, results)


def _read_if_variable(value: Any) -> Any:
    return value.value if isinstance(value, keras.Variable) else value


def _times(gradient: Any, variable: keras.Variable, factor: tf.Tensor) -> Any:
    if gradient is None or variable.overwrite_with_gradient:
        return gradient
    factor = tf.cast(factor, gradient.dtype)
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient * factor
    if tf.is_symbolic_tensor(gradient.values) and gradient.values.op.type == "ConcatV2":
        *parts, axis = gradient.values.op.inputs  # Of several lookups, which must stay apart.
        values = tf.concat([part * factor for part in parts], axis)
    else:
        values = gradient.values * factor
    return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
