"""The fused kernel gives what Keras's batch norm does, and stands in only where it can."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import GradAccumModel
from neurst_like.step.graphs.xla import op_types
from neurst_like.step.tracing.batch_norm import fused_batch_norm
from support.problems import assert_close, random


class OwnStatistics(layers.BatchNormalization):
    pass


def traced(layer, x, fused, **arguments):
    """The outputs, their first and second gradients and the moving statistics; and the ops."""
    layer.build(x.shape)
    layer.set_weights([1 + random(3, seed=i) ** 2 for i in range(len(layer.weights))])

    def step(x):
        sources = [x, *(weight.value for weight in layer.trainable_weights)]
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = layer(x, **{"training": True, **arguments})
                loss = tf.reduce_sum(tf.sin(y))
            gradients = tape.gradient(loss, sources)
            penalty = tf.reduce_sum(gradients[0] ** 2)
        return [y, *gradients, outer.gradient(penalty, x)]

    with fused_batch_norm(fused):
        function = tf.function(step, autograph=False).get_concrete_function(x)
    return [*map(np.array, function(x)), *layer.get_weights()], op_types(function)


@pytest.mark.parametrize("shape", [(2, 2, 2, 3), (1, 1, 1, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"scale": False, "center": False, "epsilon": 0.1}], ids=str
)
def test_outputs_gradients_and_moving_statistics_are_those_of_keras(options, shape):
    x = tf.constant(random(*shape) + 3)
    (plain, _), (fused, ops) = (
        traced(layers.BatchNormalization(momentum=0.5, **options), x, on) for on in (False, True)
    )
    assert "FusedBatchNormV3" in ops
    assert_close(fused, plain, 1e-4)


@pytest.mark.parametrize(
    ("layer", "arguments"),
    [
        (lambda: layers.BatchNormalization(axis=1), {}),
        (lambda: layers.BatchNormalization(trainable=False), {}),
        (lambda: layers.BatchNormalization(synchronized=True), {}),
        (lambda: layers.BatchNormalization(dtype="float64", autocast=False), {}),
        (OwnStatistics, {}),
        (layers.BatchNormalization, {"training": False}),
        (layers.BatchNormalization, {"mask": np.ones((2, 3, 2), bool)}),
    ],
)
def test_what_the_kernel_would_compute_differently_is_left_to_keras(layer, arguments):
    assert "FusedBatchNormV3" not in traced(layer(), tf.ones([2, 3, 2, 3]), True, **arguments)[1]


@pytest.mark.parametrize("exact", [False, True])
def test_a_step_uses_the_kernel_unless_it_is_exact(exact, monkeypatch):
    calls, kernel = [], tf.raw_ops.FusedBatchNormV3
    monkeypatch.setattr(tf.raw_ops, "FusedBatchNormV3", lambda **k: calls.append(1) or kernel(**k))
    x, y = random(4, 2, 2, 3), random(4, 2, 2, 3, seed=1)
    plain, ours = (
        keras.Sequential([keras.Input((2, 2, 3)), layers.BatchNormalization()]) for _ in "ab"
    )
    for model in (plain, GradAccumModel(ours, micro_batch_size=4, exact=exact)):
        model.compile(keras.optimizers.SGD(0.1), "mse")
        model.fit(x, y, epochs=2, verbose=0)
    assert bool(calls) != exact
    assert_close(ours.get_weights(), plain.get_weights())
