"""Trains an image model's batch norm with TensorFlow's fused kernel.

Keras 3 writes batch norm as a dozen ops and leaves their fusion to XLA, which is off for
convolutions on a CPU. Each op is then a pass of its own over the activations.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from neurst_like.private import patches

_LAYER = keras.layers.BatchNormalization


def fused_batch_norm(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """If `wanted`, the layers that the block calls use the kernel wherever it computes the same."""
    if not wanted or tf.config.get_visible_devices("GPU"):
        return contextlib.nullcontext()
    return patches.BATCH_NORM_CALL.during(_fusing)


def _fusing(unfused: Any) -> Any:
    @tf.autograph.experimental.do_not_convert
    def call(layer: Any, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> Any:
        if training is True and mask is None and _suits_kernel(layer, inputs):
            return _train(layer, inputs)
        return unfused(layer, inputs, training=training, mask=mask)

    return call


def _suits_kernel(layer: Any, inputs: tf.Tensor) -> bool:
    """A subclass may compute its statistics in another way, and so do the two options."""
    is_plain = type(layer) is _LAYER and not (layer.synchronized or getattr(layer, "renorm", False))
    has_channels_last = len(inputs.shape) == 4 and layer.axis in (-1, 3)
    is_float32 = inputs.dtype == tf.float32 and layer.compute_dtype == layer.dtype == "float32"
    return is_plain and layer.trainable and has_channels_last and is_float32


def _train(layer: Any, inputs: tf.Tensor) -> tf.Tensor:
    channels = layer.moving_mean.shape
    outputs, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
        is_training=True,
    )
    # The kernel reports the unbiased variance, and Keras keeps the biased one.
    count = tf.reduce_prod(tf.cast(tf.shape(inputs)[:3], tf.float32))
    variance *= (count - 1) / count
    for moving, seen in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + seen * (1.0 - layer.momentum))
    return outputs
