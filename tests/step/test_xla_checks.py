"""What Keras raises for on a CPU doesn't pass because XLA was chosen."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import GradAccumModel, TrainingError
from neurst_like.step.tracing import indices
from support.batch_models import Does
from support.problems import integers, random


def large(*first, embeds=True):
    first += (layers.Embedding(10, 4, trainable=False),) * embeds
    rest = [layers.Flatten(), layers.Dense(10_000), layers.Dense(2)]
    model = GradAccumModel(keras.Sequential([keras.Input((3,)), *first, *rest]))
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


TABLE = np.arange(10, dtype=np.float32)


def whole(x):
    return tf.cast(x, tf.int32)


def row_of_tables(x):
    return x[:, :1] * 0 + TABLE


@pytest.mark.parametrize(
    ("look_up", "cause"),
    [
        (lambda x: tf.gather(TABLE, whole(x)), "is 10, and must be from 0 to 9"),
        (lambda x: keras.ops.take_along_axis(row_of_tables(x), whole(x), 1), "is 10, and"),
        (lambda x: tf.gather_nd(TABLE, whole(x)[..., None]), r"\[10] is outside .* shape \[10]"),
    ],
    ids=["gather", "take_along_axis", "gather_nd"],
)
def test_an_index_of_the_models_own_gather_is_named_too(look_up, cause):
    fit(model := large(Does(look_up), embeds=False), id=9)
    assert model.step_cache.current.uses_xla
    with pytest.raises(TrainingError, match=rf"{cause}.* 13 of"):
        fit(model, id=10)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda x: tf.cast(tf.gather(tf.range(10), whole(x)), tf.float32),
        lambda x: x + 0 * tf.reduce_sum(tf.scatter_nd(whole(x)[..., None], x, [10])),
    ],
    ids=["gather of integers", "scatter"],
)
def test_an_index_that_no_nan_can_mark_is_left_to_tensorflow(look_up):
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"= \[?10]? (is not in|does not)"):
        fit(large(Does(look_up), embeds=False), id=10)


@pytest.mark.parametrize(("axis", "batch_dims"), [(0, 0), (1, 0), (-1, 0), (1, 1), (2, 1), (2, -1)])
def test_only_the_rows_of_a_wrong_index_are_nan(axis, batch_dims):
    params, given = random(2, 3, 4, 5), np.array([[0, 1], [7, 1]], np.int32)

    def gather(values, places):
        return tf.raw_ops.GatherV2(params=values, indices=places, axis=axis, batch_dims=batch_dims)

    def stock(values, places, *_):
        return gather(values, places)

    checked = tf.function(
        lambda: indices.checked_gather(stock, params, given, axis, batch_dims), jit_compile=True
    )
    zeros, ones = (gather(params, np.where(given == 7, index, given)).numpy() for index in (0, 1))
    np.testing.assert_equal(checked().numpy(), np.where(zeros == ones, zeros, np.nan))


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
