"""The state of a model's metrics, and how it goes on from one batch to the next.

State that only adds, or keeps an extreme or the last value, is computed for each batch from its
start, and merged afterwards. Any other is carried from batch to batch, as in Keras.
"""

from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like.data.feed import host_tensor
from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Across
from neurst_like.step.graphs.traced import Traced

_RULES = {"AddV2": Across.SUM, "BiasAdd": Across.SUM, "Sub": Across.SUM}
_RULES |= {"Maximum": Across.MAX, "Minimum": Across.MIN}
_IDENTITIES = ("Identity", "StopGradient", "EnsureShape")


class MetricState:
    """The variables of metrics, with their values after a reset and their rules across batches.

    Attributes:
        segments: Each variable's place in the running totals.
    """

    def __init__(
        self,
        variables: Sequence[keras.Variable],
        starts: Sequence[np.ndarray],
        across: Sequence[Across],
    ) -> None:
        self.variables, self.starts, self.across = variables, starts, across
        self.segments = [
            Segment("metric", f"the metric state {v.path}", tuple(v.shape), index)
            for index, v in enumerate(variables)
        ]
        # A sum that starts above zero must count its start once, not once a batch.
        self._offsets = [
            np.asarray(start if rule is Across.SUM else 0, np.float64)
            for start, rule in zip(starts, across, strict=True)
        ]

    def before(self, totals: Mapping[Segment, tf.Tensor]) -> list[tf.Tensor]:
        """The values with which a batch begins, given the running totals."""
        return [
            tf.cast(totals[segment] if rule is Across.CARRIED else start, variable.dtype)
            for variable, segment, start, rule in zip(
                self.variables, self.segments, self.starts, self.across, strict=True
            )
        ]

    def reported(self, after: Sequence[tf.Tensor]) -> dict[Segment, tf.Tensor]:
        """What a batch that left the variables at `after` gives to the totals."""
        return {
            segment: tf.cast(value, tf.float64) - offset if offset.any() else value
            for segment, value, offset in zip(self.segments, after, self._offsets, strict=True)
        }

    def paired(
        self, totals: Mapping[Segment, np.ndarray]
    ) -> list[tuple[keras.Variable, tf.Tensor]]:
        """Each variable, with its value after the batches of `totals`."""
        return [
            (variable, host_tensor(totals[segment] + offset, tf.as_dtype(variable.dtype)))
            for variable, segment, offset in zip(
                self.variables, self.segments, self._offsets, strict=True
            )
        ]


def rules_across(
    graph: Traced,
    before: Sequence[tf.Tensor],
    after: Sequence[tf.Tensor],
    others: Iterable[tf.Tensor],
) -> list[Across]:
    """Reads each variable's rule off the graph. Any that `others` depend on has to be carried."""
    names = {tensor.name for tensor in before}
    followers = {tensor.op for tensor in before}
    for op in graph.graph.get_operations():
        if any(tensor.op in followers for tensor in op.inputs):
            followers.add(op)
    rules = [_rule(first, last, followers) for first, last in zip(before, after, strict=True)]
    readers = [last for last, rule in zip(after, rules, strict=True) if rule is Across.CARRIED]
    readers += [tensor for tensor in others if tensor.op in followers]
    read = {tensor.name for tensor in graph.leaves(readers, names)}
    return [
        Across.CARRIED if t.name in read else rule for t, rule in zip(before, rules, strict=True)
    ]


def never_reset(metrics: Sequence[keras.Metric]) -> list[keras.Variable]:
    """The variables that a metric's own `reset_state` leaves alone. Call it after a reset."""
    found = []
    for metric in metrics:
        if type(metric).reset_state is keras.Metric.reset_state:
            continue
        starts = [variable.numpy() for variable in metric.variables]
        others = [np.asarray(start == 0, start.dtype) for start in map(np.asarray, starts)]
        for variable, other in zip(metric.variables, others, strict=True):
            variable.assign(other)
        metric.reset_state()
        for variable, start, other in zip(metric.variables, starts, others, strict=True):
            found += [variable] * bool(other.size and np.array_equal(variable.numpy(), other))
            variable.assign(start)
    return found


def require_reset(
    state: MetricState, before: Sequence[tf.Tensor], after: Sequence[tf.Tensor], left: set[int]
) -> None:
    """Refuses state that would pile up over epochs. `left` has the ids from `never_reset`."""
    for variable, rule, old, new in zip(state.variables, state.across, before, after, strict=True):
        if id(variable) in left and new is not old and rule is not Across.LAST:
            raise ConfigError(
                f"A metric's reset_state leaves {variable.path} as it is, but every epoch and "
                "evaluation starts a metric anew here. Reset it, and keep what must last longer in "
                "a callback."
            )


def _rule(before: tf.Tensor, after: tf.Tensor, followers: set[tf.Operation]) -> Across:
    if after.op not in followers:
        return Across.LAST
    found = set()
    while after is not before:
        op = after.op
        state = [index for index, tensor in enumerate(op.inputs) if tensor.op in followers]
        if (
            op.type not in (*_RULES, *_IDENTITIES)
            or len(state) > 1
            or (op.type == "Sub" and state[0])
        ):
            return Across.CARRIED
        found.update([_RULES[op.type]] if op.type in _RULES else [])
        after = op.inputs[state[0]]
    return Across.CARRIED if len(found) > 1 else next(iter(found), Across.SUM)
