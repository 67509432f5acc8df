"""Kills ranks at chosen moments, even from inside the compiled loop."""

import os
import signal
import time
from pathlib import Path

import gin
import keras
import tensorflow as tf

from neurst_like import get_backend


@gin.configurable
class Deadly(keras.optimizers.schedules.LearningRateSchedule):
    """`deaths` has a (rank, step) for each start: that rank dies once the step's sum is done."""

    def __init__(self, inner, deaths):
        self.inner, self.deaths = inner, deaths

    def __call__(self, step):
        backend = get_backend()
        for rank, fatal in self.deaths[backend.topology.restarts :][:1]:
            if rank == backend.rank and not tf.executing_eagerly():
                tf.numpy_function(_die_if, [step + 1 == fatal], [])
        return self.inner(step)


def _die_if(fatal):
    if fatal:
        time.sleep(1)  # Lets the sum reach the others.
        os.kill(os.getpid(), signal.SIGKILL)


@gin.configurable
class SpoilsAndDies(keras.callbacks.Callback):
    """In the first start, one (rank, step) changes a weight, and another then kills its process."""

    def __init__(self, spoils, dies):
        super().__init__()
        self.spoils, self.dies = spoils, dies

    def on_train_batch_end(self, batch, logs=None):
        backend = get_backend()
        if not backend.topology.restarts:
            here = (backend.rank, int(self.model.optimizer.iterations))
            if here == self.spoils:
                self.model.weights[0].assign(self.model.weights[0] + 100)
            _die_if(here == self.dies)


@gin.configurable
class DiesAtOnce(keras.callbacks.Callback):
    """Kills rank 1, if there is one, as soon as it has read the config."""

    def __init__(self):
        super().__init__()
        if get_backend().rank == 1:
            _die_if(True)


@gin.configurable
class Dawdles(keras.callbacks.Callback):
    """Makes steps slow while the job is short of replicas, so that a test has time to add some."""

    def on_train_batch_end(self, batch, logs=None):
        if get_backend().size == 1:
            time.sleep(10)


@gin.configurable
class NotesXlaCache(keras.callbacks.Callback):
    """Lists the compiled programs after each step. In the first start, rank 1 dies after six."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def on_train_batch_end(self, batch, logs=None):
        backend, cache = get_backend(), os.environ["TF_XLA_FLAGS"].split("'")[1]
        if backend.rank == 1:
            listing = self.folder / f"start-{backend.topology.restarts}.txt"
            listing.write_text("\n".join(sorted(os.listdir(cache))))
            _die_if(batch == 5 and not backend.topology.restarts)
