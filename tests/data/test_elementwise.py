"""A map that is run on many examples at once gives each the bits that tf.data gives it."""

import numpy as np
import pytest
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import digest
from neurst_like.data.pipelines.elementwise import is_elementwise
from neurst_like.data.reading.epochs import Epochs
from support.problems import scalar

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 3, 3), np.uint8)
EXAMPLES = tf.data.Dataset.from_tensor_slices((PIXELS, np.arange(30) % 3))


def floats(x):
    return tf.cast(x, tf.float32)


AT_ONCE = {
    "rescaling": lambda x, y: (floats(x) / 255, y),
    "by channel": lambda x, y: ((floats(x) * 0.1 - [1.0, 2.0, 3.0]) / [0.3, 0.7, 0.9], y),
    "one-hot and dicts": lambda x, y: ({"b": -floats(x), "a": x}, tf.one_hot(y, 3)),
}
ONE_BY_ONE = {
    "a label over its image": lambda x, y: (floats(x) * floats(y), y),
    "a constant of more axes": lambda x, y: (x, floats(y) + np.float32([1, 2, 3])),
    "a constant result": lambda x, y: (x, 1.0),
    "a mean": lambda x, y: (floats(x) - tf.reduce_mean(floats(x)), y),
    "a rounded function": lambda x, y: (tf.exp(floats(x) / 99), y),
    "one-hot on the first axis": lambda x, y: (x, tf.one_hot(y, 3, axis=0)),
}


@pytest.mark.parametrize("name", AT_ONCE | ONE_BY_ONE)
def test_the_examples_are_those_of_plain_iteration(name):
    mapped = EXAMPLES.map((AT_ONCE | ONE_BY_ONE)[name])
    assert is_elementwise(private.stage_of(mapped).function) == (name in AT_ONCE)
    dataset = mapped.map(lambda x, y: (y, x)).batch(3)
    epochs = Epochs.of(scalar(), dataset)
    found = epochs.reader.decoded(list(epochs.read(0)))
    assert epochs.reader.defers
    assert digest(found) == digest(list(dataset.as_numpy_iterator()))
