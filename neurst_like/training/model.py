"""`GradAccumModel`: a Keras model whose training step is the same on every backend."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.contracts.backend import Alone, Backend
from neurst_like.contracts.observer import Observer
from neurst_like.contracts.task import Objective
from neurst_like.data.batches import take
from neurst_like.data.source import Batch
from neurst_like.errors import ConfigError, require_positive
from neurst_like.training import xla
from neurst_like.training.feed import BatchSpec
from neurst_like.training.forward import Forward
from neurst_like.training.gradient import Contribution
from neurst_like.training.step import Step
from neurst_like.training.sums import ExactSum, FloatSum
from neurst_like.training.update import Clipping, Update


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """How a global batch becomes an update. docs/configuration.md describes each option."""

    micro_batch_size: int | None = None
    update_cycle: int | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    freeze_variables: str | None = None
    exact: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        require_positive(
            True, micro_batch_size=self.micro_batch_size, update_cycle=self.update_cycle
        )
        require_positive(False, clip_norm=self.clip_norm, clip_value=self.clip_value)
        if not isinstance(self.exact, bool):
            raise ConfigError(f"exact must be True or False, not {self.exact!r}.")
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**32:
            raise ConfigError(
                f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}."
            )
        if self.exact and not (self.micro_batch_size or self.update_cycle):
            raise ConfigError(
                "exact = True needs micro_batch_size (or update_cycle). By default there is one "
                "micro-batch a replica, so the replica count would change the result."
            )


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
        options, backend = self.options, self.backend
        spec = BatchSpec(sample, varying_axes)
        frozen = self._frozen()
        weights = self.model.weights
        frozen_ids = {id(weights[index]) for index in frozen}
        trained = [w for w in self.model.trainable_weights if id(w) not in frozen_ids]
        clipping = Clipping(options.clip_value, options.clip_norm)
        update = Update(self.model, self.optimizer, trained, clipping, backend)
        contribution = Contribution(self.forward, spec, frozen, update.scales_loss)

        types = xla.op_types(contribution.function)
        if unseeded := xla.unseeded_ops(types):
            observer.warn(
                f"The step draws unseeded random numbers ({', '.join(unseeded)}), so its result "
                "will change with the replica count and on a resume. Draw from a "
                "keras.random.SeedGenerator."
            )
        contribute = xla.compiled(contribution.call, True, contribution.signature)
        wanted = xla.should_help(self.model, types) if self._xla == "auto" else bool(self._xla)
        with tf.device(backend.devices[0]):
            values = [backend.copies(weight)[0].value() for weight in weights]
            trial = (values, spec.tensors(sample), np.zeros(2, np.int64), np.float32(1))
            self.uses_xla = wanted and xla.try_compiled(contribute, trial, self._xla is True)

        if options.exact and tf.config.get_visible_devices("GPU"):
            tf.config.experimental.enable_op_determinism()
        layout = contribution.layout
        return Step(
            contribute if self.uses_xla else contribution.call,
            weights,
            spec,
            ExactSum(layout, backend.size, count or 1 << 12) if options.exact else FloatSum(layout),
            update,
            backend,
            use_xla=self._xla is not False,
            one_each=count == backend.size,
        )

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        return self.model.get_layer(name, index)

    # What is saved is the user's own model, which plain Keras opens.
    def save(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save(*args, **kwargs)

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.save_weights(*args, **kwargs)

    def load_weights(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_weights(*args, **kwargs)

    def _frozen(self) -> set[int]:
        pattern = self.options.freeze_variables
        return set() if pattern is None else matching(self.model, pattern, "freeze_variables")


def matching(model: keras.Model, pattern: str, setting: str) -> set[int]:
    """The indices of the weights in whose path the regular expression `pattern` is found."""
    paths = [weight.path for weight in model.weights]
    try:
        found = {index for index, path in enumerate(paths) if re.search(pattern, path)}
    except (re.error, TypeError) as error:
        raise ConfigError(f"{setting} = {pattern!r} is no regular expression: {error}.") from None
    if not found:
        listed = ", ".join(paths[:12]) + (", ..." if len(paths) > 12 else "")
        raise ConfigError(f"{setting} = {pattern!r} matches no variable. The model has {listed}.")
    return found
