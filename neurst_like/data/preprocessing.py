"""Applies a KerasHub task's preprocessor, which its own `fit` would apply and its `call` won't.

Text that can be read in any order is tokenised once, before the first step. Anything else is
preprocessed as it is read: images would not fit in memory at the model's size, and a preprocessor
that draws random numbers, as for a masked language model, has to draw anew in each epoch.
"""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch, Source
from neurst_like.data.arrays import ArraySource
from neurst_like.data.batches import concatenate, in_order

_ROWS_AT_ONCE = 1024
# Parts of the names of ops that draw from a hidden state, or that move a seed variable on.
_RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial", "Rng", "AssignVariable", "PyFunc")


class Preprocessing:
    """What `model` does to its data before its `call`. For most models, that is nothing."""

    def __init__(self, model: Any) -> None:
        self.exists = hasattr(model, "preprocess_samples") and bool(
            getattr(model, "preprocessor", None)
        )
        if self.exists:
            self._function = model.preprocess_samples
            self._takes_text = getattr(model.preprocessor, "tokenizer", None) is not None
            self.reseed(None)

    def reseed(self, seed: int | None) -> None:
        """Makes the draws that follow depend on `seed` alone. The next batch is traced anew."""
        self._seed: int | None = seed
        self._traces: dict[str, Any] = {}

    def is_random(self, batch: Batch) -> bool:
        """Whether data like `batch` may come out otherwise each time that it is preprocessed."""
        if not self._applies(batch):
            return False
        nodes = private.nodes_of(self._traced(_as_arguments(batch)))
        named = {node.op for node in nodes if any(part in node.op for part in _RANDOM_OPS)}
        return any(map(private.is_stateful, named))

    def of_batch(self, batch: Batch) -> Batch:
        if not self._applies(batch):
            return batch
        with tf.device("CPU:0"):
            done = self._traced(arguments := _as_arguments(batch))(*arguments)
        batch = done if isinstance(done, tuple) else (done,)
        return optree.tree_map(np.asarray, batch)

    def of_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(self._function) if self._applies(dataset.element_spec) else dataset

    def of_source(self, source: Source) -> Source | None:
        """The preprocessed examples, or None if those are random, which a `Source` can't be."""
        if not self.exists or not self._applies(first := source.read(np.zeros(1, np.int64))):
            return source
        if self.is_random(first):
            return None
        if source.is_redrawn or not has_text(first):
            return _Preprocessed(source, self.of_batch)
        tokens = self._whole(source)
        return _Trimmed(*tokens) if _can_be_trimmed(*tokens) else ArraySource(tokens)

    def of_arrays(self, x: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """For `fit`'s arguments. Only text is done here: the rest is left to `of_batch`."""
        if not self.exists or not has_text((x,)):
            return x, y, sample_weight
        source = ArraySource((x, y, sample_weight))
        if not self.is_random(source.read(np.zeros(1, np.int64))):
            return keras.utils.unpack_x_y_sample_weight(self._whole(source))
        # Keras's adapter takes text as objects, and neither as a list nor as NumPy's strings.
        arrays = source.read(np.arange(len(source)))
        arrays = optree.tree_map(lambda a: a.astype(object) if a.dtype.kind in "SU" else a, arrays)
        return keras.utils.unpack_x_y_sample_weight(arrays)

    def _traced(self, arguments: Any) -> Any:
        """Traced, as in tf.data: KerasHub's tokenizers run other code when called eagerly."""

        def seeded(*parts: Any) -> Any:
            if self._seed is None:
                return self._function(*parts)
            (graph := tf.compat.v1.get_default_graph()).seed = self._seed
            done = self._function(*parts)
            private.run_loops_in_order(graph)  # Or the examples would race for the draws.
            return done

        specs = optree.tree_map(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), arguments)
        if (key := repr(specs)) not in self._traces:
            with tf.device("CPU:0"):
                self._traces[key] = tf.function(seeded).get_concrete_function(*specs)
        return self._traces[key]

    def _whole(self, source: Source) -> Batch:
        return concatenate([self.of_batch(batch) for batch in in_order(source, _ROWS_AT_ONCE)])

    def _applies(self, batch: Any) -> bool:
        """Not to text that has been tokenised already."""
        return self.exists and (not self._takes_text or has_text(batch))


class _Preprocessed(Source):
    def __init__(self, source: Source, change: Callable[[Batch], Batch]) -> None:
        self._source, self.is_redrawn = source, source.is_redrawn
        self._change = change

    def __len__(self) -> int:
        return len(self._source)

    def read(self, indices: np.ndarray) -> Batch:
        return self._change(self._source.read(indices))

    def fingerprint(self) -> str:
        return self._source.fingerprint()

    def whole_digest(self, tick: Callable[[], None]) -> str | None:
        return self._source.whole_digest(tick)


class _Trimmed(ArraySource):
    """Pads a batch to its longest text, where the preprocessor pads all to `sequence_length`."""

    lengths: np.ndarray

    def __init__(self, x: Mapping[str, np.ndarray], y: Any, weight: Any = None) -> None:
        self.lengths = np.count_nonzero(x["padding_mask"], axis=1)
        # The rows that fill up a length bucket are zeros, so a weight keeps them out of the loss.
        super().__init__((x, y, np.ones(len(y), np.float32) if weight is None else weight))

    def read(self, indices: np.ndarray) -> Batch:
        x, y, weight = super().read(indices)
        width = self.lengths[indices].max(initial=1)
        return {name: array[:, :width] for name, array in x.items()}, y, weight


def _as_arguments(batch: Batch) -> tuple[Any, Any, Any]:
    with tf.device("CPU:0"):
        return keras.utils.unpack_x_y_sample_weight(optree.tree_map(tf.constant, batch))


def _can_be_trimmed(x: Any, y: Any = None, weight: Any = None) -> bool:
    """Only with one label a text: Keras divides a loss over tokens by the padded length."""
    if not isinstance(x, Mapping) or "padding_mask" not in x or getattr(y, "ndim", 0) != 1:
        return False
    mask = x["padding_mask"].astype(bool)
    pads_on_the_right = not (mask[:, 1:] & ~mask[:, :-1]).any()
    return pads_on_the_right and all(array.shape == mask.shape for array in x.values())


def has_text(batch: Any) -> bool:
    """Whether the `x` of a batch, or of a dataset's specs, has strings in it."""

    def is_text(part: Any) -> bool:
        dtype = getattr(part, "dtype", None)
        if isinstance(dtype, tf.DType):
            return dtype == tf.string
        return isinstance(part, str | bytes) or getattr(dtype, "kind", "?") in "OSU"

    return any(map(is_text, optree.tree_leaves(batch[0] if isinstance(batch, tuple) else batch)))
