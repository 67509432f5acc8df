"""A step that changes other state than the model's weights is refused, with the way round."""

import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError
from support.batch_models import Case, dense, doing
from support.problems import assert_close

HERE = r" at .*test_outside_state\.py:\d+"


def reads_an_iterator():
    numbers = iter(tf.data.Dataset.range(99, output_type=tf.float32))
    return lambda x: x + next(numbers)


def moves_a_queue():
    queue = tf.queue.FIFOQueue(99, [tf.float32], [[]])

    def move(x):
        queue.enqueue(1.0)
        return x + queue.dequeue()

    return move


def fills_a_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def fill(x):
        table.insert(tf.argmax(x, 1), x[:, 0])
        return x

    return fill


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (reads_an_iterator, f"an iterator{HERE}.* Zip"),
        (moves_a_queue, f"a queue{HERE}.* in a weight"),
        (fills_a_table, f"a hash table{HERE}.* in a weight"),
    ],
)
def test_it_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        doing(make()).by_us()


def test_an_iterator_that_the_step_makes_itself_is_no_such_state():
    case = doing(lambda x: x + next(iter(tf.data.Dataset.from_tensors(0.5))))
    assert_close(case.by_us(micro_batch_size=3)[0], case.by_keras()[0])


def test_an_update_in_place_is_refused_with_its_other_form():
    class Bank(layers.Layer):
        def build(self, shape):
            self.rows = self.add_weight((9, shape[1]), trainable=False)

        def call(self, x, training=False):
            if training:
                self.rows[:1].assign(x[:1])
            return x

    with pytest.raises(ConfigError, match="slice_update"):
        Case(lambda: dense(Bank())).by_us()
