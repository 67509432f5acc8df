"""One training step. The numbers in the comments are those of docs/architecture.md."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.step.core import meetings, overflow, reduction
from neurst_like.step.core.accumulation import CompiledPhase, accumulate
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import REPORT, Carried, Finish, MicroBatches, Update
from neurst_like.step.core.reduction import Reduced
from neurst_like.step.core.replicas import on_each
from neurst_like.step.hooks import StepHook

NO_FAULT = -1


class Verdict(enum.IntEnum):
    """What becomes of a step. Every replica reads the same from the reduced values."""

    APPLY = 0
    NOT_FINITE = 1
    NO_DATA = 2
    STOP = 3  # Plus the index of the first stop flag that some replica raised.


class StepResult(NamedTuple):
    """How a step ended.

    Attributes:
        report: The running totals of the loss and the metrics, with this step's if it was applied,
            or was skipped only because its scaled gradient overflowed.
        seconds: How long this process waited for the all-reduces.
        fault: The index of the segment that was not finite, among those of all phases.
    """

    verdict: tf.Tensor
    report: tf.Tensor
    seconds: tf.Tensor
    fault: tf.Tensor


class StepContext(NamedTuple):
    """What all phases of a step share.

    Attributes:
        before_update: Takes a verdict and gives it back, before any variable changes.
    """

    parameters: Parameters
    micro_batches: MicroBatches
    hooks: Sequence[StepHook]
    before_update: Callable[[tf.Tensor], tf.Tensor]


def train_step(
    phases: Sequence[CompiledPhase],
    context: StepContext,
    carried: list[Carried],
    stop_flags: tf.Tensor | None = None,
) -> StepResult:
    """In a graph: takes the first of `phases`, and if all is well, the rest.

    `carried` has an entry for each replica in this process. A branch in a graph can't return
    early, so the loop over the phases is a recursion.
    """
    phase, *later = phases
    carried = meetings.hold(phase, context.micro_batches, carried)  # 1. Find what needs the batch.
    inputs = phase.reader.read(context.micro_batches, carried)  # 2. Read the weights.
    sums = accumulate(phase, inputs, context.micro_batches)  # 3. Add up the micro-batches.
    reduced = reduction.all_reduce(phase, sums, stop_flags)  # 4. Add up the replicas.
    verdict = _verdict(phase, reduced)  # 5. Decide.
    verdict = context.before_update(verdict) if phase.trains else verdict

    def compute(finish: Finish, known: list[Carried], local: int) -> tuple[Update, Carried]:
        values = reduction.batch_values(phase, reduced, local)
        return finish.compute(values, known[local])  # 6. Work out the update.

    def update() -> StepResult:
        known = carried
        for finish in phase.finishes:
            work = functools.partial(compute, finish, known)
            use_xla = phase.compiles_update and finish.suits_xla
            found = context.parameters.apply(finish, work, use_xla)  # 7. Apply it.
            known = [old | new for old, new in zip(known, found, strict=True)]
        _tell_reducers_and_hooks(phase, reduced, context)
        if not later:
            return StepResult(verdict, known[0][REPORT], reduced.seconds, _int(NO_FAULT))
        result = train_step(later, context, known)
        return result._replace(seconds=result.seconds + reduced.seconds)

    def leave() -> StepResult:
        report = carried[0][REPORT]
        if not later and overflow.skips_steps(phase):
            is_skipped = verdict == Verdict.NOT_FINITE
            report = overflow.keep_forward(phase, reduced, context.parameters, carried, is_skipped)
        return StepResult(verdict, report, reduced.seconds, _fault(phase, reduced))

    return tf.cond(verdict == Verdict.APPLY, update, leave)


def _verdict(phase: CompiledPhase, reduced: Reduced) -> tf.Tensor:
    """Decides what to do with the step, by priority: stop, not finite, no data, apply."""
    cases = {Verdict.STOP + index: raised for index, raised in enumerate(reduced.flags)}
    cases[Verdict.NOT_FINITE] = ~reduced.is_finite
    cases[Verdict.NO_DATA] = reduction.is_empty(phase, reduced)
    cases[Verdict.APPLY] = True
    first = tf.argmax(tf.cast(tf.stack(list(cases.values())), tf.float32))
    return tf.gather(np.array(list(cases), np.int64), first)


def _fault(phase: CompiledPhase, reduced: Reduced) -> tf.Tensor:
    # Not inlined, since every step pays a little for each op of a branch that it doesn't take.
    @tf.function(autograph=False, experimental_attributes={"_noinline": True})
    def look() -> tf.Tensor:
        return reduction.first_fault(phase, reduced, NO_FAULT)

    return look()


def _tell_reducers_and_hooks(phase: CompiledPhase, reduced: Reduced, context: StepContext) -> None:
    def tell(local: int) -> None:
        for reducer, totals in zip(phase.reducers, reduced.totals, strict=True):
            reducer.commit(local, totals[local])
        for hook in context.hooks if phase.trains else ():
            hook.updated(local)

    on_each(phase.backend, tell)


def _int(value: int) -> tf.Tensor:
    return tf.constant(value, tf.int64)
