"""A meeting's pass over the micro-batches of one replica, run from Python."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from neurst_like.api.backend import Alone
from neurst_like.step.core import meetings
from neurst_like.step.core.accumulation import Contribution
from neurst_like.step.core.layout import Layout
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.parameters import Reader
from neurst_like.step.core.phase import Carried, Values
from neurst_like.step.core.reducer import Exchange, Reducer
from neurst_like.step.graphs import xla
from neurst_like.step.reducers.base import FloatSum, OrderedSum
from neurst_like.step.reducers.gathered import Gathered, Kept


class LocalPass:
    """Evaluation runs its passes so, and a step tries them so before XLA is chosen.

    Args:
        in_order: Whether sums must not follow the replica count in their last bits.

    Attributes:
        function: Gives a micro-batch's parts for each reducer. XLA's version may replace it.
    """

    def __init__(self, reader: Reader, in_order: bool) -> None:
        self.reader = reader
        self.contribution = Contribution(reader, functools.partial(_reducers, in_order))
        self.function: xla.Function = self.contribution.call
        self._results: xla.Function | None = None

    def __call__(
        self,
        local: int,
        carried: Carried,
        micro_batches: Sequence[tuple[list[tf.Tensor], tf.Tensor]],
    ) -> Carried:
        """`carried`, with what the pass finds. Each micro-batch is its arrays and its start."""
        carried, reducers = self.reader.prepared(local, carried), self.contribution.reducers
        inputs = self.reader.inputs(local, carried)
        sums: list[Any] = [None] * len(reducers)
        for each in micro_batches:
            parts = self.function(self.reader.outside_step(local, inputs, *each), *each)
            sums = [r.add(old, new) for r, old, new in zip(reducers, sums, parts, strict=True)]
        if self._results is None:
            specs = [
                tuple(_spec(t, r.takes_rows) for t in each)
                for r, each in zip(reducers, sums, strict=True)
            ]
            self._results = xla.trace(self._of_sums, [specs])
        return carried | self._results(sums)

    def _of_sums(self, sums: list) -> Carried:
        return meetings.results(self.contribution.reducers, [sums], Exchange(Alone()))[0]


def _spec(tensor: tf.Tensor, grows: bool) -> tf.TensorSpec:
    return tf.TensorSpec([None, *tensor.shape[1:]] if grows else tensor.shape, tensor.dtype)


def _reducers(in_order: bool, values: Values) -> list[Reducer]:
    flat = tuple(segment for segment in values if segment.is_flat)
    kept = [segment for segment in values if segment.merge is Merge.KEPT]
    others = [segment for segment in values if segment not in {*flat, *kept}]
    summed = OrderedSum if in_order else FloatSum
    return [
        *([summed(Layout(flat, tf.float64))] if flat else []),
        *(Gathered(segment, in_order) for segment in others),
        *([Kept(kept)] if kept else []),
    ]
