"""Splits TensorFlow's fused batch norm, and its gradient, at the sums over the batch.

Each takes one meeting, and as few passes over the activations as the CPU's kernels allow.
"""

import tensorflow as tf

from neurst_like.step.graphs.partition.lengths import tensor_of, times
from neurst_like.step.graphs.partition.micro_batch import MicroBatch, with_dims
from neurst_like.step.graphs.partition.values import Fold, Unsplittable, Value


def forward(batch: MicroBatch, op: tf.Operation, images: Value, *rest: Value) -> list[Value]:
    """The op's last three outputs are for its gradient alone, and hold what `gradient` needs."""
    _require_plain_training(op, images)
    scale, offset = map(batch.whole, rest[:2])
    own_count = _own_count(batch, images)
    own_mean = _sum(images.local) / tf.cast(own_count, tf.float32)
    centred = tf.nn.bias_add(images.local, -own_mean)
    # In float64, so that the variance loses nothing as the difference of these sums.
    wide, squares = (tf.cast(x, tf.float64) for x in (own_mean, _sum_of_products(centred, centred)))
    sums = with_dims(
        tf.stack([wide * own_count, squares + wide * wide * own_count]), [2, images.shape[3]]
    )
    count, sums = batch.meet(own_count, is_sum=True), batch.meet(sums, is_sum=True)
    mean = sums[0] / count
    variance = tf.maximum(sums[1] / count - mean * mean, 0)
    unbiased = variance * count / tf.maximum(count - 1, 1)
    inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
    mean, unbiased, inverse = (tf.cast(each, tf.float32) for each in (mean, unbiased, inverse))
    shift, factor = mean - own_mean, scale * inverse
    outputs = tf.nn.bias_add(centred * factor, offset - shift * factor)
    result, kept = (batch.of_rows(each, images.rows, images.shape) for each in (outputs, centred))
    return [result, *map(batch.of_whole, (mean, unbiased, shift, inverse)), kept]


def gradient(batch: MicroBatch, op: tf.Operation, upstream: Value, *rest: Value) -> list[Value]:
    images, centred = rest[0], rest[4]
    _require_plain_training(op.inputs[3].op, images)
    if centred.split != images.rows:  # The forward op has run on the whole batch.
        raise Unsplittable
    scale, shift, inverse = map(batch.whole, rest[1:4])
    own = batch.rows(upstream, images.rows, images.shape[0])
    of_offset = _sum(own)
    of_scale = (_sum_of_products(own, centred.local) - shift * of_offset) * inverse
    dims = images.shape[3:]
    partial = [Value(tf.float32, dims, Fold.SUM, with_dims(x, dims)) for x in (of_scale, of_offset)]
    count = tf.cast(batch.meet(_own_count(batch, images), is_sum=True), tf.float32)
    # What flows back through the variance, and through the mean.
    slope = -batch.whole(partial[0]) * inverse / count
    constant = -batch.whole(partial[1]) / count - shift * slope
    of_images = (tf.nn.bias_add(centred.local * slope, constant) + own) * (scale * inverse)
    unused = [batch.of_whole(tf.zeros([0])) for _ in range(2)]
    return [batch.of_rows(of_images, images.rows, images.shape), *partial, *unused]


def _require_plain_training(op: tf.Operation, images: Value) -> None:
    is_plain = op.type == "FusedBatchNormV3" and op.get_attr("is_training")
    is_plain = is_plain and op.get_attr("exponential_avg_factor") == 1
    is_plain = is_plain and op.get_attr("data_format") == b"NHWC" and images.dtype == tf.float32
    if not is_plain or images.rows.axis:
        raise Unsplittable


def _own_count(batch: MicroBatch, images: Value) -> tf.Tensor:
    """How many values each channel has in the micro-batch."""
    pixels = times(*batch.local_shape(images.shape, images.rows)[:3])
    return tf.cast(tensor_of(pixels, tf.int64), tf.float64)


def _sum(images: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.BiasAddGrad(out_backprop=images)


def _sum_of_products(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """For each channel. This kernel takes it in one pass, and stores no products."""
    sizes = tf.stack([1, 1, first.shape[3] or tf.shape(first)[3], 1])
    found = tf.nn.depthwise_conv2d_backprop_filter(first, sizes, second, [1] * 4, "VALID")
    return tf.reshape(found, [-1])
