"""Runs `train_step` many times in each call of one compiled loop."""

import collections
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.data.feed import BatchSpec, Block, host_tensor
from neurst_like.errors import NotFiniteError, TrainingError
from neurst_like.step.core.accumulation import CompiledPhase
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import KEY, REPORT, TOTAL, Carried, MicroBatches, StepPlan
from neurst_like.step.core.totals import Totals
from neurst_like.step.core.train_step import NO_FAULT, StepContext, Verdict, train_step
from neurst_like.step.graphs import xla
from neurst_like.step.hooks import StepHook
from neurst_like.step.position import Position
from neurst_like.step.reducers.gathered import refusing_uneven_lengths

_TIMED_STEPS = 1000

Explain = Callable[[list[Block], int], tuple[str, list[int]]]
"""Given a step of some blocks that was not finite: the cause, and the examples at fault."""


class Stop(enum.IntEnum):
    """Why a rank asks all to stop. Each reason has a flag in the reduced buffer."""

    SIGNAL = 0  # Or the time limit.
    CALLBACK = 1
    SAVE = 2  # Training goes on, and a checkpoint follows.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How far a call came. Every rank learns of a stop at the same step, which is not taken."""

    steps: int
    stop: Stop | None = None
    out_of_data: bool = False


class _Progress(NamedTuple):
    """What the compiled loop hands from each step to the next. See `StepResult` for most of it."""

    index: tf.Tensor  # The next step's place in the block of input.
    verdict: tf.Tensor
    report: tf.Tensor
    delays: tf.Tensor
    fault: tf.Tensor


class Step:
    """Takes several steps in each call of one compiled loop.

    The loop ends early at anything unusual, which every rank reads from the same reduced values,
    and Python deals with it.

    Attributes:
        totals: The loss and the metrics of the steps since `take_totals`.
        skipped: The steps skipped because a scaled loss overflowed.
        delays: For recent steps, the seconds from this process's gradients to their sum.
        position: Where a call has got to, in a job that may lose one of its processes.
    """

    def __init__(
        self,
        plan: StepPlan,
        phases: Sequence[CompiledPhase],
        parameters: Parameters,
        hooks: Sequence[StepHook],
        spec: BatchSpec,
        uses_xla: bool,
        explain: Explain,
    ) -> None:
        self._plan = plan
        self._phases = phases
        self._parameters = parameters
        self._explain = explain
        self._eager = tf.config.functions_run_eagerly()
        reducers = [reducer for phase in phases for reducer in phase.reducers[::-1]]
        self.hooks = [*hooks, *reducers]
        self.spec = spec
        self.uses_xla = uses_xla
        self.fixed_size, self.other_variables = plan.fixed_size, plan.other_variables
        self.totals = plan.totals.empty()
        self.skipped = 0
        self.delays: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self.position = None
        if parameters.backend.topology.processes > 1 and not self._eager:
            self.position = Position(self.totals.array)
        self._loop = self._steps
        if not self._eager:
            self._loop = tf.function(self._steps, autograph=False).get_concrete_function(
                [spec.block_signature] * len(parameters.backend.devices),
                tf.TensorSpec([2 + len(Stop)], tf.int64),
                tf.TensorSpec(self.totals.array.shape, tf.float64),
            )

    def run(
        self,
        blocks: list[Block],
        begin: int,
        end: int,
        first_step: int,
        stop_request: Stop | None = None,
        ranks_in_sync: bool = True,
    ) -> Outcome:
        """Takes steps `begin` to `end` of `blocks`, which start at the run's `first_step`.

        `ranks_in_sync` says that every rank starts a call at this step, and none is within one.
        """
        for hook in self.hooks if ranks_in_sync else ():
            hook.barrier()
        flags = [stop_request == reason for reason in Stop]
        if self._plan.fixed_size:
            self._plan.check_sizes(blocks[0].rows.numpy()[begin:end])
        blocks = list(map(self.spec.joined, blocks)) if self._eager else blocks
        index = begin
        while index < end:
            started = first_step + index
            for hook in self.hooks:
                hook.before(started)
            pauses = filter(None, (hook.next_pause(started) for hook in self.hooks))
            until = min([end, *(pause - first_step for pause in pauses)])
            reached = self._call(blocks, np.array([index, until, *flags], np.int64))
            index = int(reached.index)
            if reached.verdict == Verdict.NOT_FINITE:
                self._skip_or_raise(blocks, index, first_step + index + 1, int(reached.fault))
                index += 1
            if first_step + index > started:
                for hook in self.hooks:
                    hook.after(first_step + index)
            if reached.verdict >= Verdict.STOP:
                return Outcome(index - begin, stop=Stop(reached.verdict - Verdict.STOP))
            if reached.verdict == Verdict.NO_DATA:
                return Outcome(index - begin, out_of_data=True)
        return Outcome(index - begin)

    def take_totals(self) -> Totals:
        """Returns `totals`, and starts it again from nothing."""
        totals, self.totals = self.totals, self.totals.following()
        return totals

    def clear_totals(self) -> None:
        """Starts an epoch: as `take_totals`, but even state that is carried starts again."""
        self.totals = self._plan.totals.empty()

    def settle(self) -> None:
        """A collective, to call before the weights are used or saved."""
        for hook in self.hooks:
            hook.settle()

    def state(self) -> dict[str, np.ndarray]:
        """A collective: what a checkpoint needs beside the variables."""
        return {name: array for hook in self.hooks for name, array in hook.state().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for hook in self.hooks:
            hook.restore(state)

    def _call(self, blocks: list[Block], control: np.ndarray) -> _Progress:
        with xla.running_eagerly(self._eager), refusing_uneven_lengths():
            report = host_tensor(self.totals.array, tf.float64)
            given: Any = blocks, host_tensor(control, tf.int64), report
            if self._eager:
                tensors = self._loop(*given)
            else:
                tensors = private.call_flat(self._loop, optree.tree_leaves(given))
        if tensors.index.dtype != tf.int64:  # All results are "dead", and come as empty floats.
            raise TrainingError(
                "TensorFlow's graph optimiser has broken the step, as it can where a function "
                "that was traced before holds a tf.cond. Use tf.where there."
            )
        reached = _Progress(*(tensor.numpy() for tensor in tensors))
        self.totals = self.totals.like(reached.report)
        self.delays.extend(reached.delays.tolist())
        return reached

    def _skip_or_raise(self, blocks: list[Block], index: int, step: int, fault: int) -> None:
        """A collective: skips a step that was not finite, if a lower loss scale may mend that."""
        for phase in (each for main in self._phases for each in [*main.passes, main]):
            phase.reader.raise_own_fault(blocks, index, step)
        if self._plan.back_off():
            self.skipped += 1
            return
        # Under local steps, only the replica whose gradient it is knows which one is at fault.
        faults = set(self._parameters.backend.peers.all_gather_object(fault)) - {NO_FAULT}
        segments = [segment for phase in self._phases for segment in phase.segments]
        label = segments[min(faults)].label if faults else "the sum of the gradients"
        raise NotFiniteError(step, label, *self._explain(blocks, index))

    def _steps(self, blocks: list[Block], control: tf.Tensor, report: tf.Tensor) -> _Progress:
        """The compiled loop. `control` is the first step, the end, and this rank's stop flags."""
        begin, end, stop_flags = control[0], control[1], control[2:]
        before_update = self.position.withdraw if self.position else lambda verdict: verdict

        def one_step(now: _Progress) -> list[_Progress]:
            if self.position:
                self.position.record(now.index, now.report)
            for hook in self.hooks:
                hook.begun()
            micro_batches = MicroBatches(blocks, now.index)
            context = StepContext(self._parameters, micro_batches, self.hooks, before_update)
            carried: list[Carried] = [
                {
                    REPORT: now.report,
                    KEY: tf.gather(block.keys, now.index),
                    TOTAL: tf.gather(block.rows, now.index),
                }
                for block in blocks
            ]
            result = train_step(self._phases, context, carried, stop_flags)
            index = now.index + tf.cast(result.verdict == Verdict.APPLY, tf.int64)
            delays = tf.concat([now.delays, result.seconds[tf.newaxis]], 0)
            return [_Progress(index, result.verdict, result.report, delays, result.fault)]

        verdict, fault = (tf.constant(value, tf.int64) for value in (Verdict.APPLY, NO_FAULT))
        start = _Progress(begin, verdict, report, tf.zeros([0], tf.float64), fault)
        shapes = _Progress(*(t.shape for t in start))._replace(delays=tf.TensorShape([None]))
        (reached,) = tf.while_loop(
            lambda now: (now.index < end) & (now.verdict == Verdict.APPLY),
            one_step,
            [start],
            shape_invariants=[shapes],
            parallel_iterations=1,
        )
        return reached._replace(verdict=before_update(reached.verdict))
