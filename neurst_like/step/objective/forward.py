"""The forward pass of one micro-batch: the model, the loss and the metrics."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.task import Objective
from neurst_like.step.class_weights import ClassWeights
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.keras_objective import KerasObjective, Term
from neurst_like.step.merging.metrics import MetricState
from neurst_like.step.tracing.scope import KeyedScope


class Scored(NamedTuple):
    """A micro-batch's loss, in parts that are divided in different ways.

    Attributes:
        loss, weight: As `Objective.loss` gives them.
        terms: The losses that are not sums yet: those of `compile`, and those that layers add.
    """

    loss: tf.Tensor
    weight: tf.Tensor
    terms: list[Term]


class Forward:
    """A model, its objective and its metrics. `class_weights` apply in training only."""

    def __init__(
        self, parameters: Parameters, objective: Objective, class_weights: ClassWeights | None
    ) -> None:
        self.model = parameters.model
        self.parameters = parameters
        self.objective = objective
        self._class_weights = class_weights
        with private.outside_strategy():
            self._own_metrics = list(objective.metrics())
            self._seed = keras.random.SeedGenerator(0)
            self._spare_seed = keras.random.SeedGenerator(0)
        self._layer_metrics: list[keras.Metric] = []
        self.metric_state = MetricState([])

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*self._own_metrics, *self._layer_metrics]

    @property
    def weights(self) -> list[keras.Variable]:
        """The model's weights, whose values `scope` takes. Tables come last."""
        return sorted(self.model.weights, key=self.parameters.is_table)

    def build(self, batch: Any) -> None:
        """Eagerly: builds the weights, and the metrics that wait for shapes."""
        with private.outside_strategy():
            x, y, weight = self.objective.prepare(batch, self._seed, False)
        if not self.model.built or not self.model.weights:
            with self.parameters.backend.scope():
                self.model(x, training=False)
        with private.outside_strategy():
            with keras.StatelessScope():
                prediction = self.model(x, training=False)
            self.objective.loss(y, prediction, weight)
            self.objective.update_metrics(self._own_metrics, y, prediction, weight)
        self._layer_metrics = private.layer_metrics(self.model)
        for metric in self.metrics:
            metric.reset_state()

    def scope(
        self,
        values: Sequence[tf.Tensor],
        key: tf.Tensor | None,
        metric_starts: Mapping[Hashable, np.ndarray] | None = None,
    ) -> KeyedScope:
        """A scope in which the weights have `values`, and the metrics have just been reset."""
        weights = zip(self.weights, values, strict=True)
        mapping = [*weights, *self.metric_state.mapping(metric_starts or {})]
        return KeyedScope(mapping, key, self._spare_seed, self.parameters)

    def score(self, scope: KeyedScope, batch: Any, training: bool) -> Scored:
        """Inside `scope`: calls the model, and updates the metrics."""
        objective, class_weights = self.objective, self._class_weights if training else None
        if class_weights and isinstance(objective, KerasObjective):
            batch, class_weights = class_weights.as_sample_weights(batch), None
        x, y, sample_weight = objective.prepare(batch, self._seed, training)
        prediction = self.model(x, training=training)
        loss_weight: Any = sample_weight
        if class_weights:
            loss_weight = class_weights(y, prediction, sample_weight)
        terms = []
        if isinstance(objective, KerasObjective):
            weight = objective.examples(loss_weight)
            loss, terms = tf.zeros_like(weight), objective.terms(y, prediction, loss_weight)
        else:
            loss, weight = objective.loss(y, prediction, loss_weight)
        for added in scope.losses:
            name = f"The loss that is added{scope.lines[id(added)] or ' by a layer'}"
            terms.append(Term(name, tf.reduce_sum(tf.cast(added, loss.dtype))))
        objective.update_metrics(self._own_metrics, y, prediction, sample_weight)
        return Scored(loss, tf.stop_gradient(tf.cast(weight, loss.dtype)), terms)

    def metric_results(self, state: Sequence[tf.Tensor]) -> dict[str, Any]:
        """Each metric's value, were its variables to hold `state`."""
        values: dict[str, Any] = {}
        mapping = list(zip(self.metric_state.variables, state, strict=True))
        with private.outside_strategy(), keras.StatelessScope(mapping):
            for metric in self.metrics:
                result = metric.result()
                named = result if isinstance(result, dict) else {metric.name: result}
                values |= {k: keras.ops.convert_to_numpy(v).tolist() for k, v in named.items()}
        return values
