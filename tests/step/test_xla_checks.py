"""What Keras raises for on a CPU doesn't pass because XLA was chosen."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import GradAccumModel, TrainingError
from support.batch_models import Does
from support.problems import integers


def large(*first):
    middle = [layers.Embedding(10, 4, trainable=False), layers.Flatten(), layers.Dense(4000)]
    model = GradAccumModel(keras.Sequential([keras.Input((3,)), *first, *middle, layers.Dense(2)]))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit(model, id=0, label=0):
    ids, labels = integers(10, 16, 3).astype(np.float32), integers(2, 16)
    ids[13, 1], labels[13] = id, label
    model.fit(ids, labels, batch_size=4, shuffle=False, verbose=0)


def test_an_id_or_a_label_that_is_out_of_range_is_named_with_its_example():
    fit(model := large(), id=-10)
    assert model.step_cache.current.uses_xla
    with pytest.raises(TrainingError, match=r"is 10, and must be from 0 to 9\..* 13 of"):
        fit(model, id=10)
    with pytest.raises(TrainingError, match=r"is 2, and must be from 0 to 1\..* 13 of"):
        fit(model, label=2)


@pytest.mark.parametrize(
    "check",
    [
        lambda x: tf.debugging.assert_non_negative(x, "negative"),
        lambda x: tf.debugging.check_numerics(tf.sqrt(x), "negative"),
    ],
    ids=["assertion", "check_numerics"],
)
def test_a_check_of_values_is_run(check):
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative"):
        fit(large(Does(lambda x: [check(x), x][1])), id=-1)


def test_a_check_of_shapes_leaves_xla_on():
    fit(model := large(Does(lambda x: [tf.debugging.assert_less(tf.shape(x)[0], 99), x][1])))
    assert model.step_cache.current.uses_xla
