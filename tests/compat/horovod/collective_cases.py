"""A script for three ranks. It ends with rank 1 leaving while the others still reduce."""

import functools

import keras
import numpy as np
import tensorflow as tf

import neurst_like
import neurst_like.hvd as hvd
from neurst_like.compat import imports
from support.shared_job import record_script

hvd.init()
backend, rank = neurst_like.get_backend(), hvd.rank()
DTYPES = ("uint8", "int8", "int32", "int64", "float16", "float32", "float64")


def own(dtype, rows=2):
    """Eighths, whose sums no order changes. Sums of 8-bit integers overflow."""
    values = np.random.default_rng(rank).integers(-100, 100, (rows, 3))
    return tf.constant((values / 8 if "float" in dtype else values).astype(dtype))


def calls(api, dtypes):
    """The same calls, for us and for Horovod."""
    found = {}
    for dtype in dtypes:
        found[f"average {dtype}"] = api.allreduce(own(dtype))
        found[f"sum {dtype}"] = api.allreduce(own(dtype), op=api.Sum)
        found[f"large sum {dtype}"] = api.allreduce(own(dtype, rows=1000), op=api.Sum)
        found[f"large gather {dtype}"] = api.allgather(own(dtype, rows=1000 * rank))
        found[f"gather {dtype}"] = api.allgather(own(dtype, rows=2 * rank))
        found[f"broadcast {dtype}"] = api.broadcast(own(dtype), 2)
    x = own("float32")
    for op in ("Min", "Max", "Product"):
        found[op] = api.allreduce(x, op=getattr(api, op))
    found["scaled"] = api.allreduce(x, prescale_factor=0.5, postscale_factor=0.3)
    found["fp16"] = api.allreduce(x + 1e-6, compression=api.Compression.fp16)
    found["group 0"], found["group 1"] = api.grouped_allreduce([x, x[0, 0]])
    found["booleans"] = api.allgather(x > 0)
    thirds = 3 * own("float32", rank + 1)  # In a graph, TensorFlow divides by multiplying.
    slices = api.allreduce(tf.IndexedSlices(thirds, tf.range(rank + 1), [4, 3]))
    found["values"], found["indices"] = slices.values, slices.indices
    with tf.GradientTape() as tape:
        tape.watch(x)
        parts = [api.allreduce(x), api.allgather(x[: rank + 1]), api.broadcast(x, 1)]
        cost = tf.add_n([tf.reduce_sum(part * (rank + 1.0)) for part in parts])
    found["gradient"] = tape.gradient(cost, x)
    return found


def arrays(found):
    return {name: np.asarray(tensor) for name, tensor in found.items()}


def eager():
    return arrays(calls(hvd, DTYPES))


def graph():
    return arrays(tf.function(functools.partial(calls, hvd, ["int32"]), autograph=False)())


def horovod():
    if backend.name == "horovod":
        return arrays(calls(imports.hidden["horovod.tensorflow"], DTYPES))


def unknown_shapes():
    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([None])])
    def function(uneven, even):
        return hvd.allgather(uneven), hvd.allreduce(even, op=hvd.Sum)

    return [
        [part.numpy() for part in function(tf.fill([n * rank], 1.0 * rank), tf.ones([n]))]
        for n in (2, 70_000)
    ]


def places():
    names = ("rank", "size", "local_rank", "local_size", "cross_rank", "cross_size")
    return [getattr(hvd, name)() for name in names]


def objects():
    return hvd.broadcast_object({"from": rank}, root_rank=1), hvd.allgather_object([rank] * rank)


def variables():
    dropout = keras.layers.Dropout(0.5, seed=rank)
    kept = [tf.Variable(rank), keras.Variable([1.5 * rank])]
    tf.function(lambda: hvd.broadcast_variables([*kept, *dropout.variables], root_rank=2))()
    return [np.asarray(variable.numpy()).tolist() for variable in (*kept, *dropout.variables)]


def mismatch():
    try:
        hvd.allreduce(tf.zeros([rank + 1]))
    except neurst_like.TrainingError as error:
        return str(error), int(hvd.allreduce(1, op=hvd.Sum))


record_script(
    backend, [eager, graph, horovod, unknown_shapes, places, objects, variables, mismatch]
)
if rank != 1:
    hvd.allreduce(1.0)
