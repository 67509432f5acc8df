"""The five collectives on tensors of any shape and dtype, which travel as a transport's vectors."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from neurst_like.collectives.transport import Transport, from_bytes, in_pieces, padded, to_bytes

_BUCKET_BYTES = 16 << 20


def all_reduce(transport: Transport, tensors: Sequence[tf.Tensor], divisor: int) -> list[tf.Tensor]:
    """Sums `tensors` over replicas in a few flat buffers, and divides them by `divisor`."""
    vectors = [tf.reshape(_widened(tensor), [-1]) for tensor in tensors]
    sums = _fused(vectors, transport.sum, transport.sum_any_length)
    return [
        _shaped_like(_divided(total, divisor, tensor.dtype), tensor)
        for total, tensor in zip(sums, tensors, strict=True)
    ]


def broadcast(transport: Transport, tensors: Sequence[tf.Tensor], root: int) -> list[tf.Tensor]:
    """`root`'s tensors, bit for bit, sent in a few flat buffers."""
    backend = transport.backend

    def static(data: tf.Tensor) -> tf.Tensor:
        return in_pieces(lambda piece: transport.broadcast(piece, root), data, _BUCKET_BYTES)

    def any_length(data: tf.Tensor) -> tf.Tensor:
        lengths = tf.one_hot(root, backend.size, dtype=tf.int64) * tf.size(data, tf.int64)
        return transport.all_gather(data if backend.rank == root else data[:0], lengths)

    vectors = [to_bytes(tensor) for tensor in tensors]
    received = _fused(vectors, static, any_length) if backend.size > 1 else vectors
    return [
        _shaped_like(from_bytes(data, tensor.dtype), tensor)
        for data, tensor in zip(received, tensors, strict=True)
    ]


def all_gather(transport: Transport, tensor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Joins every replica's tensor along the first axis. Rank `r` gives `rows[r]` rows."""
    data = to_bytes(tensor)
    if transport.backend.size > 1:
        data = transport.all_gather(data, rows * row_bytes(tensor))
    return as_rows(from_bytes(data, tensor.dtype), tf.reduce_sum(rows), tensor)


def reduce_scatter(transport: Transport, tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    """This replica's rows of the sum. Where they don't divide, the first ranks get one more."""
    rank, size = transport.backend.rank, transport.backend.size
    if size == 1 or not tensor.shape.num_elements():  # Its size is unknown, or zero.
        (total,) = all_reduce(transport, [tensor], divisor)
        rows = tf.shape(tensor, tf.int64)[0]
        start, end = (r * (rows // size) + tf.minimum(rows % size, r) for r in (rank, rank + 1))
        return total[start:end]
    counts = [len(part) for part in np.array_split(np.arange(tensor.shape[0]), size)]
    width = tensor.shape[1:].num_elements()
    vector = tf.reshape(_widened(tensor), [-1])
    if counts[0] != counts[-1]:
        shares = split(vector, [count * width for count in counts])
        vector = tf.concat([padded(share, counts[0] * width) for share in shares], 0)
    mine = transport.reduce_scatter(vector)[: counts[rank] * width]
    return tf.reshape(_divided(mine, divisor, tensor.dtype), [counts[rank], *tensor.shape[1:]])


def all_to_all(
    transport: Transport, tensor: tf.Tensor, splits: tf.Tensor, rows: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sends `splits[r]` rows to rank `r`. Returns what came, and how many rows from each rank."""
    table = transport.gather_counts(splits)
    # Every rank checks every rank's splits, so that all raise and none is left waiting.
    valid = tf.reduce_all(table >= 0) & tf.reduce_all(tf.reduce_sum(table, 1) == rows)
    problem = "all_to_all's splits must add up to the rows of each rank's tensor. Splits, rows:"
    with tf.device("CPU:0"):
        check = tf.debugging.Assert(valid, [problem, table, rows], 64)
    with tf.control_dependencies([check]):
        data = to_bytes(tensor)
        if transport.backend.size > 1:
            data = transport.all_to_all(data, table * row_bytes(tensor))
    received = table[:, transport.backend.rank]
    return as_rows(from_bytes(data, tensor.dtype), tf.reduce_sum(received), tensor), received


def ensured(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
    """`tf.ensure_shape`, but for a shape of unknown rank, which that op holds no tensor to have."""
    return tensor if shape.rank is None else tf.ensure_shape(tensor, shape)


def _fused(
    vectors: Sequence[tf.Tensor],
    static: Callable[[tf.Tensor], tf.Tensor],
    any_length: Callable[[tf.Tensor], tf.Tensor],
) -> list[tf.Tensor]:
    """Applies a collective to buckets of the vectors of static length, and to each other one."""
    results = [any_length(vector) if vector.shape[0] is None else vector for vector in vectors]
    for bucket in _buckets(vectors):
        joined = static(tf.concat([vectors[index] for index in bucket], 0))
        parts = split(joined, [vectors[index].shape[0] for index in bucket])
        for index, part in zip(bucket, parts, strict=True):
            results[index] = part
    return results


def _buckets(vectors: Sequence[tf.Tensor]) -> Iterator[list[int]]:
    """Groups the indices of the vectors of a static length above zero, by dtype, up to a size."""
    for dtype in dict.fromkeys(vector.dtype for vector in vectors):
        bucket: list[int] = []
        values = 0
        for index, vector in enumerate(vectors):
            if vector.dtype != dtype or not vector.shape[0]:
                continue
            if bucket and (values + vector.shape[0]) * dtype.size > _BUCKET_BYTES:
                yield bucket
                bucket, values = [], 0
            bucket.append(index)
            values += vector.shape[0]
        if bucket:
            yield bucket


def split(vector: tf.Tensor, lengths: list[int]) -> list[tf.Tensor]:
    if vector.dtype.is_floating:
        return tf.split(vector, lengths)
    ends = np.cumsum(lengths).tolist()  # `tf.split` has no GPU kernel for our integers.
    return [vector[end - length : end] for length, end in zip(lengths, ends, strict=True)]


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    """Casts to one of the dtypes that every engine can sum."""
    if tensor.dtype.is_floating:
        return tf.cast(tensor, tf.float64 if tensor.dtype.size == 8 else tf.float32)
    if tensor.dtype.is_integer:
        return tf.cast(tensor, tf.int64)
    raise TypeError(f"Only integers and floats can be summed, not {tensor.dtype.name}.")


def _divided(total: tf.Tensor, divisor: int, dtype: tf.DType) -> tf.Tensor:
    if divisor != 1:
        total = total / divisor if total.dtype.is_floating else total // divisor
    return tf.cast(total, dtype)


def _shaped_like(vector: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.is_fully_defined():
        return tf.reshape(vector, tensor.shape)
    return ensured(tf.reshape(vector, tf.shape(tensor)), tensor.shape)


def row_bytes(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.shape(tensor, tf.int64)[1:]) * tensor.dtype.size


def as_rows(vector: tf.Tensor, rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """`vector` as so many `rows`, each shaped as those of `like`."""
    shaped = tf.reshape(vector, tf.concat([[rows], tf.shape(like, tf.int64)[1:]], 0))
    return ensured(shaped, tf.TensorShape([None]).concatenate(like.shape[1:]))
