"""Has Keras's batch norm take its statistics over the examples that `batch_norm_size` says."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.step.graphs.partition import markers
from neurst_like.step.tracing.scope import KeyedScope

Normalise = Callable[[tf.Tensor, tf.Tensor | None], tf.Tensor]


class Groups(NamedTuple):
    """Which examples share their statistics. By default, all of the global batch.

    Attributes:
        size: Each run of this many examples does.
        in_micro_batch: No group goes beyond a micro-batch. With no `size`, each is one.
    """

    size: int | None = None
    in_micro_batch: bool = False


def call(
    scope: KeyedScope,
    groups: Groups,
    stock: Callable[..., tf.Tensor],
    layer: Any,
    inputs: tf.Tensor,
    training: Any = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """In place of the layer's own method, which is `stock`."""
    if tf.is_tensor(training) or not (training and layer.trainable):
        return stock(layer, inputs, training=training, mask=mask)

    def on_all(inputs: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
        if mask is None and _suits_kernel(layer, inputs):
            return _fused(layer, inputs)
        with private.overridden(layer, synchronized=False):  # The batch is whole already.
            return stock(layer, inputs, training=True, mask=mask)

    groups = Groups() if layer.synchronized else groups
    normalise: Normalise = on_all
    if groups.size:
        numbers = markers.example_numbers(inputs)
        if groups.in_micro_batch:
            numbers = markers.enter_rows(numbers, inputs)
            numbers -= numbers[0]
        normalise = functools.partial(_in_groups, layer, numbers // groups.size, groups.size)
    if groups.in_micro_batch:
        return _in_micro_batch(scope, layer, normalise, inputs, mask)
    return normalise(inputs, mask)


def _in_micro_batch(
    scope: KeyedScope, layer: Any, normalise: Normalise, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tf.Tensor:
    """Each moving statistic gets the mean of the micro-batches' changes, by their sizes."""
    before: dict[int, tf.Tensor] = {
        id(weight): scope.get_current_value(weight) for weight in layer.weights
    }
    own, assigned = markers.enter_rows(inputs, inputs), dict[int, keras.Variable]()
    with scope.nested(assigned):
        shared = {key: markers.enter_whole(value, inputs) for key, value in before.items()}
        scope.state_mapping.update(shared)
        outputs = normalise(own, None if mask is None else markers.enter_rows(mask, inputs))
        changes = {key: scope.get_current_value(v) - shared[key] for key, v in assigned.items()}
    for key, change in changes.items():
        size, total = (tf.cast(tf.shape(each)[0], change.dtype) for each in (own, inputs))
        change = markers.leave_sum(tf.ensure_shape(change * size, before[key].shape), inputs)
        assigned[key].assign(before[key] + change / total)
    return tf.ensure_shape(markers.leave_rows(outputs, inputs), inputs.shape)


def _in_groups(
    layer: Any, group: tf.Tensor, size: int, inputs: tf.Tensor, mask: tf.Tensor | None
) -> tf.Tensor:
    """`group` has the number of each row's group."""
    if getattr(layer, "renorm", False) or private.has_own_moments(layer):
        raise ConfigError(
            f"The layer {layer.name} computes its statistics in a way of its own, so "
            "batch_norm_size must be the global batch or the micro-batch."
        )
    values = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    channel = layer.axis % values.shape.rank
    others = [axis for axis in range(1, values.shape.rank) if axis != channel]
    kept = tf.ones_like(values) if mask is None else tf.cast(mask, values.dtype)[..., tf.newaxis]
    count = (tf.shape(values)[0] + size - 1) // size

    def total(terms: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(tf.reduce_sum(terms, others, True), group, count)

    def mean_of(terms: tf.Tensor) -> tf.Tensor:
        sums = total(terms if mask is None else tf.math.multiply_no_nan(terms, kept))
        return tf.gather(tf.math.divide_no_nan(sums, weights), group)

    def along_channels(weight: keras.Variable) -> tf.Tensor:
        shape = [-1 if axis == channel else 1 for axis in range(values.shape.rank)]
        return tf.reshape(tf.cast(weight, values.dtype), shape)

    weights = total(kept)
    mean = mean_of(values)
    variance = mean_of(tf.math.squared_difference(values, tf.stop_gradient(mean)))
    _follow(layer, *(tf.reshape(tf.reduce_mean(each, 0), [-1]) for each in (mean, variance)))
    factor = tf.math.rsqrt(variance + layer.epsilon)
    outputs = (values - mean) * (factor * along_channels(layer.gamma) if layer.scale else factor)
    return tf.cast(
        outputs + along_channels(layer.beta) if layer.center else outputs, layer.compute_dtype
    )


def _suits_kernel(layer: Any, inputs: tf.Tensor) -> bool:
    """Keras writes batch norm as a dozen ops, and leaves their fusion to XLA.

    That is off for convolutions on a CPU, where each op is then a pass over the activations.
    """
    is_plain = not (getattr(layer, "renorm", False) or private.has_own_moments(layer))
    has_channels_last = len(inputs.shape) == 4 and layer.axis in (-1, 3)
    fits_float32 = inputs.dtype.is_floating and inputs.dtype.size <= 4 and layer.dtype == "float32"
    on_cpu = not tf.config.get_visible_devices("GPU")
    return is_plain and has_channels_last and fits_float32 and on_cpu


def _fused(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    channels = layer.moving_mean.shape
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.cast(inputs, tf.float32),  # As Keras does under mixed precision.
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
        is_training=True,
    )
    # The kernel reports the unbiased variance, and Keras keeps the biased one.
    count = tf.cast(tf.reduce_prod(tf.shape(inputs, tf.int64)[:3]), tf.float32)
    _follow(layer, mean, variance * ((count - 1) / count))
    return tf.cast(outputs, layer.compute_dtype)


def _follow(layer: Any, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for moving, seen in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(tf.cast(moving, seen.dtype) * layer.momentum + seen * (1.0 - layer.momentum))
