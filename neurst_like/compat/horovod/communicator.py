"""Horovod's collectives over one group of ranks, with its errors and its `join`.

Each begins with the roll call of `collectives.peers`. For an all-reduce and an all-gather, the roll
call and the exchange are one function, traced once for each dtype and good for any shape. So an
eager call costs a single dispatch, and a new shape costs nothing. Small tensors, such as a loss,
travel in the roll call itself.
"""

import functools
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.collectives import ops, peers
from neurst_like.collectives.peers import KINDS, CollectiveKind
from neurst_like.collectives.transport import FOLDS, from_bytes, to_bytes
from neurst_like.compat.horovod import errors

_BUCKET_BYTES = 16 << 20
_JOIN = KINDS.index(CollectiveKind.JOIN)
# An all-reduce's number in the roll call is `(length + 1) * len(_REDUCTIONS) + index`, from which
# a rank in `join` knows what zeros to give.
_REDUCTIONS = [
    (op, dtype)
    for op in ("sum", *FOLDS)
    for dtype in (tf.float16, tf.float32, tf.float64, tf.int32, tf.int64)
]
# Running sums and products, since their order is fixed and so every rank rounds alike.
_OVER_ROWS = {
    **FOLDS,
    "sum": lambda rows, axis: tf.cumsum(rows, axis)[-1],
    "product": lambda rows, axis: tf.math.cumprod(rows, axis)[-1],
}
_INT64, _FLOAT64 = tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.float64)


class Communicator:
    """Collectives with no gradients. `name`, and all else that a method takes, must be equal on
    every rank."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.rank, self.size = backend.rank, backend.size
        self._transport = backend.transport
        self._room = peers.payload_bytes(backend.transport)

    def reduce(
        self, tensors: Sequence[tf.Tensor], op: str, before: float, after: float, name: str
    ) -> list[tf.Tensor]:
        """Reduces each tensor, scaled `before` and `after`. Small ones travel in one buffer."""
        results = list(tensors)
        for bucket in _buckets(tensors):
            members = [tensors[index] for index in bucket]
            if len(members) == 1:
                results[bucket[0]] = self._reduce(members[0], op, before, after, name)
                continue
            shapes = [tensor.shape.as_list() for tensor in members]
            joined = tf.concat([tf.reshape(tensor, [-1]) for tensor in members], 0)
            total = self._reduce(joined, op, before, after, f"{name} {shapes}")
            parts = ops.split(total, [tensor.shape.num_elements() for tensor in members])
            for index, part, shape in zip(bucket, parts, shapes, strict=True):
                results[index] = tf.reshape(part, shape)
        return results

    def gather(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        def gather(tensor: tf.Tensor, checksum: tf.Tensor) -> tf.Tensor:
            if self.size == 1:
                return tf.identity(tensor)
            shape, data = tf.shape(tensor, tf.int64), to_bytes(tensor)
            checksum += peers.checksum_of_sizes(shape[1:])
            kind = KINDS.index(CollectiveKind.ALL_GATHER)
            rows, payloads = self._roll_call(kind, checksum, shape[0], data)
            lengths = rows * ops.row_bytes(tensor)
            joined = tf.cond(
                tf.reduce_max(lengths) <= self._room,
                lambda: tf.concat([payloads[r, : lengths[r]] for r in range(self.size)], 0),
                lambda: self._transport.all_gather(data, lengths),
            )
            return ops.as_rows(from_bytes(joined, tensor.dtype), tf.reduce_sum(rows), tensor)

        _require_sendable(tensor, "allgather")
        if tensor.shape.rank == 0:
            raise errors.NoFirstAxisError("allgather needs a first axis. Give it [x], not x.")
        specs = tf.TensorSpec(None, tensor.dtype), _INT64
        checksum = _checksum(f"{name} {tensor.dtype.name}")
        joined = self._call(("gather", tensor.dtype), gather, specs, tensor, checksum)
        if tf.executing_eagerly():
            return joined
        return ops.ensured(joined, tf.TensorShape([None]).concatenate(tensor.shape[1:]))

    def broadcast(self, tensors: Sequence[tf.Tensor], root: int, name: str) -> list[tf.Tensor]:
        for tensor in tensors:
            _require_sendable(tensor, "broadcast")
        self._agree(CollectiveKind.BROADCAST, tensors, f"{name} from {root}")
        return ops.broadcast(self._transport, tensors, root)

    def reduce_scatter(self, tensor: tf.Tensor, name: str) -> tf.Tensor:
        _require_numbers(tensor, "reducescatter")
        _require_rows(tensor, "reducescatter")
        self._agree(CollectiveKind.REDUCE_SCATTER, [tensor], name)
        return ops.reduce_scatter(self._transport, tensor, 1)

    def all_to_all(self, tensor: tf.Tensor, splits: Any, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        """As in Horovod, rows beyond the sum of `splits` are not sent."""
        _require_sendable(tensor, "alltoall")
        _require_rows(tensor, "alltoall")
        if splits is None:
            splits = tf.fill([self.size], tf.shape(tensor, tf.int64)[0] // self.size)
        else:
            splits = tf.convert_to_tensor(splits)
            if not (splits.dtype.is_integer and splits.shape.is_compatible_with([self.size])):
                raise errors.ArgumentError(f"splits must be {self.size} integers, one a rank.")
            splits = tf.ensure_shape(tf.cast(splits, tf.int64), [self.size])
            tensor = tensor[: tf.reduce_sum(splits)]
        shape = tf.shape(tensor, tf.int64)
        checksum = _checksum(f"{name} {tensor.dtype.name}") + peers.checksum_of_sizes(shape[1:])
        rows = self._call_roll(CollectiveKind.ALL_TO_ALL, checksum, shape[0])
        return ops.all_to_all(self._transport, tensor, splits, rows)

    def join(self) -> int:
        """Gives zeros to the others' all-reduces until all have joined. Returns the last to."""
        served = 0
        while True:
            mine = tf.constant([_JOIN, 0, served], tf.int64)
            rows = peers.call_roll(self._transport, mine)[0].numpy()
            active = rows[rows[:, 0] != _JOIN]
            if not len(active):
                return int(np.flatnonzero(rows[:, 2] == rows[:, 2].min())[-1])
            kind, _, number = active[0]
            # `Backend.all_reduce` has the same kind, and the number 0: it knows nothing of `join`.
            if KINDS[kind] != CollectiveKind.ALL_REDUCE or not number or np.ptp(active, 0).any():
                raise errors.MismatchError(peers.described(rows))
            count, index = divmod(int(number), len(_REDUCTIONS))
            op, dtype = _REDUCTIONS[index]
            # A smaller tensor travelled inside the roll call, which has had our zeros already.
            if (count - 1) * dtype.size > self._room:
                self._transport.reduce(tf.zeros([count - 1], dtype), op)
            served += 1

    def _reduce(
        self, tensor: tf.Tensor, op: str, before: float, after: float, name: str
    ) -> tf.Tensor:
        def reduce(tensor: tf.Tensor, checksum: tf.Tensor, *factors: tf.Tensor) -> tf.Tensor:
            if before != 1:
                tensor = scaled(tensor, factors[0])
            if self.size > 1:
                tensor = exchange(tensor, checksum)
            return scaled(tensor, factors[1]) if after != 1 else tf.identity(tensor)

        def exchange(tensor: tf.Tensor, checksum: tf.Tensor) -> tf.Tensor:
            shape, sent = tf.shape(tensor, tf.int64), self._dtype_sent(tensor.dtype)
            vector, length = tf.reshape(tf.cast(tensor, sent), [-1]), tf.size(tensor, tf.int64)
            number = (length + 1) * len(_REDUCTIONS) + _REDUCTIONS.index((op, sent))
            checksum += peers.checksum_of_sizes(shape)
            kind = KINDS.index(CollectiveKind.ALL_REDUCE)
            numbers, payloads = self._roll_call(kind, checksum, number, to_bytes(vector))

            def of_payloads() -> tf.Tensor:
                rows = tf.reshape(from_bytes(tf.reshape(payloads, [-1]), sent), [self.size, -1])
                return _OVER_ROWS[op](rows[:, :length], 0)

            with tf.control_dependencies([numbers]):
                is_small = length * sent.size <= self._room
            total = tf.cond(is_small, of_payloads, lambda: self._transport.reduce(vector, op))
            return tf.cast(tf.reshape(total, shape), tensor.dtype)

        _require_numbers(tensor, "allreduce")
        key = ("reduce", tensor.dtype, op, before != 1, after != 1)
        specs = tf.TensorSpec(None, tensor.dtype), _INT64, _FLOAT64, _FLOAT64
        checksum = _checksum(f"{name} {op} {tensor.dtype.name}")
        factors = _constant(before, tf.float64), _constant(after, tf.float64)
        total = self._call(key, reduce, specs, tensor, checksum, *factors)
        return total if tf.executing_eagerly() else ops.ensured(total, tensor.shape)

    def _dtype_sent(self, dtype: tf.DType) -> tf.DType:
        if dtype == tf.float16 and self._transport.reduces_float16:
            return dtype
        if dtype.is_floating:
            return tf.float64 if dtype.size == 8 else tf.float32
        return tf.int32 if dtype.size < 4 or dtype == tf.int32 else tf.int64

    def _agree(self, kind: CollectiveKind, tensors: Sequence[tf.Tensor], name: str) -> None:
        checksum = _checksum(f"{name} {[(t.dtype.name, str(t.shape)) for t in tensors]}")
        if unknown := [tf.shape(t, tf.int64) for t in tensors if not t.shape.is_fully_defined()]:
            checksum += peers.checksum_of_sizes(tf.concat(unknown, 0))
        self._call_roll(kind, checksum, _constant(0, tf.int64))

    def _call_roll(self, kind: CollectiveKind, checksum: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
        def numbers(index: tf.Tensor, checksum: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
            if self.size == 1:
                return number[tf.newaxis]
            return self._roll_call(index, checksum, number)[0]

        index = _constant(KINDS.index(kind), tf.int64)
        return self._call("roll call", numbers, [_INT64] * 3, index, checksum, number)

    def _call(
        self, key: Hashable, function: Callable[..., Any], specs: Any, *tensors: tf.Tensor
    ) -> tf.Tensor:
        if not tf.executing_eagerly():
            errors.refuse_sessions()
            if self.size > 1:
                peers.refuse_xla()
            return self._transport.traced(("hvd", key), function, *specs)(*tensors)
        traced = self._transport.traced(("hvd", key), function, *specs)
        self.backend.peers.fault = None
        try:
            return private.call_directly(traced, *tensors)
        except tf.errors.OpError:
            fault, self.backend.peers.fault = self.backend.peers.fault, None
            if fault:
                raise fault from None
            raise

    def _roll_call(
        self, kind: Any, checksum: tf.Tensor, number: tf.Tensor, payload: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Every rank's `number` and `payload`, if all gave the same `kind` and `checksum`."""

        def refuse() -> tf.Tensor:
            # Python's exceptions leave a graph as UnknownError. To fail as Horovod does, with a
            # FailedPreconditionError, this reads a variable that doesn't exist.
            with tf.device("CPU:0"):
                noted = tf.numpy_function(self._note_fault, [rows], tf.bool)
                with tf.control_dependencies([noted]):
                    name = "(no variable is at fault: the ranks are out of step)"
                    absent = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=None, shared_name=name)
                    return tf.raw_ops.ReadVariableOp(resource=absent, dtype=tf.int64)

        mine = tf.stack([tf.cast(kind, tf.int64), checksum, number])
        rows, payloads = peers.call_roll(self._transport, mine, payload)
        agreed = tf.reduce_all(rows[:, :2] == mine[:2], 1)
        if isinstance(kind, int) and KINDS[kind] == CollectiveKind.ALL_REDUCE:
            agreed |= rows[:, 0] == _JOIN
        numbers = tf.cond(tf.reduce_all(agreed), lambda: rows[:, 2], refuse)
        return tf.ensure_shape(numbers, [self.size]), payloads

    def _note_fault(self, rows: np.ndarray) -> bool:
        self.backend.peers.fault = errors.MismatchError(peers.described(rows))
        return True


def scaled(tensor: tf.Tensor, factor: Any) -> tf.Tensor:
    """As in Horovod, integers are scaled as float64, and cut towards zero."""
    wide = tf.float32 if tensor.dtype.is_floating and tensor.dtype.size < 8 else tf.float64
    factor = tf.cast(tf.convert_to_tensor(factor, tf.float64), wide)
    return tf.cast(tf.cast(tensor, wide) * factor, tensor.dtype)


def _buckets(tensors: Sequence[tf.Tensor]) -> list[list[int]]:
    """Groups the tensors' indices by dtype, up to a size. One of unknown shape goes alone."""
    if len(tensors) == 1:
        return [[0]]
    buckets: list[list[int]] = []
    filling: dict[tf.DType, tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.shape.is_fully_defined():
            buckets.append([index])
            continue
        size = tensor.shape.num_elements() * tensor.dtype.size
        bucket, filled = filling.get(tensor.dtype, ([], 0))
        if not bucket or filled + size > _BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[tensor.dtype] = bucket, filled + size
    return buckets


def _checksum(text: str) -> tf.Tensor:
    return _constant(zlib.crc32(text.encode()), tf.int64)


def _constant(value: float, dtype: tf.DType) -> tf.Tensor:
    return _eager_constant(value, dtype) if tf.executing_eagerly() else tf.constant(value, dtype)


@functools.lru_cache(maxsize=1024)
def _eager_constant(value: float, dtype: tf.DType) -> tf.Tensor:
    return tf.constant(value, dtype)


def _require_numbers(tensor: tf.Tensor, collective: str) -> None:
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
        raise errors.ArgumentError(f"{collective} can't take a tensor of {tensor.dtype.name}.")


def _require_sendable(tensor: tf.Tensor, collective: str) -> None:
    if tensor.dtype != tf.bool:
        _require_numbers(tensor, collective)


def _require_rows(tensor: tf.Tensor, collective: str) -> None:
    if tensor.shape.rank == 0:
        raise errors.ArgumentError(f"{collective} needs a first axis. Give it [x], not x.")
