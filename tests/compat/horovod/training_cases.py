"""A script for two ranks. It ends with a `fit` in which rank 1 runs out of data first."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from compat.horovod import models

import neurst_like
import neurst_like.hvd as hvd
from support.shared_job import example, record_script

hvd.init()
rank, folder = hvd.rank(), Path(sys.argv[1])
x, y = models.X[3 * rank : 3 * rank + 3], models.Y[3 * rank : 3 * rank + 3]


class Adder(keras.Optimizer):
    def __init__(self):
        super().__init__(learning_rate=1.0)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(variable, gradient)


def fit_example():
    names = example("horovod_fit.py", "--epochs=2", "--batch_size=128")
    return names["model"].get_weights(), names["model"].history.history


def tape_example():
    return example("horovod_tape.py", "--steps=4")["model"].get_weights()


def passes():
    def nine_calls(average, wrap):
        variable = keras.Variable([0.0])
        optimizer = hvd.DistributedOptimizer(
            Adder(), backward_passes_per_step=4, average_aggregated_gradients=average
        )
        step = wrap(lambda: optimizer.apply([tf.constant([1.0 * rank])], [variable]))
        return [step() or float(variable[0]) for _ in range(9)], int(optimizer.iterations)

    return {True: nine_calls(True, tf.function), False: nine_calls(False, lambda eager: eager)}


def options():
    """A sum of sparse gradients, one of them missing, rounded to float16."""
    table, unused = tf.Variable(tf.zeros([3])), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        cost = tf.reduce_sum(tf.gather(table, [0, 0, rank + 1])) / 3
    tape = hvd.DistributedGradientTape(
        tape, op=hvd.Sum, compression=hvd.Compression.fp16, sparse_as_dense=True
    )
    found = tape.gradient(cost, {"table": table, "unused": unused})
    return found["table"].numpy(), found["unused"]


def overflow():
    """Rank 1 alone overflows, at the second of three steps."""

    def scaled(optimizer):
        return keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0)

    def three_steps(optimizer):
        variable = keras.Variable(0.0)
        step = tf.function(lambda g: optimizer.apply([optimizer.scale_loss(g)], [variable]))
        optimizer.build([variable])
        for gradient in (1.0 + rank, np.inf if rank else 1.0, 1.0 + rank):
            step(tf.constant(gradient))
        return float(variable), float(optimizer.dynamic_scale)

    inside = scaled(hvd.DistributedOptimizer(Adder()))
    return [three_steps(inside), three_steps(hvd.DistributedOptimizer(scaled(Adder())))]


def resumed():
    """Rank 0 saves and loads alone. Rank 1 starts afresh, and must be given the velocities."""
    model = models.normalised(hvd.SyncBatchNormalization, rank)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9))
    model.compile(optimizer, "mse", experimental_run_tf_function=False, run_eagerly=True)
    best = hvd.callbacks.BestModelCheckpoint("loss")
    best.filepath = folder / "best.keras"
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)] + [best] * (rank == 0)
    model.fit(x, y, verbose=0, callbacks=callbacks)
    if rank == 0:
        model = hvd.load_model(best.filepath)
        model.run_eagerly = False
    else:
        model = models.normalised(hvd.SyncBatchNormalization, 7)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.5, momentum=0.9)), "mse")
    model.fit(x, y, verbose=0, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    predicted = model.predict(models.X, verbose=0) if rank == 0 else None
    return model.get_weights(), predicted, (folder / "best.keras").read_bytes()


def logs():
    values = {"loss": 1.0 + rank, "name": "text"} | ({"val_loss": 5.0} if rank == 0 else {})
    hvd.callbacks.MetricAverageCallback().on_epoch_end(0, values)
    return values


def line():
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.01)), "mse")
    return model


def warm_up():
    rates = []
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: rates.append(float(plain.optimizer.lr))
    )
    callbacks = [hvd.callbacks.LearningRateWarmupCallback(0.008, warmup_epochs=2), watch]
    plain.fit(x[:2], y[:2], batch_size=1, epochs=3, verbose=0, callbacks=callbacks)
    return rates


def state():
    kept = hvd.elastic.KerasState(plain, epoch=rank, seen=[rank])
    plain.weights[1].assign([rank + 1.0])
    kept.sync()
    kept.epoch += 5
    kept.commit()
    kept.epoch += 5
    kept.seen.append(9)
    plain.weights[1].assign([7.0])
    kept.restore()
    return kept.epoch, kept.seen, float(plain.optimizer.variables()[0]), float(plain.weights[1][0])


plain = line()
cases = [fit_example, tape_example, passes, options, overflow, resumed, logs, warm_up, state]
record_script(neurst_like.get_backend(), cases)
average = hvd.callbacks.MetricAverageCallback()
plain.fit(x[rank:], y[rank:], batch_size=1, verbose=0, callbacks=[average])
