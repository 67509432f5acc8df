"""Turns the dataflow of a model's own step into phases."""

import collections
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import (
    COUNT,
    LOSS,
    WEIGHT,
    AppliedBy,
    Segment,
    examples_in,
    sum_dtype,
)
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import Carried, Finish, PartialGradient, Phase, Update, Values
from neurst_like.step.merging.metrics import MetricState
from neurst_like.step.own_step.capture import Mark, Write
from neurst_like.step.own_step.dataflow import Dataflow, tensors_of
from neurst_like.step.own_step.parts import ModelParts

# The micro-batches' keys, summed in pieces small enough for a float, make one key for the step.
_STEP_KEY = Segment("divisor", "the step's random key", (8,), -2)
_SHIFTS = [0, 8, 16, 24]


class PhaseMaker:
    """Says what each phase sums, and what each of its finishes computes and carries on.

    Tensors go by their names in the dataflow's graph. A *leaf* is one that has to be fed.

    Args:
        rules: How each cut mark merges.
        logs: The logs that no metric accounts for, with their segments.
        writes_variables: False for an evaluation, which leaves the variables as they are.
    """

    def __init__(
        self,
        flow: Dataflow,
        parts: ModelParts,
        rules: Mapping[Mark, Merge],
        metrics: MetricState,
        logs: Mapping[Segment, tf.Tensor],
        writes_variables: bool,
    ) -> None:
        self._flow = flow
        self._parts = parts
        self._metrics = metrics
        self._writes_variables = writes_variables
        self._cuts = {m: n for m, n in flow.cuts.items() if writes_variables or m.kind != "state"}
        self._reported = {**dict(zip(metrics.segments, flow.metrics_after, strict=True)), **logs}
        self._losses = {
            mark.event: (phase, flow.capture.losses_seen[mark.event][0])
            for mark, phase in flow.cuts.items()
            if mark.kind == "gradient" and not parts.scales_loss
        }
        placed = [
            *((phase, t) for mark, phase in self._cuts.items() for t in tensors_of(mark.local)),
            *((phase, m.before) for m, phase in self._cuts.items() if m.before is not None),
            *self._losses.values(),
            *((flow.phase_for(x), x) for x in [*self._reported.values(), *flow.effects]),
        ]
        writes = flow.writes.values() if writes_variables else ()
        count = 1 + max([0, *(phase for phase, _ in placed), *writes])
        self._targets = [[x for phase, x in placed if phase == number] for number in range(count)]
        self._own = {t.name for t in [*flow.arrays, flow.key, *flow.metrics_before]}
        self._size_names = [tensor.name for tensor in flow.sizes]
        self._untouched = self._applied_untouched()
        applied_by = {cut: AppliedBy(w.optimizer, True) for w, cut in self._untouched.values()}
        self._segments = {m: self._segment(m, rules[m], applied_by.get(m)) for m in self._cuts}

    def phases(self) -> list[Phase]:
        flow, numbers = self._flow, range(len(self._targets))
        inputs = [
            [leaf for leaf in flow.leaves(targets) if leaf.name not in self._own]
            for targets in self._targets
        ]
        in_updates = [self._read_by(self._writes_of(number)) for number in numbers]
        self._needs_key = any(flow.key.name in names for names in in_updates)
        held, phases = dict(flow.starts), []  # The leaves that the real variables hold just now.
        for number in numbers:
            stored = {t.name: held[t.name] for t in inputs[number] if t.name in held}
            fed = {t.name: t for t in inputs[number] if t.name not in held}
            self._refuse_tables_among({*fed, *in_updates[number]})
            later = {leaf.name for each in inputs[number + 1 :] for leaf in each}
            finishes, held = self._finishes(number, held, later.union(*in_updates[number + 1 :]))
            has_gradient = any(mark.kind == "gradient" for mark in self._cuts_of(number))
            phases.append(
                Phase(
                    functools.partial(self._contribute, number, [*stored, *fed]),
                    list(stored.values()),
                    {name: tf.TensorSpec(t.shape, t.dtype) for name, t in fed.items()},
                    finishes,
                    sum_dtype(self._parts.model.weights) if has_gradient else tf.float64,
                    trains=bool(self._writes_of(number)),
                    has_gradient=has_gradient,
                )
            )
        return phases

    def _finishes(
        self, number: int, held: dict[str, keras.Variable], later: set[str]
    ) -> tuple[list[Finish], dict[str, keras.Variable]]:
        """One for each write, and what the variables hold after them. Later phases need `later`."""
        writes, finishes = self._writes_of(number) or [Write([], None, [], [])], []
        summed = {t.name for mark in self._cuts_of(number) for t in tensors_of(mark.merged)}
        summed -= {mark.merged.name for mark in self._cuts_of(number) if mark.kind == "state"}
        for index, write in enumerate(writes):
            before, held, rest = held, _held_after(write, held), writes[index + 1 :]
            # Each finish is given the phase's sums, so only the last has to carry any.
            needed = (later | self._read_by(rest)) - summed if rest else later
            compute = functools.partial(self._finish, number, write, before, needed - held.keys())
            finishes.append(Finish(compute, write.optimizer, scaled=True))
        return finishes, held

    def _contribute(
        self,
        number: int,
        names: Sequence[str],
        inputs: Sequence[tf.Tensor],
        arrays: Sequence[tf.Tensor],
        key: tf.Tensor,
    ) -> Values:
        flow, targets = self._flow, self._targets[number]
        given = dict(zip(names, inputs, strict=True)) | {flow.key.name: key}
        for mine, theirs in zip(flow.arrays, arrays, strict=True):
            given[mine.name] = tf.ensure_shape(theirs, mine.shape)
        starts = [value for _, value in self._metrics.mapping({})]
        given |= {
            tensor.name: value for tensor, value in zip(flow.metrics_before, starts, strict=True)
        }
        tensors = [target for target in targets if isinstance(target, tf.Tensor)]
        found = dict(zip((t.name for t in tensors), flow.compute(targets, given), strict=True))

        size = tf.cast(tf.shape(arrays[0])[0], tf.float32)
        losses = [tf.reduce_sum(found[t.name]) for p, t in self._losses.values() if p == number]
        values: Values = {LOSS: size * sum(losses), WEIGHT: size}
        for segment, tensor in self._reported.items():
            if flow.phase_for(tensor) == number:
                values[segment] = self._metrics.without_start(segment, found[tensor.name])
        if number == 0 and self._needs_key:
            values[_STEP_KEY] = tf.reshape(
                key[:, tf.newaxis] // [1 << s for s in _SHIFTS] % 256, [-1]
            )
        # Gradients last and in the model's order, since buckets are filled from the end.
        for mark in sorted(self._cuts_of(number), key=lambda mark: mark.kind == "gradient"):
            segment = self._segments[mark]
            value, *indices = (found[tensor.name] for tensor in tensors_of(mark.local))
            if indices:
                value = tf.IndexedSlices(value, indices[0], tf.constant(segment.shape))
            elif mark.before is not None and segment.merge.is_summed:
                value = tf.cast(value, tf.float64) - tf.cast(found[mark.before.name], tf.float64)
            values[segment] = value
        return values

    def _finish(
        self,
        number: int,
        write: Write,
        held: Mapping[str, keras.Variable],
        kept: set[str],
        values: Values,
        carried: Carried,
    ) -> tuple[Update, Carried]:
        """`write` as an update, and those of `kept` that are not carried yet."""
        wanted = kept | self._read_by([write])
        known = {name: value for name, value in carried.items() if isinstance(name, str)}
        known |= {name: tf.convert_to_tensor(v) for name, v in held.items() if name in wanted}
        known |= self._whole_batch(values) if number == 0 else {}
        merged, partial, waiting = carried | values, {}, {}
        for mark in self._cuts_of(number):
            value = values[self._segments[mark]]
            if mark.kind == "state":
                waiting[self._segments[mark]] = value
            elif not isinstance(value, PartialGradient):
                known[mark.merged.name] = tf.cast(value, mark.merged.dtype)
            elif self._segments[mark].applied_by:
                partial[mark] = value
            else:
                known |= {
                    mark.merged.values.name: value.values,
                    mark.merged.indices.name: value.ids,
                }

        given = {m: partial[cut] for m, (_, cut) in self._untouched.items() if cut in partial}
        targets = self._write_targets(write, given)
        found = dict(
            zip((t.name for t in targets), self._flow.compute(targets, known), strict=True)
        )
        assignments = []
        for mark, target in zip(write.state, targets, strict=False):
            value = found[target.name]
            if segment := self._segments.get(mark):
                value = segment.merge.assigned(value, merged[segment])
                waiting.pop(segment, None)
            known[mark.merged.name] = value
            assignments.append((mark.variable, value))

        def gradient(mark: Mark) -> Any:
            if mark in given:
                return given[mark]
            value, *ids = (found[tensor.name] for tensor in tensors_of(mark.merged))
            return PartialGradient(value, ids[0]) if ids else value

        update = Update(assignments, [(mark.variable, gradient(mark)) for mark in write.gradients])
        new = {name: known[name] for name in sorted(kept - carried.keys()) if name in known}
        return update, new | waiting

    def _applied_untouched(self) -> dict[Mark, tuple[Write, Mark]]:
        """Each applied gradient that is a cut one, unchanged and unread, with its write and cut."""
        cuts = {id(mark.merged): mark for mark in self._cuts}
        found, writes = {}, []
        for number in range(len(self._targets)):
            stepped = set()  # A second `apply` may meet another loss scale than its reducer did.
            for write in self._writes_of(number):
                for mark in write.gradients if id(write.optimizer) not in stepped else ():
                    cut = mark if mark in self._cuts else cuts.get(id(mark.local))
                    if cut and cut.variable is mark.variable and self._cuts[cut] == number:
                        found[mark] = write, cut
                stepped.add(id(write.optimizer))
                writes.append(write)
        others = [t for write in writes for t in self._write_targets(write, found)]
        others += [target for targets in self._targets for target in targets]
        uses = collections.Counter(leaf.name for leaf in self._flow.leaves(others))
        uses.update(cut.merged.name for _, cut in found.values())
        return {
            mark: (write, cut)
            for mark, (write, cut) in found.items()
            if sum(uses[tensor.name] for tensor in tensors_of(cut.merged)) == 1
        }

    def _refuse_tables_among(self, names: set[str]) -> None:
        """A phase can look rows up only in its micro-batches, and in a table as it then is."""
        flow = self._flow
        versions = flow.starts | {t.name: v for write in flow.writes for v, t in write.results}
        for name in sorted(names & versions.keys()):
            if self._parts.parameters.is_table(versions[name]):
                raise ConfigError(
                    f"In {flow.method}, rows of {versions[name].path} are used after the table has "
                    "been updated, or to assign a weight whatever the examples. With "
                    "sparse_updates or shard_embeddings they are not at hand then. Look them up "
                    "again after the update, or turn the option off."
                )

    def _whole_batch(self, values: Values) -> dict[str, tf.Tensor]:
        """What stands for a micro-batch's shapes and key, in what is computed once a step."""
        size = examples_in(values[COUNT])
        found = {}
        for tensor in self._flow.sizes:
            rest = tf.constant(tensor.op.inputs[0].shape[1:].as_list(), tensor.dtype)
            found[tensor.name] = tf.concat([[tf.cast(size, tensor.dtype)], rest], 0)
        if self._needs_key:
            pieces = tf.reshape(tf.cast(values[_STEP_KEY], tf.int64), [2, -1])
            found[self._flow.key.name] = (
                tf.reduce_sum(pieces * [1 << s for s in _SHIFTS], 1) % 2**31
            )
        return found

    def _write_targets(self, write: Write, given: Container[Mark] = ()) -> list[tf.Tensor]:
        """For state, its value, or if that is cut, the value that it changes. Then gradients."""
        state = [mark.before if mark in self._cuts else mark.local for mark in write.state]
        gradients = [mark.merged for mark in write.gradients if mark not in given]
        return [*state, *(tensor for each in gradients for tensor in tensors_of(each))]

    def _read_by(self, writes: Sequence[Write]) -> set[str]:
        """The names of the leaves that `writes` need."""
        targets = [target for write in writes for target in self._write_targets(write)]
        return {leaf.name for leaf in self._flow.leaves(targets, self._size_names)}

    def _cuts_of(self, number: int) -> list[Mark]:
        return [mark for mark, phase in self._cuts.items() if phase == number]

    def _writes_of(self, number: int) -> list[Write]:
        writes = self._flow.writes if self._writes_variables else {}
        return [write for write, phase in writes.items() if phase == number]

    def _segment(self, mark: Mark, merge: Merge, applied_by: AppliedBy | None) -> Segment:
        index = self._flow.capture.marks.index(mark)
        if mark.kind == "divisor":
            return Segment(mark.kind, "a divisor", tuple(mark.merged.shape), index, merge)
        overflows = mark.kind == "gradient" and self._parts.scales_loss
        return Segment.of(
            mark.kind, mark.variable, index, merge, may_overflow=overflows, applied_by=applied_by
        )


def _held_after(write: Write, held: Mapping[str, keras.Variable]) -> dict[str, keras.Variable]:
    latest = {id(variable): (name, variable) for name, variable in held.items()}
    changed = [*((mark.variable, mark.merged) for mark in write.state), *write.results]
    latest |= {id(variable): (tensor.name, variable) for variable, tensor in changed}
    return dict(latest.values())
