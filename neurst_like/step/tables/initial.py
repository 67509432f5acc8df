"""A table's initial values, a block of rows at a time, and equal to what Keras would make whole.

Keras's random initializers draw from Philox, which makes its n-th group of numbers from a key and
a counter of n. So any stretch of the whole draw can be made alone, by moving the counter on.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.errors import ConfigError
from neurst_like.private import patches

ReadBlock = Callable[[int, int], np.ndarray]
"""Gives an array's rows from a start, which is a multiple of 4, to an end."""

_TRUNCATED = "stateless_truncated_normal_v2"
_SAMPLERS = ("stateless_random_uniform_v2", "stateless_random_normal_v2", _TRUNCATED)
_COUNTS_A_TRUNCATED_VALUE = 64  # TensorFlow sets these aside, since it may have to draw again.

_CONSTANT = (keras.initializers.Zeros, keras.initializers.Ones, keras.initializers.Constant)
_RANDOM = (
    keras.initializers.RandomUniform,
    keras.initializers.RandomNormal,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
)


def blocks_of(initializer: Any, variable: keras.Variable, backend: Backend) -> ReadBlock:
    """Reading from the result is a collective: all ranks take rank 0's seed."""
    shape, dtype, call = tuple(variable.shape), variable.dtype, type(initializer).__call__
    if any(call is kind.__call__ for kind in _CONSTANT):
        value = getattr(initializer, "value", None)
        value = np.asarray(initializer((1,), dtype).numpy() if value is None else value)
        return lambda start, end: np.broadcast_to(value, shape)[start:end]
    # A seed generator would move on with each block, and so change the weights made after it.
    moves = isinstance(getattr(initializer, "seed", None), keras.random.SeedGenerator)
    if moves or not any(call is kind.__call__ for kind in _RANDOM):
        name = getattr(initializer, "__name__", type(initializer).__name__)
        raise ConfigError(
            f"With shard_embeddings, {variable.path} is made a few rows at a time, which its "
            f"initializer {name} can't do. Use a uniform, normal, Glorot, He or constant one, "
            "with no SeedGenerator."
        )
    seed: list[np.ndarray] = []

    def draw(
        name: str, rows: range, sampler: Any, _: Any, key: Any, counter: Any, **rest: Any
    ) -> tf.Tensor:
        if not seed:
            seed.extend(backend.peers.broadcast_object([key.numpy(), counter.numpy()]))
        values = rows.start * shape[1]
        counts = values // (2 if dtype == "float64" else 4)
        counts = values * _COUNTS_A_TRUNCATED_VALUE if name == _TRUNCATED else counts
        counter = seed[1] + np.array([counts, 0], np.uint64)
        return sampler([len(rows), shape[1]], key=seed[0], counter=counter, **rest)

    def drawing(name: str, rows: range, sampler: Any) -> Any:
        return functools.partial(draw, name, rows, sampler)

    def read(start: int, end: int) -> np.ndarray:
        with contextlib.ExitStack() as stack, tf.init_scope():
            for name in _SAMPLERS:
                in_part = functools.partial(drawing, name, range(start, end))
                stack.enter_context(patches.STATELESS_SAMPLERS[name].during(in_part))
            # With the whole shape, from which an initializer may take its scale.
            return initializer(shape, dtype=dtype).numpy()

    return read
