"""Marks a Keras variable whose values are split over the replicas, by rows as in `rows.py`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.step.sharding.rows import common, in_pieces, matrix_shape, places

_SHARDS = "_neurst_like_shards"
_KEPT_OUT = "_neurst_like_kept_out"


def strided(rows: int, replicas: int) -> tuple[range, ...]:
    """Deals the rows out in turn, which spreads a table's popular rows over all replicas."""
    return tuple(range(replica, rows, replicas) for replica in range(replicas))


@dataclasses.dataclass(frozen=True, eq=False)
class Shards:
    """Where the rows of one array are.

    Attributes:
        shape: That of the whole array.
        rows: Those of each replica of the job. Together they have each row once.
        local: For each of `backend.devices`, a variable that starts with that replica's rows.
    """

    shape: tuple[int, ...]
    rows: Sequence[range]
    local: Sequence[tf.Variable]
    backend: Backend

    @property
    def width(self) -> int:
        return matrix_shape(self.shape)[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.local[0].dtype.as_numpy_dtype)

    @property
    def local_rows(self) -> list[range]:
        return [self.rows[replica] for replica in self.backend.local_replicas]

    def in_pieces(self, rows: range) -> list[range]:
        return in_pieces(rows, self.width * self.dtype.itemsize)

    def values(self) -> list[np.ndarray]:
        """Each local replica's rows, as a matrix. On a CPU, these are views and not copies."""
        # After a sparse update, a plain read would copy the variable.
        arrays = [as_array(variable.read_value_no_copy()) for variable in self.local]
        pairs = zip(arrays, self.local_rows, strict=True)
        return [array.reshape(-1, self.width)[: len(rows)] for array, rows in pairs]

    def fill(self, read: Callable[[range], np.ndarray]) -> None:
        """Gives the local replicas their rows, which `read` is asked for a piece at a time."""
        for variable, rows in zip(self.local, self.local_rows, strict=True):
            if variable.shape[1:] == [self.width]:
                for piece in self.in_pieces(rows):
                    values = np.reshape(read(piece), (-1, self.width))
                    variable[places(piece, rows)].assign(values)
            elif rows:
                whole = np.concatenate([read(piece) for piece in self.in_pieces(rows)])
                variable.assign(whole.reshape(variable.shape))

    def pieces(self) -> Iterator[np.ndarray]:
        """A collective: gives every process the whole array, as matrices of consecutive rows."""
        mine = self.values()
        for wanted in self.in_pieces(range(matrix_shape(self.shape)[0])):
            pairs = zip(mine, self.local_rows, strict=True)
            own = [values[places(common(rows, wanted), rows)] for values, rows in pairs]
            parts = [part for each in self.backend.peers.all_gather_object(own) for part in each]
            piece = np.empty((len(wanted), self.width), self.dtype)
            for rows, part in zip(self.rows, parts, strict=True):
                piece[places(common(rows, wanted), wanted)] = part
            yield piece


def mark(variable: keras.Variable, shards: Shards | None) -> None:
    """From now on checkpoints, hashes and broadcasts go by `shards`, and not by `variable`."""
    setattr(variable, _SHARDS, shards)


def of(variable: keras.Variable) -> Shards | None:
    return getattr(variable, _SHARDS, None)


def whole_shape(variable: keras.Variable) -> tuple[int, ...]:
    return tuple((of(variable) or variable).shape)


def keep_out(weight: keras.Variable) -> None:
    """Makes `shard_optimizer` leave a weight and its slots alone, as it does a marked one."""
    setattr(weight, _KEPT_OUT, True)


def is_kept_out(weight: keras.Variable) -> bool:
    return hasattr(weight, _KEPT_OUT) or of(weight) is not None


def as_array(tensor: tf.Tensor) -> np.ndarray:
    """Shares a large CPU tensor's memory, which `numpy()` would copy."""
    shares = tensor.dtype == tf.float32 and tensor.shape.rank and "CPU" in tensor.backing_device
    return np.asarray(memoryview(tensor) if shares else tensor.numpy())
