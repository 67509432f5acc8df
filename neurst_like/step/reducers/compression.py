"""Lossy ways to send less. Each is built on `Backend.sum`, so every engine has it."""

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.errors import require_positive
from neurst_like.step.core.layout import Layout, Segment
from neurst_like.step.core.reducer import Exchange, Partial, Total, all_finite
from neurst_like.step.hooks import StepHook, load, per_device
from neurst_like.step.reducers.base import FloatSum

_BLOCK = 256
_LANE = 1 << 16


class Compression(abc.ABC):
    """What `Trainer.compression` takes."""

    shares_gradients = True
    """False if each replica updates from its own gradient, so that their weights differ a while."""

    def __repr__(self) -> str:
        """Ranks compare this, and so does a resume, so it holds the settings and no address."""
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"

    def takes(self, gradient: Segment) -> bool:
        """Whether it is compressed. The rest travels with the loss, as it is."""
        return True

    @abc.abstractmethod
    def reducer(self, layout: Layout, backend: Backend) -> FloatSum:
        """Adds up one bucket of the gradients that it takes."""

    def hooks(self, trained: Sequence[keras.Variable], backend: Backend) -> list[StepHook]:
        return []


@dataclasses.dataclass(frozen=True)
class SixteenBits(Compression):
    """Sends each value in 16 bits, on a scale that its block of 256 shares."""

    def reducer(self, layout: Layout, backend: Backend) -> FloatSum:
        return _SixteenBitSum(layout)


@dataclasses.dataclass(frozen=True)
class PowerSGD(Compression):
    """Sends each matrix as two factors of `rank` columns, and what they miss in later steps.

    Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression for
    Distributed Optimization", 2019.
    """

    rank: int = 4

    def __post_init__(self) -> None:
        require_positive(True, **{"PowerSGD.rank": self.rank or 0})

    def takes(self, gradient: Segment) -> bool:
        return gradient.size > 0 and 2 * self.rank * sum(_as_matrix(gradient)) < gradient.size

    def reducer(self, layout: Layout, backend: Backend) -> FloatSum:
        return _LowRankSum(layout, self.rank, backend)


class _SixteenBitSum(FloatSum):
    """Two 16-bit integers ride in each int32, whose sum adds both.

    The scale comes from the sum of the replicas' largest magnitudes, which bounds the sum of
    their values. So nothing overflows, as a sum of float16 would, and nothing is clipped.
    """

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        size, dtype = self.layout.size, self.layout.dtype
        steps = _LANE // 2 - 1 - exchange.backend.size  # Leaves room for each one's rounding.

        def blocked(_: int, partial: Partial) -> tf.Tensor:
            return tf.reshape(tf.pad(partial[0], [[0, -size % _BLOCK]]), [-1, 2, _BLOCK // 2])

        def peaks(_: int, blocks: tf.Tensor) -> tf.Tensor:
            # A maximum may drop a NaN, which the second term keeps.
            return tf.reduce_max(tf.abs(blocks), [1, 2]) + 0 * tf.reduce_sum(blocks, [1, 2])

        def packed(_: int, blocks: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
            shares = tf.math.divide_no_nan(blocks, bound[:, tf.newaxis, tf.newaxis])
            high, low = tf.unstack(tf.cast(tf.math.rint(shares * steps), tf.int32), axis=1)
            return tf.reshape(high * _LANE + low, [-1])

        def unpacked(_: int, words: tf.Tensor, bound: tf.Tensor) -> tf.Tensor:
            words = tf.reshape(words, [-1, _BLOCK // 2])
            high = tf.bitwise.right_shift(words + _LANE // 2, 16)
            values = tf.cast(tf.concat([high, words - high * _LANE], 1), dtype)
            return tf.reshape(values * (bound / steps)[:, tf.newaxis], [-1])[:size]

        blocks = exchange.each(blocked, partials)
        bounds = exchange.sum(exchange.each(peaks, blocks))
        return exchange.each(unpacked, exchange.sum(exchange.each(packed, blocks, bounds)), bounds)


class _LowRankSum(FloatSum):
    """One step of power iteration, from the last step's right factor.

    All of it is linear in a replica's gradient plus its error, so only the errors' sum matters.
    That sum is what a checkpoint holds, and any number of replicas can go on from it.
    """

    def __init__(self, layout: Layout, rank: int, backend: Backend) -> None:
        super().__init__(layout)
        self._backend = backend
        shapes = [_as_matrix(segment) for segment in layout.segments]
        self._matrices, self._lefts, self._rights = (
            Layout(tuple(Segment("gradient", "", shape) for shape in each), layout.dtype)
            for each in (shapes, [(m, rank) for m, _ in shapes], [(n, rank) for _, n in shapes])
        )
        dtype = layout.dtype.as_numpy_dtype
        start = np.random.default_rng(0).normal(size=self._rights.size).astype(dtype)
        self._right = per_device(backend.devices, start)
        self._error = per_device(backend.devices, np.zeros(layout.size, dtype))
        self._name = f"power_sgd/{layout.segments[0].index}"

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        def left(local: int, matrices: list[tf.Tensor]) -> tf.Tensor:
            rights = self._rights.split(self._right[local].value())
            return self._lefts.join(list(map(tf.matmul, matrices, rights)))

        def orthonormal(_: int, flat: tf.Tensor) -> list[tf.Tensor]:
            return [tf.linalg.qr(factor).q for factor in self._lefts.split(flat)]

        def right(_: int, matrices: list[tf.Tensor], lefts: list[tf.Tensor]) -> tf.Tensor:
            pairs = zip(matrices, lefts, strict=True)
            return self._rights.join([tf.matmul(m, p, transpose_a=True) for m, p in pairs])

        owed = exchange.each(lambda local, partial: partial[0] + self._error[local], partials)
        matrices = exchange.each(lambda _, flat: self._matrices.split(flat), owed)
        lefts = exchange.each(orthonormal, exchange.sum(exchange.each(left, matrices)))
        own_rights = exchange.each(right, matrices, lefts)
        return list(zip(lefts, exchange.sum(own_rights), own_rights, owed, strict=True))

    def is_finite(self, total: Total) -> tf.Tensor:
        return all_finite(total[1])

    def decode(self, total: Total) -> tf.Tensor:
        return self._product(total[0], total[1])

    def commit(self, local: int, total: Total) -> None:
        lefts, right, own_right, owed = total
        self._right[local].assign(right)
        self._error[local].assign(owed - self._product(lefts, own_right))

    def state(self) -> dict[str, np.ndarray]:
        error = self._backend.sum_each([error.value() for error in self._error])[0]
        return {f"{self._name}/right": self._right[0].numpy(), f"{self._name}/error": error.numpy()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        load(self._right, state.get(f"{self._name}/right"))
        if (error := state.get(f"{self._name}/error")) is not None:
            load(self._error, error / self._backend.size)

    def _product(self, lefts: list[tf.Tensor], right: tf.Tensor) -> tf.Tensor:
        pairs = zip(lefts, self._rights.split(right), strict=True)
        return self._matrices.join([tf.matmul(p, q, transpose_b=True) for p, q in pairs])


def _as_matrix(segment: Segment) -> tuple[int, int]:
    return math.prod(segment.shape[:-1]), math.prod(segment.shape[-1:])
