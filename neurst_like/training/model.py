"""`GradAccumModel`: a Keras model whose training step is the same on every backend."""

import re
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.contracts.backend import Alone, Backend
from neurst_like.contracts.observer import Observer
from neurst_like.contracts.task import Objective
from neurst_like.data.batches import take
from neurst_like.data.source import Batch
from neurst_like.errors import ConfigError
from neurst_like.training import xla
from neurst_like.training.assembly import assemble
from neurst_like.training.feed import BatchSpec
from neurst_like.training.forward import Forward
from neurst_like.training.options import StepOptions
from neurst_like.training.step import Step


class GradAccumModel(keras.Model):
    """Wraps `model`, and trains it on fixed micro-batches shared among a backend's replicas.

    Args:
        model: Any Keras model, built in `backend.scope()`.
        backend: By default, the one that `get_backend` started, or else a single replica.
        **options: `micro_batch_size`, `update_cycle`, `clip_norm`, `clip_value`,
            `freeze_variables`, `exact` and `seed`, as on `Trainer`.
    """

    def __init__(self, model: keras.Model, backend: Backend | None = None, **options: Any) -> None:
        super().__init__(name=f"{model.name}_accumulated", autocast=False)
        self.model = model
        self.backend = backend or Backend.current or Alone()
        self.options = StepOptions(**options)
        self.built = True
        self.stop_training = False
        self._forward: Forward | None = None
        self._xla: bool | str = "auto"

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model(inputs, training=training)

    def compile(
        self,
        optimizer: keras.Optimizer | str,
        loss: Objective,
        jit_compile: bool | str = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        if not isinstance(jit_compile, bool) and jit_compile != "auto":
            raise ConfigError(f"jit_compile must be True, False or 'auto', not {jit_compile!r}.")
        optimizer = keras.optimizers.get(optimizer)
        halves = any(layer.compute_dtype == "float16" for layer in xla.layers_of(self.model))
        if auto_scale_loss and halves and not hasattr(optimizer, "inner_optimizer"):
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        super().compile(optimizer, jit_compile=False, auto_scale_loss=False)
        self._xla = jit_compile
        self._forward = Forward(self.model, loss)

    @property
    def forward(self) -> Forward:
        if self._forward is None:
            raise ConfigError("Call compile() first.")
        return self._forward

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self._forward.metrics if self._forward else []

    def rehearse(self, sample: Batch, split: str) -> None:
        """Builds whatever waits for shapes, and finds out now if the data doesn't fit."""
        few = take(sample, slice(2))
        spec = BatchSpec(few, ())
        try:
            x, y, weight = self.forward.inputs(spec.nest(spec.tensors(few)))
            if not self.model.built or not self.model.weights:
                with self.backend.scope():
                    self.model(x, training=False)
            self.forward.rehearse(x, y, weight)
        except ConfigError:
            raise
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            shapes = [tuple(leaf.shape[1:]) for leaf in spec.leaves]
            cause = re.sub(r"\x1b\[\d+m", "", str(error)).split("\n\nArguments received")[0]
            raise ConfigError(
                f"The {split} data, whose examples have shapes {shapes}, doesn't fit the model, "
                f"the loss or a metric: {' '.join(cause.split())}"
            ) from error

    def make_step(
        self,
        sample: Batch,
        varying_axes: Sequence[int],
        count: int | None,
        observer: Observer,
    ) -> Step:
        """Traces the step for `count` micro-batches like `sample`, or for any number if None."""
        step = assemble(
            self.forward,
            self.optimizer,
            self.backend,
            self.options,
            self._xla,
            sample,
            varying_axes,
            count,
            observer,
        )
        self.uses_xla = step.uses_xla
        return step

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        return self.model.get_layer(name, index)

    # What is saved is the user's own model, which plain Keras opens.
    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_weights(*args, **kwargs)
