"""Cuts a phase's ops into passes over the micro-batches, with meetings in between.

A replica that has one micro-batch keeps its activations from pass to pass. One that has several
computes them again in each, so that it never holds more than one's.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import Phase, Prelude, Values
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.partition.micro_batch import Meeting
from neurst_like.step.graphs.partition.origins import Follows, Origin, Origins
from neurst_like.step.graphs.recompute import recompute
from neurst_like.step.graphs.traced import PRODUCTS
from neurst_like.step.planning.dataflow import Dataflow

Held = Mapping[str, keras.Variable]
"""By name, the tensors that the real variables hold just now."""
Pack = Callable[[Mapping[str, tf.Tensor], Sequence[tf.Tensor]], Values]
"""Takes a pass's targets by name and the micro-batch's arrays, and gives its values."""

_POOLING_GRADIENTS = ("MaxPoolGrad", "MaxPool3DGrad")


class _Pass(NamedTuple):
    """What one pass computes, and from what. Its `prelude` is computed once, before it."""

    targets: list[Any]
    ops: list[tf.Operation]
    prelude: list[tf.Tensor]
    earlier: frozenset[str]  # What earlier preludes give.


class PassMaker:
    """Plans the passes of one phase after another.

    Args:
        keeps: Whether activations are kept between the passes of a phase.
        recomputes: Whether the backward pass computes most activations again.

    Attributes:
        held: The meetings that have been planned so far.
        needed: For each phase so far, the names of all that its passes are fed.
        products: For each phase so far, the matrix products and convolutions in each pass.
        distinct_products: How many those are, if none is counted twice in a phase.
    """

    def __init__(self, flow: Dataflow, keeps: bool, recomputes: bool) -> None:
        self._flow, self._keeps, self._recomputes = flow, keeps, recomputes
        self._own = {tensor.name for tensor in [*flow.arrays, flow.start]}
        self._carried = frozenset[str]()  # What the preludes so far give.
        self.held: dict[str, Meeting] = {}
        self.needed: list[set[str]] = []
        self.products: list[list[int]] = []
        self.distinct_products = 0

    def awaited_by(self, targets: Iterable[Any]) -> dict[str, Meeting]:
        """The meetings, not yet planned, whose results `targets` need directly or not."""
        flow, found, waiting = self._flow, set[str](), list(targets)
        while waiting:
            names = {leaf.name for leaf in flow.leaves(waiting)} & flow.meetings.keys()
            new = names - found - self.held.keys()
            found |= new
            waiting = [flow.meetings[name].local for name in new]
        return {name: meeting for name, meeting in flow.meetings.items() if name in found}

    def phase(
        self,
        targets: Sequence[Any],
        variables: Held,
        pack: Pack,
        effects: Sequence[tf.Operation] = (),
        **fields: Any,
    ) -> Phase:
        """The phase whose last pass computes `targets`, with any passes that must come before."""
        meetings = self.awaited_by([*targets, *effects])
        self.held |= meetings
        if self._recomputes and fields.get("has_gradient"):
            sources = {each.merged.op: each.local.op for each in meetings.values()}
            recompute([*targets, *sources.values()], sources)
        meets, wanted = self._rounds(list(meetings.values()), targets, effects)
        passes = self._passes(wanted)
        self.needed.append(set())
        self.products.append([sum(op.type.startswith(PRODUCTS) for op in p.ops) for p in passes])
        distinct = {op for each in passes for op in each.ops}
        self.distinct_products += sum(op.type.startswith(PRODUCTS) for op in distinct)
        earlier = []
        for number, each in enumerate(passes[:-1]):
            segments = {segment_of(meeting): meeting.local for meeting in meets[number]}
            segments |= {
                _kept(tensor): tensor for tensor in self._handed_on(each, passes[number + 1 :])
            }
            found = each._replace(targets=list(segments.values()))
            heavy = fields.get("has_gradient", False)
            earlier.append(
                self._phase(found, variables, functools.partial(_named, segments), heavy)
            )
        last = self._phase(passes[-1], variables, pack, False)
        return dataclasses.replace(last, passes=earlier, **fields)

    def scoring(self) -> Phase:
        """An evaluation's only phase. Its own pass gives what is reported, from any micro-batch."""
        flow = self._flow
        targets = list(flow.reported.values())
        # Prints and assertions go with the meetings' last pass, which sees every micro-batch.
        return self.phase(
            targets, flow.starts, functools.partial(_named, flow.reported), flow.effects
        )

    def _rounds(
        self, meetings: list[Meeting], targets: Sequence[Any], effects: Sequence[tf.Operation]
    ) -> tuple[list[list[Meeting]], list[list[Any]]]:
        """The meetings that follow each pass but the last, and what each pass has to compute."""
        rounds = Origins()  # In which `depth` counts just these meetings.
        for meeting in meetings:
            rounds.set(meeting.merged, Origin(depth=rounds.of(meeting.local).depth + 1))
        count = rounds.of(*(meeting.merged for meeting in meetings)).depth
        meets = [[m for m in meetings if rounds.of(m.local).depth == n] for n in range(count)]
        wanted: list[list[Any]] = [[meeting.local for meeting in each] for each in meets]
        for target in targets if self._keeps else ():  # Early, so that its inputs can be freed.
            if (number := rounds.of(target).depth) < count and isinstance(target, tf.Tensor):
                wanted[number].append(target)
        wanted.append(list(targets))
        for effect in effects:
            wanted[max(rounds.of(effect).depth, count - 1)].append(effect)
        return meets, wanted

    def _passes(self, targets: Sequence[list[Any]]) -> list[_Pass]:
        flow, passes, kept = self._flow, [], set[str]()
        lookups = {tensor.op for tensor in flow.lookups}
        for each in targets:
            # The last pass looks its rows up again, since that is where ids are checked.
            again = {t.name for t in flow.lookups} if each is targets[-1] else set()
            ops = flow.traced.needed(each, flow.inputs | self._carried | (kept - again))
            # oneDNN's gradient of a pooling, much the faster, needs the pooling in its own graph.
            again |= {op.inputs[1].name for op in ops if op.type in _POOLING_GRADIENTS}
            once = {op for op in ops if flow.origins.of(op).follows == Follows.BATCH}
            read = [*(t for op in ops if op not in once for t in op.inputs), *each]
            # Python code may give other results each time, so all of one call's are kept.
            read += [t for op in ops if op in once and "PyFunc" in op.type for t in op.outputs]
            prelude = {t.name: t for t in read if isinstance(t, tf.Tensor) and t.op in once}
            earlier, self._carried = self._carried, self._carried.union(prelude)
            ops = flow.traced.needed(each, flow.inputs | self._carried | (kept - again))
            passes.append(_Pass(each, ops, list(prelude.values()), earlier))
            local = [op for op in ops if op in lookups or flow.origins.of(op).is_local]
            kept |= {tensor.name for op in local for tensor in op.outputs} if self._keeps else set()
        return passes

    def _handed_on(self, one: _Pass, later: Sequence[_Pass]) -> list[tf.Tensor]:
        """What `one` computes, and a later pass reads without computing it itself."""
        if not self._keeps:
            return []
        own, found = set(one.ops), dict[str, tf.Tensor]()
        for each in later:
            theirs = set(each.ops)
            read = [*(tensor for op in each.ops for tensor in op.inputs), *each.targets]
            read = [
                t for t in read if isinstance(t, tf.Tensor) and t.op in own and t.op not in theirs
            ]
            found |= {tensor.name: tensor for tensor in read}
        return list(found.values())

    def _phase(self, one: _Pass, variables: Held, pack: Pack, has_gradient: bool) -> Phase:
        own, tensors = set(one.ops), [t for t in one.targets if isinstance(t, tf.Tensor)]
        read = [*(tensor for op in one.ops for tensor in op.inputs), *tensors]
        leaves = [
            tensor for tensor in read if tensor.op not in own and tensor.name not in self._own
        ]
        stored, fed = self._sources(leaves, variables)

        def contribute(
            inputs: Sequence[tf.Tensor], arrays: Sequence[tf.Tensor], start: Any
        ) -> Values:
            given = dict(zip([*stored, *fed], inputs, strict=True)) | {self._flow.start.name: start}
            for mine, theirs in zip(self._flow.arrays, arrays, strict=True):
                given[mine.name] = tf.ensure_shape(theirs, mine.shape)
            names = [tensor.name for tensor in tensors]
            found = self._flow.traced.copy(one.ops, given, names)
            return pack(dict(zip(names, found, strict=True)), arrays)

        prelude = self._prelude(one, variables) if one.prelude else None
        return Phase(contribute, list(stored.values()), fed, prelude, has_gradient=has_gradient)

    def _prelude(self, one: _Pass, variables: Held) -> Prelude:
        flow, targets = self._flow, one.prelude
        stored, fed = self._sources(flow.leaves(targets, one.earlier), variables)

        def compute(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            return flow.traced.compute(targets, dict(zip([*stored, *fed], inputs, strict=True)))

        specs = [*(tf.TensorSpec(v.shape, v.dtype) for v in stored.values()), *fed.values()]
        names = [tensor.name for tensor in targets]
        return Prelude(xla.trace(compute, [specs]), list(stored.values()), fed, names)

    def _sources(
        self, leaves: Iterable[tf.Tensor], variables: Held
    ) -> tuple[dict[str, keras.Variable], dict[Any, tf.TensorSpec]]:
        """Those of `leaves` that variables hold, and those that are carried."""
        leaves = [leaf for leaf in leaves if not self._flow.traced.is_captured(leaf)]
        stored = {t.name: variables[t.name] for t in leaves if t.name in variables}
        fed = {t.name: tf.TensorSpec(t.shape, t.dtype) for t in leaves if t.name not in variables}
        self.needed[-1] |= fed.keys()
        return stored, fed


def segment_of(meeting: Meeting, feeds: keras.Variable | None = None) -> Segment:
    """If its result `feeds` a variable, it must be finite."""
    label = "a sum over the batch" if feeds is None else feeds.path
    merge = Merge.SUM if meeting.is_sum else Merge.JOINED
    return _segment(meeting.merged, label, merge, may_overflow=feeds is None)


def _kept(tensor: tf.Tensor) -> Segment:
    return _segment(tensor, "an activation", Merge.KEPT, may_overflow=True)


def _segment(tensor: tf.Tensor, label: str, merge: Merge, may_overflow: bool) -> Segment:
    shape: Any = None if tensor.shape.rank is None else tuple(tensor.shape)
    return Segment(
        "meeting", label, shape, -1, merge, may_overflow, name=tensor.name, dtype=tensor.dtype
    )


def _named(segments: Mapping[Segment, tf.Tensor], found: Mapping[str, tf.Tensor], _: Any) -> Values:
    return {segment: found[tensor.name] for segment, tensor in segments.items()}
