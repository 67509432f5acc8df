"""Weights that a model assigns as it is scored."""

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from neurst_like import GradAccumModel
from support.in_memory import InMemory
from support.problems import Problem, assert_close, random

X, Y = random(14, 3), random(14, 1, seed=1)


class Drifts(layers.Layer):
    """Subtracts a running mean of all that it has seen, in training or not."""

    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)

    def call(self, x):
        centred = x - self.mean
        self.mean.assign(0.5 * self.mean + ops.mean(x, 0))
        return centred


class OwnTestStep(keras.Sequential):
    def test_step(self, data):
        return {"error": tf.reduce_mean((self(data[0], training=True) - data[1]) ** 2)}


def network(kind=keras.Sequential):
    keras.utils.set_random_seed(1)
    middle = [layers.Dense(2), Drifts(), layers.BatchNormalization(), layers.Dense(1)]
    return kind([keras.Input((3,)), *middle])


def fitted(model, **options):
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False, **options)
    validation = {"validation_data": (X, Y), "shuffle": False, "verbose": 0}
    history = model.fit(X, Y, batch_size=6, epochs=2, **validation).history
    scores = [
        model.evaluate(X, Y, 6, verbose=0, return_dict=True),
        {"last": history.popitem()[1][1]},
    ]
    return model.get_weights(), scores


@pytest.mark.parametrize(
    ("kind", "replicas", "options"),
    [
        (keras.Sequential, 2, {}),
        (keras.Sequential, 1, {"run_eagerly": True}),
        (OwnTestStep, 2, {"micro_batch_size": 2, "batch_norm_size": 6}),
    ],
    ids=["replicas", "eager", "own step"],
)
def test_fit_and_evaluate_keep_them_as_keras_does(kind, replicas, options):
    weights, scores = fitted(GradAccumModel(network(kind), InMemory(replicas), **options))
    expected_weights, expected_scores = fitted(network(kind))
    assert_close(weights, expected_weights)
    assert scores == [pytest.approx(each, rel=1e-4) for each in expected_scores]


def test_a_trainers_validation_gives_keras_scores_and_changes_no_weight():
    problem = Problem(network, (X, Y), batch=6)
    result = problem.train(validation=(X, Y), eval_steps=1)
    assert result.weights_sha256 == problem.train().weights_sha256
    result.model.compile(loss="mse")
    assert result.metrics["loss"] == pytest.approx(result.model.evaluate(X, Y, 6, verbose=0))
