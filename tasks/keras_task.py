"""The task for any compiled Keras model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.model_task import ModelTask
from neurst_like.api.source import Source
from neurst_like.data.feed import BatchSpec, as_tensors
from neurst_like.data.preprocessing import Preprocessing
from neurst_like.errors import ConfigError
from neurst_like.tasks.inputs import folding, folds_text, read_inputs, training_input


class KerasTask(ModelTask):
    """Trains `model_fn()` as it is: with its own optimizers, losses, metrics and `train_step`.

    Args:
        model_fn: Takes nothing, and returns a `keras.Model` that has been compiled.
        train: As for `SupervisedTask`. Its batches are what the model's `train_step` is given.
        validation: Likewise for its `test_step`, or None.
    """

    needs_compiled_model = True

    def __init__(
        self, model_fn: Callable[[], keras.Model], train: Any, validation: Any = None
    ) -> None:
        super().__init__(model_fn, train, validation)
        self._refuse_overrides(KerasTask, "the model's own step is given each batch")

    def build_model(self) -> keras.Model:
        model = super().build_model()
        if isinstance(model, keras.Model) and not model.compiled:
            raise ConfigError(
                "KerasTask.model_fn must return a compiled model. Call its compile(), and if "
                "that is a method of your own, have it call super().compile()."
            )
        return model

    def objective(self, model: keras.Model) -> None:
        return None

    def loss(self, y: Any, prediction: Any, weight: Any) -> NoReturn:
        raise ConfigError("A KerasTask has no loss of its own. Its model computes one.")

    def predict(self, model: keras.Model, batch: Any) -> Mapping[str, Sequence[Any]]:
        if type(model).predict_step is keras.Model.predict_step:
            _require_call(model, "predict")
        return super().predict(lambda x, training: model.predict_step((x,)), batch)

    def inputs(self, path: str) -> Source:
        if Preprocessing(model := self.build_model()).exists:
            return read_inputs(path, training_input(self, model), folds_text(self))
        return read_inputs(path, self._example_input(model), folds_text(self))

    def serving(self, model: keras.Model) -> Any:
        """Keras can't export a model that only its own `train_step` has used: it has no shapes."""
        if (serve := folding(self, model)) or getattr(model, "inputs", None):
            return serve
        _require_call(model, "export")
        if (example := self._example_input(model)) is None:
            raise ConfigError(
                f"{type(model).__name__} can't be called on its training data, so the shape of its "
                "input is not known. Give it an `input_spec` with a shape, or open model.keras and "
                "export the part that you need."
            )
        spec = BatchSpec(example, (0,))
        return tf.function(
            lambda x: model(x, training=False), input_signature=[spec.nest(spec.leaves)]
        )

    def _example_input(self, model: keras.Model) -> Any:
        """A training example's `x`, or else what `model` says that it takes, as a GAN's noise."""
        example = training_input(self, model)
        try:
            model.predict_step((as_tensors(example),))
        except (ValueError, TypeError, NotImplementedError, tf.errors.InvalidArgumentError):
            spec = model.input_spec
            if isinstance(spec, keras.InputSpec) and spec.shape and None not in spec.shape[1:]:
                return np.zeros((1, *spec.shape[1:]), spec.dtype or "float32")
            return None
        return example


def _require_call(model: keras.Model, command: str) -> None:
    if type(model).call is keras.Model.call:
        raise ConfigError(
            f"{type(model).__name__} has no `call` method, so there is nothing to {command}. Give "
            "it one: for a GAN, one that returns the generator's output."
        )
