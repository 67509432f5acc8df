"""A user's own gin module, with a callback that misbehaves on request."""

import os
import signal
import time
from pathlib import Path

import gin
import keras
import numpy as np
import psutil
import tensorflow as tf

from neurst_like import get_backend

# Built as the config is parsed, which starts TensorFlow: the engine must be up before that.
EARLY = keras.optimizers.SGD()


@gin.configurable
def small_model(units=6, activation="tanh", unseeded=False, units_by_rank=False):
    units += get_backend().rank if units_by_rank else 0
    draw = np.random.default_rng().random
    noise = [
        keras.layers.Lambda(
            lambda x: x + tf.reshape(tf.py_function(draw, [], x.dtype), []), lambda s: s
        )
    ]
    return keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(units, activation, name="hidden"),
            keras.layers.BatchNormalization(name="norm"),
            keras.layers.Dropout(0.25),
            *(noise if unseeded else []),
            keras.layers.Dense(1, name="head"),
        ]
    )


@gin.configurable
def small_data(size=50, shift=0.0):
    x = np.sin(np.arange(size * 3, dtype=np.float32)).reshape(size, 3)
    return x, x.sum(axis=1) + shift


@gin.configurable
class Fault(keras.callbacks.Callback):
    def __init__(self, action, step, rank=0, once=None):
        super().__init__()
        self.action, self.step, self.rank, self.once = action, step, rank, once

    def on_train_batch_end(self, batch, logs=None):
        if get_backend().rank != self.rank or int(self.model.optimizer.iterations) != self.step:
            return
        if self.once:
            if Path(self.once).exists():
                return
            Path(self.once).touch()
        if self.action == "raise":
            raise ZeroDivisionError("the user's own bug")
        if self.action == "hang":
            time.sleep(600)
        elif self.action == "drift":
            self.model.weights[0].assign_add(np.full(self.model.weights[0].shape, 1e-3))
        elif self.action == "twice":
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.2)
            time.sleep(600)
        else:
            name, _, whom = self.action.partition(" ")
            time.sleep(0.3)  # Lets the save of an earlier step land.
            os.kill(_process_id(whom), signal.Signals[name])
            time.sleep(0.5)


def _process_id(whom):
    """This rank, its launcher, or its job's BytePS server."""
    if whom == "server":
        siblings = psutil.Process().parent().children()
        return next(s.pid for s in siblings if s.environ().get("DMLC_ROLE") == "server")
    return os.getppid() if whom == "launcher" else os.getpid()


@gin.configurable
class RateByCalls(keras.callbacks.Callback):
    """A hook that is called twice for a step, or not at all, changes the result."""

    def on_train_batch_begin(self, batch, logs=None):
        self.model.optimizer.learning_rate = 0.9 * self.model.optimizer.learning_rate
