"""A ragged tensor travels as two dense arrays: its rows, padded, and their lengths.

So it is cut and sent like any other part of a batch. The model is given the ragged tensor again.
"""

from typing import Any

import keras
import optree
import tensorflow as tf

from neurst_like.api.source import Batch
from neurst_like.errors import ConfigError

_VALUES, _LENGTHS = "ragged values", "ragged lengths"


def with_lengths(data: Any, pad: bool = True) -> Any:
    """Nested `data`, with each ragged tensor as a pair. Keras's array adapter pads by itself."""

    def pair(part: Any) -> Any:
        if not isinstance(part, tf.RaggedTensor):
            return part
        if part.ragged_rank > 1:
            raise ConfigError(
                f"The data has a tensor with {part.ragged_rank} ragged axes, and only the second "
                "axis may be ragged. Make it with ragged_rank=1, and pad the later axes."
            )
        return {_VALUES: part.to_tensor() if pad else part, _LENGTHS: part.row_lengths()}

    return keras.tree.map_structure(pair, data)


def is_pair(node: Any) -> bool:
    return type(node) is dict and _LENGTHS in node


def padded_leaves(structure: optree.PyTreeSpec) -> list[bool]:
    """For each array of a batch, whether its second axis has padding that the model never sees."""
    return [path[-1:] == (_VALUES,) for path in structure.paths()]


def restored(batch: Batch) -> Any:
    """`batch` with its ragged tensors. It may hold arrays, tensors or their specs."""

    def ragged(node: Any) -> Any:
        if not is_pair(node):
            return node
        if isinstance(values := node[_VALUES], tf.TensorSpec):
            return tf.RaggedTensorSpec(values.shape, values.dtype, 1, node[_LENGTHS].dtype)
        lengths = tf.convert_to_tensor(node[_LENGTHS])
        return tf.RaggedTensor.from_tensor(values, lengths, row_splits_dtype=lengths.dtype)

    return optree.tree_map(ragged, batch, is_leaf=is_pair)
