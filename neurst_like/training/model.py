"""The Keras model that callbacks are given, and that `GradAccumModel` adds `fit` to."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.checkpoints import layer_state
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.reading.epochs import Epochs
from neurst_like.errors import ConfigError
from neurst_like.step.options import StepOptions
from neurst_like.training.callbacks.runner import Callbacks, Logs
from neurst_like.training.frozen_base import share_all_but_base
from neurst_like.training.progress.script import ScriptObserver
from neurst_like.training.scoring.evaluation import Evaluation
from neurst_like.training.step_cache import CompiledStepCache


class WrappedModel(keras.Model):
    """Stands for `model` in a job: its optimizer is the job's, and all ranks share an evaluation.

    Any public attribute that it lacks is `model`'s, so a callback finds `self.model.generator`,
    and what it sets there reaches `model`.
    """

    def __init__(self, model: keras.Model, backend: Backend, options: StepOptions) -> None:
        super().__init__(name=f"{model.name}_accumulated", autocast=False)
        self.model = model
        self.backend = backend
        self.options = options
        self.built = True
        self.stop_training = False
        self._step_cache: CompiledStepCache | None = None
        self._is_training = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "model" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name.startswith("_") or name in vars(self) or hasattr(type(self), name)
        if is_own or "model" not in vars(self) or not hasattr(self.model, name):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

    def use(self, step_cache: CompiledStepCache) -> None:
        """Makes these the functions that train and score the model."""
        self._step_cache = step_cache
        self.compiled = True

    @property
    def step_cache(self) -> CompiledStepCache:
        if self._step_cache is None:
            raise ConfigError("Call compile() first.")
        return self._step_cache

    @property
    def optimizer(self) -> keras.Optimizer:
        return self.step_cache.learner.optimizer if self._step_cache else self.model.optimizer

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self._step_cache.learner.metrics if self._step_cache else []

    @property
    def layers(self) -> list[keras.Layer]:
        return self.model.layers

    @contextlib.contextmanager
    def in_training(self) -> Iterator[None]:
        """Marks the block in which callbacks are given this model."""
        before, self._is_training = self._is_training, True
        try:
            yield
        finally:
            self._is_training = before

    def compile(self, *args: Any, **kwargs: Any) -> None:
        if self._is_training:
            raise ConfigError(
                "A callback can't compile the model during training. After freezing a layer or "
                "changing a setting, call self.model.make_train_function(force=True) instead."
            )

    def make_train_function(self, force: bool = False) -> None:
        """With `force`, the step is traced again before the next batch, as in Keras."""
        if force:
            self.model.make_train_function(force=True)

    def make_test_function(self, force: bool = False) -> None:
        if force:
            self.model.make_test_function(force=True)

    def make_predict_function(self, force: bool = False) -> None:
        self.model.make_predict_function(force)

    def to_json(self, **kwargs: Any) -> str:
        return self.model.to_json(**kwargs)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Scores rank 0's weights on every example once, and gives every rank the result."""
        evaluation = self._evaluation((x, y, sample_weight, batch_size, steps), verbose)
        runner = Callbacks(callbacks, self, self.backend, verbose, None, evaluation.length)
        return self._as_returned(evaluation(runner), return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        evaluation = self._evaluation((x, y, sample_weight, None, 1), verbose=0)
        return self._as_returned(evaluation(), return_dict)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """The inner model's. It is no collective, so any rank may call it alone."""
        return self.model.predict(*args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return self.model.predict_on_batch(x)

    def summary(self, *args: Any, **kwargs: Any) -> None:
        self.model.summary(*args, **kwargs)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        return self.model.get_layer(name, index)

    # What is saved is the user's own model, which plain Keras opens.
    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save(*args, **kwargs)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.export(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_weights(*args, **kwargs)

    def _evaluation(self, arguments: Sequence[Any], verbose: int | str) -> Evaluation:
        """A collective: of the data that `Epochs.of` makes of `arguments`, on rank 0's weights."""
        layer_state.share(self.model, self.backend, CollectiveKind.EVALUATE)
        data, step_cache = Epochs.of(self.model, *arguments), self.step_cache
        evaluation = Evaluation(step_cache, data, ScriptObserver(self.backend, verbose))
        share_all_but_base(self.model, self.backend)
        step_cache.follow_layer_state()
        return evaluation

    def _as_returned(self, logs: Logs, return_dict: bool) -> Any:
        return logs if return_dict else private.in_order_of_metrics(self, logs)
