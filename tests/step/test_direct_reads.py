"""Weights that only a function traced earlier reads, as in a `TFSMLayer`, are trained too."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel
from support.in_memory import InMemory

X, Y = np.random.default_rng(0).normal(size=(2, 8, 2)).astype("float32")


class Traced(keras.Model):
    def __init__(self):
        super().__init__()
        kernel = tf.Variable([[0.5, -1.0], [0.25, 0.75]])
        self.kernel = keras.Variable(kernel)
        function = tf.function(lambda x: tf.tanh(x @ kernel))
        self.function = function.get_concrete_function(tf.TensorSpec([None, 2]))

    def call(self, x):
        return self.function(x) + x @ self.kernel


class OwnStep(Traced):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, [self.kernel]), [self.kernel])
        return {"error": loss}


class ReadsAfterUpdate(OwnStep):
    def train_step(self, data):
        return super().train_step(data) | {"after": tf.reduce_mean(self(data[0]))}


def trained(driver):
    driver.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
    driver.fit(X, Y, batch_size=4, shuffle=False, verbose=0)
    return driver.get_weights()


@pytest.mark.parametrize("kind", [Traced, OwnStep])
def test_the_gradient_is_that_of_keras(kind):
    found = trained(GradAccumModel(kind(), InMemory(2)))
    np.testing.assert_allclose(found, trained(kind()), atol=1e-6)


def test_a_read_that_would_miss_the_update_is_refused():
    with pytest.raises(ConfigError, match="would still read the old value"):
        trained(GradAccumModel(ReadsAfterUpdate(), InMemory(2)))
