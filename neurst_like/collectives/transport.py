"""The five collectives on flat vectors, each built on the one that all engines have: the sum."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol, Self

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.cluster.topology import Topology

BYTE = tf.int8
"""The dtype of data that is only moved. TensorFlow has more GPU kernels for it than for uint8."""

FOLDS = {"min": tf.reduce_min, "max": tf.reduce_max, "product": tf.reduce_prod}
"""What `Transport.reduce` does besides a "sum"."""

_PIECE_VALUES = 1 << 22
# A vector of unknown length is summed in chunks of a fixed one. Each pair is a bound on the
# vector's length, and the length of the chunks for a vector below that bound.
_CHUNKS = ((1 << 12, 1 << 10), (1 << 18, 1 << 14), (1 << 62, 1 << 17))


class Adapter(Protocol):
    """What a transport needs of a `Backend`, which describes each member."""

    name: str
    topology: Topology

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, vector: tf.Tensor) -> tf.Tensor: ...


class Transport:
    """Moves vectors between the replicas of `backend`, one collective at a time.

    An adapter whose engine has a collective of its own overrides that method in a subclass, and
    calls the engine through `in_order`. Nothing here checks that the ranks agree: `Peers` does.
    """

    reduces_float16 = False
    """Whether `reduce` takes float16, besides the dtypes of `Backend.sum`."""

    def __init__(self, backend: Adapter) -> None:
        self.backend = backend
        self._functions: dict[Hashable, Callable[..., tf.Tensor]] = {}
        with tf.device("CPU:0"):
            self._counter = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._read_counter = private.safe_from_any_thread(self._counter.numpy)  # For the heartbeat.

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """The sum of a vector of static length.

        A huge one goes in pieces, since engines keep buffers as long as their longest sum.
        """
        return in_pieces(self._sum_piece, vector, _PIECE_VALUES)

    def reduce(self, vector: tf.Tensor, op: str) -> tf.Tensor:
        """The "sum", or one of `FOLDS`, of a vector whose length may be known only at run time."""
        if op == "sum":
            return self.sum_any_length(vector)
        length, size = tf.size(vector, tf.int64), self.backend.size
        data = self.all_gather(to_bytes(vector), tf.fill([size], length * vector.dtype.size))
        return FOLDS[op](tf.reshape(from_bytes(data, vector.dtype), [size, length]), 0)

    def broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        """`root`'s bytes, whose length is static."""
        length = data.shape[0]
        mine = padded(data if self.backend.rank == root else data[:0], _whole_words(length))
        return to_bytes(self.sum(from_bytes(mine, tf.int64)))[:length]

    def all_gather(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Every replica's bytes, joined in order of rank. Rank `r` gives `lengths[r]` of them."""
        return self.gather_through(self.sum_any_length, data, lengths)

    def gather_through(
        self, add: Callable[[tf.Tensor], tf.Tensor], data: tf.Tensor, lengths: tf.Tensor
    ) -> tf.Tensor:
        """`all_gather` by `add`, a sum of int64 vectors: each has zeros in the others' places."""
        before, total = tf.reduce_sum(lengths[: self.backend.rank]), tf.reduce_sum(lengths)
        after = _whole_words(total) - before - lengths[self.backend.rank]
        placed = tf.concat([tf.zeros([before], BYTE), data, tf.zeros([after], BYTE)], 0)
        return to_bytes(add(from_bytes(placed, tf.int64)))[:total]

    def reduce_scatter(self, vector: tf.Tensor) -> tf.Tensor:
        """This replica's part of the sum of a vector, whose static length the replicas divide."""
        share = vector.shape[0] // self.backend.size
        view = self.sum(vector)[self.backend.rank * share : (self.backend.rank + 1) * share]
        return tf.raw_ops.DeepCopy(x=view)  # Or the whole sum would stay in memory.

    def all_to_all(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """The bytes sent to this replica, in order of rank. `r` sends `lengths[r, s]` to `s`."""
        everything = Transport.all_gather(self, data, tf.reduce_sum(lengths, 1))
        return self.addressed_here(everything, lengths)

    def addressed_here(self, everything: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """Picks this replica's result of `all_to_all` out of all that every replica sent."""
        rank, size = self.backend.rank, self.backend.size
        ends = tf.reshape(tf.cumsum(tf.reshape(lengths, [-1])), [size, size])[:, rank]
        starts = ends - lengths[:, rank]
        return tf.concat([everything[starts[r] : ends[r]] for r in range(size)], 0)

    def gather_counts(self, counts: tf.Tensor) -> tf.Tensor:
        """Every replica's few int64 numbers, as a row each. It is a single sum of a fixed shape."""
        mine = np.arange(self.backend.size)[:, np.newaxis] == self.backend.rank
        rows = tf.constant(mine.astype(np.int64)) * counts
        return tf.reshape(self.sum(tf.reshape(rows, [-1])), rows.shape)

    def sum_any_length(self, vector: tf.Tensor) -> tf.Tensor:
        """The sum of a vector whose length may be known only at run time."""
        if tf.executing_eagerly():
            chunk = next(chunk for limit, chunk in _CHUNKS if len(vector) < limit)
            return self._sum_chunks(vector, chunk)

        def by_length(vector: tf.Tensor) -> tf.Tensor:
            limits, chunks = zip(*_CHUNKS, strict=True)
            passed = tf.cast(tf.size(vector, tf.int64) >= tf.constant(limits, tf.int64), tf.int32)
            branches = [functools.partial(self._sum_chunks, vector, chunk) for chunk in chunks]
            return tf.switch_case(tf.reduce_sum(passed), branches)

        # Not inlined, or its three loops would be copied into the graph of every caller.
        spec = tf.TensorSpec([None], vector.dtype)
        return self.traced(("any length", vector.dtype), by_length, spec, _noinline=True)(vector)

    def among(self, members: Adapter) -> Self:
        """A transport for some of the replicas, whose calls stay in order with this one's."""
        other = copy.copy(self)
        other.backend, other._functions = members, {}
        return other

    def count(self) -> int:
        """Counts entries to and exits from the engine: odd while this process waits in it."""
        return int(self._read_counter())

    def in_order(
        self, key: Hashable, call: Callable[..., tf.Tensor], *tensors: tf.Tensor, static: bool
    ) -> tf.Tensor:
        """Returns `call(*tensors)`, a call of the engine that overlaps or overtakes no other.

        Engines pair collectives by their order or by a name, and a mismatch mixes the wrong
        tensors in silence. So `call` is traced only once for `key`, however often a rank retraces
        its callers, and a counter chains the calls in a graph.

        Args:
            static: Whether `key` implies the length of the first tensor, which is a vector.
        """
        if key not in self._functions:
            specs = [tf.TensorSpec.from_tensor(tensor) for tensor in tensors]
            specs[0] = specs[0] if static else tf.TensorSpec([None], specs[0].dtype)
            self.traced(key, functools.partial(self._counted, call), *specs)
        return self._functions[key](*tensors)

    def traced(
        self, key: Hashable, function: Callable[..., Any], *specs: tf.TensorSpec, **attributes: bool
    ) -> Callable[..., tf.Tensor]:
        """Traces `function` once for `key`, outside whichever graph happens to need it first."""
        if key not in self._functions:
            with tf.init_scope():
                graph = tf.function(function, autograph=False, experimental_attributes=attributes)
                self._functions[key] = graph.get_concrete_function(*specs)
        return self._functions[key]

    def _sum_piece(self, vector: tf.Tensor) -> tf.Tensor:
        def call(vector: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(self.backend.sum(vector), vector.shape)

        return self.in_order(("sum", vector.dtype, vector.shape[0]), call, vector, static=True)

    def _sum_chunks(self, vector: tf.Tensor, chunk: int) -> tf.Tensor:
        length = tf.size(vector, tf.int64)
        rows = tf.reshape(padded(vector, (length // chunk + 1) * chunk), [-1, chunk])
        return tf.reshape(tf.map_fn(self.sum, rows, parallel_iterations=1), [-1])[:length]

    def _counted(
        self, call: Callable[..., tf.Tensor], vector: tf.Tensor, *others: tf.Tensor
    ) -> tf.Tensor:
        """Ties the call to the counter by data, on both sides, since control edges won't hold it.

        Horovod's ops claim to have no state. So TensorFlow would sum a constant just once, while
        it optimises the graph, and would drop the sum on a rank that doesn't use the result.
        Each tie is a slice of the whole vector, whose length the optimiser can't foresee. It
        copies nothing, and reads no value back from a GPU.
        """
        start = tf.zeros([1], tf.int64)
        with tf.device("CPU:0"), tf.control_dependencies([vector, *others]):
            to_the_end = tf.maximum(-self._counter.assign_add(1), [-1])
        result = call(tf.ensure_shape(tf.slice(vector, start, to_the_end), vector.shape), *others)
        length = tf.size(tf.slice(result, start, to_the_end), tf.int64)
        with tf.device("CPU:0"):
            self._counter.assign_add(tf.maximum(-length, 1), read_value=False)
        return result


class InProcess(Transport):
    """For a job of one process, which has no order to keep and no peer to wait for."""

    def __init__(self, backend: Adapter) -> None:
        # No counter: a variable would start TensorFlow before a script has chosen its devices.
        self.backend = backend
        self._functions = {}

    def count(self) -> int:
        return 0

    def _sum_piece(self, vector: tf.Tensor) -> tf.Tensor:
        return self.backend.sum(vector)


def in_pieces(function: Callable[..., tf.Tensor], vector: tf.Tensor, piece: int) -> tf.Tensor:
    """Applies `function` to each `piece` values in turn. The last piece takes the remainder too."""
    length = vector.shape[0]
    if length < 2 * piece:
        return function(vector)
    starts = range(0, length - piece + 1, piece)
    ends = [*starts[1:], length]
    return tf.concat([function(vector[a:b]) for a, b in zip(starts, ends, strict=True)], 0)


def padded(vector: tf.Tensor, length: int | tf.Tensor) -> tf.Tensor:
    """Appends zeros, up to `length`. Not by `tf.pad`, which has no GPU kernel for int64."""
    own = vector.shape[0] if isinstance(length, int) else tf.size(vector, tf.int64)
    return tf.concat([vector, tf.zeros([length - own], vector.dtype)], 0)


def to_bytes(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.bool:
        tensor = tf.cast(tensor, BYTE)
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise TypeError(f"Only booleans, integers and floats can be sent, not {tensor.dtype.name}.")
    return tf.reshape(tf.bitcast(tensor, BYTE), [-1])


def from_bytes(data: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Undoes `to_bytes`, but for the shape."""
    if dtype == tf.bool:
        return tf.cast(data, dtype)
    return tf.bitcast(tf.reshape(data, [-1, dtype.size]) if dtype.size > 1 else data, dtype)


def _whole_words(length: Any) -> Any:
    """Rounds a count of bytes up to int64s, whose sum keeps each byte that the others left zero."""
    return (length + 7) // 8 * 8
