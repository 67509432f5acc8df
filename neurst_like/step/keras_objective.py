"""`compile`'s losses and metrics as an `Objective`, reduced as Keras reduces a whole batch.

Keras's own loss is called on each micro-batch, and the step mixes the results in the right shares.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api import keras_terms
from neurst_like.api.task import Objective
from neurst_like.errors import ConfigError
from neurst_like.step.core.merge import Merge

_SUMS = ("sum", "none", None)


class Term(NamedTuple):
    """One loss on one micro-batch, reduced as if that were the whole batch.

    Attributes:
        name: How a message that opens with it names it.
        merge: How micro-batches' values combine, if Keras's reduction says so.
        divisor: What a mean was divided by, unless that is in proportion to the examples.
        tracker: The metric that reports this loss by itself.
    """

    name: str
    value: tf.Tensor
    coefficient: float = 1.0
    merge: Merge | None = None
    divisor: tf.Tensor | None = None
    tracker: keras.Metric | None = None


class _Weighting(NamedTuple):
    sample_weight: Any
    examples: tf.Tensor


class _OutputLosses(keras.Metric):
    """The mean of each loss, which Keras reports where there are several."""

    def __init__(self) -> None:
        super().__init__(name="output_losses")
        self.metrics: list[keras.Metric] = []

    def result(self) -> dict[str, tf.Tensor]:
        return {metric.name: metric.result() for metric in self.metrics}


class KerasObjective(Objective):
    """Takes `loss`, `loss_weights`, `metrics` and `weighted_metrics` as `compile` does."""

    def __init__(
        self, model: keras.Model, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any
    ) -> None:
        for name in keras.tree.flatten(loss):
            if isinstance(name, str) and name.lower() not in ("crossentropy", "ce"):
                keras_terms.get_loss(name)
        names = getattr(model, "output_names", None)
        self._matcher = None
        if loss is not None:
            self._matcher = private.LossMatcher(loss, loss_weights, output_names=names)
        self._compiled = []
        if metrics or weighted_metrics:
            self._compiled = [private.compiled_metrics(metrics, weighted_metrics, names)]
        self._output_losses = _OutputLosses()

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, _Weighting]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        examples = tf.cast(tf.shape(optree.tree_leaves(batch)[0])[0], keras.config.floatx())
        return x, y, _Weighting(sample_weight, examples)

    def examples(self, weight: _Weighting) -> tf.Tensor:
        return weight.examples

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The loss as if the micro-batch were the whole batch. The step itself uses `terms`."""
        total = sum(term.value * term.coefficient for term in self.terms(y, prediction, weight))
        return total * weight.examples, weight.examples

    def terms(self, y: Any, prediction: Any, weight: _Weighting) -> list[Term]:
        if self._matcher is None:
            return []
        if y is None:
            raise ConfigError("The loss needs targets: give y, or batches of the form (x, y).")
        matched = self._matcher.terms(y, prediction, weight.sample_weight)
        if len(matched) > 1 and not self._output_losses.metrics:
            self._output_losses.metrics = [keras.metrics.Mean(f"{m.name}_loss") for m in matched]
        terms = []
        for each, tracker in zip(matched, self._output_losses.metrics or [None], strict=False):
            value = tf.reduce_sum(each.loss(each.y, each.prediction, each.sample_weight))
            name, value = f"The loss {each.loss.name}", tf.cast(value, weight.examples.dtype)
            terms.append(Term(name, value, each.coefficient, *_reduction_of(each), tracker))
        return terms

    def metrics(self) -> Sequence[keras.Metric]:
        return [*self._compiled, self._output_losses]

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: Any
    ) -> None:
        super().update_metrics(self._compiled, y, prediction, weight.sample_weight)


def divisor_of(reduction: str | None, mask: Any, sample_weight: Any) -> tf.Tensor | None:
    """What Keras divides a mean by, unless that is in proportion to the number of examples."""
    mask = None if mask is None else tf.cast(mask, tf.float64)
    if reduction == "mean_with_sample_weight" and sample_weight is not None:
        weights = tf.cast(sample_weight, tf.float64)
        return tf.reduce_sum(weights if mask is None else mask * keras_terms.spread(weights, mask))
    return None if mask is None else tf.reduce_sum(mask)


def _reduction_of(matched: private.LossTerm) -> tuple[Merge | None, tf.Tensor | None]:
    values, masks = keras_terms.unreduced(matched.loss, matched.y, matched.prediction)
    if values.shape.rank == 0:  # The loss has reduced the batch itself, in a way that we probe.
        return None, None
    if matched.loss.reduction in _SUMS:
        return Merge.SUM, None
    mask = math.prod(tf.cast(mask, tf.float64) for mask in masks) if masks else None
    return Merge.MEAN, divisor_of(matched.loss.reduction, mask, matched.sample_weight)
