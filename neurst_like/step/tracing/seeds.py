"""Tells the seeds that follow the step's key from those that a model has fixed.

`keras.random.normal(shape, seed=42)` is no randomness: it is the same matrix in every call, also in
the saved model, as random features need it to be. So it must keep TensorFlow's own values, and our
samplers stand in only where a seed is shown to be the step's.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import tensorflow as tf

from neurst_like.data.order import scramble
from neurst_like.private import patches
from neurst_like.step.tracing import randomness

# What Keras does to a generator's state on its way to a sampler.
_ON_THE_WAY = ("Mul", "FloorMod", "Cast", "Identity")
_KERAS_MODULUS = tf.int32.max - 1


class StepSeeds:
    """The seeds, and the samplers' keys, that one scope has made of the step's key."""

    def __init__(self) -> None:
        self._noted: dict[Hashable, tf.Tensor] = {}

    def note(self, seed: tf.Tensor) -> tf.Tensor:
        self._noted[_identity(seed)] = seed
        return seed

    def key_and_counter(self, seed: Any, **_: Any) -> tuple[tf.Tensor, tf.Tensor]:
        key, counter = randomness.key_and_counter(seed)
        return self.note(key), counter

    def handlers(
        self, seed_for: Callable[[int | None], tf.Tensor]
    ) -> Iterator[tuple[patches.Patch, patches.Handler]]:
        """What stands in for TensorFlow's samplers. `seed_for` takes an op's own seed, if any."""
        for name, ours in randomness.seeded_samplers(seed_for).items():
            yield patches.STATEFUL_SAMPLERS[name], patches.instead(ours)
        for name, ours in randomness.keyed_samplers().items():
            yield patches.STATELESS_SAMPLERS[name], functools.partial(self._draw, ours)
        yield patches.GET_KEY_AND_COUNTER, functools.partial(self._draw, self.key_and_counter)
        yield patches.GET_SEED, patches.instead(randomness.seed_pair)

    def _draw(self, ours: Callable[..., Any], stock: Callable[..., Any], *a: Any, **k: Any) -> Any:
        """Calls our sampler if its seed or its key is the step's, and otherwise TensorFlow's."""
        return (ours if any(map(self._is_noted, [*a, *k.values()])) else stock)(*a, **k)

    def _is_noted(self, value: Any) -> bool:
        if not (isinstance(value, tf.Tensor) and value.dtype.is_integer and value.shape.rank == 1):
            return False
        if _identity(value) in self._noted:
            return True
        if not tf.is_symbolic_tensor(value):
            return False
        if value.op.type in _ON_THE_WAY:
            return self._is_noted(value.op.inputs[0])
        return any(inner is value and self._is_noted(o) for o, inner in value.graph.captures)


def salted(key: tf.Tensor, *numbers: int) -> tf.Tensor:
    """A seed of its own for each of `numbers`, from the step's key."""
    bits = int(scramble(*numbers)[0])
    return tf.bitwise.bitwise_xor(key, tf.constant([bits >> 34, bits & 0x3FFFFFFF], tf.int64))


def _identity(seed: tf.Tensor) -> Hashable:
    """An eager tensor doesn't know what it was made from, so it goes by its values."""
    if tf.is_symbolic_tensor(seed):
        return id(seed)
    return tuple(value % _KERAS_MODULUS for value in seed.numpy().tolist())
