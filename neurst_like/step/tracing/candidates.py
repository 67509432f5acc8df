"""The candidate samplers behind `tf.nn.sampled_softmax_loss` and `nce_loss`, with a seed.

TensorFlow has no stateless form of them. Each function here takes the op's own arguments, and
returns what the op does: the sampled classes, and how often each true and each sampled class is
expected among them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError

OfTensor = Callable[[tf.Tensor], tf.Tensor]


class Candidates(NamedTuple):
    sampled_candidates: tf.Tensor
    true_expected_count: tf.Tensor
    sampled_expected_count: tf.Tensor


class Distribution(NamedTuple):
    """Over the classes from 0 up to a limit.

    Attributes:
        class_at: Takes numbers from 0 up to 1, and gives the class that each falls into.
        probability: Takes classes.
        possible: How many classes can be drawn.
    """

    class_at: OfTensor
    probability: OfTensor
    possible: int


def uniform(range_max: int, **_: Any) -> Distribution:
    return Distribution(
        lambda even: tf.cast(even * range_max, tf.int64),
        lambda classes: tf.ones_like(classes, tf.float64) / range_max,
        range_max,
    )


def log_uniform(range_max: int, **_: Any) -> Distribution:
    span = math.log1p(range_max)
    return Distribution(
        lambda even: tf.minimum(tf.cast(tf.math.expm1(even * span), tf.int64), range_max - 1),
        lambda classes: tf.math.log1p(1 / (tf.cast(classes, tf.float64) + 1)) / span,
        range_max,
    )


def fixed_unigram(range_max: int, **options: Any) -> Distribution:
    """The op itself reads the file and distorts the counts, and tells each class's probability."""
    names = ("vocab_file", "distortion", "num_reserved_ids", "num_shards", "shard", "unigrams")
    with tf.init_scope():
        one_draw = tf.raw_ops.FixedUnigramCandidateSampler(
            true_classes=np.arange(range_max)[:, np.newaxis],
            num_true=1,
            num_sampled=1,
            unique=False,
            range_max=range_max,
            seed=1,
            **{name: options[name] for name in names if name in options},
        )
    shares = one_draw.true_expected_count.numpy()[:, 0].astype(np.float64)
    bounds = np.cumsum(shares)
    return Distribution(
        lambda even: tf.searchsorted(bounds, even * bounds[-1], "right", tf.int64),
        lambda classes: tf.gather(shares, classes),
        int(np.count_nonzero(shares)),
    )


def sample(
    distribution: Distribution, true_classes: Any, count: int, unique: bool, seed: tf.Tensor
) -> Candidates:
    """With `unique`, it draws until it has `count` different classes."""
    if unique and count > distribution.possible:
        raise ConfigError(
            f"A candidate sampler is asked for {count} different classes, and has only "
            f"{distribution.possible}. Lower num_sampled."
        )

    def draws(number: Any) -> tf.Tensor:
        """In the step, a longer draw begins with the shorter one."""
        return distribution.class_at(tf.random.stateless_uniform([number], seed, dtype=tf.float64))

    def are_too_few(number: tf.Tensor) -> tf.Tensor:
        return tf.size(tf.unique(draws(number)).y) < count

    if unique:
        (enough,) = tf.while_loop(are_too_few, lambda number: [2 * number], [2 * count])
        different, places = tf.unique(draws(enough))
        sampled = tf.ensure_shape(different[:count], [count])
        tries = tf.cast(tf.argmax(tf.equal(places, count - 1)) + 1, tf.float64)
    else:
        sampled, tries = draws(count), tf.constant(count, tf.float64)

    def expected(classes: tf.Tensor) -> tf.Tensor:
        """As in the op: the mean count if no draw was rejected, or else the chance of any."""
        share = distribution.probability(classes)
        chance = -tf.math.expm1(tries * tf.math.log1p(-share))
        return tf.cast(tf.where(tf.equal(tries, count), share * count, chance), tf.float32)

    return Candidates(
        sampled, expected(tf.convert_to_tensor(true_classes, tf.int64)), expected(sampled)
    )
