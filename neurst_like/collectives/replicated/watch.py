"""Stops a job whose ranks reduce their gradients, and yet hold different weights.

Each update leaves a fingerprint of the weights that it started from. The ranks compare those every
so often, and once more as the script ends. The weights themselves would not do for that, since the
chief may by then have loaded its best checkpoint.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.collectives.checksums import checksums
from neurst_like.collectives.peers import Peers
from neurst_like.collectives.replicated import layers
from neurst_like.errors import TrainingError

Sum = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]

# The first comparison is this late because scripts broadcast after their first step, which may
# reduce many times. It is prime so that each model of a GAN gets its turn.
REDUCTIONS_PER_COMPARISON = 101
# GPUs add sparse gradients in any order, so equal updates may differ in their last bits.
_TOLERANCE = 1e-4
_SAMPLE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Group:
    """The ranks that reduce together: their ranks in the job, their roll call and their sum."""

    ranks: tuple[int, ...]
    peers: Peers
    sum: Sum


@dataclasses.dataclass(frozen=True)
class _Record:
    """The fingerprints of a watch's last update. It outlives the model.

    Attributes:
        updates: For each variable, a number that ranks share if they made the same update. 0 is
            no update.
    """

    ranks: tuple[int, ...] | None
    names: list[str]
    updates: tf.Variable
    fingerprints: tf.Variable
    watch: weakref.ref["Watch"]


_records: list[_Record] = []


class Watch:
    """Over one list of trained variables. `group` is None if the script reduces by itself."""

    def __init__(self, trained: list[Any], gradients: list[Any], group: Group | None) -> None:
        self.trained = trained
        self.statistics = layers.moving_statistics(trained) if group else []
        self.group = group
        frozen = layers.frozen_weights(trained) if group else []
        self._watched = trained + frozen
        # A sample spares each step a pass over weights that it otherwise leaves alone.
        self._readers = [
            *(_rows if isinstance(g, tf.IndexedSlices) else tf.identity for g in gradients),
            *[_start] * len(frozen),
        ]
        count, names = len(self._watched), list(map(layers.name_of, self._watched))
        with tf.init_scope():
            updates = tf.Variable(tf.zeros([count], tf.int64), trainable=False)
            fingerprints = tf.Variable(tf.zeros([count, 2]), trainable=False)
        ranks = group.ranks if group else None
        self.record = _Record(ranks, names, updates, fingerprints, weakref.ref(self))
        _records.append(self.record)
        self._traced = tf.function(self._count_and_compare, autograph=False)

    @staticmethod
    def of(variables: Sequence[Any], gradients: Sequence[Any], group: Group | None) -> "Watch":
        make = functools.partial(Watch, list(variables), list(gradients), group)
        return layers.kept_with(variables, group and group.ranks, make)

    def note_update(self, gradients: Sequence[Any]) -> None:
        """For a script that reduces by itself. Ranks with equal gradients made the same update."""
        values = [0 if g is None else getattr(g, "values", g) for g in gradients]
        self._note(tf.fill([len(values)], tf.reduce_sum(checksums(values))))

    def note_reduction(self) -> None:
        """A collective of the group."""
        (self._traced if tf.executing_eagerly() else self._count_and_compare)()

    def _count_and_compare(self) -> None:
        group = self.group
        assert group
        average(self.statistics, group.sum)
        count = _reductions_of(group.ranks).assign_add(1).read_value()
        mine = self._note(tf.fill([len(self._watched)], count))

        def compare() -> None:
            (mean,) = _mean([tf.cast(mine, tf.float64)], group.sum)
            with tf.device("CPU:0"):
                tf.numpy_function(self._require_close, [mine, mean], [])

        tf.cond(count % REDUCTIONS_PER_COMPARISON == 0, compare, lambda: None)

    def _note(self, updates: tf.Tensor) -> tf.Tensor:
        pairs = zip(self._readers, self._watched, strict=True)
        mine = fingerprints([read(layers.stored(variable)) for read, variable in pairs])
        self.record.updates.assign(updates)
        self.record.fingerprints.assign(mine)
        return mine

    def _require_close(self, mine: np.ndarray, mean: np.ndarray) -> None:
        if self.group and (apart := are_apart(mine, mean)).any():
            self.group.peers.fault = drifted(self.record.names[apart.argmax()])
            raise self.group.peers.fault


def after_reduction(gradients: Sequence[Any], sources: Sequence[Any], group: Group) -> None:
    """A collective, once `sources`' gradients have been reduced and before they are applied.

    It also gives every rank the mean of their batch norms' moving statistics.
    """
    pairs = [
        (source, gradient)
        for source, gradient in zip(sources, gradients, strict=True)
        if isinstance(source, keras.Variable | tf.Variable) and source.shape.is_fully_defined()
    ]
    if pairs:
        variables, present = zip(*pairs, strict=True)
        Watch.of(variables, present, group).note_reduction()


def are_reduced(variables: Iterable[Any]) -> bool:
    """Whether a wrapped tape or optimizer has reduced the gradients of any."""
    own = layers.ids(variables)
    return any(watch.group and own & layers.ids(watch.trained) for watch in _alive())


def forget(variables: Iterable[Any]) -> None:
    """They have been broadcast, so it no longer matters if they differed at the last update."""
    own = layers.ids(variables)
    for watch in _alive():
        if own & layers.ids(watch.trained):
            watch.record.updates.assign(tf.zeros_like(watch.record.updates))


def updated_while_joined(group: Group) -> list[Watch]:
    """A collective, as `join` ends: the watches whose weights some ranks have fallen behind in."""
    # A key must name the same watch on every rank: it is the shapes of the watch's weights, and the
    # number of newer watches that have those shapes.
    watches: dict[tuple[str, int], Watch] = {}
    for watch in reversed(_alive()):
        if watch.record.ranks == group.ranks:
            shapes = str([tuple(variable.shape) for variable in watch.trained])
            watches[shapes, sum(shapes == other for other, _ in watches)] = watch
    counter = _reductions_of(group.ranks)
    mine = int(counter), {key: int(watch.record.updates[0]) for key, watch in watches.items()}
    counts, updates = zip(*group.peers.all_gather_object(mine), strict=True)
    counter.assign(max(counts))
    common = sorted(key for key in watches if all(key in each for each in updates))
    return [watches[key] for key in common if any(each[key] > min(counts) for each in updates)]


def require_last_updates_equal(peers: Peers) -> None:
    """A collective of the whole job, as the script ends."""
    mine = {
        (record.ranks, int(update), index): (name, fingerprint)
        for record in _records
        for index, (name, update, fingerprint) in enumerate(
            zip(record.names, record.updates.numpy(), record.fingerprints.numpy(), strict=True)
        )
        if update
    }
    first_seen: dict[Hashable, np.ndarray] = {}
    for records in peers.all_gather_object(list(mine.items())):
        for key, (name, fingerprint) in records:
            if are_apart(fingerprint, first_seen.setdefault(key, fingerprint)):
                raise drifted(name)


def average(variables: Sequence[Any], sum_: Sum) -> None:
    """A collective: gives each variable its mean over the ranks."""
    if variables:
        means = _mean([layers.stored(variable).read_value() for variable in variables], sum_)
        for variable, mean in zip(variables, means, strict=True):
            layers.stored(variable).assign(mean)


def fingerprints(values: Sequence[tf.Tensor]) -> tf.Tensor:
    """A row for each value: its sum and its norm. Close values have close rows."""
    floats = [tf.cast(tf.stop_gradient(value), tf.float32) for value in values]
    sums = tf.stack([tf.reduce_sum(value) for value in floats])
    return tf.stack([sums, tf.sqrt(2 * tf.stack([tf.nn.l2_loss(value) for value in floats]))], 1)


def are_apart(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair of fingerprints, whether they differ by more than rounding."""
    scale = np.maximum(np.abs(first), np.abs(second)).max(axis=-1)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(first - second).max(axis=-1) > _TOLERANCE * scale)


def drifted(name: str) -> TrainingError:
    return TrainingError(
        f"The ranks reduce their gradients, but hold different values in '{name}', so they are "
        "not training one model. Broadcast all the weights before training, give every rank the "
        "same learning rate, and change no weight on one rank alone."
    )


def _mean(tensors: list[tf.Tensor], sum_: Sum) -> list[tf.Tensor]:
    """Over the ranks that take part: one that is in `join` adds zeros, and to the count too."""
    count, *totals = sum_([tf.ones([], tensors[0].dtype), *tensors])
    return [total / tf.cast(count, total.dtype) for total in totals]


def _alive() -> list[Watch]:
    return [watch for record in _records if (watch := record.watch())]


@functools.cache
def _reductions_of(ranks: tuple[int, ...]) -> tf.Variable:
    """How many reductions of gradients a group has made."""
    with tf.init_scope():
        return tf.Variable(0, dtype=tf.int64, trainable=False)


def _rows(table: tf.Variable) -> tf.Tensor:
    """A plain read would copy a variable that gets sparse updates."""
    return tf.gather(table, tf.range(min(table.shape[0], _SAMPLE_ROWS)))


def _start(variable: tf.Variable) -> tf.Tensor:
    return tf.reshape(variable, [-1])[:_SAMPLE_ROWS]
