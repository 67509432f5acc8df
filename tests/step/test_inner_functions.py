"""A layer's own `tf.function` may branch on a tensor in plain Python, as it may under Keras."""

import keras
import pytest
import tensorflow as tf

from neurst_like import GradAccumModel
from support.in_memory import InMemory
from support.problems import assert_close, random

X, Y = random(8, 3), random(8, 1, seed=1)


@tf.function
def folded(row):
    if row[0] < row[1]:
        row = -2 * row
    return row


class EachRow(keras.Layer):
    def call(self, x):
        return tf.map_fn(folded, x)


class WholeBatch(keras.Layer):
    @tf.function
    def call(self, x):
        if tf.reduce_sum(x) > 0:
            x = 2 * x
        return x


def network(kind):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(2), kind(), keras.layers.Dense(1)]
    )


@pytest.mark.parametrize("kind", [EachRow, WholeBatch])
def test_a_function_that_needs_autograph_trains_as_in_keras(kind):
    plain, ours = network(kind), GradAccumModel(network(kind), InMemory(2))
    for model in plain, ours:
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        model.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), plain.get_weights())
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(plain.evaluate(X, Y, verbose=0), 1e-5)
