"""More of support.cases: the collectives. tests/backends/test_contract.py judges them."""

import os
import time
from unittest import mock

import keras
import numpy as np
import psutil
import tensorflow as tf

from neurst_like import ConfigError, TrainingError
from neurst_like.collectives import peers
from support.cases import case, listed
from support.groups import MULTI_PROCESS, TWO_KINDS

DTYPES = ("bool", "uint8", "float16", "float32", "int64")
SPLITS = {  # How many rows one rank sends to another.
    "equal": lambda rank, to: 2,
    "unequal": lambda rank, to: (rank + 2 * to) % 3,
    "one sends": lambda rank, to: 50 * (rank == 0 and to == 1),
    "none": lambda rank, to: 0,
}


def rows_of(rank, rows, dtype="float32"):
    """Random bits, and among floats -0.0 and NaN, which a sum of floats would not keep."""
    random = np.random.default_rng(rank).bytes(rows * 3 * np.dtype(dtype).itemsize)
    values = np.frombuffer(random, "uint8" if dtype == "bool" else dtype).reshape(rows, 3).copy()
    if "float" in dtype:
        values[:1, :2] = [-0.0, np.nan]
    return values > 127 if dtype == "bool" else values


def rows_of_step(rank, step):
    return [rank + 1, 0, 5 * (rank == 1), 4000 + rank, 2][step]


def bits(nest):
    def of(tensor):
        return [tensor.dtype.name, list(tensor.shape), tensor.numpy().tobytes().hex()]

    return tf.nest.map_structure(of, nest)


@case(1, 2, 3)
def place(backend, folder):
    return listed(
        backend.run(lambda: tf.constant([backend.rank, backend.size, backend.local_rank]))
    )


@case(1, 2, 3)
def by_process(backend, folder):
    mine = {1: (b"\xff" * backend.rank, np.float16([backend.rank]))}
    room = peers.payload_bytes(backend.transport)
    own = bytes([backend.topology.rank]) * (room + backend.topology.rank)
    return {
        "devices": backend.device_names(),
        "shard": listed(list(backend.shard_dataset(tf.data.Dataset.range(7)))),
        "gathered": repr(backend.peers.all_gather_object(("x" * 1500 * backend.rank,))),
        "objects": list(map(repr, backend.all_gather_object(mine))),
        "object": repr(backend.broadcast_object(mine, backend.topology.processes - 1)),
        "room": room,
        "at the edge": [
            [part.count(index) for index, part in enumerate(backend.peers.exchange(own[:length]))]
            for length in (room, room + 1)
        ],
        "cpus": sorted(os.sched_getaffinity(0)),
    }


@case(1, 2, 3)
def all_reduce(backend, folder):
    def on_replica():
        rank = backend.rank
        mean = backend.all_reduce(tf.constant(rank + 1.0, tf.bfloat16), "mean")
        return {
            "sum": backend.all_reduce(tf.fill([2, 2], rank + 1.0)),
            "mean": tf.cast(mean, tf.float32),
            "nest": backend.all_reduce({"big": tf.constant(2**60 + rank), "none": tf.zeros([0])}),
        }

    return listed(backend.run(on_replica))


@case(1, 2, 3)
def sum_each(backend, folder):
    def total(dtype):
        return backend.sum_each([tf.constant([-1, 2**20], dtype) for _ in backend.devices])[-1]

    return listed({dtype: total(dtype) for dtype in ("float32", "float64", "int32", "int64")})


@case(1, 2, 3)
def independent_sums(backend, folder):
    """Two sums of one shape that don't depend on each other: an engine could swap them."""

    def on_replica():
        return [backend.all_reduce(tf.fill([2, 2], n * (backend.rank + 1.0))) for n in (1, 100)]

    return listed(tf.function(lambda: backend.run(on_replica), autograph=False)())


@case(1, 2, 3)
def broadcast(backend, folder):
    def on_replica():
        return backend.broadcast([rows_of(backend.rank, 3, d) for d in DTYPES], backend.size - 1)

    return bits(backend.run(on_replica))


@case(1, 3)
def all_gather(backend, folder):
    def on_replica():
        rank = backend.rank
        tensors = [rows_of(rank, rank + 1, dtype) for dtype in DTYPES]
        tensors += [rows_of(rank, 900 * (rank == 1)), rows_of(rank, 0, "int64")]
        return [backend.all_gather(tensor) for tensor in tensors]

    return bits(backend.run(on_replica))


@case(1, 2, 3)
def reduce_scatter(backend, folder):
    def on_replica():
        table = np.arange(14).reshape(7, 2) * (backend.rank + 1)
        wide = np.float32(table).repeat(1 << 15, axis=1)  # Horovod sends a large one another way.
        return {
            "sum": backend.reduce_scatter(table),
            "mean": backend.reduce_scatter(np.float32(table[:6]), "mean"),
            "one row": backend.reduce_scatter(table[:1]),
            "large": backend.reduce_scatter(wide)[:, :: 1 << 15],
        }

    return listed(backend.run(on_replica))


@case(1, 3)
def all_to_all(backend, folder):
    def dealt(name):
        splits = [SPLITS[name](backend.rank, to) for to in range(backend.size)]
        rows = np.repeat([[backend.rank, to] for to in range(backend.size)], splits, axis=0)
        return backend.all_to_all(np.int16(rows), None if name == "equal" else splits)

    return listed(backend.run(lambda: {name: dealt(name) for name in SPLITS}))


@case(2, only=MULTI_PROCESS)
def mistakes(backend, folder):
    def message(collective, *arguments):
        try:
            collective(*arguments)
        except (TrainingError, tf.errors.InvalidArgumentError) as error:
            return str(error)

    return [
        message(backend.all_to_all, tf.ones(2), [1, 1 + backend.rank]),
        message(backend.all_gather, tf.ones([1, 1 + backend.rank])),
        message([backend.reduce_scatter, backend.all_to_all][backend.rank], tf.ones(2)),
    ]


@case(1, 3)
def in_a_graph(backend, folder):
    """Where each replica is a process, also with lengths that the graph doesn't know."""

    def on_replica(table):
        mine = table * (backend.rank + 1)
        backend.broadcast(tf.ones(2), 0)  # No rank uses it, and none may drop it.
        return [
            *(backend.broadcast(x, backend.size - 1) for x in (mine, tf.fill([3], backend.rank))),
            *(backend.reduce_scatter(x) for x in (mine, tf.ones([7]))),
            backend.all_gather(mine[: backend.rank + 1]),
            backend.all_to_all(mine)[0],
        ]

    table = tf.reshape(tf.range(12.0), [6, 2])
    spec = tf.TensorSpec([None if backend.name in MULTI_PROCESS else 6, 2])
    graph = tf.function(lambda x: backend.run(on_replica, x), [spec], autograph=False)
    return listed([backend.run(on_replica, table), graph(table)])


@case(1, 3)
def gather_each(backend, folder):
    """Rank 1 takes the five steps in three calls, and the others take them in one."""
    ranks = backend.local_replicas
    tables = [tf.constant(rows_of(rank, 5000)) for rank in ranks]
    counts = tf.constant([[rows_of_step(rank, step) for step in range(5)] for rank in ranks])

    def step(index, kept):
        joined = backend.gather_each([t[: counts[i, index]] for i, t in enumerate(tables)])
        backend.sum_each([tf.ones(2) for _ in ranks])
        return index + 1, [tf.concat(pair, 0) for pair in zip(kept, joined, strict=True)]

    @tf.function(autograph=False)
    def steps(start, end):
        initial = start, [tf.zeros([0, 3]) for _ in ranks]
        shapes = start.shape, [tf.TensorShape([None, 3]) for _ in ranks]
        return tf.while_loop(lambda index, _: index < end, step, initial, shapes)[1]

    before = backend.collective_counter()
    calls = [(0, 1), (1, 4), (4, 5)] if backend.rank == 1 else [(0, 5)]
    parts = [steps(tf.constant(start), tf.constant(end)) for start, end in calls]
    rows = [tf.concat(each, 0) for each in zip(*parts, strict=True)]
    # In and out of the engine for each step's lengths, its rows and its sum.
    return {"rows": bits(rows), "counted": backend.collective_counter() - before >= 5 * 6}


@case(3, only=("horovod", "multi_worker_mirrored"))
def longest_sum(backend, folder):
    table = tf.ones([600, 5])
    with mock.patch.object(backend.transport, "sum", wraps=backend.transport.sum) as summed:
        for name in ("all_gather", "broadcast", "reduce_scatter", "all_to_all"):
            getattr(backend, name)(table)
    return max((call.args[0].shape[0] for call in summed.call_args_list), default=0)


@case(1, 2, 3)
def wrapped_optimizer(backend, folder):
    with backend.scope():
        variable = keras.Variable([0.0, 0.0])
        optimizer = backend.wrap_optimizer(keras.optimizers.SGD(1.0, clipvalue=2.5))
        optimizer.build([variable])
    backend.run(lambda: optimizer.apply([tf.constant([1.0, 4.0]) * backend.rank], [variable]))
    return listed(variable.numpy())


class OwnStep(keras.Model):
    """Four spellings of one loss, each of which pulls its own weight towards the data."""

    def __init__(self):
        super().__init__()
        self.w = self.add_weight(shape=(4,), initializer="zeros")
        self.built = True

    def train_step(self, x):
        with tf.GradientTape() as tape:
            squares = [(self.w[index] - x) ** 2 for index in range(4)]
            loss = (
                tf.reduce_mean(squares[0])
                + keras.losses.MeanSquaredError()(x[:, None], self.w[1] + 0 * x[:, None])
                + tf.nn.compute_average_loss(squares[2])
                + tf.nn.scale_regularization_loss(tf.reduce_mean(squares[3]))
            )
        self.descend([tape.gradient(loss, self.w)], [self.w])
        return {"sum": loss}


@case(2, only=TWO_KINDS)
def own_train_step(backend, folder):
    def fit(held):
        with backend.scope():
            model, optimizer = OwnStep(), backend.wrap_optimizer(keras.optimizers.SGD(0.1))
            model.descend = lambda *arguments: optimizer.apply(*arguments)
            model.optimizers = [optimizer] * held
            model.compile()
        data = backend.shard_dataset(tf.data.Dataset.from_tensor_slices([0.0, 1.0, 1.0, 2.0]))
        try:
            model.fit(data.batch(4 // backend.topology.processes), verbose=0, shuffle=False)
        except ConfigError as error:
            return str(error)
        return listed(model.w.numpy())

    return {"held": fit(True), "hidden": fit(False)}


@case(2, only=MULTI_PROCESS)
def barrier(backend, folder):
    if not backend.is_chief:
        time.sleep(0.3)
        folder.touch()
    backend.barrier()
    return folder.exists()


@case(2, only=MULTI_PROCESS)
def pickle_meets_plain(backend, folder):
    sender = backend.peers if backend.is_chief else backend
    try:
        return sender.all_gather_object(1)
    except TrainingError as error:
        return str(error)


@case(2, only=MULTI_PROCESS)
def listening(backend, folder):
    sockets = psutil.Process().net_connections("tcp")
    return [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
