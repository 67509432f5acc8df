"""Ops that draw from a state of their own follow the step's key, or are refused."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError
from neurst_like.step.tracing.scope import KeyedScope
from support.batch_models import IMAGES, Case, Does, Notices, clips_backward, dense, doing, flat
from support.in_memory import InMemory
from support.problems import assert_close, random

ROWS = tf.TensorSpec([None, 4])
TRUE = np.arange(8)[:, np.newaxis]
SAMPLERS = {
    "uniform": (tf.random.uniform_candidate_sampler, {}),
    "log uniform": (tf.random.log_uniform_candidate_sampler, {}),
    "unigram": (
        tf.random.fixed_unigram_candidate_sampler,
        {"unigrams": [9, 1, 4, 2, 30, 5, 3], "distortion": 0.75, "num_reserved_ids": 1},
    ),
}


class Encoder(tf.Module):
    """Its dropout is in an inner function, and its backward pass has a custom gradient."""

    def __init__(self, rate):
        self.kernel = tf.Variable(random(4, 4))
        self.drop = tf.function(lambda x: tf.where(tf.random.uniform(tf.shape(x)) < rate, 0.0, x))

    @tf.function(input_signature=[ROWS])
    def __call__(self, x):
        return {"vectors": self.drop(clips_backward(tf.tanh(x @ self.kernel)))}


class Loaded(layers.Layer):
    def __init__(self, folder):
        super().__init__()
        self.saved = [tf.saved_model.load(folder)]
        self.kernel = keras.Variable(self.saved[0].kernel)

    def call(self, x):
        return self.saved[0](x)["vectors"]


def saved_case(folder, rate):
    tf.saved_model.save(Encoder(rate), str(folder))
    return Case(lambda: dense(Loaded(str(folder))))


def assert_follows_no_cut(case):
    notices = Notices()
    found, expected = case.by_us(InMemory(2), notices, micro_batch_size=2), case.by_us()
    assert_close(found[0], expected[0])
    assert found[2] == pytest.approx(expected[2], rel=1e-5)
    return notices.said


def test_a_saved_models_dropout_follows_the_example(tmp_path):
    assert assert_follows_no_cut(saved_case(tmp_path, 0.5)) == []


def test_the_copy_of_a_saved_model_has_its_gradients(tmp_path):
    case = saved_case(tmp_path, 0.0)
    assert_close(case.by_us()[0], case.by_keras()[0])


def test_each_op_and_each_call_of_a_traced_function_draws_anew():
    function = tf.function(lambda: [tf.random.uniform([4000]), tf.random.uniform([4000])])
    traced = function.get_concrete_function()

    def drawn(key):
        with KeyedScope([], tf.constant([key, 0], tf.int64)):
            return np.array([*traced(), tf.random.uniform([4000]), *traced()])

    np.testing.assert_array_equal(drawn(1), drawn(1))
    both = np.concatenate([drawn(1), drawn(2)])
    assert np.abs(np.triu(np.corrcoef(both), 1)).max() < 5 / np.sqrt(4000)


@pytest.mark.parametrize("unique", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_candidates_come_as_often_as_tensorflows(name, unique):
    sampler, options = SAMPLERS[name]

    def draw():
        sampled, true_counts, counts = sampler(TRUE, 1, 3, unique, 8, seed=1, **options)
        return tf.math.bincount(sampled, minlength=8), true_counts[:, 0], counts

    @tf.function
    def ours(key):
        with KeyedScope([], key):
            return draw()

    theirs, keys = tf.function(draw), tf.constant([[n, 0] for n in range(1000)], tf.int64)
    found, expected = [ours(key) for key in keys], [theirs() for _ in keys]
    assert np.max([counts for counts, *_ in found]) == (1 if unique else 3)
    for mine, stock in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        spread = np.std(stock, 0) * np.sqrt(2 / len(keys))
        assert (np.abs(np.mean(mine, 0) - np.mean(stock, 0)) <= 6 * spread + 1e-5).all()


def sampled_softmax(y, vectors):
    labels = tf.cast(y[:, :1] > 0, tf.int64)
    return tf.nn.sampled_softmax_loss(random(20, 2), tf.zeros([20]), labels, vectors, 5, 20)


def cropped(images):
    box = tf.image.sample_distorted_bounding_box([6, 6, 2], [[[0, 0, 1, 1]]], area_range=[0.2, 1])
    return images * tf.reduce_sum(box[2])


@pytest.mark.parametrize(
    "case",
    [Case(dense, loss=sampled_softmax), Case(lambda: flat(Does(cropped)), IMAGES)],
    ids=["sampled softmax", "bounding box"],
)
def test_replicas_and_micro_batches_sample_what_one_does(case):
    assert_follows_no_cut(case)


def test_more_different_candidates_than_classes_are_refused():
    with pytest.raises(ConfigError, match="has only 8"), KeyedScope([], tf.zeros([2], tf.int64)):
        tf.random.uniform_candidate_sampler(TRUE, 1, 9, True, 8)


def traced_with_a_branch():
    def noisy(x):
        return tf.cond(tf.size(x) > 0, lambda: x + tf.random.normal([]), lambda: x)

    return tf.function(noisy).get_concrete_function(ROWS)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: lambda x: x + tf.raw_ops.RandomUniform(shape=[1], dtype=x.dtype),
            r"RandomUniform at .*test_stateful_draws\.py",
        ),
        (traced_with_a_branch, "RandomStandardNormal"),
    ],
    ids=["raw op", "branch"],
)
def test_a_draw_that_no_seed_reaches_is_refused(make, cause):
    with pytest.raises(ConfigError, match=f"{cause}.*no seed of ours"):
        doing(make()).by_us()


def test_the_gradient_of_a_gamma_draw_is_no_draw():
    case = doing(lambda x: keras.random.gamma(tf.shape(x), tf.exp(x)))
    assert np.isfinite(case.by_us()[1]["loss"])
