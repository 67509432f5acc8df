"""Local SGD and DiLoCo: replicas train apart for some steps, and then agree on new weights."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.errors import ConfigError, require_positive
from neurst_like.step.core.layout import Layout, Segment, sum_dtype
from neurst_like.step.core.reducer import Exchange, Partial, Total, all_finite
from neurst_like.step.hooks import StepHook
from neurst_like.step.reducers.base import FloatSum
from neurst_like.step.reducers.compression import Compression
from neurst_like.step.reducers.outer import OuterOptimizer
from neurst_like.step.reducers.streaming import StreamedRounds


@dataclasses.dataclass(frozen=True)
class LocalSteps(Compression):
    """Sends weights every `steps` steps, and no gradients.

    Args:
        steps: How many steps the replicas take apart.
        optimizer: Takes the replicas' mean change, negated, as a gradient. None averages the
            weights. DiLoCo (Douillard et al., 2023) uses SGD(0.7, momentum=0.9, nesterov=True).
        parts: Sends the weights in this many parts, each while a step runs (Streaming DiLoCo).
            With None, training stops while all are sent.
    """

    shares_gradients = False
    steps: int = 16
    optimizer: keras.Optimizer | None = None
    parts: int | None = None

    def __repr__(self) -> str:
        """Without `parts` unless it is set, so that it matches the checkpoints that have none."""
        return f"LocalSteps(steps={self.steps}{f', parts={self.parts}' if self.parts else ''})"

    def __post_init__(self) -> None:
        sizes = {"LocalSteps.steps": self.steps or 0, "LocalSteps.parts": self.parts}
        require_positive(True, **sizes)
        if self.parts and self.parts > self.steps:
            raise ConfigError(
                f"LocalSteps.parts = {self.parts} is more than LocalSteps.steps = {self.steps}. "
                "A step carries one part at most."
            )
        if not isinstance(self.optimizer, keras.Optimizer | None):
            raise ConfigError(
                f"LocalSteps.optimizer = {self.optimizer!r} is not a Keras optimizer. "
                "In gin, write @outer/keras.optimizers.SGD(), with the brackets."
            )

    def reducer(self, layout: Layout, backend: Backend) -> FloatSum:
        return _KeptSum(layout)

    def hooks(self, trained: Sequence[keras.Variable], backend: Backend) -> list[StepHook]:
        outer = self.optimizer or keras.optimizers.SGD(1.0)
        if self.parts:
            return [StreamedRounds(self.steps, self.parts, outer, trained, backend)]
        return [_Rounds(self.steps, outer, trained, backend)]


class _KeptSum(FloatSum):
    """Each replica keeps its own mean. All still learn if any replica's is not finite."""

    is_merged = True

    def reduce(
        self, partials: Sequence[Partial], exchange: Exchange, flags: tf.Tensor | None = None
    ) -> Sequence[Total]:
        def mean(local: int, partial: Partial) -> tf.Tensor:
            return partial[0] * tf.math.reciprocal_no_nan(exchange.local_weight(local))

        means = exchange.each(mean, partials)
        checks = exchange.each(lambda _, flat: tf.reduce_sum(flat, keepdims=True), means)
        return list(zip(means, exchange.sum(checks), strict=True))

    def is_finite(self, total: Total) -> tf.Tensor:
        return all_finite(total[1])

    def decode(self, total: Total) -> tf.Tensor:
        return total[0]


class _Rounds(StepHook):
    def __init__(
        self,
        period: int,
        optimizer: keras.Optimizer,
        trained: Sequence[keras.Variable],
        backend: Backend,
    ) -> None:
        self._period = period
        self._backend = backend
        self._copies = [backend.copies(weight) for weight in trained]
        self._agreed = [keras.Variable(weight.numpy(), dtype=weight.dtype) for weight in trained]
        segments = tuple(Segment("state", w.path, tuple(w.shape)) for w in trained)
        self._layout = Layout(segments, sum_dtype(trained))
        self._apart = False
        self._outer = OuterOptimizer(optimizer, self._agreed, "outer")
        self._part = tf.function(self._note_weights, autograph=False)
        self._meet = tf.function(self._outer_step, autograph=False)

    def next_pause(self, step: int) -> int:
        return step - step % self._period + self._period

    def before(self, step: int) -> None:
        if not self._apart:
            self._part()

    def after(self, step: int) -> None:
        self._apart = True
        if step % self._period == 0:
            self.settle()

    def settle(self) -> None:
        if self._apart:
            self._apart = False
            self._meet()

    def state(self) -> dict[str, np.ndarray]:
        return self._outer.state()

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._outer.restore(state)

    def _note_weights(self) -> None:
        for agreed, copies in zip(self._agreed, self._copies, strict=True):
            agreed.assign(copies[0])

    def _outer_step(self) -> None:
        def change(local: int) -> tf.Tensor:
            pairs = zip(self._agreed, self._copies, strict=True)
            return self._layout.join([agreed.value - copies[local] for agreed, copies in pairs])

        exchange = Exchange(self._backend)
        mean = exchange.sum(exchange.each(change))[0] / self._backend.size
        self._outer.apply(self._layout.split(mean))
        for agreed, copies in zip(self._agreed, self._copies, strict=True):
            for copy in copies:
                copy.assign(agreed.value)
