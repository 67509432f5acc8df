"""A script for three ranks, that makes the same calls of us and, on `horovod`, of Horovod."""

import itertools
import sys
import warnings
from pathlib import Path

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

import neurst_like
from neurst_like.compat import imports
from support.shared_job import record_script

hvd.init()
backend, rank, size = neurst_like.get_backend(), hvd.rank(), hvd.size()
stock = imports.hidden.get("horovod.tensorflow")
DTYPES = ("uint8", "int32", "float16", "float32")  # collective_cases.py has more.
OTHER_OPS = {"int32": ["Average", "Min"], "float32": ["Average", "Max", "Product"]}
# A roll call carries 682 float32s from each of three ranks. More take a trip of their own.
SHAPES = ((), (0,), (1,), (4, 0), (5, 2), (6, 2, 3), (683,), (1500, 2))


def own(dtype="float32", shape=(5, 2)):
    """Small eighths, whose sums and products no order changes."""
    values = np.random.default_rng(rank).integers(-12, 12, shape)
    return tf.constant(np.asarray(values / 8 if "float" in dtype else values).astype(dtype))


def values(api):
    found = {}
    for dtype, shape in itertools.product(DTYPES, SHAPES):
        x, key = own(dtype, shape), f"{dtype} {shape}"
        for op in ("Sum", *OTHER_OPS.get(dtype, ())):
            found[f"{op} {key}"] = api.allreduce(x, op=getattr(api, op))
        found[f"broadcast {key}"] = api.broadcast(x, 1)
        if not shape:
            continue
        found[f"allgather {key}"] = api.allgather(x[rank:])
        if 0 not in shape and "int8" not in dtype:
            found[f"reducescatter {key}"] = api.reducescatter(x, op=api.Sum)
    for dtype in DTYPES:
        x, y = own(dtype, (6, 2)), own(dtype, (4,))
        found[f"alltoall {dtype}"] = api.alltoall(x)
        found[f"splits {dtype}"] = api.alltoall(x, [rank, 0, 6 - rank])
        found[f"grouped gather {dtype}"] = api.grouped_allgather([x[rank:], y])
        found[f"grouped sum {dtype}"] = api.grouped_allreduce([x, y], False)
        if "int8" in dtype:  # Horovod can't reduce and scatter those.
            continue
        found[f"mean rows {dtype}"] = api.reducescatter(x)
        found[f"scaled rows {dtype}"] = api.reducescatter(x, "", op=api.Sum, prescale_factor=0.5)
        found[f"grouped rows {dtype}"] = api.grouped_reducescatter([x, y], op=api.Sum)
    for dtype in ("int16", "uint16", "bool"):  # Horovod moves these, and doesn't add them.
        x = own(dtype, (6, 2))
        found[f"moved {dtype}"] = api.allgather(x[rank:]), api.broadcast(x, 2), api.alltoall(x)
    found["no columns"] = api.alltoall(own(shape=(3, 0)))
    found["one sends nothing"] = api.alltoall(own()[: 3 * (rank != 1)], [int(rank != 1)] * 3)
    # Horovod pairs the variables by their names.
    found["in place"] = api.broadcast_([tf.Variable(own() + n, name=f"v{n}") for n in (0, 1)], 1)
    slices, dense = api.grouped_allreduce([tf.IndexedSlices(3 * own(), own("int32")[:, 0]), own()])
    found["sparse and dense"] = slices.values, slices.indices, dense
    found["by position"] = api.allreduce(own(), None, "", "", api.Compression.fp16, api.Sum, 2, 4)
    found["ops"] = api.rank_op(), api.local_rank_op(), api.size_op(), api.local_size_op()
    found["included"] = api.process_set_included_op()
    return found


def gradients(api, only=None):
    calls = {
        "sum": lambda x: api.allreduce(x, op=api.Sum, postscale_factor=0.5),
        "grouped": lambda x: api.grouped_allreduce([x, 2 * x], op=api.Sum),
        "allgather": lambda x: api.allgather(x[rank:]),
        "grouped allgather": lambda x: api.grouped_allgather([x[rank:], x]),
        "broadcast": lambda x: api.broadcast(x, 2),
        "alltoall": api.alltoall,
        "splits": lambda x: api.alltoall(x, [rank, 0, 6 - rank])[0],
        "summed rows": lambda x: api.reducescatter(x[:5], op=api.Sum, prescale_factor=0.5),
        "mean rows": api.reducescatter,
        "grouped rows": lambda x: api.grouped_reducescatter([x, x[:4]], op=api.Sum),
    }
    found, x = {}, own(shape=(6, 2))
    for name in only or calls:
        with tf.GradientTape() as tape:
            tape.watch(x)
            parts = tf.nest.flatten(calls[name](x))
            cost = tf.add_n([tf.reduce_sum(tf.cumsum(p) * 3 * (rank + 1.0)) for p in parts])
        found[name] = [*parts, tape.gradient(cost, x)]
    return found


def narrower_gradients(api):
    """TensorFlow lets `output_gradients` have another dtype than the results."""
    found, x = {}, own("float64", (6, 2))
    for name in ("allreduce", "allgather", "alltoall", "reducescatter"):
        with tf.GradientTape() as tape:
            tape.watch(x)
            result = getattr(api, name)(x)
        found[f"float32 {name}"] = tape.gradient(result, x, tf.fill(result.shape, 3.0))
    return found


def errors(api):
    by_rank = own("float32" if rank else "int32", (3,))
    calls = {
        "allreduce shape": lambda: api.allreduce(own(shape=(2, 3) if rank else (3, 2))),
        "allreduce dtype": lambda: api.allreduce(by_rank),
        "allreduce bool": lambda: api.allreduce(tf.constant([True])),
        "op and average": lambda: api.allreduce(own(), True, op=api.Sum),
        "allgather shape": lambda: api.allgather(own(shape=(2, rank + 1))),
        "allgather dtype": lambda: api.allgather(by_rank),
        "allgather scalar": lambda: api.allgather(own(shape=())),
        "broadcast shape": lambda: api.broadcast(own(shape=(rank + 1,)), 0),
        "broadcast dtype": lambda: api.broadcast(by_rank, 0),
        "broadcast root": lambda: api.broadcast(own(), rank),
        "alltoall dtype": lambda: api.alltoall(by_rank),
        "alltoall shape": lambda: api.alltoall(own(shape=(3, rank + 1))),
        "alltoall uneven": lambda: api.alltoall(own(shape=(4,))),
        "alltoall splits": lambda: api.alltoall(own(shape=(2,)), [1, 1, 1]),
        "reducescatter shape": lambda: api.reducescatter(own(shape=(3 + rank,))),
        "reducescatter dtype": lambda: api.reducescatter(by_rank),
        "reducescatter scalar": lambda: api.reducescatter(own(shape=())),
        "in a graph": tf.function(lambda: api.allreduce(tf.ones([rank + 1])), autograph=False),
        "sparse max": lambda: api.allreduce(tf.IndexedSlices(own(), tf.range(5)), op=api.Max),
        "global variables": lambda: api.broadcast_global_variables(0),
    }
    return {name: type_of_error(call) for name, call in calls.items()}


def type_of_error(call):
    try:
        call()
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__]


def uneven(api):
    """Rank r has r + 1 batches."""
    found = {n: api.allreduce(own(shape=(n,)) * 3) for n in (1, 2, 3000)[: rank + 1]}
    return found | {"last": api.join()}


def arrays(found):
    return {name: [np.asarray(t) for t in tf.nest.flatten(nest)] for name, nest in found.items()}


def everything(api):
    return {
        "values": arrays(values(api)),
        "gradients": arrays(gradients(api) | narrower_gradients(api)),
        "uneven": arrays(uneven(api)),
        "errors": errors(api),
    }


def ours():
    return everything(hvd)


def theirs():
    with warnings.catch_warnings(action="ignore"):
        return stock and everything(stock)


def graph():
    traced = tf.function(lambda: gradients(hvd, ["splits", "summed rows"]), autograph=False)
    return {"gradients": arrays(traced())}


def message_of(call):
    try:
        call()
    except neurst_like.TrainingError as error:
        return str(error)


def names():
    return message_of(lambda: hvd.allreduce(1.0, name="ab"[rank % 2]))


def join_beside_a_gather():
    return message_of(hvd.join if rank else lambda: hvd.allgather([1]))


def join_beside_an_optimizer():
    variables = [keras.Variable([0.0]), keras.Variable([0.0, 0.0], dtype="float64")]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    step = tf.function(lambda: optimizer.apply([3 * tf.ones_like(v) for v in variables], variables))
    for _ in range(3 - rank):
        step()
    hvd.broadcast_(variables, int(hvd.join()))
    return [variable.numpy().round(5).tolist() for variable in variables]


def new_shapes():
    """How many functions were traced for shapes that had not been seen."""
    hvd.allreduce(own(), op=hvd.Sum), hvd.allgather(own())
    before = len(backend.transport._functions)
    for length in (11, 1001, 70_001):
        assert hvd.allreduce(tf.ones([length]), op=hvd.Sum).numpy().tolist() == [3] * length
        assert hvd.allgather(tf.ones([length, 2])).shape == (3 * length, 2)
    return len(backend.transport._functions) - before


def local_variables():
    shared, mine = (keras.layers.Dense(1, None, False, "zeros") for _ in range(2))
    with tf.GradientTape() as tape:
        cost = shared(x := tf.constant([[3.0 * rank]])) + mine(x)
    weights = [shared.kernel, mine.kernel]
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=mine)
    ((_, local),), ((_, averaged),) = tape.get_local_and_global_gradients(cost, weights)
    optimizer = hvd.PartialDistributedOptimizer(
        keras.optimizers.SGD(1.0), local_layers=[mine], scale_local_gradients=False
    )
    optimizer.apply([x, x], weights)
    return [np.asarray(value).item() for value in (averaged, local, *weights)]


def drift():
    def warned(wrap, length):
        variable = keras.Variable(np.zeros([length, 13], "float32"))
        hvd.broadcast_variables([variable], 0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            optimizer, gradient = wrap(keras.optimizers.SGD(), tf.ones_like(variable))
            optimizer.apply_gradients(zip([gradient], [variable], strict=True))
        return sum("drift apart" in str(warning.message) for warning in caught)

    def traced_before_the_broadcast(goes_on, length):
        variable, optimizer = keras.Variable(np.zeros([length], "float32")), keras.optimizers.SGD()
        step = tf.function(lambda: optimizer.apply([tf.ones_like(variable)], [variable]))
        with warnings.catch_warnings(record=True, action="always") as caught:
            step()
            hvd.broadcast_variables([variable], 0)
            if goes_on:
                step()
            hvd.allreduce(1.0)
        return sum("drift apart" in str(warning.message) for warning in caught)

    return [
        traced_before_the_broadcast(True, 13),
        traced_before_the_broadcast(False, 14),
        warned(lambda optimizer, g: (optimizer, g), 1),
        warned(lambda optimizer, g: (hvd.DistributedOptimizer(optimizer), g), 2),
        warned(lambda optimizer, g: (optimizer, hvd.allreduce(g)), 3),
    ]


def probes():
    return hvd.gloo_built(), hvd.gloo_enabled(), hvd.mpi_enabled(), hvd.is_homogeneous()


def timeline():
    path = Path(sys.argv[1], "timeline.json")
    if refusal := message_of(lambda: hvd.start_timeline(path)):
        return refusal
    for _ in range(20):
        hvd.allreduce(own(shape=(3000,)))
    hvd.stop_timeline()
    hvd.allgather_object(None)
    return "reduce_sum_float32" in path.read_text()


def process_sets():
    if refusal := message_of(lambda: hvd.add_process_set([1])):
        return refusal
    pair, found = hvd.add_process_set([2, 0]), {}
    if pair.included():
        x = tf.constant([rank + 1.0, rank])
        found = {
            "place": (pair.rank(), pair.size(), int(hvd.size_op(pair.process_set_id))),
            "mean": hvd.allreduce(x, process_set=pair).numpy().tolist(),
            "gather": hvd.allgather(x[:1], process_set=pair).numpy().tolist(),
            "broadcast": hvd.broadcast(x, 2, process_set=pair).numpy().tolist(),
            "objects": hvd.allgather_object(rank, process_set=pair),
            "adasum": hvd.allreduce(x, op=hvd.Adasum, process_set=pair).numpy().tolist(),
        }
    else:
        found["outside"] = message_of(lambda: hvd.allreduce(1.0, process_set=pair))
    found["duplicate"] = message_of(lambda: hvd.add_process_set([0, 2]))
    return found | {"removed": hvd.remove_process_set(pair), "all": int(hvd.allreduce(1, False))}


cases = [ours, theirs, graph, names, join_beside_a_gather, join_beside_an_optimizer, new_shapes]
record_script(backend, [drift, *cases, local_variables, probes, timeline, process_sets])
