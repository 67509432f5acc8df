"""What an optimizer draws is the same on every replica, and follows the step."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel
from support.batch_models import Case
from support.in_memory import InMemory
from support.problems import assert_close

DRAWS = {
    "tf.random": lambda _, shape: tf.random.normal(shape),
    "keras.random": lambda _, shape: keras.random.normal(shape),
    "own generator": lambda optimizer, shape: keras.random.normal(shape, seed=optimizer.seeds),
}


class Walks(keras.optimizers.SGD):
    """Takes a random step, whatever the gradient."""

    def __init__(self, draw):
        super().__init__(1.0)
        self.draw, self.seeds = draw, keras.random.SeedGenerator(3)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(variable, self.draw(self, variable.shape))


def walk(name, replicas, first_step=0, steps=2, **options):
    """For each step, how both kernels have moved."""
    layers = [keras.layers.Dense(80, use_bias=False, kernel_initializer="zeros") for _ in range(2)]
    network = keras.Sequential([keras.Input((80,)), *layers])
    model = GradAccumModel(network, InMemory(replicas), **options)
    model.compile(Walks(DRAWS[name]), "mse")
    model.optimizer.iterations.assign(first_step)
    places = [model.get_weights()]
    for _ in range(steps):
        model.fit(np.ones((4, 80)), np.ones((4, 80)), verbose=0)  # Its end compares the replicas.
        places.append(model.get_weights())
    return np.diff(places, axis=0)


@pytest.mark.parametrize("name", DRAWS)
def test_replicas_and_a_later_start_draw_what_one_unbroken_run_does(name):
    moves = walk(name, 1)
    np.testing.assert_allclose(walk(name, 2, first_step=1, steps=1), moves[1:], atol=1e-5)
    np.testing.assert_allclose(np.cov(moves.reshape(4, -1)), np.eye(4), atol=0.08)


def test_a_regulariser_draws_alike_on_all_replicas():
    def noisy(kernel):
        return tf.reduce_sum(kernel * keras.random.normal(kernel.shape))

    case = Case(lambda: [keras.layers.Dense(2, kernel_regularizer=noisy)])
    assert_close(case.by_us(InMemory(2))[0], case.by_us()[0])


def test_it_is_refused_where_each_replica_updates_other_weights():
    with pytest.raises(ConfigError, match="Turn shard_optimizer off"):
        walk("tf.random", 2, shard_optimizer=True)
