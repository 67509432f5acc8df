"""The compiled training step. For each phase: sum the micro-batches, check the sum, update."""

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.data.feed import BatchSpec, Block
from neurst_like.errors import NotFiniteError
from neurst_like.step import xla
from neurst_like.step.hooks import StepHook
from neurst_like.step.merging.totals import Totals
from neurst_like.step.phase import Carried, Program
from neurst_like.step.position import Position
from neurst_like.step.reduction import Reduced, Reduction

_TIMED_STEPS = 1000
_NOTABLE_SHARE = 0.01

Explain = Callable[[list[Block], int], tuple[str, list[int]]]
"""Given a step of some blocks that was not finite: the cause, and the examples at fault."""

_Part = Callable[[int, Carried], Carried]


class Stop(enum.IntEnum):
    """Why a rank asks all to stop. Each reason has a flag in the reduced buffer."""

    SIGNAL = 0
    CALLBACK = 1


class _Verdict(enum.IntEnum):
    APPLIED = 0
    RESCALE = 1  # Exact mode's scales didn't fit, so the step is taken again on new ones.
    NOT_FINITE = 2
    NO_DATA = 3
    STOP = 4  # Plus the reason.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How far a call came. Every rank learns of a stop at the same step, which is not taken."""

    steps: int
    stop: Stop | None = None
    out_of_data: bool = False


class _Progress(NamedTuple):
    """What the compiled loop hands from each step to the next. See `Step` for most of it."""

    index: tf.Tensor  # The next step's place in the block of input.
    verdict: tf.Tensor
    scale_exponents: tf.Tensor
    totals: tf.Tensor
    rounded_to_zero: tf.Tensor
    delays: tf.Tensor
    not_finite: tf.Tensor  # For each segment of each phase, whether it ended the loop.


class Step:
    """Takes several steps in each call of one compiled loop.

    The loop ends early at anything unusual, which every rank reads from the same reduced values,
    and Python deals with it.

    Attributes:
        totals: The loss and the metrics of the steps since `take_totals`.
        scale_exponents: Exact mode's scale for each tensor that it sums. Empty in float mode.
        rounded_to_zero: For each of those, the values that were too small for its scale.
        skipped: The steps skipped because a scaled loss overflowed.
        delays: For recent steps, the seconds from this process's gradients to their sum.
        position: Where a call has got to, in a job that may lose one of its processes.
    """

    def __init__(
        self,
        program: Program,
        reductions: Sequence[Reduction],
        hooks: Sequence[StepHook],
        spec: BatchSpec,
        backend: Backend,
        uses_xla: bool,
        compile_update: bool,
        explain: Explain,
    ) -> None:
        self._program = program
        self._reductions = reductions
        self._backend = backend
        self._compile_update = compile_update
        self._eager = tf.config.functions_run_eagerly()
        self._segments = [segment for reduction in reductions for segment in reduction.segments]
        self.hooks = [*hooks, *(reducer for each in reductions for reducer in each.reducers)]
        self.spec = spec
        self.uses_xla = uses_xla
        self.totals = program.totals.empty()
        self.scale_exponents = np.concatenate([each.initial_exponents for each in reductions])
        self.rounded_to_zero = np.zeros_like(self.scale_exponents)
        self.skipped = 0
        self.delays: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._explain = explain
        self.position = None
        if backend.topology.processes > 1 and not self._eager:
            self.position = Position([self.scale_exponents, self.totals.array])
        self._loop = self._steps
        if not self._eager:
            self._loop = tf.function(self._steps, autograph=False).get_concrete_function(
                [spec.block_signature] * len(backend.devices),
                tf.TensorSpec([2 + len(Stop)], tf.int64),
                *(tf.TensorSpec(array.shape, array.dtype) for array in self._running_state()),
            )

    def run(
        self,
        blocks: list[Block],
        begin: int,
        end: int,
        first_step: int,
        wish: Stop | None = None,
        together: bool = True,
    ) -> Outcome:
        """Takes steps `begin` to `end` of `blocks`, which start at the run's `first_step`.

        `together` says that every rank starts a call at this step, and none is within one.
        """
        for hook in self.hooks if together else ():
            hook.barrier()
        flags = [wish == reason for reason in Stop]
        if self._program.fixed_size:
            self._program.check_sizes(n for block in blocks for n in block.shapes.numpy()[:, 0, 0])
        index = begin
        while index < end:
            started = first_step + index
            for hook in self.hooks:
                hook.before(started)
            pauses = filter(None, (hook.next_pause(started) for hook in self.hooks))
            until = min([end, *(pause - first_step for pause in pauses)])
            reached = self._call(blocks, np.array([index, until, *flags], np.int64))
            index = int(reached.index)
            if reached.verdict == _Verdict.NOT_FINITE:
                for lookups in filter(None, (phase.lookups for phase in self._program.phases)):
                    lookups.require_ids_in_range(blocks, index, first_step + index + 1)
                if not self._program.back_off():
                    raise self._not_finite(reached, blocks, first_step)
                self.skipped += 1
                index += 1
            if first_step + index > started:
                for hook in self.hooks:
                    hook.after(first_step + index)
            if reached.verdict >= _Verdict.STOP:
                return Outcome(index - begin, stop=Stop(reached.verdict - _Verdict.STOP))
            if reached.verdict == _Verdict.NO_DATA:
                return Outcome(index - begin, out_of_data=True)
        return Outcome(index - begin)

    def take_totals(self) -> Totals:
        """Returns `totals`, and starts it and `rounded_to_zero` again from nothing."""
        totals, self.totals = self.totals, self._program.totals.empty()
        self.rounded_to_zero = np.zeros_like(self.rounded_to_zero)
        return totals

    def rounding_warning(self) -> str | None:
        """What to tell the user, if exact mode has lost a notable share of some tensor."""
        reducers = [r for each in self._reductions for r in each.reducers]
        scaled = [s for r in reducers if r.initial_exponents().size for s in r.segments]
        added = np.array([segment.size for segment in scaled]) * self.totals.micro_batches
        shares = self.rounded_to_zero / np.maximum(added, 1)
        if shares.max(initial=0) <= _NOTABLE_SHARE:
            return None
        return (
            f"Exact mode added {shares.max():.0%} of the values in "
            f"{scaled[int(shares.argmax())].label} as zero: they are over ten orders of magnitude "
            "below that tensor's largest. If they matter, rescale inputs."
        )

    def settle(self) -> None:
        """A collective, to call before the weights are used or saved."""
        for hook in self.hooks:
            hook.settle()

    def state(self) -> dict[str, np.ndarray]:
        """A collective: what a checkpoint needs beside the variables."""
        arrays = {name: array for hook in self.hooks for name, array in hook.state().items()}
        return {"grid": self.scale_exponents, **arrays}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        if state["grid"].shape == self.scale_exponents.shape:  # Unless exact mode was switched.
            self.scale_exponents = state["grid"]
        for hook in self.hooks:
            hook.restore(state)

    def _running_state(self) -> tuple[np.ndarray, ...]:
        return self.scale_exponents, self.totals.array, self.rounded_to_zero

    def _call(self, blocks: list[Block], control: np.ndarray) -> _Progress:
        with xla.running_eagerly(self._eager):
            tensors = self._loop(blocks, *map(tf.constant, (control, *self._running_state())))
        reached = _Progress(*(tensor.numpy() for tensor in tensors))
        self.scale_exponents = reached.scale_exponents
        self.totals = self.totals.like(reached.totals)
        self.rounded_to_zero = reached.rounded_to_zero
        self.delays.extend(reached.delays.tolist())
        return reached

    def _not_finite(self, reached: _Progress, blocks: list[Block], first: int) -> NotFiniteError:
        index, label = int(reached.index), "the sum of the gradients"
        if reached.not_finite.any():
            label = self._segments[reached.not_finite.argmax()].label
        return NotFiniteError(first + index + 1, label, *self._explain(blocks, index))

    def _steps(self, blocks: list[Block], control: tf.Tensor, *state: tf.Tensor) -> _Progress:
        """The compiled loop. `control` is the first step, the end, and the wishes to stop."""
        begin, end, stop_flags = control[0], control[1], control[2:]
        exponents, totals, rounded = state
        start = _Progress(
            index=begin,
            verdict=tf.constant(_Verdict.APPLIED, tf.int64),
            scale_exponents=exponents,
            totals=totals,
            rounded_to_zero=rounded,
            delays=tf.zeros([0], tf.float64),
            not_finite=tf.zeros([len(self._segments)], tf.bool),
        )

        def one_step(now: _Progress) -> list[_Progress]:
            if self.position:
                self.position.record(now.index, [now.scale_exponents, now.totals])
            for hook in self.hooks:
                hook.begun()
            carried: list[Carried] = [{} for _ in blocks]
            timed = now._replace(delays=tf.zeros([], tf.float64))
            after = self._from_phase(0, blocks, timed, carried, stop_flags)
            return [after._replace(delays=tf.concat([now.delays, after.delays[tf.newaxis]], 0))]

        shapes = _Progress(*(t.shape for t in start))._replace(delays=tf.TensorShape([None]))
        (reached,) = tf.while_loop(
            lambda now: (now.index < end) & (now.verdict == _Verdict.APPLIED),
            one_step,
            [start],
            shape_invariants=[shapes],
            parallel_iterations=1,
        )
        return reached

    def _from_phase(
        self,
        number: int,
        blocks: list[Block],
        now: _Progress,
        carried: list[Carried],
        stop_flags: tf.Tensor | None,
    ) -> _Progress:
        """Takes phase `number` of a step, and if all is well, the phases after it."""
        reduction, earlier = self._reductions[number], self._reductions[:number]
        first = sum(each.initial_exponents.size for each in earlier)
        own = slice(first, first + reduction.initial_exponents.size)

        def reduce(exponents: tf.Tensor) -> Reduced:
            return reduction.reduce(blocks, now.index, carried, exponents, stop_flags)

        reduced = reduce(now.scale_exponents[own])
        if reduction.initial_exponents.size and any(each.phase.trains for each in earlier):
            # Weights have changed, so the step can't start again. A second try always fits.
            tried = reduced
            reduced = tf.cond(tried.fits, lambda: tried, lambda: reduce(tried.next_exponents))
        verdict = _verdict(reduction, reduced, stop_flags is not None)
        now = now._replace(verdict=verdict, delays=now.delays + reduced.seconds)
        if reduction.initial_exponents.size:
            moved = _put(now.scale_exponents, own, reduced.next_exponents)
            kept = verdict > _Verdict.RESCALE
            now = now._replace(scale_exponents=tf.where(kept, now.scale_exponents, moved))

        def apply() -> _Progress:
            after = self._update_replicas(reduction, reduced, now.totals, carried)
            done = now
            if reduction.initial_exponents.size:
                lost = now.rounded_to_zero[own] + reduction.rounded_to_zero(reduced.totals[0])
                done = now._replace(rounded_to_zero=_put(now.rounded_to_zero, own, lost))
            if reduction is self._reductions[-1]:
                return done._replace(index=now.index + 1, totals=after[0]["totals"])
            return self._from_phase(number + 1, blocks, done, after, None)

        def give_up() -> _Progress:
            start = sum(len(each.segments) for each in earlier)
            place = slice(start, start + len(reduction.segments))
            return now._replace(
                verdict=self.position.withdraw(verdict) if self.position else verdict,
                not_finite=_put(now.not_finite, place, reduction.not_finite(reduced)),
            )

        if self.position and (reduction.phase.trains or reduction is self._reductions[-1]):
            verdict = self.position.withdraw(verdict)
        return tf.cond(verdict == _Verdict.APPLIED, apply, give_up)

    def _update_replicas(
        self, reduction: Reduction, reduced: Reduced, totals: tf.Tensor, carried: list[Carried]
    ) -> list[Carried]:
        """Every replica makes the same update to its own copy of the variables.

        A sharded optimizer updates only the replica's share. That cuts the update into parts, with
        an all-gather after each but the last, since XLA can't compile a collective.
        """
        phase, report, carried = reduction.phase, self._program.totals, list(carried)
        sums = []
        for device, own in zip(self._backend.devices, reduced.totals, strict=True):
            with tf.device(device):
                sums.append(reduction.with_fixed_shapes(own))

        def update(local: int, so_far: Carried) -> Carried:
            values = reduction.values(local, sums[local])
            found: Carried = {s: values[s] for s in report.layout.segments if s in values}
            return found | phase.update(local, values, so_far)

        def finish(last_part: _Part, local: int, so_far: Carried) -> Carried:
            found = last_part(local, so_far)
            for hook in self.hooks if phase.trains else ():
                hook.updated(local)
            if reduction is not self._reductions[-1]:
                return found
            reported = [(so_far | found)[s] for s in report.layout.segments]
            return {"totals": report.merged(totals, report.layout.join(reported))}

        def on_each_replica(part: _Part) -> None:
            use_xla = self._compile_update and phase.trains
            for local, device in enumerate(self._backend.devices):
                with tf.device(device):
                    found = xla.call_once(part, use_xla, local, carried[local])
                carried[local] = carried[local] | found

        part: _Part = update
        for gather in phase.gathers:
            gather.sharding.prepare()
            on_each_replica(part)
            gather.sharding.gather()
            part = gather.then
        on_each_replica(functools.partial(finish, part))
        reduction.applied(reduced)
        return carried


def _verdict(reduction: Reduction, reduced: Reduced, has_flags: bool) -> tf.Tensor:
    """The first of these cases that holds."""
    cases = {
        _Verdict.NOT_FINITE: ~reduced.is_finite,
        _Verdict.RESCALE: ~reduced.fits,
        _Verdict.NO_DATA: reduction.is_empty(reduced),
        _Verdict.APPLIED: True,
    }
    stops = {}
    if has_flags:
        flags = tf.unstack(reduction.flags(reduced), len(Stop))
        stops = {_Verdict.STOP + reason: flags[reason] for reason in Stop}
    first = tf.argmax(tf.cast(tf.stack([*stops.values(), *cases.values()]), tf.float32))
    return tf.gather(np.array([*stops, *cases], np.int64), first)


def _put(vector: tf.Tensor, place: slice, part: tf.Tensor) -> tf.Tensor:
    """`vector`, with `part` at `place`."""
    if place.stop - place.start == vector.shape[0]:
        return part
    return tf.concat([vector[: place.start], part, vector[place.stop :]], 0)
