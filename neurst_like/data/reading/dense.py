"""The step takes dense NumPy arrays. This makes them, or refuses data for which that is wrong."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data import ragged
from neurst_like.data.batches import shapes_of
from neurst_like.data.preprocessing import Preprocessing
from neurst_like.errors import ConfigError

_RAGGED = (tf.RaggedTensor, tf.RaggedTensorSpec)
_SPARSE = (tf.SparseTensor, tf.SparseTensorSpec)
# These skip the absent entries of a sparse tensor, but would take a zero for a value.
_SKIP_ABSENT_ENTRIES = (
    keras.layers.CategoryEncoding,
    keras.layers.Discretization,
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
)


def is_dense(data: Any) -> bool:
    """Whether nested arrays, or a dataset's specs, hold nothing ragged or sparse."""
    return not any(map(_is_ragged_or_sparse, _parts(data)))


def has_ragged(data: Any) -> bool:
    return any(isinstance(part, _RAGGED) for part in _parts(data))


def require_densifiable(data: Any, model: keras.Model) -> None:
    """The step takes only dense arrays. Refuses data whose added zeros the model could notice."""
    if is_dense(data):
        return
    if has_ragged(data) and Preprocessing(model).exists:
        raise ConfigError(
            "The data has ragged tensors, which can't go through the model's preprocessor. Apply "
            "that in the input pipeline, and set the model's preprocessor to None."
        )
    if all(isinstance(part, _RAGGED) for part in filter(_is_ragged_or_sparse, _parts(data))):
        return
    for layer in private.all_layers(model):
        if isinstance(layer, _SKIP_ABSENT_ENTRIES):
            raise ConfigError(
                f"The data has sparse tensors. They would be made dense, and the layer "
                f"'{layer.name}' would then count their zeros as values. Apply that layer in the "
                "input pipeline, or make the data dense yourself."
            )


def _parts(data: Any) -> Iterator[Any]:
    """The leaves of nested data. A list of numbers is not searched, since it may be very long."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if not isinstance(data, tuple | list):
        yield data
    elif data and not np.isscalar(data[0]):
        for item in data:
            yield from _parts(item)


def _is_ragged_or_sparse(part: Any) -> bool:
    return isinstance(part, _RAGGED + _SPARSE) or type(part).__module__.startswith("scipy.sparse")


def dense_dataset(dataset: tf.data.Dataset, model: keras.Model) -> tf.data.Dataset:
    if is_dense(dataset.element_spec):
        return dataset
    require_densifiable(dataset.element_spec, model)

    def dense(part: Any, spec: tf.TypeSpec) -> tf.Tensor:
        if isinstance(part, tf.SparseTensor):
            return tf.ensure_shape(tf.sparse.to_dense(tf.sparse.reorder(part)), spec.shape)
        return ragged.with_lengths(part)

    specs = dataset.element_spec
    if type(specs) is tuple:  # `map` spreads a tuple over its function's arguments.
        return dataset.map(lambda *parts: tf.nest.map_structure(dense, parts, specs))
    return dataset.map(lambda parts: tf.nest.map_structure(dense, parts, specs))


def with_ragged_pairs(x: Any, y: Any, sample_weight: Any, class_weight: Any) -> Any:
    """Arrays for Keras's adapter, which alone would pad ragged rows and forget their lengths."""
    is_one_weight = class_weight is not None or hasattr(sample_weight, "shape")
    if has_ragged(y) and is_one_weight:  # The adapter would take a pair for two outputs.
        raise ConfigError("Give ragged labels and their weights as a tf.data.Dataset.")
    data = x, y, sample_weight
    return ragged.with_lengths(data, pad=False) if has_ragged(data) else data


def as_arrays(batch: Any) -> Batch:
    """Any batch as tuples and dicts of arrays, each with one row an example."""
    batch = optree.tree_map(_as_array, keras.tree.lists_to_tuples(batch))
    require_rows(shapes_of(batch))
    return batch


def require_rows(shapes: Sequence[tuple[int | None, ...]]) -> None:
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ConfigError(
            f"A batch has arrays of shapes {list(shapes)}, and each needs one row an example. "
            "If it is a tf.data.Dataset, call its batch()."
        )


def _as_array(part: Any) -> np.ndarray:
    if isinstance(part, tf.SparseTensor):  # Keras 3.15 passes a generator's on as they are.
        return tf.sparse.to_dense(tf.sparse.reorder(part)).numpy()
    return part.toarray() if hasattr(part, "toarray") else np.asarray(part)
