"""The order in which exact mode adds a step's micro-batches: one tree, whoever holds which.

The tree halves the micro-batches again and again, with the longer half first. Six are added as
((0 + 1) + 2) + ((3 + 4) + 5). Each replica holds a run of them, and adds up the subtrees that lie
wholly in its run. The sums of those subtrees are then added across replicas.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.step.core.phase import MicroBatches
from neurst_like.step.core.replicas import from_all, on_each


class Schedule(NamedTuple):
    """A walk of the tree, for a stack machine: push a term, then add the top two, so many times.

    Attributes:
        additions: For each micro-batch, how many its replica makes after pushing it.
        subtrees: For each replica, how many sums that leaves on its stack.
        last_additions: For each of those sums in the job, how many follow its push.
        firsts: For each replica, its first micro-batch.
    """

    additions: tf.Tensor
    subtrees: tf.Tensor
    last_additions: tf.Tensor
    firsts: tf.Tensor


@dataclasses.dataclass(frozen=True)
class SumOrder:
    """Gives each step's schedule. `counts` are each replica's micro-batches, if those are fixed."""

    backend: Backend
    counts: tuple[int, ...] | None

    @functools.cached_property
    def fixed(self) -> Schedule | None:
        """The schedule of every step, as arrays."""
        if self.counts is None:
            return None
        with tf.init_scope():
            return Schedule(*(part.numpy() for part in schedule(tf.constant(self.counts))))

    @property
    def is_plain(self) -> bool:
        """Whether a running sum on each replica, and the engine's sum of those, keep the order."""
        fixed = self.fixed
        return fixed is not None and fixed.subtrees.sum() <= 2 and _is_running_sum(fixed)

    def of_step(self, micro_batches: MicroBatches) -> Schedule:
        """In the step, a collective."""
        if self.fixed is not None:
            return self.fixed
        step = micro_batches.step
        own = on_each(
            self.backend,
            lambda _, block: tf.gather(block.bounds, [step + 1]) - tf.gather(block.bounds, [step]),
            micro_batches.blocks,
        )
        return schedule(tf.cast(from_all(self.backend, own)[:, 0], tf.int32))


def schedule(counts: tf.Tensor) -> Schedule:
    """That for replicas which have `counts` micro-batches, in order of rank."""
    with tf.device("CPU:0"):
        ends = tf.cumsum(counts)
        leaves = tf.range(ends[-1])
        owners = tf.searchsorted(ends, leaves, "right")
        # Each addition joins the micro-batches before some cut to those after it.
        firsts, lasts = _spans(leaves[1:], ends[-1])
        is_shared = tf.gather(owners, firsts) != tf.gather(owners, lasts)
        shared = tf.cast(is_shared, tf.int32)
        begins_subtree = tf.concat([tf.ones_like(leaves[:1]), shared], 0)
        subtree_of = tf.cumsum(begins_subtree) - 1
        count = tf.math.unsorted_segment_sum
        return Schedule(
            count(1 - shared, lasts, ends[-1]),
            count(begins_subtree, owners, counts.shape[0]),
            count(shared, tf.gather(subtree_of, lasts), tf.reduce_sum(begins_subtree)),
            ends - counts,
        )


def _spans(cuts: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each cut: the first and the last micro-batch of the subtree that it halves."""

    def middles(starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        return (starts + ends + 1) // 2

    def into_half(starts: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = middles(starts, ends)
        return tf.where(middle < cuts, middle, starts), tf.where(middle > cuts, middle, ends)

    starts, ends = tf.while_loop(
        lambda starts, ends: tf.reduce_any(middles(starts, ends) != cuts),
        into_half,
        (tf.zeros_like(cuts), tf.zeros_like(cuts) + count),
    )
    return starts, ends - 1


def _is_running_sum(fixed: Schedule) -> bool:
    """Whether each micro-batch but a replica's first is added as soon as it is pushed."""
    is_later = ~np.isin(np.arange(len(fixed.additions)), fixed.firsts)
    return np.array_equal(fixed.additions, is_later)
