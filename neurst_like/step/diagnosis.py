"""After a loss or a gradient that is not finite: finds the examples and the layer at fault."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of, take
from neurst_like.data.feed import BatchSpec, Block
from neurst_like.private import patches
from neurst_like.step.graphs import xla
from neurst_like.step.sharding import shards

Replay = Callable[[Batch, tf.Tensor], list[Any]]
"""Eagerly, changing nothing: a batch's losses and gradients, given its key."""

_MOST_EXAMPLES = 9
# What TensorFlow's own kernels say of an id or a label, for which XLA's give NaN.
_OUT_OF_RANGE = re.compile(
    r"(-?\d+) (?:is not in|which is outside the valid range of) \[0, (\d+)"
    r"|(\[[^]]*]) does not index into param shape (\[[^]]*])"
)


def explain(
    replay: Replay,
    model: keras.Model,
    spec: BatchSpec,
    backend: Backend,
    blocks: list[Block],
    step: int,
) -> tuple[str, list[int]]:
    """A collective: a sentence on the cause, and the examples' places in the global batch."""
    causes: list[str] = []
    rows: list[int] = []
    seen = 0
    for weight in model.weights:
        if weight.trainable and not shards.of(weight) and not _is_finite(weight):
            causes.append(f"The weight {weight.path} was not finite before it.")
    is_weights = bool(causes)
    with xla.without_breakpoints():
        for block in blocks:
            for index in range(*block.bounds[step : step + 2].numpy()):
                batch = spec.nest(
                    [array.numpy() for array in spec.unpack(block, tf.constant(index))]
                )
                key = block.keys[step]

                def fails(part: Batch, key: tf.Tensor = key) -> bool:
                    try:
                        return not _is_finite(replay(part, key))
                    except (ValueError, tf.errors.InvalidArgumentError) as error:
                        # Any other means that the step is written for one size of batch.
                        return bool(_OUT_OF_RANGE.search(str(error)))

                if not is_weights and len(rows) < _MOST_EXAMPLES and fails(batch):
                    causes = causes or [_first_layer(functools.partial(replay, batch, key), batch)]
                    found = _failing_rows(fails, batch, np.arange(rows_of(batch)))
                    rows += [
                        seen + row for row, _ in zip(found, range(_MOST_EXAMPLES), strict=False)
                    ]
                seen += rows_of(batch)
    everyone = backend.peers.all_gather_object([causes[:1], rows, seen])
    starts = np.cumsum([0, *(size for _, _, size in everyone)]).tolist()
    rows = [
        start + row for start, (_, own, _) in zip(starts, everyone, strict=False) for row in own
    ]
    return next((f" {cause}" for own, _, _ in everyone for cause in own), ""), rows


def _failing_rows(fails: Callable[[Batch], bool], batch: Batch, rows: np.ndarray) -> Iterator[int]:
    """Bisects `rows`, which fail together."""
    if len(rows) == 1:
        yield int(rows[0])
        return
    for half in np.array_split(rows, 2):
        if fails(take(batch, half)):
            yield from _failing_rows(fails, batch, half)


def _first_layer(run: Callable[[], Any], batch: Batch) -> str:
    """Watches every layer's output on the way forward, and its input's gradient on the way back."""
    forward: list[str] = []
    backward: list[str] = []

    def watched(layer: keras.Layer, tensor: Any) -> Any:
        if not (isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating):
            return tensor

        def gradient(upstream: Any) -> Any:
            backward.extend([layer.name] * (not _is_finite(upstream)))
            return upstream

        same = tf.custom_gradient(lambda x: (tf.identity(x), gradient))(tensor)
        return private.with_mask_of(tensor, same)

    def watching(stock: Any) -> Any:
        def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
            arguments = keras.tree.map_structure(lambda tensor: watched(layer, tensor), arguments)
            outputs = stock(layer, *arguments, **options)
            forward.extend([layer.name] * (not _is_finite(outputs)))
            return outputs

        return call

    try:
        with patches.LAYER_CALL.during(watching):
            first = run()[0]
    except tf.errors.InvalidArgumentError as error:
        if not (found := _OUT_OF_RANGE.search(str(error))):
            raise
        if found[3]:
            return f"The index {found[3]} is outside a tensor of shape {found[4]}."
        return f"An id or a label is {found[1]}, and must be from 0 to {int(found[2]) - 1}."
    data = "" if _is_finite(batch) else "The data itself holds a NaN or an infinity. "
    if forward:
        return f"{data}The first layer whose output is not finite is {forward[0]}."
    if backward and _is_finite(first):
        return f"{data}Going back, the first gradient that is not finite is {backward[0]}'s."
    return f"{data}Every layer's output is finite, so look at the loss and the targets."


def _is_finite(values: Any) -> bool:
    for value in keras.tree.flatten(values):
        value = value.values if isinstance(value, tf.IndexedSlices) else value
        is_float = hasattr(value, "dtype") and "float" in str(value.dtype)
        if is_float and not tf.reduce_all(tf.math.is_finite(tf.convert_to_tensor(value))):
            return False
    return True
