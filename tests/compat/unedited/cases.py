"""Runs the scripts beside it, and a few cases more, on two ranks and on either Keras."""

import os
import runpy
import sys
from pathlib import Path

if sys.argv[2] == "tf_keras":
    os.environ["TF_USE_LEGACY_KERAS"] = "1"

import byteps.tensorflow as bps
import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf
from compat.unedited import problem

import neurst_like
from support.shared_job import record_script

hvd.init()
keras, rank = tf.keras, hvd.rank()
assert keras.__version__.startswith("2." if sys.argv[2] == "tf_keras" else "3.")
x, y = problem.share(rank, 2)


def summary(model):
    history = getattr(getattr(model, "history", None), "history", {})
    return type(model).__module__.partition(".")[0], np.vstack(model.get_weights()), history


def script(name):
    def case():
        return summary(runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))["model"])

    case.__name__ = name
    return case


def fit(model, epochs=2, batch=problem.BATCH, callbacks=()):
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    model.fit(x, y, batch, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return summary(model)


def compiled(optimizer, **options):
    model = problem.model(keras, rank)
    model.compile(hvd.DistributedOptimizer(optimizer, **options), "mse")
    return model


def kinds_of_sgd():
    if sys.argv[2] == "keras":
        return [keras.optimizers.SGD]
    return [keras.optimizers.SGD, keras.optimizers.legacy.SGD]


def optimizers():
    """Plain and under a loss scaler, in whole batches and in two passes."""
    found = []
    for kind in kinds_of_sgd():
        found.append(fit(compiled(kind(0.1, momentum=0.9))))
        scaled = keras.mixed_precision.LossScaleOptimizer(kind(0.1, momentum=0.9))
        for optimizer in (kind(0.1, momentum=0.9), scaled):
            two = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
            found.append(fit(compiled(optimizer, **two), batch=2))
    return found


def schedules():
    halving = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.5)
    return [fit(compiled(sgd(0.1, momentum=0.9)), callbacks=[halving]) for sgd in kinds_of_sgd()]


def resumed():
    """Rank 0 alone loads what it saved after an epoch."""
    best, model = hvd.callbacks.BestModelCheckpoint("loss"), compiled(kinds_of_sgd()[0](0.1, 0.9))
    best.filepath = Path(sys.argv[1], "best.keras")
    fit(model, 1, callbacks=[best] * (rank == 0))
    fresh = compiled(kinds_of_sgd()[0](0.1, 0.9))
    return [fit(hvd.load_model(best.filepath) if rank == 0 else fresh, 1)]


def elastic():
    found = []
    for kind in kinds_of_sgd():
        model = compiled(kind(0.5, momentum=0.9))
        keras.backend.set_value(model.optimizer.lr, 0.1)
        state = hvd.elastic.KerasState(model, epoch=0)
        saving = hvd.elastic.UpdateEpochStateCallback(state), hvd.elastic.CommitStateCallback(state)
        hvd.elastic.run(lambda state, saving=saving: fit(state.model, 1, callbacks=saving))(state)
        fit(model, 1)
        state.restore()
        found.append(fit(model, 2 - state.epoch))
    return found


def adapted():
    """Each rank adapts on its own share, and the lookup's table is among tf_keras's weights."""
    scale, lookup = keras.layers.Normalization(), keras.layers.IntegerLookup(output_mode="count")
    scale.adapt(x)
    lookup.adapt([1, 1, 2])
    values, ids = keras.Input(x.shape[1:]), keras.Input([1], dtype="int64")
    joined = keras.layers.Concatenate()([scale(values), lookup(ids)])
    model = keras.Model([values, ids], keras.layers.Dense(1)(joined))
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.fit([x, np.ones([len(x), 1], "int64")], y, verbose=0)
    return model([np.ones([1, *x.shape[1:]], "float32"), np.ones([1, 1], "int64")]).numpy().item()


def batch_norm():
    return hvd.SyncBatchNormalization(epsilon=1e-9)(tf.constant(x), training=True).numpy()


def push_pull():
    given = tf.constant([rank + 1])
    sparse = tf.IndexedSlices(tf.ones([1]), [rank], tf.constant([2]))
    results = bps.push_pull(given), bps.push_pull(given, op=bps.Sum), bps.push_pull(sparse)
    return [result.numpy().tolist() for result in (*results, bps.broadcast(given, 1))]


scripts = [script(f"{api}_{loop}") for api in ("horovod", "byteps") for loop in ("fit", "tape")]
cases = [optimizers, schedules, resumed, elastic, adapted, batch_norm, push_pull]
record_script(neurst_like.get_backend(), [*scripts, *cases])
