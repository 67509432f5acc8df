"""Draws follow the example, have the right distribution, and are independent of each other."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like.data.order import step_keys
from neurst_like.step.graphs import xla
from neurst_like.step.tracing.scope import KeyedScope
from support.batch_models import (
    IMAGES,
    SERIES,
    Attends,
    Case,
    Does,
    Notices,
    dense,
    flat,
    pooled,
    with_fixed_seeds,
)
from support.in_memory import InMemory
from support.problems import assert_close

SHAPE = (200, 10, 50)
GENERATOR = tf.random.Generator.from_seed(1)


def drawn(function, step=0):
    with KeyedScope([], tf.constant(step_keys(0, np.array([step]))[0])):
        return keras.tree.map_structure(np.asarray, function())


def normal(x):
    return (1 + tf.math.erf(x / np.sqrt(2)).numpy()) / 2


def assert_counts(counts, shares):
    """Pearson's statistic, within about five of its standard deviations."""
    expected, freedom = np.multiply(shares, counts.sum()), counts.size - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * np.sqrt(2 * freedom) + 3


@pytest.mark.parametrize(
    ("draw", "share_below"),
    [
        (lambda: keras.random.uniform(SHAPE, 2, 5), lambda x: (x - 2) / 3),
        (lambda: tf.random.uniform([100_000], dtype="float64"), lambda x: x),
        (lambda: tf.random.uniform([100_000, 1]), lambda x: x),
        (lambda: keras.random.normal(SHAPE, 1, 2), lambda x: normal((x - 1) / 2)),
        (lambda: GENERATOR.normal(SHAPE), normal),
        (lambda: tf.random.truncated_normal(SHAPE), lambda x: (normal(x) - 0.02275) / 0.9545),
        (lambda: tf.random.gamma([20_000], 2.0), lambda x: 1 - (1 + x) * np.exp(-x)),
    ],
)
def test_floats_have_their_distribution(draw, share_below):
    """By Kolmogorov's test, at the level of 0.001."""
    values = np.sort(drawn(draw).ravel()).astype(float)
    gaps = share_below(values) - (np.arange(values.size) + 0.5) / values.size
    assert np.abs(gaps).max() < 1.95 / np.sqrt(values.size)


@pytest.mark.parametrize(
    ("draw", "shares"),
    [
        (lambda: keras.random.randint(SHAPE, 0, 7), [1 / 7] * 7),
        (lambda: tf.random.categorical(tf.math.log([[0.2, 0.7, 0.1]] * 500), 40), [0.2, 0.7, 0.1]),
        (lambda: GENERATOR.binomial([20_000], 2.0, 0.25), [9 / 16, 6 / 16, 1 / 16]),
        (lambda: layers.Dropout(0.25)(tf.ones(SHAPE), training=True) > 0, [0.25, 0.75]),
    ],
)
def test_integers_have_their_distribution(draw, shares):
    assert_counts(np.bincount(drawn(draw).ravel()), shares)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_short_float_stays_below_one(dtype):
    values = drawn(lambda: tf.cast(tf.random.uniform(SHAPE, dtype=dtype), "float32"))
    assert (values.min(), values.max() < 1, values.mean()) == (
        0,
        True,
        pytest.approx(0.5, abs=0.01),
    )


def test_examples_positions_layers_and_steps_are_independent():
    def two_layers():
        return [layers.GaussianNoise(1.0)(tf.zeros(SHAPE), training=True) for _ in range(2)]

    (first, second), (later, _) = drawn(two_layers), drawn(two_layers, step=1)
    neighbours = [np.roll(first, 1, axis) for axis in range(3)]
    corners = neighbours[0] * neighbours[2] * np.roll(first, (1, 1), (0, 2))
    for other in (second, later, *neighbours, corners):
        ranks = (x.ravel().argsort().argsort() for x in (first, other))
        assert_counts(np.histogram2d(*ranks, 16)[0], 1 / 256)
    # No two examples, and no two features, are more alike than chance makes any of so many pairs.
    for rows in (first.reshape(200, -1), first.reshape(-1, 50).T):
        assert np.abs(np.triu(np.corrcoef(rows), 1)).max() < 5 / np.sqrt(rows.shape[1])


def test_a_draw_of_unknown_rank_has_a_number_for_each_entry():
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def draw(shape):
        with KeyedScope([], tf.zeros([2], tf.int64)):
            return tf.random.uniform(shape)

    assert np.unique(draw([3, 4])).size == 12


def test_a_draw_follows_neither_the_padding_nor_the_compiler():
    short, long = (drawn(lambda n=n: tf.random.uniform([4, 2, n, n])) for n in (3, 5))
    np.testing.assert_array_equal(short, long[:, :, :3, :3])

    @tf.function(jit_compile=True)
    def compiled(key):
        with KeyedScope([], key):
            return tf.random.uniform([4, 2, 3, 3])

    np.testing.assert_array_equal(short, compiled(step_keys(0, np.array([0]))[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: functools.partial(
            layers.GaussianNoise(1.0, seed), tf.zeros([9]), training=True
        ),
        lambda seed: lambda: tf.random.normal([9], seed=seed),
        lambda seed: functools.partial(tf.random.Generator.from_seed(seed).normal, [9]),
    ],
)
def test_two_draws_with_one_seed_are_alike(make):
    draws = [make(seed) for seed in (7, 8, 7)]
    first, other, twin = drawn(lambda: [draw() for draw in draws])
    np.testing.assert_array_equal(first, twin)
    assert not np.array_equal(first, other)
    assert not np.array_equal(first, drawn(draws[0], step=1))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.uniform([9], 2, 500, tf.int32),
        lambda: tf.random.shuffle(tf.range(9)),
        lambda: tf.random.gamma([9], [1.0, 2.0]),
        lambda: tf.random.poisson([9], [30.0, 40.0]),
        lambda: GENERATOR.uniform_full_int([9]),
    ],
)
def test_tensorflows_own_draws_follow_the_key(draw):
    first, second = drawn(lambda: (draw(), draw()))
    assert (first.shape, first.dtype) == (draw().shape, draw().numpy().dtype)
    np.testing.assert_array_equal(first, drawn(draw))
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, drawn(draw, step=1))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: keras.random.normal([9], seed=42),
        lambda: keras.random.randint([9], 0, 99, seed=42),
        lambda: keras.random.categorical(tf.zeros([3, 50]), 3, seed=42),
        lambda: keras.random.shuffle(tf.range(9), seed=42),
        lambda: tf.random.stateless_truncated_normal([9], [1, 2], alg="philox"),
    ],
)
def test_a_fixed_seed_gives_tensorflows_own_values(draw):
    np.testing.assert_array_equal(drawn(draw), draw())


def test_a_generators_draws_are_ours_in_branches_and_loops_too():
    generator = keras.random.SeedGenerator(1)

    @tf.function(autograph=False)
    def draws(key):
        def draw(*_):
            return [keras.random.normal([2], seed=generator) + tf.random.normal([2])]

        with KeyedScope([], key):
            start = tf.cond(key[0] > 0, draw, draw)
            return tf.while_loop(lambda _: True, draw, start, maximum_iterations=2)

    kinds = xla.op_types(draws.get_concrete_function(tf.TensorSpec([2], tf.int64)))
    assert not [kind for kind in kinds if "Random" in kind]


def test_xla_is_not_chosen_for_a_fixed_seed_whose_values_it_would_change():
    case = Case(lambda: [layers.Dense(20_000), *dense(Does(with_fixed_seeds))])
    assert_close(case.by_us(jit_compile="auto")[0], case.by_keras()[0])


def samplers(x):
    labels = tf.cast(tf.random.categorical(x, 1), x.dtype)
    return x + labels * GENERATOR.normal(tf.shape(x)) * keras.random.uniform(())


def augmentation():
    flips = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomZoom(0.2)]
    return flat(*flips, layers.RandomBrightness(0.1, (-9, 9)), layers.SpatialDropout2D(0.3))


RANDOM = {
    "dropouts": Case(
        lambda: dense(layers.Dropout(0.3), layers.AlphaDropout(0.2), layers.GaussianDropout(0.2))
    ),
    "samplers": Case(lambda: dense(Does(samplers))),
    "attention": Case(lambda: pooled(Attends(0.3)), SERIES, varying=True),
    "recurrent": Case(
        lambda: pooled(layers.LSTM(2, return_sequences=True, dropout=0.3, recurrent_dropout=0.3)),
        SERIES,
    ),
    "augmentation": Case(augmentation, IMAGES),
    "mix up": Case(lambda: flat(layers.MixUp()), IMAGES, gathers=True),
}


@pytest.mark.parametrize("name", RANDOM)
def test_replicas_and_micro_batches_draw_what_one_does(name):
    case, notices = RANDOM[name], Notices()
    found = case.by_us(InMemory(2), notices, micro_batch_size=2)
    assert_close(found[0], case.by_us()[0])
    assert any("is gathered" in each for each in notices.said) == case.gathers, notices.said
