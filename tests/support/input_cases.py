"""Jobs that read a tf.data pipeline: see tests/data/test_pipelines.py."""

import keras
import tensorflow as tf

from neurst_like import GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.run_folder.outputs import weights_sha256
from support.cases import case_on
from support.groups import TWO_KINDS, pairs
from support.problems import random

_GROUPS = ("single", 1), *pairs(2, only=TWO_KINDS)
_OPTIONS = {"micro_batch_size": 4, "exact": True}


class Counted:
    """Counts the calls of a map that adds noise."""

    def __init__(self):
        self._calls = tf.Variable(0, dtype=tf.int64)

    def examples(self):
        def decode(x):
            self._calls.assign_add(1)
            return x + tf.random.normal([3], seed=2), tf.cast(x[:1] > 0, tf.float32)

        keras.utils.set_random_seed(0)
        return tf.data.Dataset.from_tensor_slices(random(48, 3)).map(decode).shuffle(9, 1)

    def take(self):
        calls = int(self._calls)
        self._calls.assign(0)
        return calls


def network():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])


@case_on(*_GROUPS)
def decoding_in_trainer(backend, folder):
    counted = Counted()
    task = SupervisedTask(network, "mse", counted.examples(), counted.examples())
    trainer = Trainer(task, train_epochs=2, global_batch_size=12, jit_compile=False, **_OPTIONS)
    result = trainer.train(_observer=Observer())
    found = {"weights": result.weights_sha256, "validation": result.metrics["loss"]}
    return found | {"calls": counted.take()}


@case_on(*_GROUPS)
def decoding_in_fit(backend, folder):
    counted = Counted()
    train, validation = counted.examples().batch(12), counted.examples().batch(12)
    with backend.scope():
        model = GradAccumModel(network(), **_OPTIONS)
        model.compile("sgd", "mse", jit_compile=False)
    history = model.fit(train, epochs=2, validation_data=validation, verbose=0).history
    found = {"weights": weights_sha256(model.model), "validation": history["val_loss"]}
    return found | {"calls": counted.take()}
