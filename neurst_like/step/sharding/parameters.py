"""The `Parameters` of `shard_optimizer` (ZeRO-1): whole weights, and a share of their state."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.step.core import clipping
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.parameters import Compute, Parameters
from neurst_like.step.core.phase import Carried, Finish
from neurst_like.step.core.reducer import Reducer
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.exact import ExactSum
from neurst_like.step.sharding.optimizer import Sharding, sharding_of
from neurst_like.step.sharding.scatter import ExactScatteredSum, Scattered, ScatteredSum


class ShardedParameters(Parameters):
    """Reduce-scatters the gradients, updates each replica's share, and all-gathers the weights."""

    options: StepOptions

    def build(self, optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> None:
        build = functools.partial(super().build, optimizer, weights)
        if sharding_of(optimizer):
            build()
        else:
            weights = private.optimized_variables(optimizer) if optimizer.built else weights
            Sharding(optimizer, weights, self.backend, build, self.options.bucket_bytes)

    def reducers(self, gradients: list[Segment], dtype: tf.DType, use_xla: bool) -> list[Reducer]:
        chosen = {} if self.options.exact else self._chosen(gradients)
        others = super().reducers([s for s in gradients if s not in chosen], dtype, use_xla)
        if not chosen:
            return others
        most_bytes = self.options.bucket_bytes
        return [ScatteredSum(chosen, dtype, most_bytes, self.backend.size, use_xla), *others]

    def exact_reducer(self, bucket: Reducer) -> Reducer:
        """A norm must be added up in the same order as without sharding, so from all of it."""
        chosen = self._chosen(bucket.segments)
        if len(chosen) < len(bucket.segments) or any(how.needs_norm for how in chosen.values()):
            return bucket
        assert isinstance(bucket, ExactSum)
        return ExactScatteredSum(bucket, chosen, self.backend.size)

    def apply(self, finish: Finish, compute: Compute, use_xla: bool) -> list[Carried]:
        if (sharding := sharding_of(finish.optimizer)) is None:
            return super().apply(finish, compute, use_xla)
        sharding.prepare()
        carried = super().apply(finish, compute, use_xla)
        sharding.gather()  # Outside the update's function, since XLA can't compile a collective.
        return carried

    def _optimize(self, local: int, finish: Finish, *arguments: Any) -> Carried:
        sharding = sharding_of(finish.optimizer)
        assert sharding
        with sharding.on_replica(local):
            return super()._optimize(local, finish, *arguments)

    def _chosen(self, segments: Sequence[Segment]) -> dict[Segment, Scattered]:
        return {segment: how for segment in segments if (how := self._scattered(segment))}

    def _scattered(self, gradient: Segment) -> Scattered | None:
        """None for a gradient that every replica needs whole, and which is all-reduced as usual.

        A norm that follows clipping by value can't be measured on the raw sum.
        """
        options, weight = self.options, gradient.variable
        if options.compression or gradient.applied_by is None:
            return None
        optimizer = gradient.applied_by.optimizer
        if not ((sharding := sharding_of(optimizer)) and sharding.is_split(weight)):
            return None
        updater = private.optimizer_for(optimizer, weight)
        needs_norm = clipping.needs_norm(options, updater)
        if (needs_norm and options.clip_value) or updater.gradient_accumulation_steps:
            return None
        return Scattered(len(sharding.owners[id(weight)][0]), needs_norm)
