"""`compile`'s losses and metrics as an `Objective`. Keras's own code computes them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api import keras_terms
from neurst_like.api.task import Objective
from neurst_like.errors import ConfigError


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
    """Takes `loss`, `loss_weights`, `metrics` and `weighted_metrics` as `compile` does.

    Attributes:
        loss_tracker: A compiled model's own, if the objective is that model's.
    """

    loss_tracker: keras.metrics.Mean | None = None

    def __init__(
        self, model: keras.Model, loss: Any, loss_weights: Any, metrics: Any, weighted_metrics: Any
    ) -> None:
        for name in keras.tree.flatten(loss):
            if isinstance(name, str) and name.lower() not in ("crossentropy", "ce"):
                keras_terms.get_loss(name)
        names = getattr(model, "output_names", None)
        self._loss = None if loss is None else private.compiled_loss(loss, loss_weights, names)
        self._compiled = []
        if metrics or weighted_metrics:
            self._compiled = [private.compiled_metrics(metrics, weighted_metrics, names)]
        self._output_losses = _OutputLosses()

    @classmethod
    def of_compiled(cls, model: keras.Model) -> Self:
        """Uses the model's own loss and metrics, so that `model.metrics` has the results."""
        objective = cls(model, None, None, None, None)
        objective.loss_tracker, objective._loss, metrics = private.compiled_parts(model)
        objective._compiled = [] if metrics is None else [metrics]
        return objective

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, _Weighting]:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        examples = tf.cast(tf.shape(optree.tree_leaves(batch)[0])[0], keras.config.floatx())
        return x, y, _Weighting(sample_weight, examples)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Keras's loss of the batch, weighted by its examples as Keras's mean over batches is."""
        if self._loss is None:
            return tf.zeros_like(weight.examples), weight.examples
        if y is None:
            raise ConfigError("The loss needs targets: give y, or batches of the form (x, y).")
        with contextlib.ExitStack() as stack:
            # Keras weighs each output's loss by the batch's static size, which a trace may lack.
            for metric in self._loss.metrics:
                update = functools.partial(_weighed, metric.update_state, weight.examples)
                stack.enter_context(private.overridden(metric, update_state=update))
            loss = _as_scalar(self._loss(y, prediction, weight.sample_weight))
        if not self._output_losses.metrics:
            self._output_losses.metrics = list(self._loss.metrics)
        return tf.cast(loss, weight.examples.dtype) * weight.examples, weight.examples

    def metrics(self) -> Sequence[keras.Metric]:
        return [*self._compiled, self._output_losses]

    def listed_metrics(self) -> list[keras.Metric]:
        """As a compiled model lists them, with one for each output's loss."""
        return [*self._compiled, *self._output_losses.metrics]

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: Any
    ) -> None:
        super().update_metrics(self._compiled, y, prediction, weight.sample_weight)


def _as_scalar(loss: tf.Tensor) -> tf.Tensor:
    """Under `reduction=None`, Keras logs the values' mean, but takes the gradient of their sum."""
    if loss.shape.rank == 0:
        return loss
    constant = tf.stop_gradient(loss)
    return tf.reduce_mean(constant) + tf.reduce_sum(loss - constant)


def _weighed(update: Callable[..., None], examples: tf.Tensor, loss: tf.Tensor, **_: Any) -> None:
    update(loss, sample_weight=examples)
