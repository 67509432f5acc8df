"""From the mean gradient to new weights: regularise, clip, apply."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.errors import ConfigError
from neurst_like.step.options import StepOptions
from neurst_like.step.phase import Gather, Values
from neurst_like.step.sharding import capacity, scatter
from neurst_like.step.sharding.optimizer import Sharding, on_replica, sharding_of

_LEAST_LOSS_SCALE = 2.0**-10


class Update:
    """Every replica applies the same update to its own copy of the variables.

    Attributes:
        scale_variables: The variable that holds a dynamic loss scale, if there is one.
        gathers: What follows `apply`, if that updates only a replica's share of the weights.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        options: StepOptions,
        backend: Backend,
    ) -> None:
        self._scaler = optimizer if hasattr(optimizer, "inner_optimizer") else None
        self._optimizer = optimizer.inner_optimizer if self._scaler else optimizer
        build_optimizer(model, optimizer, trained, options, backend)
        self._sharding = sharding_of(optimizer)
        self.gathers = [Gather(self._sharding)] if self._sharding else []
        self.scale_variables = [self._scaler.dynamic_scale] if self._scaler else []
        self._weights = model.weights
        self._regularised = [w for w in model.trainable_weights if w.regularizer is not None]
        self._trained = trained
        self._options = options
        self._variables = [*model.weights, *private.optimizer_state(optimizer)]
        self._backend = backend

    def scattered(self, weights: Sequence[keras.Variable]) -> dict[int, scatter.Scattered]:
        return scatter.scattered(self._sharding, weights, self._options) if self._sharding else {}

    def loss_scale(self, values: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """What to multiply the loss by, given the values of `scale_variables`."""
        fixed = self._optimizer.loss_scale_factor
        return values[0] if values else tf.constant(fixed, tf.float32) if fixed else None

    def back_off(self) -> bool:
        """Eagerly: halves a dynamic loss scale after an overflow, if that can still help."""
        if not self._scaler or float(self._scaler.dynamic_scale.numpy()) <= _LEAST_LOSS_SCALE:
            return False
        self._scaler.dynamic_scale.assign(self._scaler.dynamic_scale.numpy() / 2)
        self._scaler.step_counter.assign(0)
        return True

    def apply(self, replica: int, values: Values) -> tf.Tensor | None:
        """Updates one local replica from the whole batch's values. Returns the `penalty`."""
        copies = [self._backend.copies(variable)[replica] for variable in self._variables]
        with (
            private.stored_in(self._variables, copies),
            private.all_outside_strategy(self._optimizer),
        ):
            found, directions = {}, {}
            for segment, value in values.items():
                if segment.kind == "gradient":
                    weight = self._weights[segment.index]
                    found[id(weight)] = tf.cast(value, weight.dtype)
                elif segment.kind == "direction":
                    directions[id(self._weights[segment.index])] = value
                elif segment.kind == "state":  # As in Keras, what the forward pass did comes first.
                    weight = self._weights[segment.index]
                    weight.assign(merged_state(weight, value, segment.merge.is_summed))
            cost = self._regularise(found) if self._regularised else None

            # As in Keras, a weight with no gradient at all is left alone, even by weight decay.
            weights = [weight for weight in self._trained if id(weight) in found]
            gradients = self._clipped(replica, [found[id(weight)] for weight in weights], values)
            if fixed_scale := self._optimizer.loss_scale_factor:  # `apply` divides by it.
                gradients = [gradient * fixed_scale for gradient in gradients]
            # Through the class: `wrap_optimizer` would reduce a second time.
            with on_replica(self._sharding, replica, directions):
                type(self._optimizer).apply(self._optimizer, gradients, weights)
            if not weights:  # Only tables are trained, so Keras has not counted the step.
                self._optimizer.iterations.assign_add(1)
            if self._scaler:
                _grow_loss_scale(self._scaler)
        return cost

    def _clipped(self, replica: int, gradients: list[tf.Tensor], values: Values) -> list[tf.Tensor]:
        return clipped(gradients, self._options)

    def _regularise(self, gradients: dict[int, tf.Tensor]) -> tf.Tensor:
        values = [tf.convert_to_tensor(weight) for weight in self._regularised]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            cost = penalty(self._regularised, values)
        for weight, gradient in zip(self._regularised, tape.gradient(cost, values), strict=True):
            if gradient is not None:
                gradients[id(weight)] = gradients.get(id(weight), 0.0) + gradient
        return cost


def build_optimizer(
    model: keras.Model,
    optimizer: keras.Optimizer,
    trained: Sequence[keras.Variable],
    options: StepOptions,
    backend: Backend,
) -> None:
    """A collective: gives every replica the optimizer's variables, or its share of them."""
    if getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps:
        raise ConfigError(
            "An optimizer's gradient_accumulation_steps would average means of unequal "
            "weight. Raise the global batch and set micro_batch_size or update_cycle instead."
        )
    for updater in private.held_by(optimizer) or [optimizer]:
        with private.outside_strategy():
            rate = tf.convert_to_tensor(updater.learning_rate).numpy()
        if not (np.isfinite(rate) & (rate >= 0)).all():
            raise ConfigError(f"The learning rate must be finite and not negative, not {rate}.")
    shards = options.shard_optimizer and backend.size > 1
    if sharding_of(optimizer):
        if not shards:
            raise ConfigError(
                "This optimizer's state is split over the replicas, so it needs "
                "shard_optimizer=True. Set that, or compile the model with a new optimizer."
            )
        return

    def build() -> None:
        if not optimizer.built:
            with backend.scope():
                for part in (optimizer, *private.held_by(optimizer)):
                    private.move_into_current_scope(part)
                optimizer.build(list(trained))

    capacity.require_room(model, optimizer, trained, backend, options)
    if shards:
        weights = private.optimized_variables(optimizer) if optimizer.built else trained
        Sharding(optimizer, weights, backend, build, options.bucket_megabytes * 2**20)
    else:
        build()


def penalty(variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of the weight regularisers, which a step counts once, not once a micro-batch."""
    terms = [
        tf.cast(variable.regularizer(value), tf.float64)
        for variable, value in zip(variables, values, strict=True)
        if variable.regularizer is not None
    ]
    return sum(terms, tf.zeros((), tf.float64))


def clipped(gradients: list[tf.Tensor], options: StepOptions) -> list[tf.Tensor]:
    if bound := options.clip_value:
        gradients = [tf.clip_by_value(g, -bound, bound) for g in gradients]
    if options.clip_norm:
        # In float64: the squares of the gradients that most need clipping overflow float32.
        squares = sum(tf.reduce_sum(tf.square(tf.cast(g, tf.float64))) for g in gradients)
        limit = tf.constant(options.clip_norm, tf.float64)
        factor = limit / tf.maximum(tf.sqrt(squares), limit)
        gradients = [g * tf.cast(factor, g.dtype) for g in gradients]
    return gradients


def merged_state(before: tf.Tensor, merged: tf.Tensor, is_change: bool) -> tf.Tensor:
    """A weight's new value, from what its micro-batches assigned, or from how they changed it."""
    dtype = tf.as_dtype(before.dtype)
    if not is_change:
        return tf.cast(merged, dtype)
    if dtype.is_floating:
        return before + tf.cast(merged, dtype)
    return tf.cast(tf.cast(before, tf.int64) + tf.cast(tf.round(merged), tf.int64), dtype)


def _grow_loss_scale(scaler: keras.Optimizer) -> None:
    good_steps = scaler.step_counter + 1
    grow = good_steps >= scaler.dynamic_growth_steps
    doubled = scaler.dynamic_scale * 2
    scaler.dynamic_scale.assign(
        tf.where(grow & tf.math.is_finite(doubled), doubled, scaler.dynamic_scale)
    )
    scaler.step_counter.assign(tf.where(grow, tf.zeros_like(good_steps), good_steps))
