"""The compiled training step: sum the micro-batches, reduce once, update."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like.contracts.backend import Backend
from neurst_like.errors import NotFiniteError
from neurst_like.training.feed import BatchSpec, Block
from neurst_like.training.sums import Partial, Summation
from neurst_like.training.update import Update
from neurst_like.training.xla import Function, compiled


class Stop(enum.IntEnum):
    """Why a rank asks all to stop. Each reason has a flag in the reduced buffer."""

    SIGNAL = 0
    CALLBACK = 1


class _Verdict(enum.IntEnum):
    APPLIED = 0
    REGRID = 1
    NOT_FINITE = 2
    NO_DATA = 3
    STOP = 4  # Plus the reason.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How far a call came. Every rank learns of a stop at the same step, which is not taken."""

    steps: int
    stop: Stop | None = None
    out_of_data: bool = False


class Step:
    """Takes several steps in each call of one compiled loop.

    The loop ends early at anything unusual, which every rank reads from the same reduced buffer,
    and Python deals with it.

    Attributes:
        grid: Exact mode's state. Empty in float mode.
        tally: Sums of the loss, its weight and metric state, since the owner last cleared them.
        rounded_to_zero: For each segment, the values that exact mode has added as zero.
        skipped: The steps skipped because a scaled loss overflowed.
    """

    def __init__(
        self,
        contribute: Function,
        weights: Sequence[Any],
        spec: BatchSpec,
        summation: Summation,
        update: Update,
        backend: Backend,
        use_xla: bool,
        one_each: bool,
        uses_xla: bool,
    ) -> None:
        self.uses_xla = uses_xla
        self.layout = summation.layout
        self.spec = spec
        self.trained = update.trained
        self.grid = summation.initial_grid()
        self.tally = np.zeros(self.layout.tally_size)
        self.rounded_to_zero = np.zeros(len(self.layout.segments), np.int64)
        self.skipped = 0
        self._contribute = contribute
        self._weights = weights
        self._sum = summation
        self._update = update
        self._backend = backend
        self._one_each = one_each
        exact = self.grid.size > 0
        self._encode = compiled(summation.encode, use_xla) if exact else summation.encode
        self._judge = compiled(self._verdict, use_xla)
        self._apply = [
            compiled(lambda *args, replica=replica: self._applied(replica, *args), use_xla)
            for replica in range(len(backend.devices))
        ]
        state = [self.grid, self.tally, self.rounded_to_zero]
        self._loop = tf.function(self._steps, autograph=False).get_concrete_function(
            [spec.block_signature] * len(backend.devices),
            tf.TensorSpec([2 + len(Stop)], tf.int64),
            *(tf.TensorSpec(array.shape, array.dtype) for array in state),
        )

    def run(
        self, blocks: list[Block], begin: int, end: int, first_step: int, wish: Stop | None = None
    ) -> Outcome:
        """Takes steps `begin` to `end` of `blocks`, which start at the run's `first_step`."""
        flags = [wish == reason for reason in Stop]
        index = begin
        while index < end:
            control = tf.constant(np.array([index, end, *flags], np.int64))
            state = map(tf.constant, (self.grid, self.tally, self.rounded_to_zero))
            *small, buffer = self._loop(blocks, control, *state)
            reached, verdict, self.grid, self.tally, self.rounded_to_zero = (
                t.numpy() for t in small
            )
            index = int(reached)
            if verdict >= _Verdict.STOP:
                return Outcome(index - begin, stop=Stop(verdict - _Verdict.STOP))
            if verdict == _Verdict.NO_DATA:
                return Outcome(index - begin, out_of_data=True)
            if verdict == _Verdict.NOT_FINITE:
                if not self._update.back_off():
                    segment = self._sum.first_not_finite(buffer.numpy())
                    raise NotFiniteError(first_step + index + 1, segment.label if segment else "")
                self.skipped += 1
                index += 1
        return Outcome(index - begin)

    def _steps(
        self, blocks: list[Block], control: tf.Tensor, *state: tf.Tensor
    ) -> Sequence[tf.Tensor]:
        begin, end, stop = control[0], control[1], control[2:]
        devices = self._backend.devices

        def one_step(index: tf.Tensor, _: tf.Tensor, *carried: tf.Tensor) -> Sequence[tf.Tensor]:
            grid, tally, lost, _ = carried
            buffers = []
            for local, replica in enumerate(self._backend.local_replicas):
                with tf.device(devices[local]):
                    partial = self._accumulate(local, blocks[local], index, grid)
                    buffers.append(self._sum.seal(partial, replica, stop))
            totals = self._backend.sum_each(buffers)
            verdict, next_grid = self._judge(totals[0], grid)

            def apply() -> Sequence[tf.Tensor]:
                results = []
                for device, function, total in zip(devices, self._apply, totals, strict=True):
                    with tf.device(device):
                        results.append(function(total, grid, tally, lost))
                return index + 1, *results[0], tf.zeros([0], totals[0].dtype)

            def keep() -> Sequence[tf.Tensor]:
                return index, tally, lost, totals[0]

            reached, *sums, evidence = tf.cond(verdict == _Verdict.APPLIED, apply, keep)
            return reached, verdict, next_grid, *sums, evidence

        dtype = tf.int64 if self.grid.size else self.layout.dtype
        start = (begin, tf.constant(_Verdict.APPLIED, tf.int64), *state, tf.zeros([0], dtype))
        return tf.while_loop(
            lambda index, verdict, *_: (index < end) & (verdict == _Verdict.APPLIED),
            one_step,
            start,
            shape_invariants=(*(part.shape for part in start[:-1]), tf.TensorShape([None])),
            parallel_iterations=1,
        )

    def _accumulate(self, local: int, block: Block, step: tf.Tensor, grid: tf.Tensor) -> Partial:
        """One micro-batch at a time, so that only one's activations are ever in memory."""
        values = [tf.convert_to_tensor(self._backend.copies(w)[local]) for w in self._weights]
        loss_scale = self._update.loss_scale(local)

        def one(index: tf.Tensor) -> Partial:
            arrays = self.spec.unpack(block, index)
            flat = self._contribute(values, arrays, tf.gather(block.keys, index), loss_scale)
            return self._encode(flat, grid)

        if self._one_each:
            return one(step)
        end = tf.gather(block.bounds, step + 1)
        return tf.while_loop(
            lambda index, _: index < end,
            lambda index, partial: (index + 1, self._sum.add(partial, one(index))),
            (tf.gather(block.bounds, step), self._sum.nothing()),
            parallel_iterations=1,
        )[1]

    def _verdict(self, total: tf.Tensor, grid: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        reading = self._sum.read(total, grid)
        cases = [
            *((reading.stop[reason.value], _Verdict.STOP + reason) for reason in Stop),
            (~reading.finite, _Verdict.NOT_FINITE),
            (~reading.fits, _Verdict.REGRID),
            (self.layout.scalar(total, "count") == 0, _Verdict.NO_DATA),
        ]
        verdict = tf.constant(_Verdict.APPLIED, tf.int64)
        for condition, code in reversed(cases):
            verdict = tf.where(condition, tf.constant(code, tf.int64), verdict)
        return verdict, tf.where(verdict <= _Verdict.REGRID, reading.grid, grid)

    def _applied(
        self, local: int, total: tf.Tensor, grid: tf.Tensor, tally: tf.Tensor, lost: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        flat = self._sum.decode(total, grid)
        penalty = self._update.apply(local, self.layout, flat)
        sums = tf.cast(flat[: self.layout.tally_size], tf.float64)
        loss = tf.one_hot(0, self.layout.tally_size, dtype=tf.float64)
        sums += loss * penalty * self.layout.scalar(sums, "weight")
        return tally + sums, lost + self._sum.rounded_to_zero(total)
