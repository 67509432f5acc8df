"""Rewrites the code whose graph would hide from the partitioner that they keep rows apart."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from neurst_like.step.graphs.partition import markers


def vectorise_text(stock: Callable[..., Any], layer: Any, inputs: Any) -> Any:
    """In place of `TextVectorization.call`, whose texts become a ragged or a sparse tensor."""
    config = layer.get_config()
    is_dense = tf.is_symbolic_tensor(inputs) and not (config["sparse"] or config["ragged"])
    if not (is_dense and inputs.shape.rank):
        return stock(layer, inputs)
    is_padded = config["output_mode"] == "int" and config["output_sequence_length"] is None
    if is_padded or callable(config["standardize"]) or callable(config["split"]):
        outputs = stock(layer, inputs)  # On all texts, since it pads to the longest.
        rest = zip(outputs.shape[1:], tf.unstack(tf.shape(outputs))[1:], strict=True)
        return tf.reshape(outputs, [tf.shape(inputs)[0], *(static or n for static, n in rest)])
    return markers.leave_rows(stock(layer, markers.enter_rows(inputs, inputs)), inputs)


def recurrent_kernel(stock: Callable[..., Any], *arguments: Any) -> Any:
    """In place of Keras's calls of cuDNN, whose ops hand their gradients a buffer with no rows."""
    given = inspect.signature(stock).bind(*arguments).arguments
    inputs = given["inputs"]
    if given["time_major"]:
        return stock(*arguments)
    for name, value in given.items():
        if tf.is_tensor(value):
            is_weight = name in ("kernel", "recurrent_kernel", "bias")
            given[name] = (markers.enter_whole if is_weight else markers.enter_rows)(value, inputs)
    return tf.nest.map_structure(lambda each: markers.leave_rows(each, inputs), stock(**given))


def ctc_loss(stock: Callable[..., tf.Tensor], *arguments: Any, **options: Any) -> tf.Tensor:
    """In place of `tf.nn.ctc_loss`, which flattens and scans all examples together."""
    given = inspect.signature(stock).bind(*arguments, **options).arguments
    labels = given["labels"]
    if not tf.is_symbolic_tensor(labels) or given.get("unique") is not None:
        return stock(*arguments, **options)
    if given.get("logits_time_major", True):
        given |= {"logits": tf.transpose(given["logits"], [1, 0, 2]), "logits_time_major": False}
    for name in ("labels", "logits", "label_length", "logit_length"):
        given[name] = markers.enter_rows(tf.convert_to_tensor(given[name]), labels)
    return markers.leave_rows(tf.ensure_shape(stock(**given), [None]), labels)


def batch_gather_gradient(
    stock: Callable[..., tf.Tensor],
    table_shape: tf.Tensor,
    upstream: Any,
    indices: tf.Tensor,
    batch_dims: int,
    length: tf.Tensor,
) -> tf.Tensor:
    """In place of the gradient of `take_along_axis`, which scatters into all rows at once."""
    if not batch_dims or tf.executing_eagerly():
        return stock(table_shape, upstream, indices, batch_dims, length)
    own = [markers.enter_rows(tf.convert_to_tensor(each), indices) for each in (upstream, indices)]
    shape = tf.concat([tf.shape(own[1], table_shape.dtype)[:1], table_shape[1:]], 0)
    return markers.leave_rows(stock(shape, *own, batch_dims, length), indices)
