"""Clips gradients by value and then by norm, whether they are whole or partial, scaled or not.

An optimizer's own clipping is left to it, but for the norms that include a partial gradient, which
it can't measure.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.step.core.phase import Gradient, PartialGradient


class Limits(Protocol):
    @property
    def clip_norm(self) -> float | None: ...
    @property
    def clip_value(self) -> float | None: ...


class Clipped(NamedTuple):
    """A gradient that is clipped by value. `factor`, if any, will clip it by norm.

    Attributes:
        updater: The optimizer that updates `weight`, inside any that wrap it.
    """

    weight: keras.Variable
    updater: keras.Optimizer
    gradient: Gradient
    factor: tf.Tensor | None = None

    @property
    def is_partial(self) -> bool:
        return isinstance(self.gradient, PartialGradient)

    def values(self, scale: tf.Tensor | None) -> tf.Tensor:
        """The gradient's values, divided by any loss `scale`, and clipped by norm."""
        values = tf.cast(
            self.gradient.values if self.is_partial else self.gradient, self.weight.dtype
        )
        if scale is not None and not self.weight.overwrite_with_gradient:
            values /= tf.cast(scale, values.dtype)
        return values if self.factor is None else values * tf.cast(self.factor, values.dtype)


def needs_norm(limits: Limits, updater: keras.Optimizer) -> bool:
    """Whether a partial gradient for `updater` must come with the whole one's `squares`."""
    return bool(limits.clip_norm or updater.clipnorm or updater.global_clipnorm)


def by_value(values: tf.Tensor, limits: Limits, scale: tf.Tensor | None) -> tf.Tensor:
    if not (bound := limits.clip_value):
        return values
    bound = bound if scale is None else bound * tf.cast(scale, values.dtype)
    return tf.clip_by_value(values, -bound, bound)


def squares_of(values: tf.Tensor) -> tf.Tensor:
    """In float64: the squares of the gradients that most need clipping overflow float32."""
    return tf.square(tf.cast(values, tf.float64))


def clip(
    gradients: Sequence[tuple[keras.Variable, Gradient]],
    optimizer: keras.Optimizer,
    limits: Limits,
    scale: tf.Tensor | None,
) -> list[Clipped]:
    """Clips `gradients`, which are `scale` times too large, as if they were not."""
    found = []
    for weight, gradient in gradients:
        if not isinstance(gradient, PartialGradient):
            gradient = by_value(gradient, limits, scale)
        elif gradient.ids is None:  # A table's rows were clipped before they were measured.
            gradient = gradient._replace(values=by_value(gradient.values, limits, scale))
        found.append(Clipped(weight, private.optimizer_for(optimizer, weight), gradient))

    @functools.cache
    def squares(index: int) -> tf.Tensor:
        each = found[index]
        return (
            each.gradient.squares if each.is_partial else tf.reduce_sum(squares_of(each.gradient))
        )

    factors: list[tf.Tensor | None] = [None] * len(found)
    for indices, most in _norm_limits(found, limits):
        norm, limit = tf.sqrt(sum(map(squares, indices))), tf.constant(most, tf.float64)
        norm = norm if scale is None else norm / tf.cast(scale, tf.float64)
        factor = limit / tf.maximum(norm, limit)
        # To clip by one norm and then by another is to take the smaller of the two factors.
        for index in indices:
            factors[index] = (
                factor if factors[index] is None else tf.minimum(factors[index], factor)
            )
    return [each._replace(factor=factor) for each, factor in zip(found, factors, strict=True)]


def _norm_limits(
    gradients: Sequence[Clipped], limits: Limits
) -> list[tuple[tuple[int, ...], float]]:
    """Each group of gradients, by index, whose joint norm we limit, with that limit."""
    indices = sorted(range(len(gradients)), key=lambda index: gradients[index].is_partial)
    wanted = [(tuple(indices), limits.clip_norm)]
    for index in indices:
        if gradients[index].is_partial:
            updater = gradients[index].updater
            group = tuple(other for other in indices if gradients[other].updater is updater)
            wanted += [(group, updater.global_clipnorm), ((index,), updater.clipnorm)]
    least: dict[tuple[int, ...], float] = {}
    for group, most in wanted:
        if most:
            least[group] = min(most, least.get(group, most))
    return list(least.items())
