"""Traces a model's own step once, and works out which phase can compute each of its values.

A value's *level* is the number of phases that must have ended before it can be computed. A mark
whose value follows the micro-batch is *cut*: the phase of its level sums it, and all that comes
after it sees the whole batch's value. What follows only cut marks and variables, such as clipping
or a teacher's moving average, is the same on every replica, and is computed once, in an update.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step.core.phase import KEY_SPEC
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.traced import Traced
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.own_step.capture import Capture, Mark, Write, stray
from neurst_like.step.own_step.parts import ModelParts

_PASSES_SHAPE_ON = ("Identity", "Cast", "EnsureShape", "StopGradient")
_ASSIGNS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter")


class Follows(enum.Flag):
    """What a tensor depends on, beside the variables and the marks that are cut."""

    EXAMPLES = enum.auto()
    SIZE = enum.auto()  # How many examples there are.
    KEY = enum.auto()
    METRICS = enum.auto()  # What the metrics held before this step.


class Origin(NamedTuple):
    level: int = 0
    follows: Follows = Follows(0)


class Dataflow:
    """The graph of `method` on one micro-batch like `spec`'s.

    Attributes:
        starts: By its tensor's name, each variable that the graph takes, metrics aside.
        cuts: Each mark that is cut, with the phase that sums it.
        writes: Each point at which variables change, with the phase after which it comes.
        sizes: The ops that read the micro-batch's shape. In an update they give the whole batch's.
        metrics_before, metrics_after: Each metric variable's tensor.
    """

    def __init__(
        self, parts: ModelParts, method: str, metrics: Sequence[keras.Variable], spec: BatchSpec
    ) -> None:
        variables = parts.variables
        self.method = method

        def run(values: list[Any], arrays: list[tf.Tensor], key: tf.Tensor) -> None:
            self.arrays, self.key, self.metrics_before = arrays, key, values[len(variables) :]
            self.starts = {t.name: variable for t, variable in zip(values, variables, strict=False)}
            mapping = list(zip([*variables, *metrics], values, strict=True))
            # A tf.function of the model's own would hide its assignments in a graph of its own.
            with Capture(parts, mapping, key, tf.shape(arrays[0])[0]) as capture:
                with xla.running_eagerly(True):
                    self.logs = parts.call(method, spec.nest(arrays))
                capture.finish()
                self.metrics_after: list[tf.Tensor] = [
                    capture.get_current_value(v) for v in metrics
                ]
            self.capture = capture

        values = list(map(parts.parameters.spec, [*variables, *metrics]))
        self._traced = Traced(xla.trace(run, (values, spec.leaves, KEY_SPEC)))
        self._graph = self._traced.graph
        self._leaves = {tensor.name for tensor in self._graph.inputs}
        self.sizes: list[tf.Tensor] = []
        self.cuts: dict[Mark, int] = {}
        self.writes: dict[Write, int] = {}
        self._origins: dict[str, Origin] = {}
        self._refuse_foreign_variables()
        self._follow()

    @property
    def effects(self) -> list[tf.Operation]:
        """The prints and the assertions, which nothing needs but which must run."""
        return [op for op in self._graph.control_outputs if op.type != "ReadVariableOp"]

    def origin(self, *values: Any) -> Origin:
        """That of tensors, sparse gradients and ops together."""
        found = [
            self._origins.get(tensor.name, Origin())
            for value in values
            for tensor in (value.inputs if isinstance(value, tf.Operation) else tensors_of(value))
        ]
        follows = Follows(0)
        for each in found:
            follows |= each.follows
        return Origin(max((each.level for each in found), default=0), follows)

    def phase_for(self, value: Any) -> int:
        """The first phase that can compute it, or better one whose gradient does that anyway."""
        level = self.origin(value).level
        heavy = [p for mark, p in self.cuts.items() if mark.kind == "gradient" and p >= level]
        return min(heavy, default=level)

    def leaves(self, targets: Iterable[Any], also: Iterable[str] = ()) -> list[tf.Tensor]:
        """The inputs and the fed marks, or the tensors named in `also`, that `targets` need."""
        return self._traced.leaves(targets, self._leaves | set(also))

    def compute(self, targets: Sequence[Any], given: Mapping[str, Any]) -> list[tf.Tensor]:
        """In a graph: the tensors among `targets`, from the values of their leaves."""
        return self._traced.compute(targets, given)

    def _follow(self) -> None:
        """Gives every tensor its origin, in the order in which the graph was built."""
        origins = self._origins
        origins |= {t.name: Origin(0, Follows.EXAMPLES) for t in self.arrays}
        origins |= {t.name: Origin(0, Follows.METRICS) for t in self.metrics_before}
        origins[self.key.name] = Origin(0, Follows.KEY)
        marks = {mark.merged.op: mark for mark in self.capture.marks}
        self._applied = {mark for write in self.capture.writes for mark in write.gradients}
        results = {t.op for write in self.capture.writes for _, t in write.results}
        last_of = {
            (write.gradients or write.state)[-1].merged.op: write
            for write in self.capture.writes
            if write.gradients or write.state
        }
        for op in self._graph.get_operations():
            if op in marks:
                self._place_mark(marks[op])
            elif op.type == "Shape" and self._is_batch(op.inputs[0]):
                self.sizes.append(op.outputs[0])
                origins[op.outputs[0].name] = Origin(0, Follows.SIZE)
            elif op.inputs and op not in results:
                origins |= dict.fromkeys((t.name for t in op.outputs), self.origin(op))
            if op in last_of:
                self._place_write(last_of[op])

    def _place_mark(self, mark: Mark) -> None:
        origin = self.origin(mark.local)
        if Follows.METRICS in origin.follows:
            what = f"the {mark.kind} of {getattr(mark.variable, 'path', 'a loss')}"
            raise ConfigError(
                f"In {self.method}, {what} depends on the result of a metric, which replicas "
                "combine only when it is reported. Keep that number in a weight instead."
            )
        # Noise that is added to a whole batch's gradient, or to a weight, is drawn once a step.
        is_written = mark.kind == "state" or mark in self._applied
        # In a graph for one size of micro-batch, that size is a constant like any other.
        may_hide_size = mark.kind == "state" and self.arrays[0].shape[0] is not None
        by_part = Follows.EXAMPLES in origin.follows or (origin.follows and not is_written)
        if by_part or may_hide_size:
            self.cuts[mark] = self.phase_for(mark.local) if mark.kind == "state" else origin.level
            self._leaves |= {tensor.name for tensor in tensors_of(mark.merged)}
            origin = Origin(self.cuts[mark] + 1)
        self._origins |= {tensor.name: origin for tensor in tensors_of(mark.merged)}

    def _place_write(self, write: Write) -> None:
        ready = self.origin(*(mark.merged for mark in [*write.state, *write.gradients])).level - 1
        self.writes[write] = phase = max(0, ready, *self.writes.values())
        for tensor in [*(mark.merged for mark in write.state), *(t for _, t in write.results)]:
            self._leaves.add(tensor.name)
            self._origins[tensor.name] = Origin(phase + 1)

    def _is_batch(self, tensor: tf.Tensor) -> bool:
        """Whether it has the shape of one of the batch's arrays, of which only the size varies."""
        while tensor.op.type in _PASSES_SHAPE_ON:
            tensor = tensor.op.inputs[0]
        return any(tensor is array for array in self.arrays) and tensor.shape[1:].is_fully_defined()

    def _refuse_foreign_variables(self) -> None:
        if any(name.startswith(_ASSIGNS) for name in xla.op_types(self._traced.function)):
            found = [op for op in self._graph.get_operations() if op.type.startswith(_ASSIGNS)]
            raise stray(None, users_line(found[0].traceback) if found else "")


def tensors_of(value: Any) -> list[tf.Tensor]:
    return [value.values, value.indices] if isinstance(value, tf.IndexedSlices) else [value]
