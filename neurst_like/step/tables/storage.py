"""What stands behind a Keras variable whose rows are split over the replicas."""

import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.collectives.peers import CollectiveKind, refuse_xla
from neurst_like.errors import ConfigError
from neurst_like.step.core.replicas import on_each
from neurst_like.step.sharding import shards
from neurst_like.step.tables import initial, routing
from neurst_like.step.tables.initial import ReadBlock
from neurst_like.step.tables.server import RowServer
from neurst_like.step.tracing.lookups import used_whole

_BLOCK_VALUES = 1 << 20


class SplitStorage:
    """Takes the place of the TensorFlow variable. The Keras one keeps its name and whole shape.

    Attributes:
        shards: This process's rows.
        server, place: What reads the other rows, and which of its arrays this is.
        announce: Set on the chief while it alone assigns. It tells the others to take the values.
    """

    def __init__(self, variable: keras.Variable, backend: Backend) -> None:
        self.path, self.shape = variable.path, variable.shape
        self.dtype = tf.as_dtype(variable.dtype)
        rows, width = variable.shape
        share = (-(-rows // backend.size), width)  # Some replicas have a row to spare.
        with tf.init_scope(), private.outside_strategy():
            local = on_each(
                backend, lambda _: tf.Variable(tf.zeros(share, self.dtype), trainable=False)
            )
        self.shards = shards.Shards(
            (rows, width), shards.strided(rows, backend.size), local, backend
        )
        self._servers: list[RowServer] = []
        self.read_through(RowServer([self.shards]), 0)
        self.announce: Callable[[], Any] | None = None
        self._backend = backend

    def read_through(self, server: RowServer, place: int) -> None:
        self.server, self.place = server, place
        self._servers.append(server)  # Another rank may have traced a function with an older one.

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        """The rows with these int64 ids, which may have any shape."""
        if private.is_exporting():
            raise ConfigError(
                f"{self.path} is split over the replicas by shard_embeddings, so it can't be "
                "exported from here. Save the model, load it again, and export that."
            )
        refuse_xla()
        rows = self.server.rows({self.place: tf.reshape(ids, [-1])})[self.place]
        rows = tf.reshape(rows, tf.concat([tf.shape(ids), self.shape[1:]], 0))
        rows.set_shape(ids.shape.concatenate(self.shape[1:]))
        return rows

    def copy_to(self, array: Any) -> Any:
        for start, end in self._blocks():
            array[start:end] = self.rows(tf.range(start, end, dtype=tf.int64)).numpy()
        return array

    def write(self, read: ReadBlock) -> None:
        """Reads the whole array, a block at a time, and keeps this process's rows."""
        size = self._backend.size
        with tf.init_scope():
            for start, end in self._blocks():
                block = np.asarray(read(start, end), self.dtype.as_numpy_dtype)
                pairs = zip(self._backend.local_replicas, self.shards.local, strict=True)
                for replica, variable in pairs:
                    ids = np.arange(start + (replica - start) % size, end, size)
                    rows = tf.IndexedSlices(
                        tf.constant(block[ids - start]), tf.constant(ids // size)
                    )
                    variable.scatter_update(rows)
            for variable in self.shards.local:
                routing.share_reads_again(variable)

    def write_chiefs(self, array: Any) -> None:
        """A collective: takes the values of the chief's `array`."""
        backend = self._backend
        self.write(
            lambda start, end: backend.peers.broadcast_object(
                np.asarray(array[start:end]) if backend.is_chief else None
            )
        )

    def assign(self, array: Any) -> None:
        """A collective, in which every rank gives the same whole array."""
        if tuple(array.shape) != tuple(self.shape):
            raise ValueError(f"{self.path} has the shape {self.shape}, and not {array.shape}.")
        if self.announce:
            self.announce()
            self.write_chiefs(array)
            return
        peers = self._backend.peers
        checksums: list[int] = []

        def read(start: int, end: int) -> np.ndarray:
            block = np.ascontiguousarray(array[start:end])
            checksums.append(zlib.crc32(block.view(np.uint8).data))
            return block

        peers.barrier(CollectiveKind.ASSIGN)  # Another rank may still be reading these rows.
        self.write(read)
        if any(x != checksums for x in peers.all_gather_object(checksums, CollectiveKind.ASSIGN)):
            raise ConfigError(
                f"The ranks did not all assign the same values to {self.path}. Under "
                "shard_embeddings each keeps its own rows of what it is given, so every rank must "
                "give load_weights or set_weights the same weights."
            )

    def numpy(self) -> np.ndarray:
        return self.copy_to(np.empty(self.shape, self.dtype.as_numpy_dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> NoReturn:
        raise used_whole(self.path)

    def _blocks(self) -> Iterator[tuple[int, int]]:
        rows, width = self.shape
        step = 4 * max(1, _BLOCK_VALUES // (4 * width))
        return ((start, min(start + step, rows)) for start in range(0, rows, step))


def of(variable: Any) -> SplitStorage | None:
    storage = private.storage(variable) if isinstance(variable, keras.Variable) else None
    return storage if isinstance(storage, SplitStorage) else None


def made_split(
    make: Callable[[Any], keras.Variable], initializer: Any, backend: Backend
) -> keras.Variable:
    """A collective: `make(initializer)`, as a variable that is never whole."""
    with private.outside_stateless_scope(), tf.init_scope():
        with private.storage_of_any_shape():
            variable = make(lambda shape, dtype: tf.zeros([0, *shape[1:]], dtype))
        initializer = keras.initializers.get(initializer)
        read, storage = initial.blocks_of(initializer, variable, backend), _split(variable, backend)
        if type(initializer) is not keras.initializers.Zeros:  # The rows start as zeros.
            storage.write(read)
    return variable


def split(variable: keras.Variable, backend: Backend) -> None:
    """A collective: splits a variable that was made whole, with the chief's values."""
    if of(variable) is None:
        whole = shards.as_array(backend.copies(variable)[0].read_value_no_copy())
        _split(variable, backend).write_chiefs(whole)


def join(variable: keras.Variable, backend: Backend) -> None:
    """A collective: makes a split variable whole again, on every replica."""
    if storage := of(variable):
        whole = np.concatenate(list(storage.shards.pieces()))
        shards.mark(variable, None)
        with backend.scope():
            private.renew_storage(variable, whole)


def save(variable: keras.Variable, store: Any, key: str) -> None:
    """For `save_own_variables`. A split variable goes into the file a block at a time."""
    storage, shape = of(variable), tuple(variable.shape)
    array = storage and private.new_array_on_disk(store, key, shape, variable.dtype)
    if storage is None or array is None:
        store[key] = variable.numpy()
    else:
        storage.copy_to(array)


def load(variable: keras.Variable, store: Any, key: str) -> None:
    """Undoes `save`."""
    if storage := of(variable):
        storage.assign(private.array_on_disk(store, key))
    else:
        variable.assign(store[key])


def load_on_chief(
    variables: Sequence[keras.Variable], backend: Backend, assign: Callable[[], None]
) -> None:
    """A collective: calls `assign` on the chief. What it gives a split variable reaches all."""
    storages = list(filter(None, map(of, variables)))
    if not backend.is_chief:
        while storages and (index := backend.peers.broadcast_object(None)) is not None:
            storages[index].write_chiefs(None)
        return
    try:
        for index, storage in enumerate(storages):
            storage.announce = functools.partial(backend.peers.broadcast_object, index)
        assign()
    finally:
        for storage in storages:
            storage.announce = None
    if storages:
        backend.peers.broadcast_object(None)


def _split(variable: keras.Variable, backend: Backend) -> SplitStorage:
    storage = SplitStorage(variable, backend)
    private.replace_storage(variable, storage)
    shards.mark(variable, storage.shards)
    return storage
