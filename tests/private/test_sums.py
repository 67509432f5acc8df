import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import SupervisedTask, Trainer, private

# From the left they add up to 1. From the right, the 1 is rounded away.
TERMS = [tf.constant([value] * 4) for value in (1e8, -1e8, -1.0)]


def gradient(a, b, c):
    x = tf.zeros_like(a)
    with tf.GradientTape() as tape:
        tape.watch(x)
        readers = [x - 1.0, x - 2.0, x - 3.0]
    return tape.gradient(readers, x, [c, b, a])


def in_a_branch(a, b, c):
    return tf.cond(a[0] > 0, lambda: tf.add_n([a, b, -(-c * 2) / 2]), lambda: a)


@pytest.mark.parametrize(
    "add", [lambda *terms: tf.add_n(terms), lambda a, b, c: a + b + c, gradient, in_a_branch]
)
def test_a_sum_starts_from_the_left_even_if_only_its_last_buffer_can_be_reused(add):
    with private.sums_in_fixed_order():
        found = tf.function(lambda a, b, c: add(a, b, tf.abs(c)))(*TERMS)
    assert found.numpy().tolist() == [1] * 4


def test_a_split_sum_has_the_gradient_of_the_whole():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.add_n([x, 2 * x, 4 * x, 8 * x])
        return tape.gradient(total, x)

    with private.sums_in_fixed_order():
        assert slope(tf.constant(1.0)) == 15


def test_exact_mode_trains_and_evaluates_with_such_sums(tmp_path):
    class Sum(keras.Layer):
        def call(self, x):
            return tf.add_n([*TERMS[:2], tf.abs(TERMS[2] + 0 * x[0])])[None] + x

    def model_fn():
        return keras.Sequential([keras.layers.Dense(4, kernel_initializer="zeros"), Sum()])

    data = np.ones((1, 4), np.float32), np.ones((1, 4), np.float32)
    task = SupervisedTask(model_fn, "mse", data, validation=data)
    settings = {"global_batch_size": 1, "micro_batch_size": 1, "train_steps": 1, "exact": True}
    result = Trainer(task, optimizer=keras.optimizers.SGD(1.0), **settings).train(tmp_path)
    assert result.metrics["loss"] == 0
