"""What `predict` and `serving` share. All of it is plain TensorFlow ops, so it exports."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Source
from neurst_like.readers.indexed import Indexed, summaries_of

Outputs = dict[str, tf.Tensor]
Columns = dict[str, Any]

CUT = "cut"
"""The column that says whether a row's text was too long for the model, which saw its start."""

TEXT = tf.TensorSpec([None], tf.string, "text")


def traced(function: Callable[[Any], Outputs], spec: Any) -> Any:
    """`function` of one argument, traced once for all that fits `spec`."""
    return tf.function(function, input_signature=[spec], autograph=False)


class Predictor:
    """Runs the function that `make(model)` returns, and caches it so that it is traced once."""

    def __init__(self, make: Callable[[keras.Model], Any]) -> None:
        self._function_for = functools.lru_cache(maxsize=1)(make)

    def __call__(self, model: keras.Model, x: Any) -> Columns:
        return _columns(self._function_for(model)(x))


def _columns(outputs: Mapping[str, tf.Tensor]) -> Columns:
    decoded = np.vectorize(bytes.decode, [object])
    return {
        name: decoded(part.numpy()).tolist() if part.dtype == tf.string else part.numpy()
        for name, part in outputs.items()
    }


def with_cut_marks(tokens: Source, is_cut: Callable[[], np.ndarray]) -> Source:
    """A split whose text was cut as it was read. `predict --split` puts the marks in its rows."""
    return Indexed(
        len(tokens),
        tokens.read,
        tokens.fingerprint(),
        tokens.lengths,
        summaries=summaries_of(tokens),
        places=lambda: {CUT: is_cut()},
    )


def unmarked(columns: Columns) -> Columns:
    """For a batch of `with_cut_marks`, whose rows no longer show that they were cut."""
    return {name: column for name, column in columns.items() if name != CUT}


def classified(logits: tf.Tensor, classes: Sequence[str]) -> Outputs:
    probabilities = tf.nn.softmax(logits)
    return {
        "class": tf.gather(list(classes), tf.argmax(logits, -1)),
        "probability": tf.reduce_max(probabilities, -1),
        "probabilities": probabilities,
    }


class Vocabulary:
    """Finds strings in a list. Unlike a `tf.lookup` table, it has no state to export."""

    def __init__(self, words: Sequence[str | bytes]) -> None:
        with tf.init_scope():
            hashes = _hashed(tf.constant(list(words), tf.string)).numpy()
        order = np.argsort(hashes)
        # A sentinel, so that a search past the last word stays in range.
        self._hashes = np.append(hashes[order], tf.int64.max)
        self._places = np.append(order, -1).astype(np.int32)

    def find(self, strings: tf.Tensor) -> tf.Tensor:
        """The index in the list of each of a vector of strings, or -1."""
        hashes = _hashed(strings)
        nearest = tf.searchsorted(self._hashes, hashes)
        found = tf.equal(tf.gather(self._hashes, nearest), hashes)
        return tf.where(found, tf.gather(self._places, nearest), -1)


def _hashed(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, tf.int64.max)
