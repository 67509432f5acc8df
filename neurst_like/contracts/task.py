"""What is trained: a model, its data, a loss and metrics. A task never sees a rank."""

import abc
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class Objective(abc.ABC):
    """Scores one micro-batch. Its methods are traced into the compiled step."""

    def prepare(
        self, batch: Any, seed: keras.random.SeedGenerator, training: bool
    ) -> tuple[Any, Any, tf.Tensor | None]:
        """Turns a micro-batch, as the data gives it, into `(x, y, weight or None)`.

        Augment or mask here. Draw from `seed` or from Keras's random layers: both then depend
        only on the run's seed, the step and the micro-batch's index.
        """
        return keras.utils.unpack_x_y_sample_weight(batch)

    @abc.abstractmethod
    def loss(
        self, y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the weighted loss *summed* over the micro-batch, and its total weight.

        The step divides the one by the other, once both are summed over the global batch.
        """

    def metrics(self) -> Sequence[keras.Metric]:
        """The metrics to report. Their state must add up over batches, as Keras's own does."""
        return ()

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> None:
        """Shows a micro-batch to what `metrics` returned."""
        for metric in metrics:
            metric.update_state(y, prediction, sample_weight=weight)


class Task(Objective):
    """An `Objective` with a model and data. `Trainer` takes one."""

    @abc.abstractmethod
    def build_model(self) -> keras.Model:
        """Returns a new model. It is called once, after the run's seed has been set."""

    @abc.abstractmethod
    def data(self, split: str) -> Any:
        """The `"train"` or `"validation"` data: arrays, a `Source`, a `tf.data.Dataset` or None."""
