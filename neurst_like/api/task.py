"""What is trained: a model, its data, a loss and metrics. A task never sees a rank."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError


class Objective(abc.ABC):
    """Scores a batch. Its methods are traced as if on the global batch, however that is cut."""

    def prepare(
        self, batch: Any, seed: keras.random.SeedGenerator, training: bool
    ) -> tuple[Any, Any, tf.Tensor | None]:
        """Turns a batch, as the data gives it, into `(x, y, weight or None)`.

        Augment or mask here. Draw from `seed` or from Keras's random layers: both then depend
        only on the run's seed, the step and the example's place in the batch.
        """
        return keras.utils.unpack_x_y_sample_weight(batch)

    @abc.abstractmethod
    def loss(
        self, y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the weighted loss *summed* over the batch, and its total weight.

        The step divides the one by the other.
        """

    def metrics(self) -> Sequence[keras.Metric]:
        """The metrics to report."""
        return ()

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: tf.Tensor | None
    ) -> None:
        """Shows a batch to what `metrics` returned."""
        for metric in metrics:
            metric.update_state(y, prediction, sample_weight=weight)


class Task(Objective):
    """An `Objective` with a model and data. Only `build_model`, `data` and `loss` are required."""

    @abc.abstractmethod
    def build_model(self) -> keras.Model:
        """Returns a new model. It is called once, after the run's seed has been set."""

    @abc.abstractmethod
    def data(self, split: str) -> Any:
        """A split's examples: arrays, a `Source`, a `tf.data.Dataset`, or None if it has none.

        Training asks for `"train"` and `"validation"`, and `evaluate` may ask for `"test"`.
        """

    def predict(self, model: keras.Model, batch: Any) -> Mapping[str, Sequence[Any]]:
        """Named columns with a row for each example of `batch`, which is NumPy arrays.

        It is called eagerly, on batches of `inputs` or of `data`. A row is a number, a string
        or an array.
        """
        x, _, _ = keras.utils.unpack_x_y_sample_weight(batch)
        outputs = model(x, training=False)
        if not isinstance(outputs, dict):
            flat = keras.tree.flatten(outputs)
            outputs = {f"prediction{f'_{i}' if i else ''}": part for i, part in enumerate(flat)}
        return {name: keras.ops.convert_to_numpy(part) for name, part in outputs.items()}

    def score(self, split: str, predictions: Mapping[str, Sequence[Any]]) -> Mapping[str, float]:
        """Metrics that need all of a split's predictions at once, in order, such as BLEU.

        A task that overrides it has `predict` called on every batch of each validation.
        """
        return {}

    def inputs(self, path: str) -> Any:
        """The examples at `path`, which need no labels, for the `predict` command."""
        raise ConfigError(
            f"{type(self).__name__} can't read --input. Use --split, or give the task an "
            "`inputs` method."
        )

    def serving(self, model: keras.Model) -> Any:
        """For `export`: a `tf.function`, with an input signature, from raw input to a dict.

        None exports the model as it is. If the function uses look-up tables that the model lacks,
        list them as its attribute `resources`.
        """
        return None

    def assets(self) -> Mapping[str, bytes]:
        """Files that the model is no use without, such as a vocabulary, by name.

        They are written to `assets/` in the run's folder and in an export.
        """
        return {}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        """Takes an earlier `assets()`, before any other call, so that none is built again."""
