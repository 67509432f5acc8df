"""The task for any model that is trained on targets with Keras's losses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.api.keras_terms import get_loss, get_metrics, summed_loss
from neurst_like.api.model_task import ModelTask
from neurst_like.api.source import Source
from neurst_like.api.task import Objective
from neurst_like.errors import ConfigError
from neurst_like.step.keras_objective import KerasObjective
from neurst_like.tasks.inputs import folding, folds_text, read_inputs, training_input


class SupervisedTask(ModelTask):
    """Trains `model_fn()` on `(x, y[, weight])`.

    One loss on one output is the weighted mean over the batch: it is divided by the sum of the
    weights. Anything else that `compile` takes is reduced as Keras reduces it.

    Args:
        model_fn: Takes nothing, and returns a `keras.Model`.
        loss: Whatever `compile` takes, such as a dict with a loss for each output.
        train: A `Source`, or whatever `fit` takes, with arrays as one tuple. A `tf.data.Dataset`
            need not be batched. Or a DataFrame, or Hugging Face's, PyTorch's or Grain's dataset.
        validation: Likewise, or None.
        metrics: Names, functions or `keras.Metric`s. Weights and masks apply to them too.
        loss_weights: As for `compile`.
    """

    def __init__(
        self,
        model_fn: Callable[[], keras.Model],
        loss: Any,
        train: Any,
        validation: Any = None,
        metrics: Any = (),
        loss_weights: Any = None,
    ) -> None:
        super().__init__(model_fn, train, validation)
        self._given_loss, self._loss_weights, self._metrics = loss, loss_weights, metrics
        self._loss = get_loss(loss) if _is_one_loss(loss) else None

    def objective(self, model: keras.Model) -> Objective:
        several_outputs = len(getattr(model, "outputs", None) or ()) > 1
        # A loss of the user's own may expect all of a model's outputs at once.
        is_builtin = isinstance(self._given_loss, str) or _is_of_keras(self._given_loss)
        if (
            self._loss is not None
            and self._loss.reduction != "sum"
            and self._loss_weights is None
            and not isinstance(self._metrics, Mapping)
            and not (several_outputs and is_builtin)
        ):
            return self
        self._refuse_overrides(SupervisedTask, "Keras's own code reduces such a loss")
        metrics = [self._metrics] if isinstance(self._metrics, str) else self._metrics
        return KerasObjective(model, self._given_loss, self._loss_weights, None, metrics or None)

    def loss(
        self, y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if y is None:
            raise ConfigError(
                "SupervisedTask needs targets: give it (x, y) or (x, y, weight), or call a "
                "dataset's column of targets `label`."
            )
        return summed_loss(self._loss, y, prediction, weight)

    def metrics(self) -> Sequence[keras.Metric]:
        return get_metrics(self._metrics)

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> None:
        for metric in metrics:
            own = weight
            if isinstance(metric, keras.metrics.Mean) and own is not None and len(own.shape) > 1:
                # Keras divides each token's weight by its row's width, which follows the padding.
                own = tf.cast(own, metric.dtype)
                own *= tf.cast(tf.reduce_prod(tf.shape(own)[1:]), metric.dtype)
            metric.update_state(y, prediction, sample_weight=own)

    def inputs(self, path: str) -> Source:
        return read_inputs(path, training_input(self), folds_text(self))

    def serving(self, model: keras.Model) -> Any:
        return folding(self, model)


def _is_one_loss(loss: Any) -> bool:
    """False also for "crossentropy", a name that only `compile` can resolve."""
    if isinstance(loss, Mapping):
        return "class_name" in loss  # A serialised loss.
    if isinstance(loss, str):
        return loss.lower() not in ("crossentropy", "ce")
    return not (loss is None or isinstance(loss, list | tuple))


def _is_of_keras(loss: Any) -> bool:
    return str(getattr(loss, "__module__", "")).startswith("keras.")
