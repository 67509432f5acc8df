"""Eager steps, and what a step that is not finite says."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from neurst_like import GradAccumModel, TrainingError
from support import problems
from support.problems import Problem, assert_close


def test_an_eager_step_sees_values_and_stops_only_in_real_steps(monkeypatch):
    class Stops(layers.Layer):
        def call(self, x, training=False):
            if training:
                breakpoint(x.numpy())
            return x

    def model():
        return keras.Sequential([keras.Input((3,)), Stops(), layers.Dense(1)])

    seen, problem = [], Problem(model, problems.ADAMW.data, steps=2)
    monkeypatch.setattr(sys, "breakpointhook", seen.append)
    found = problem.train(update_cycle=3, run_eagerly=True).model.get_weights()
    assert [array.shape for array in seen] == [(12, 3)] * 2
    assert_close(found, problem.reference()[0].get_weights())


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.nan, "The data itself holds a NaN .* output is not finite is first"),
        (-1.0, r"loss is not finite. The first layer whose output is not finite is root\."),
        (0.0, r"gradient of .*first/kernel is not finite. .* is root's\."),
    ],
    ids=["data", "output", "gradient"],
)
def test_a_step_that_is_not_finite_names_its_example_and_its_layer(value, cause):
    def model():
        first = layers.Dense(1, kernel_initializer="ones", name="first")
        root = layers.Activation(ops.sqrt, name="root")
        return keras.Sequential([keras.Input((1,)), first, root, layers.Dense(1)])

    x = np.ones((48, 1), np.float32)
    x[37] = value
    with pytest.raises(TrainingError, match=rf"{cause}.* example\(s\) 37 of"):
        Problem(model, (x, np.ones_like(x)), batch=48).train(update_cycle=3)


def test_a_branch_does_not_trip_the_graph_optimiser():
    """Were this one's ops merged into the graph, the optimiser would leave the step no results."""

    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = layers.Dense(4), layers.Dense(1)
            self.doubled = tf.function(lambda _, y: y + y)

        def call(self, x):
            hidden = self.first(x)
            return self.last(
                tf.cond(tf.size(x) > 0, lambda: self.doubled(x, hidden), lambda: hidden)
            )

    model = GradAccumModel(Branching())
    model.compile("adam", "mse", jit_compile=False)
    history = model.fit(np.ones((16, 4)), np.ones((16, 1)), 8, epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]
