"""Draws random numbers that follow a seed and each number's coordinates, and nothing else.

A number is a hash of those. So a micro-batch that knows its examples' places draws its rows of the
whole batch's draw, whatever the padding, the device and the compiler. TensorFlow's own samplers
count through a whole tensor, and differ with XLA and without.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like.data.order import scramble
from neurst_like.step.graphs.recompute import DRAW_KEY_SCOPE
from neurst_like.step.tracing import candidates

Samplers = dict[str, Callable[..., Any]]

_MANTISSA_BITS = {tf.bfloat16: 7, tf.float16: 10, tf.float32: 23, tf.float64: 52}
_BELOW_TWO_DEVIATIONS = (1 + math.erf(-math.sqrt(2))) / 2


def keyed_samplers() -> Samplers:
    """In place of the ops behind `keras.random`, `tf.random.stateless_*` and `Generator`."""

    def sampler(draw: Callable[[Any, tf.Tensor, tf.DType], tf.Tensor]) -> Callable[..., tf.Tensor]:
        return lambda shape, key, counter, dtype=tf.float32, **_: draw(
            shape, _one_word(key, counter), tf.as_dtype(dtype)
        )

    def integers(shape: Any, key: Any, counter: Any, minval: Any, maxval: Any, **_: Any) -> Any:
        low = tf.convert_to_tensor(minval)
        span = tf.cast(tf.convert_to_tensor(maxval, low.dtype) - low, tf.uint64)
        return low + tf.cast(_long_bits(shape, _one_word(key, counter)) % span, low.dtype)

    return {
        "stateless_random_uniform_v2": sampler(_uniform),
        "stateless_random_normal_v2": sampler(functools.partial(_normal, 0.0)),
        "stateless_truncated_normal_v2": sampler(functools.partial(_normal, _BELOW_TWO_DEVIATIONS)),
        "stateless_random_uniform_int_v2": integers,
        "stateless_random_uniform_full_int_v2": sampler(
            lambda shape, key, dtype: tf.cast(_long_bits(shape, key), dtype)
        ),
        "stateless_multinomial": _categorical,
    }


def seeded_samplers(seed: Callable[[int | None], tf.Tensor]) -> Samplers:
    """For each op behind `tf.random.*` and `tf.image.random_*`, a stateless one in its place.

    `seed` takes the seed that the op was given, if any.
    """
    random = tf.random

    def of(options: dict[str, Any]) -> tf.Tensor:
        return seed(options.get("seed2") or None)

    def candidate_sampler(distribution: Callable[..., Any]) -> Callable[..., Any]:
        def sample(
            true_classes: Any, num_true: int, num_sampled: int, unique: bool, *limit: int, **k: Any
        ) -> candidates.Candidates:
            classes = distribution(*limit, **k)
            return candidates.sample(classes, true_classes, num_sampled, unique, of(k))

        return sample

    def bounding_box(image_size: Any, boxes: Any, min_object_covered: Any, **k: Any) -> Any:
        return tf.raw_ops.StatelessSampleDistortedBoundingBox(
            image_size=image_size,
            bounding_boxes=boxes,
            min_object_covered=min_object_covered,
            seed=of(k),
            **{name: value for name, value in k.items() if name not in ("seed", "seed2", "T")},
        )

    return {
        "random_standard_normal": lambda shape, dtype, **k: random.stateless_normal(
            shape, of(k), dtype=dtype
        ),
        "truncated_normal": lambda shape, dtype, **k: random.stateless_truncated_normal(
            shape, of(k), dtype=dtype
        ),
        "random_uniform": lambda shape, dtype, **k: random.stateless_uniform(
            shape, of(k), dtype=dtype
        ),
        "random_uniform_int": lambda shape, low, high, **k: random.stateless_uniform(
            shape, of(k), low, high, low.dtype
        ),
        "multinomial": lambda logits, count, output_dtype, **k: _categorical(
            logits, count, of(k), output_dtype
        ),
        "random_shuffle": lambda value, **k: tf.gather(
            value, tf.argsort(random.stateless_uniform(tf.shape(value)[:1], of(k), dtype="float64"))
        ),
        "random_gamma": lambda shape, alpha, **k: random.stateless_gamma(
            _with_shape_of(shape, alpha), of(k), alpha, dtype=alpha.dtype
        ),
        "random_poisson_v2": lambda shape, rate, dtype, **k: random.stateless_poisson(
            _with_shape_of(shape, tf.convert_to_tensor(rate)), of(k), rate, dtype
        ),
        "sample_distorted_bounding_box_v2": bounding_box,
        "uniform_candidate_sampler": candidate_sampler(candidates.uniform),
        "log_uniform_candidate_sampler": candidate_sampler(candidates.log_uniform),
        "fixed_unigram_candidate_sampler": candidate_sampler(candidates.fixed_unigram),
    }


def seed_pair(op_seed: int | None) -> tuple[int, int]:
    """The `seed` and `seed2` of a stateful op. They hold the op's own seed, and no global one."""
    return 0, 0 if op_seed is None else op_seed % 2**31 + 1


def key_and_counter(seed: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """What a sampler takes, from a seed of two integers."""
    with tf.name_scope(DRAW_KEY_SCOPE):
        high, low = tf.unstack(tf.cast(tf.cast(seed, tf.int64), tf.uint64), 2)
        return (high * _odd(0) + low)[tf.newaxis], tf.zeros([2], tf.uint64)


def _one_word(key: Any, counter: Any) -> tf.Tensor:
    with tf.name_scope(DRAW_KEY_SCOPE):
        words = tf.concat([key, counter], 0)
        return _mixed(
            tf.reduce_sum(words * np.array(list(map(_odd, range(1, 1 + words.shape[0])))))
        )


def _uniform(shape: Any, key: tf.Tensor, dtype: tf.DType, offset: float = 0.0) -> tf.Tensor:
    """From 0 up to 1, in as many even steps as `dtype` can hold, and moved by `offset` of one."""
    bits = _long_bits(shape, key) if dtype == tf.float64 else _short_bits(shape, key)
    kept = _MANTISSA_BITS[dtype]
    top = tf.bitwise.right_shift(bits, bits.dtype.size * 8 - kept)
    # Through the signed type, which processors convert to floats faster.
    steps = tf.cast(top, tf.int64 if dtype == tf.float64 else tf.int32)
    steps = tf.cast(steps, dtype)
    return (steps + offset if offset else steps) * 2.0**-kept


def _normal(tail: float, shape: Any, key: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Without the share `tail` at each end."""
    even = _uniform(shape, key, dtype if dtype == tf.float64 else tf.float32, 0.5)
    return tf.cast(tf.math.ndtri(tail + even * (1 - 2 * tail) if tail else even), dtype)


def _categorical(
    logits: Any, num_samples: Any, seed: Any, output_dtype: Any, **_: Any
) -> tf.Tensor:
    """Where an even draw falls among each row's cumulative probabilities."""
    bounds = tf.cumsum(tf.nn.softmax(tf.cast(logits, tf.float64)), 1)
    shape = tf.stack([tf.shape(logits)[0], num_samples])
    even = _uniform(shape, _one_word(*key_and_counter(seed)), tf.float64) * bounds[:, -1:]
    found = tf.raw_ops.UpperBound(sorted_inputs=bounds, values=even)
    return tf.cast(found, output_dtype or tf.int64)


def _long_bits(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """64 bits for each entry."""
    return _mixed(sum(_coordinates(shape), key))


def _short_bits(shape: Any, key: tf.Tensor) -> tf.Tensor:
    """32 bits for each entry, of which the high ones are good.

    Rows and columns are hashed apart, so only a few ops on 32 bits have the full size.
    """
    *leading, last = _coordinates(shape) or [tf.zeros([], tf.uint64)]
    rows, columns = _mixed(sum(leading, key)), _mixed(last + key * _odd(0))
    low, high, columns = (
        tf.cast(each, tf.uint32) for each in (rows, tf.bitwise.right_shift(rows, 32), columns)
    )
    bits = tf.bitwise.bitwise_xor(low, columns) * np.uint32(0x85EBCA6B)
    return _folded(bits, 16) * tf.bitwise.bitwise_or(high, 1)


def _coordinates(shape: Any) -> list[tf.Tensor]:
    """For each axis, its indices times a number of its own, shaped to broadcast."""
    shape = tf.convert_to_tensor(shape, dtype_hint=tf.int32)
    if shape.shape[0] is None:  # The rank is not known, so the entries are counted through.
        places = tf.range(tf.reduce_prod(tf.cast(shape, tf.int64)))
        return [tf.reshape(tf.cast(places, tf.uint64) * _odd(4), shape)]
    lengths = tf.unstack(tf.cast(shape, tf.int32)) if shape.shape[0] else []
    static = tf.get_static_value(shape, partial=True)
    terms = []
    for axis, length in enumerate(lengths):
        known = None if static is None else static[axis]
        indices = tf.cast(tf.range(length if known is None else int(known)), tf.uint64)
        after = [tf.newaxis] * (len(lengths) - 1 - axis)
        terms.append((indices * _odd(4 + axis))[(slice(None), *after)])
    return terms


def _mixed(bits: tf.Tensor) -> tf.Tensor:
    """SplitMix64's finaliser, as in `scramble`."""
    bits = _folded(bits, 30) * np.uint64(0xBF58476D1CE4E5B9)
    return _folded(_folded(bits, 27) * np.uint64(0x94D049BB133111EB), 31)


def _folded(bits: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift))


def _odd(number: int) -> np.uint64:
    return scramble(number)[0] | np.uint64(1)


def _with_shape_of(shape: Any, parameter: tf.Tensor) -> tf.Tensor:
    """The stateful ops add their parameter's axes to `shape`, and the stateless ones don't."""
    return tf.concat([tf.cast(shape, tf.int32), tf.shape(parameter)], 0)
