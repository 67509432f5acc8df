"""Moves rows of several tables between replicas, all in one collective.

Of N replicas, replica `r` owns the rows whose ids leave `r` when divided by N. An argument of the
type `Each` has an entry for each replica in this process, which in turn has one for each table.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.collectives.transport import from_bytes, to_bytes
from neurst_like.step.core.replicas import from_all, on_each
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.shards import Shards

Each = Sequence[Sequence[tf.Tensor]]

# Bookkeeping is done on the host, which also adds repeated rows in turn. A GPU would add them in
# any order.
HOST = "CPU:0"


class Route:
    """A collective: the way from the replicas that have `ids` to those that own them, and back.

    Attributes:
        ids: For each local replica and table, the ids that it owns, in order of their senders.
    """

    def __init__(self, backend: Backend, ids: Each) -> None:
        self._backend = backend
        with tf.device(HOST):
            grouped = [[_by_owner(own, backend.size) for own in tables] for tables in ids]
            self._orders = [[order for order, _ in tables] for tables in grouped]
            counts = [tf.concat([count for _, count in tables], 0) for tables in grouped]
            # By sender, table and owner.
            self._counts = tf.reshape(from_all(backend, counts), [backend.size, -1, backend.size])
        self.ids = self.to_owners(ids)

    def to_owners(self, rows: Each) -> Each:
        """Takes a row for each id that was given, and returns one for each of `self.ids`."""
        with tf.device(HOST):
            pairs = zip(rows, self._orders, strict=True)
            return self._dealt([list(map(tf.gather, *pair)) for pair in pairs], self._counts)

    def back(self, rows: Each) -> Each:
        """Undoes `to_owners`."""
        with tf.device(HOST):
            came = self._dealt(rows, tf.transpose(self._counts, [2, 1, 0]))
            return [
                list(map(tf.gather, tables, map(tf.math.invert_permutation, orders)))
                for tables, orders in zip(came, self._orders, strict=True)
            ]

    def _dealt(self, rows: Each, counts: tf.Tensor) -> Each:
        backend, size = self._backend, self._backend.size
        if backend.topology.processes == 1:
            pieces = [
                [tf.split(own, counts[sender, i], num=size) for i, own in enumerate(tables)]
                for sender, tables in enumerate(rows)
            ]
            return [
                [tf.concat([part[to] for part in table], 0) for table in zip(*pieces, strict=True)]
                for to in range(size)
            ]
        lengths = counts * _row_bytes(rows[0])[:, tf.newaxis]
        mine = lengths[backend.rank]
        parts = [tf.split(to_bytes(own), mine[i], num=size) for i, own in enumerate(rows[0])]
        data = tf.concat([table[to] for to in range(size) for table in parts], 0)
        data = backend.transport.all_to_all(data, tf.reduce_sum(lengths, 1))
        return [_unpacked(data, lengths[:, :, backend.rank], rows[0], size)]


def gathered(backend: Backend, rows: Each) -> Each:
    """A collective: gives each replica the rows of all, in order of replica."""
    with tf.device(HOST):
        if backend.topology.processes == 1:
            return [[tf.concat(table, 0) for table in zip(*rows, strict=True)]] * len(rows)
        data = [to_bytes(own) for own in rows[0]]
        lengths = from_all(backend, [tf.stack([tf.size(own, tf.int64) for own in data])])
        joined = backend.transport.all_gather(tf.concat(data, 0), tf.reduce_sum(lengths, 1))
        return [_unpacked(joined, lengths, rows[0], backend.size)]


def fetched(arrays: Sequence[Shards], ids: Each) -> Each:
    """A collective: the rows with these ids, from wherever they are."""
    backend = arrays[0].backend
    route = Route(backend, ids)

    def read(local: int, asked: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(arrays, asked, strict=True)
        return [array.local[local].sparse_read(own // backend.size) for array, own in pairs]

    return route.back(on_each(backend, read, route.ids))


def held(variable: keras.Variable, backend: Backend) -> Sequence[tf.Variable]:
    """What each local replica has of `variable`: its own rows, or all of them."""
    split = shards.of(variable)
    return split.local if split else backend.copies(variable)


def share_reads_again(variable: tf.Variable) -> None:
    """After a variable was used by rows, TensorFlow copies all of it at each plain read."""
    tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def _by_owner(ids: tf.Tensor, replicas: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The order that groups `ids` by owner, and how many each owner has."""
    owners = tf.cast(ids % replicas, tf.int32)
    order = tf.concat(tf.dynamic_partition(tf.range(tf.size(ids)), owners, replicas), 0)
    return order, tf.math.unsorted_segment_sum(tf.ones_like(ids), owners, replicas)


def _row_bytes(tables: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.constant([t.shape[1:].num_elements() * t.dtype.size for t in tables], tf.int64)


def _unpacked(
    data: tf.Tensor, lengths: tf.Tensor, likes: Sequence[tf.Tensor], senders: int
) -> list[tf.Tensor]:
    """Each table's rows, from bytes that lie by sender and then by table."""
    count = len(likes)
    parts = tf.split(data, tf.reshape(lengths, [-1]), num=senders * count)
    return [
        tf.reshape(from_bytes(tf.concat(parts[i::count], 0), like.dtype), [-1, *like.shape[1:]])
        for i, like in enumerate(likes)
    ]
