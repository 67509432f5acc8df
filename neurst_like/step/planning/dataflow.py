"""A micro-batch's graph of a step, with the phase in which each of its values can be computed.

A gradient that follows the micro-batch is *cut*: the phase of its level sums it, and all that comes
after it sees the whole batch's. What follows only sums and variables, such as clipping or a
teacher's moving average, is the same on every replica, and is computed once, in an update.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like.data.feed import START_SPEC, BatchSpec
from neurst_like.step.core.layout import LOSS, WEIGHT, Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import KEY_SPEC, TOTAL_SPEC, report_spec
from neurst_like.step.core.totals import TotalsFormat
from neurst_like.step.graphs import gathers, xla
from neurst_like.step.graphs.partition import lengths
from neurst_like.step.graphs.partition.micro_batch import Meeting, MicroBatch
from neurst_like.step.graphs.partition.origins import Follows, Origin, Origins
from neurst_like.step.graphs.partition.partitioner import Partitioner
from neurst_like.step.graphs.partition.values import Fold, Rows, Value, dims_of
from neurst_like.step.graphs.traced import Traced
from neurst_like.step.planning.capture import Mark, Write, tensors_of
from neurst_like.step.planning.metrics import MetricState
from neurst_like.step.planning.whole_batch import WholeBatch

_LOCAL = Origin(Follows.MICRO_BATCH)


class Cut(NamedTuple):
    """A gradient that a phase sums. In `mark`, a micro-batch gives `value`, and `marked` is fed.

    Attributes:
        loss: The micro-batch's part of the loss that was differentiated, if that is known.
    """

    mark: Mark
    phase: int
    loss: tf.Tensor | None


class Dataflow:
    """Partitions `whole` for micro-batches like `spec`'s. Tensors go by their names.

    Args:
        logs: The segment of each of the step's `other_logs`.
        is_whole: Whether a batch has only one micro-batch.
        trains: False for an evaluation, which applies no optimizer.
        recomputes: Whether each pass computes its activations again.
        splits: If False, the batch is gathered, and every replica computes all of the step.

    Attributes:
        arrays, start: The inputs that differ between micro-batches.
        starts: The variable for each input that is one's value.
        meetings: By the name of each one's result.
        writes: Each point at which variables change, with the phase after which it comes.
        score: In training on an objective, a micro-batch's parts of the loss and of its weight.
        reported: The value of each segment of the totals, but for those of `score`. In an
            evaluation, also the new value of each weight that is assigned.
        effects: The prints and assertions.
        lookups: The rows that are read from tables.
    """

    def __init__(
        self,
        whole: WholeBatch,
        parameters: Parameters,
        spec: BatchSpec,
        metrics: MetricState,
        totals: TotalsFormat,
        logs: Sequence[Segment],
        is_whole: bool,
        trains: bool,
        recomputes: bool,
        splits: bool = True,
    ) -> None:
        self._whole, self._parameters, self._trains = whole, parameters, trains
        self.is_whole, self._splits = is_whole, splits and not is_whole
        self._recomputes = recomputes

        def build(
            values: list[tf.Tensor], arrays: list[tf.Tensor], start: tf.Tensor, *shared: tf.Tensor
        ) -> None:
            key, total, report = shared
            self.arrays, self.start, self.origins = arrays, start, Origins()
            self.starts = {t.name: v for t, v in zip(values, whole.variables, strict=True)}
            tables = [t for t in values if parameters.is_table(self.starts[t.name])]
            for tensor in [*arrays, start, *tables]:
                self.origins.set(tensor, _LOCAL)
            self.origins.set(total, Origin(Follows.BATCH))
            self._batch = self._micro_batch(total)
            before = {s: totals.layout.value(report, s) for s in metrics.segments}
            self._partition(values, key, metrics.before(before), tables)
            self._report(metrics, logs)

        own = [tf.TensorSpec.from_tensor(t) for t in whole.arrays] if is_whole else spec.leaves
        own = [tf.TensorSpec(each.shape, each.dtype) for each in own]
        shared = KEY_SPEC, TOTAL_SPEC, report_spec(totals)
        values = list(map(parameters.spec, whole.variables))
        self.traced = Traced(xla.trace(build, (values, own, START_SPEC, *shared)))
        self.meetings: dict[str, Meeting] = {
            each.merged.name: each for each in self._batch.meetings
        }
        inputs = (op for op in self.traced.graph.get_operations() if op.type == "Placeholder")
        self.inputs = {op.outputs[0].name for op in inputs}

    def leaves(self, targets: Iterable[Any], also: Iterable[str] = ()) -> list[tf.Tensor]:
        """The inputs and fed values, or the tensors named in `also`, that `targets` need."""
        return self.traced.leaves(targets, self.inputs.union(also))

    def _micro_batch(self, total: tf.Tensor) -> MicroBatch:
        (size,) = dims_of(self.arrays[0])[:1]  # type: ignore[index]
        rows = self._whole.rows or lengths.unknown(lambda: total, positive=True)
        return MicroBatch(size, self.start, rows, self.is_whole, self.origins)

    def _partition(
        self,
        variables: Sequence[tf.Tensor],
        key: tf.Tensor,
        metrics: Sequence[tf.Tensor],
        tables: list[tf.Tensor],
    ) -> None:
        whole, batch, capture = self._whole, self._batch, self._whole.capture
        given = [*zip(whole.starts, variables, strict=True), (whole.key, key)]
        given += zip(whole.metrics_before, metrics, strict=True)
        graph = tf.compat.v1.get_default_graph()
        given += [(inner, graph.capture(outer)) for outer, inner in whole.traced.graph.captures]
        self._values = {old.name: batch.of_whole(new) for old, new in given}
        for old, new in zip(whole.arrays, self.arrays, strict=True):
            rows = Value(new.dtype, dims_of(new, [batch.total, *new.shape[1:]]), Rows(0), new)
            self._values[old.name] = batch.of_whole(new) if self.is_whole else rows
        self.cuts: list[Cut] = []
        self.writes: dict[Write, int] = {}
        self._marks: dict[Mark, Mark] = {}
        self._losses: dict[str, tf.Tensor] = {}
        self._tables = tables
        steps = [(mark, functools.partial(self._gradient, mark)) for mark in capture.gradient_marks]
        steps += [(m, functools.partial(self._state, m)) for w in capture.writes for m in w.state]
        hooks = {tensors_of(mark.marked)[0].op: step for mark, step in steps}
        hooks |= {t.op: _nothing for mark, _ in steps for t in tensors_of(mark.marked)[1:]}
        hooks |= {t.op: _nothing for write in capture.writes for _, t in write.results}
        self._last_marks = {[*write.state, *write.gradients][-1]: write for write in capture.writes}
        targets = [t for mark, _ in steps for part in _parts(mark.value) for t in part]
        targets += [mark.loss for mark in capture.gradient_marks if mark.loss is not None]
        targets += [*(capture.score or ()), *whole.other_logs.values(), *whole.metrics_after]
        partitioner = Partitioner(batch, self._splits, self._recomputes)
        partitioner.run(whole.traced.graph, self._values, targets, hooks)
        self.effects = partitioner.effects
        self.lookups = [each.rows for each in gathers.gathers_from(self._tables)]

    def _report(self, metrics: MetricState, logs: Sequence[Segment]) -> None:
        whole, batch = self._whole, self._batch
        # A whole batch is scored in one call, so nothing has to leave its pass.
        final = batch.whole if self.is_whole and not self._trains else batch.settled
        after = [final(self._values[tensor.name]) for tensor in whole.metrics_after]
        self.reported = metrics.reported(after)
        for segment, tensor in zip(logs, whole.other_logs.values(), strict=True):
            self.reported[segment] = final(self._values[tensor.name])
        for segment, tensor in () if self._trains else whole.capture.last_assignments():
            self.reported[segment] = final(self._values[tensor.name])
        self.score: dict[Segment, tf.Tensor] = {}
        for segment, tensor in zip((LOSS, WEIGHT), whole.capture.score or (), strict=False):
            if self._trains:
                self.score[segment] = batch.part(self._values[tensor.name])
            else:
                self.reported[segment] = final(self._values[tensor.name])

    def _gradient(self, mark: Mark) -> None:
        batch, is_table = self._batch, self._parameters.is_table(mark.variable)
        parts = [[self._values[tensor.name] for tensor in part] for part in _parts(mark.value)]
        values = [value for part in parts for value in part]
        is_summed = mark.merge is Merge.WEIGHTED or (len(values) > 1 and not is_table)
        is_summed = is_summed or any(_is_partial(value) for value in values)
        if not (is_summed or self.origins.of(*map(batch.whole, values)).is_local):
            found = [list(map(batch.whole, part)) for part in parts]
            self._note(mark, _joined(mark, found), _joined(mark, found))
            return
        own = _joined(mark, [self._contribution(*part) for part in parts])
        origin = self.origins.of(*tensors_of(own))
        fed = [self._fed(tensor, origin.level, origin.depth) for tensor in tensors_of(mark.marked)]
        new = self._note(mark, own, _joined(mark, [fed]))
        loss = None if mark.loss is None else self._loss_of(mark.loss.name)
        self.cuts.append(Cut(new, origin.level, loss))

    def _loss_of(self, name: str) -> tf.Tensor:
        if name not in self._losses:
            self._losses[name] = self._batch.part(self._values[name])
        return self._losses[name]

    def _contribution(self, values: Value, ids: Value | None = None) -> list[tf.Tensor]:
        """A micro-batch's part of a dense gradient, or of a sparse one's rows with their ids."""
        batch = self._batch
        if ids is None:
            return [batch.part(values)]
        rows = next((v.split for v in (values, ids) if isinstance(v.split, Rows)), None)
        if rows is None or rows.axis:
            return [batch.part(values), batch.whole(ids)]
        length = (values if values.split == rows else ids).shape[0]
        return [batch.rows(values, rows, length), batch.rows(ids, rows, length)]

    def _state(self, mark: Mark) -> None:
        value = self._values[mark.value.name]
        if self._trains:
            self._note(mark, self._batch.settled(value), _placeholder(mark.marked))
        else:
            self._values[mark.marked.name] = value

    def _note(self, mark: Mark, value: Any, marked: Any) -> Mark:
        self._marks[mark] = new = dataclasses.replace(mark, value=value, marked=marked, loss=None)
        for old, tensor in zip(tensors_of(mark.marked), tensors_of(marked), strict=True):
            self._values[old.name] = self._batch.of_whole(tensor)
        if mark in self._last_marks:
            self._write(self._last_marks[mark])
        return new

    def _write(self, write: Write) -> None:
        state, gradients = (
            [self._marks[m] for m in each] for each in (write.state, write.gradients)
        )
        needed = [*(m.value for m in state), *(t for m in gradients for t in tensors_of(m.marked))]
        origin = self.origins.of(*needed)
        phase = max([origin.ready, *self.writes.values()])
        for mark in state:
            self.origins.set(mark.marked, Origin(Follows(0), origin.depth, phase + 1, phase))
        results = []
        for variable, tensor in write.results:
            new = self._fed(tensor, phase, origin.depth)
            if self._parameters.is_table(variable):
                self.origins.set(new, self.origins.of(new)._replace(follows=Follows.MICRO_BATCH))
                self._tables.append(new)
            self._values[tensor.name] = self._batch.of_whole(new)
            results.append((variable, new))
        self.writes[Write(state, write.optimizer, gradients, results)] = phase

    def _fed(self, like: tf.Tensor, phase: int, depth: int) -> tf.Tensor:
        """A placeholder for what `phase` will give."""
        tensor = _placeholder(like)
        self.origins.set(tensor, Origin(Follows(0), depth + 1, phase + 1, phase))
        return tensor


def held_after(write: Write, held: Mapping[str, keras.Variable]) -> dict[str, keras.Variable]:
    """By name, the tensors that the real variables hold after `write`."""
    latest = {id(variable): (name, variable) for name, variable in held.items()}
    changed = [*((mark.variable, mark.marked) for mark in write.state), *write.results]
    latest |= {id(variable): (tensor.name, variable) for variable, tensor in changed}
    return dict(latest.values())


def _parts(gradient: Any) -> list[list[tf.Tensor]]:
    """A dense gradient, or the rows and ids of each lookup that a sparse one was joined from."""
    if not isinstance(gradient, tf.IndexedSlices):
        return [[gradient]]
    values, ids = gradient.values.op, gradient.indices.op
    if values.type == ids.type == "ConcatV2" and len(values.inputs) == len(ids.inputs):
        pairs = list(zip(values.inputs, ids.inputs, strict=True))[:-1]
        return [part for pair in pairs for part in _parts(tf.IndexedSlices(*pair))]
    return [tensors_of(gradient)]


def _joined(mark: Mark, parts: Sequence[Sequence[tf.Tensor]]) -> Any:
    """Undoes `_parts`."""
    if len(parts[0]) == 1:
        return parts[0][0]
    values, ids = (
        each[0] if len(each) == 1 else tf.concat(each, 0) for each in zip(*parts, strict=True)
    )
    return tf.IndexedSlices(values, ids, tf.constant(tuple(mark.variable.shape), tf.int64))


def _is_partial(value: Value) -> bool:
    return value.split is Fold.SUM or isinstance(value.split, Rows)


def _placeholder(like: tf.Tensor) -> tf.Tensor:
    return tf.compat.v1.placeholder(like.dtype, like.shape, "fed")


def _nothing() -> None:
    pass
