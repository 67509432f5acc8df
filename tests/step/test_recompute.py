"""Recomputing activations changes the memory that a step needs, and not its result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError, GradAccumModel, private
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec
from neurst_like.step.core.accumulation import Contribution
from neurst_like.step.graphs.recompute import recompute
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.gathered import Kept
from neurst_like.training.step_cache import compiled_learner
from support.in_memory import InMemory
from support.problems import assert_close, integers, random


class OwnStep(keras.Model):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = keras.ops.mean((self(data[0], training=True) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def trained(kind, jit_compile, recompute):
    """With a mask, dropout, moving statistics and an added loss, which a replay would upset."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(ids)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 2, dropout=0.3)(x, x)])
    x = layers.Dropout(0.3)(layers.Dense(4, "gelu", activity_regularizer="l2")(x))
    x = layers.BatchNormalization()(layers.GlobalAveragePooling1D()(x))
    network = kind(ids, layers.Dense(1)(layers.Dense(4, "tanh")(x)))
    model = GradAccumModel(network, micro_batch_size=4, recompute=recompute)
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=jit_compile)
    x = integers(9, 8, 5)
    x[:, 0] = 1
    model.fit(x, random(8, 1), epochs=2, verbose=0)
    return network.get_weights()


@pytest.mark.parametrize(
    ("kind", "jit_compile"),
    [(keras.Model, False), pytest.param(OwnStep, True, marks=pytest.mark.cluster)],
)
def test_the_weights_are_those_of_a_step_that_keeps_its_activations(kind, jit_compile, monkeypatch):
    expected, rewired = trained(kind, jit_compile, False), []
    replace = private.replace_input
    monkeypatch.setattr(private, "replace_input", lambda *a: rewired.append(replace(*a)))
    assert_close(trained(kind, jit_compile, True), expected, 1e-6)
    assert rewired


def test_the_backward_pass_reads_only_the_activations_between_segments():
    def gradients(weights, arrays, recomputes):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            x = arrays[0]
            for weight in weights:
                x = tf.tanh(x @ weight)
                activations.append(x)
        found = tape.gradient(x, weights)
        if recomputes:
            recompute(found, {})
        return found

    def run(recomputes):
        activations.clear()
        arguments = (
            [tf.constant(w) for w in random(16, 3, 3)],
            [tf.constant(random(2, 3))],
            recomputes,
        )
        values = tf.function(gradients, autograph=False)(*arguments)
        held = [any("gradient_tape" in op.name for op in x.consumers()) for x in activations]
        return np.array(values), sum(held)

    activations = []
    (expected, before), (found, after) = run(False), run(True)
    np.testing.assert_array_equal(found, expected)
    assert before == 16
    assert after <= 4 + 3  # The last of four segments, and the three cuts.


def test_fewer_activations_are_kept_between_the_passes_that_batch_norm_needs():
    def kept(recompute):
        blocks = [
            x
            for _ in range(9)
            for x in (layers.Conv2D(2, 1, activation="tanh"), layers.BatchNormalization())
        ]
        model = keras.Sequential([keras.Input((3, 3, 2)), *blocks])
        model.compile("sgd", "mse")
        learner = compiled_learner(model, InMemory(2), StepOptions(recompute=recompute), False)
        learner.build(batch := (random(2, 3, 3, 2),) * 2, 4, "train")
        plan = learner._front_end.plan(
            spec := BatchSpec(batch), Cutting(4, 2, 2, False, False), True
        )
        passes = [*plan.phases[0].passes, plan.phases[0]]
        needs = [
            {k for k, s in each.needs.items() if s.shape == spec.leaves[0].shape} for each in passes
        ]
        # What is alive when the forward pass ends: later passes read it, and earlier ones made it.
        made = {
            s.name
            for each in passes[:9]
            for s in Contribution(learner._parameters.reader(each, spec), lambda v: [Kept(list(v))])
            .reducers[0]
            .segments
        }
        return len(made & set().union(*needs[10:]))

    assert kept(True) <= kept(False) / 2


def test_an_eager_step_refuses_it():
    model = GradAccumModel(keras.Sequential([layers.Dense(1)]), recompute=True, run_eagerly=True)
    model.compile("sgd", "mse")
    with pytest.raises(ConfigError, match="can't go with run_eagerly"):
        model.fit(random(4, 2), random(4, 1), verbose=0)


def test_a_maximum_is_compared_with_the_very_tensor_that_it_was_taken_of():
    @tf.function
    def gradients(weights, x):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            for weight in weights:
                x = tf.reduce_max(tf.tanh(x @ weight), 1, keepdims=True)
        recompute(tape.gradient(x, weights), {})

    graph = gradients.get_concrete_function([tf.ones([1, 4])] * 9, tf.ones([2, 1])).graph
    compared = [op.inputs for op in graph.get_operations() if op.type == "Equal"]
    assert [maximum.op.inputs[0] is x for maximum, x in compared] == [True] * 9
