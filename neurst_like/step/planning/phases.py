"""Says what each phase of a step sums, and what each of its finishes computes and carries on."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import LOSS, WEIGHT, AppliedBy, Segment, sum_dtype
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import Carried, Finish, PartialGradient, Phase, Update, Values
from neurst_like.step.planning.capture import Mark, Write, tensors_of
from neurst_like.step.planning.dataflow import Cut, Dataflow, held_after
from neurst_like.step.planning.passes import Held, PassMaker, segment_of


class Scaling(NamedTuple):
    """How the gradients that a step applies stand to the optimizers' loss scales.

    Attributes:
        is_scaled: Whether they are still multiplied by those.
        may_overflow: Whether an optimizer deals with one that is not finite.
        adds_penalties: Whether the front end adds regularisers' gradients to them afterwards.
    """

    is_scaled: bool
    may_overflow: bool
    adds_penalties: bool


class PhaseMaker:
    """Plans a training step. Tensors go by their names in the dataflow's graph."""

    def __init__(
        self, flow: Dataflow, passes: PassMaker, parameters: Parameters, scaling: Scaling
    ) -> None:
        self._flow, self._passes = flow, passes
        self._parameters, self._scaling = parameters, scaling
        self._report_phase = {s: flow.origins.of(t).ready for s, t in flow.reported.items()}
        levels = [flow.origins.of(op).level for op in flow.effects]
        levels += [*(cut.phase for cut in flow.cuts), *self._report_phase.values()]
        self._numbers = range(1 + max([0, *levels, *flow.writes.values()]))
        self._untouched = self._applied_untouched()
        self._segments = {
            cut.mark: self._segment(index, cut) for index, cut in enumerate(flow.cuts)
        }

    def phases(self) -> list[Phase]:
        flow, held, phases = self._flow, dict(self._flow.starts), []
        for number in self._numbers:
            phases.append(self._phase(number, held))
            for write in self._writes_of(number):
                held = held_after(write, held)
        in_updates = [self._read_by(self._writes_of(n), n) for n in self._numbers]
        held = dict(flow.starts)
        for number, (phase, riders) in enumerate(phases):
            self._refuse_tables_among(self._passes.needed[number] | in_updates[number])
            later = set().union(*self._passes.needed[number + 1 :], *in_updates[number + 1 :])
            finishes, held = self._finishes(number, held, later, riders)
            phases[number] = dataclasses.replace(phase, finishes=finishes), riders
        return [phase for phase, _ in phases]

    def _phase(self, number: int, held: Held) -> tuple[Phase, dict[Segment, tf.Tensor]]:
        """The phase, less its finishes; and the meetings that go with its gradients."""
        flow, cuts = self._flow, self._cuts_of(number)
        losses = {cut.loss.name: cut.loss for cut in cuts if cut.loss is not None}
        # A gradient that needs no weights, as a last bias's may, can come before its loss.
        losses = {name: loss for name, loss in losses.items() if self._level(loss) <= number}
        losses = {} if self._scaling.may_overflow else losses
        score = flow.score if cuts else {}
        targets = [*(t for cut in cuts for t in tensors_of(cut.mark.value)), *losses.values()]
        targets += [*score.values(), *(op for op in flow.effects if self._level(op) == number)]
        targets += [t for t in flow.lookups if self._level(t) == number and cuts]
        riders = self._riders(number, targets)

        def pack(found: Mapping[str, tf.Tensor], arrays: Sequence[tf.Tensor]) -> Values:
            loss = sum((found[name] for name in losses), tf.zeros([]))
            values: Values = {LOSS: loss, WEIGHT: tf.cast(tf.shape(arrays[0])[0], tf.float32)}
            values |= {segment: found[tensor.name] for segment, tensor in (score | riders).items()}
            for (
                cut
            ) in cuts:  # Last and in the model's order, since buckets are filled from the end.
                segment = self._segments[cut.mark]
                value, *ids = (found[tensor.name] for tensor in tensors_of(cut.mark.value))
                shape = tf.constant(segment.shape, tf.int64)
                values[segment] = tf.IndexedSlices(value, ids[0], shape) if ids else value
            return values

        dtype = sum_dtype(self._parameters.model.weights) if cuts else tf.float64
        fields = {
            "dtype": dtype,
            "trains": bool(self._writes_of(number)),
            "has_gradient": bool(cuts),
        }
        phase = self._passes.phase([*targets, *riders.values()], held, pack, **fields)
        self._passes.held |= {segment.name: flow.meetings[segment.name] for segment in riders}
        return phase, riders

    def _riders(self, number: int, targets: Sequence[Any]) -> dict[Segment, tf.Tensor]:
        """The meetings that only updates and reports need. They take no pass of their own."""
        flow, feeds = self._flow, dict[str, keras.Variable]()
        for write in flow.writes:
            for mark in [*write.state, *write.gradients]:
                leaves = flow.leaves(_update_targets([mark], write))
                feeds |= {leaf.name: mark.variable for leaf in leaves}
        needed = feeds.keys() | {leaf.name for leaf in flow.leaves(flow.reported.values())}
        own = {
            name: meeting
            for name, meeting in flow.meetings.items()
            if name in needed - self._passes.held.keys() and self._level(meeting.local) == number
        }
        earlier = self._passes.awaited_by([*targets, *(meeting.local for meeting in own.values())])

        checked = {} if self._scaling.may_overflow else feeds
        return {
            segment_of(m, checked.get(name)): m.local
            for name, m in own.items()
            if name not in earlier
        }

    def _finishes(
        self, number: int, held: dict[str, keras.Variable], later: set[str], riders: Any
    ) -> tuple[list[Finish], dict[str, keras.Variable]]:
        """One for each write, and what the variables hold after them. Later phases need `later`."""
        flow, writes, finishes = self._flow, self._writes_of(number) or [Write()], []
        summed = {t.name for cut in self._cuts_of(number) for t in tensors_of(cut.mark.marked)}
        summed |= {segment.name for segment in riders}
        for index, write in enumerate(writes):
            before, held, rest = held, held_after(write, held), writes[index + 1 :]
            # Each finish is given the phase's sums, so only the last has to carry any.
            needed = (later | self._read_by(rest, number)) - summed if rest else later
            reported = {} if rest else self._reported_in(number)
            # Reports come last, and may need what this write replaces, or what it gives.
            after = {s: t for s, t in reported.items() if self._follows_optimizer(t, write)}
            reported = {s: t for s, t in reported.items() if s not in after}
            needed |= (
                ({leaf.name for leaf in flow.leaves(after.values())} - summed) if after else set()
            )
            finishes.append(self._finish(number, write, before, needed - held.keys(), reported))
            if after:
                finishes.append(self._finish(number, Write(), held, later - held.keys(), after))
        return finishes, held

    def _follows_optimizer(self, tensor: tf.Tensor, write: Write) -> bool:
        results = {result.name for _, result in write.results}
        return any(leaf.name in results for leaf in self._flow.leaves([tensor]))

    def _finish(
        self,
        number: int,
        write: Write,
        held: Held,
        kept: set[str],
        reported: Mapping[Segment, tf.Tensor],
    ) -> Finish:
        marks = [m for m in [*write.state, *write.gradients] if m not in self._untouched]
        targets = [*_update_targets(marks, write), *reported.values()]
        compute = functools.partial(self._update, number, write, held, kept, reported)
        suits_xla = self._flow.traced.suits_xla(targets, self._flow.inputs)
        return Finish(compute, write.optimizer, self._scaling.is_scaled, suits_xla)

    def _update(
        self,
        number: int,
        write: Write,
        held: Held,
        kept: set[str],
        reported: Mapping[Segment, tf.Tensor],
        values: Values,
        carried: Carried,
    ) -> tuple[Update, Carried]:
        """`write` as an update, with `reported` and those of `kept` that are not carried yet."""
        flow = self._flow
        known = {name: value for name, value in carried.items() if isinstance(name, str)}
        known |= {s.name: s.restored(value) for s, value in values.items() if s.name}
        partial = {}
        for cut in self._cuts_of(number):
            value, marked = values[self._segments[cut.mark]], cut.mark.marked
            if not isinstance(value, PartialGradient):
                known[marked.name] = tf.cast(value, marked.dtype)
            elif self._segments[cut.mark].applied_by:
                partial[cut.mark] = value
            else:
                known |= {marked.values.name: value.values, marked.indices.name: value.ids}
        given = {m: partial[cut] for m, cut in self._untouched.items() if cut in partial}
        targets = _update_targets(
            [m for m in [*write.state, *write.gradients] if m not in given], write
        )
        wanted = kept | {leaf.name for leaf in flow.leaves([*targets, *reported.values()])}
        known |= {name: tf.convert_to_tensor(v) for name, v in held.items() if name in wanted}
        found = dict(
            zip((t.name for t in targets), flow.traced.compute(targets, known), strict=True)
        )
        known |= {mark.marked.name: found[mark.value.name] for mark in write.state}

        def gradient(mark: Mark) -> Any:
            if mark in given:
                return given[mark]
            value, *ids = (found[tensor.name] for tensor in tensors_of(mark.marked))
            return PartialGradient(value, ids[0]) if ids else value

        update = Update(
            [(mark.variable, known[mark.marked.name]) for mark in write.state],
            [(mark.variable, gradient(mark)) for mark in write.gradients],
        )
        new: Carried = {
            name: known[name] for name in sorted(kept - carried.keys()) if name in known
        }
        reports = flow.traced.compute(list(reported.values()), known)
        return update, new | dict(zip(reported, reports, strict=True))

    def _applied_untouched(self) -> dict[Mark, Mark]:
        """Each applied gradient that is a cut one, unchanged and not read again, with that cut."""
        flow, found = self._flow, {}
        cuts = {tensors_of(cut.mark.marked)[0].name: cut for cut in flow.cuts}
        self._optimizers: dict[Mark, keras.Optimizer] = {}
        for number in self._numbers:
            stepped = set()  # A second `apply` may meet another loss scale than its reducer did.
            for write in self._writes_of(number):
                for mark in write.gradients if id(write.optimizer) not in stepped else ():
                    cut = cuts.get(tensors_of(mark.marked)[0].name)
                    is_changed = self._scaling.adds_penalties and mark.variable.regularizer
                    if (
                        cut
                        and cut.mark.variable is mark.variable
                        and cut.phase == number
                        and not is_changed
                    ):
                        found[mark], self._optimizers[cut.mark] = cut.mark, write.optimizer
                stepped.add(id(write.optimizer))
        others = [
            *flow.reported.values(),
            *flow.effects,
            *(m.local for m in flow.meetings.values()),
        ]
        others += [t for cut in flow.cuts for t in tensors_of(cut.mark.value)]
        for write in flow.writes:
            others += _update_targets(
                [m for m in [*write.state, *write.gradients] if m not in found], write
            )
        uses = collections.Counter(leaf.name for leaf in flow.leaves(others))
        uses.update(tensors_of(cut.marked)[0].name for cut in found.values())
        return {
            m: cut
            for m, cut in found.items()
            if sum(uses[t.name] for t in tensors_of(cut.marked)) == 1
        }

    def _refuse_tables_among(self, names: set[str]) -> None:
        """A phase can look rows up only in its micro-batches, and in a table as it then is."""
        flow = self._flow
        versions = flow.starts | {t.name: v for write in flow.writes for v, t in write.results}
        for name in sorted(names & versions.keys()):
            if self._parameters.is_table(versions[name]):
                raise ConfigError(
                    f"In train_step, rows of {versions[name].path} are used after the table has "
                    "been updated. With sparse_updates or shard_embeddings they are not at hand "
                    "then. Look them up again after the update, or turn the option off."
                )

    def _read_by(self, writes: Sequence[Write], number: int) -> set[str]:
        """The names of the leaves that `writes` and the reports of phase `number` need."""
        targets = [t for w in writes for t in _update_targets([*w.state, *w.gradients], w)]
        return {
            leaf.name for leaf in self._flow.leaves([*targets, *self._reported_in(number).values()])
        }

    def _reported_in(self, number: int) -> dict[Segment, tf.Tensor]:
        return {s: t for s, t in self._flow.reported.items() if self._report_phase[s] == number}

    def _level(self, item: tf.Tensor | tf.Operation) -> int:
        return self._flow.origins.of(item).level

    def _cuts_of(self, number: int) -> list[Cut]:
        return [cut for cut in self._flow.cuts if cut.phase == number]

    def _writes_of(self, number: int) -> list[Write]:
        return [write for write, phase in self._flow.writes.items() if phase == number]

    def _segment(self, index: int, cut: Cut) -> Segment:
        applied_by = None
        if cut.mark in self._untouched.values():
            applied_by = AppliedBy(self._optimizers[cut.mark], self._scaling.is_scaled)
        fields = {"may_overflow": self._scaling.may_overflow, "applied_by": applied_by}
        return Segment.of("gradient", cut.mark.variable, index, cut.mark.merge, **fields)


def _update_targets(marks: Sequence[Mark], write: Write) -> list[tf.Tensor]:
    """Of `write`'s marks, the new value of each state, and each gradient as it is applied."""
    gradients = set(write.gradients)
    return [
        t for mark in marks for t in tensors_of(mark.marked if mark in gradients else mark.value)
    ]
