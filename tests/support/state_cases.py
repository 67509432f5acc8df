"""Models whose state is more than weights, and what a job of two processes makes of them."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from neurst_like import (
    ConfigError,
    GradAccumModel,
    KerasTask,
    SupervisedTask,
    Trainer,
    TrainingError,
)
from neurst_like.api.observer import Observer
from neurst_like.checkpoints import format
from support.problems import random

X = np.stack([np.arange(24) % 4 * 10, random(24) * 5 + 30], axis=1).astype("float32")
Y = random(24, 1, seed=1)
# Each has all four ids, in another order of frequency, and other statistics.
SAMPLES = [X[[0, 0, 0, 0, 1, 1, 1, 2, 2, 3]], X[[7, 7, 7, 7, 6, 6, 6, 5, 5, 4]]]
QUIET = {"verbose": 0, "shuffle": False}


class Offset(layers.Layer):
    """Keeps a number that is no weight, through Keras's protocol."""

    offset = 0.0

    def call(self, x):
        return x + self.offset

    def save_own_variables(self, store):
        store["offset"] = self.offset

    def load_own_variables(self, store):
        self.offset = float(store["offset"][()])


def adapted(sample, rows=5, offset=True):
    """With no `sample`, its vocabulary and statistics are still to come."""
    keras.utils.set_random_seed(1)
    lookup, scale = layers.IntegerLookup(name="ids"), layers.Normalization()
    bins, shift = layers.Discretization(num_bins=3), Offset() if offset else layers.Identity()
    if sample is not None:
        lookup.adapt(sample[:, 0].astype("int64"))
        scale.adapt(sample[:, 1:])
        shift.offset = float(sample[0, 0]) / 100
    bins.adapt((X if sample is None else sample)[:, 1:])
    x = keras.Input((2,))
    ids = layers.Embedding(rows, 2, name="table")(lookup(keras.ops.cast(x[:, 0], "int64")))
    parts = [ids, shift(scale(x[:, 1:])), keras.ops.cast(bins(x[:, 1:]), "float32")]
    return keras.Model(x, layers.Dense(1)(layers.Concatenate()(parts)))


def trainer(build, steps=4, rate=0.05, **settings):
    task = SupervisedTask(build, "mse", (X, Y), (X, Y))
    optimizer = keras.optimizers.SGD(rate)
    return Trainer(
        task, optimizer=optimizer, train_steps=steps, global_batch_size=8, **{"seed": 1} | settings
    )


def fitted(model, wrap=GradAccumModel, callbacks=(), optimizer="sgd"):
    model.compile(optimizer, "mse", jit_compile=False)
    wrap(model).fit(X, Y, 8, epochs=3, callbacks=list(callbacks), **QUIET)
    return model.predict_on_batch(X)


def plain():
    keras.utils.set_random_seed(1)
    return keras.Sequential(
        [keras.Input((2,)), layers.Rescaling(1 / 30), layers.Dense(3, "tanh"), layers.Dense(1)]
    )


class Freeze(keras.callbacks.Callback):
    """Freezes the hidden layer in the middle of an epoch, and thaws it at a later one's start."""

    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 2:
            self._set(False)

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            self._set(True)

    def _set(self, trainable):
        self.model.layers[-2].trainable = trainable
        self.model.make_train_function(force=True)


def refusal(action):
    try:
        action()
    except (ConfigError, TrainingError) as error:
        return str(error)
    return None


def fit_after_adapting_apart(backend, folder):
    model = adapted(SAMPLES[backend.rank])
    model.predict_on_batch(X)
    return fitted(model)


def fit_where_only_the_chief_has_adapted(backend, folder):
    return fitted(adapted(SAMPLES[0] if backend.is_chief else None))


def train_after_adapting_apart(backend, folder):
    run = trainer(lambda: adapted(SAMPLES[backend.rank]))
    return run.train(_observer=Observer()).model.predict_on_batch(X)


def evaluate_after_adapting_apart(backend, folder):
    model = GradAccumModel(adapted(SAMPLES[0]))
    model.compile("sgd", "mse", jit_compile=False)
    first = model.evaluate(X, Y, 8, verbose=0)
    model.get_layer("ids").adapt(SAMPLES[1 - backend.rank][:, 0].astype("int64"))
    return first, model.evaluate(X, Y, 8, verbose=0)


def frozen_for_a_while(backend, folder):
    def wrap(model):
        return GradAccumModel(model, shard_optimizer=True)

    return fitted(plain(), wrap, [Freeze()], "adam")


def frozen_on_one_rank(backend, folder):
    return refusal(lambda: fitted(plain(), callbacks=[Freeze()] if backend.rank else []))


def rate_changed_on_one_rank(backend, folder):
    decay = keras.callbacks.LearningRateScheduler(lambda epoch: 0.01 / 10**epoch)
    return refusal(lambda: fitted(plain(), callbacks=[decay] if backend.is_chief else []))


def given_vocabularies_differ(backend, folder):
    lookup = layers.StringLookup(vocabulary=["a", "b"][:: 1 - 2 * backend.rank])
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, layers.Embedding(3, 1)])
    model.compile("sgd", "mse")
    data = tf.data.Dataset.from_tensors((["a", "b"], [[0.0], [1.0]]))
    return refusal(lambda: GradAccumModel(model).fit(data, verbose=0))


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def graph_hashes(backend, folder):
    """Of a model with split tables, and of one with a step of its own and a split optimizer."""

    def build(kind):
        parts = [layers.Embedding(4, 2), layers.BatchNormalization(), layers.Dropout(0.5)]
        model = kind([keras.Input((), dtype="int32"), *parts, layers.Dense(1)])
        model.compile("adam", "mse", jit_compile=False)
        return model

    found = []
    for kind, option in ((keras.Sequential, "shard_embeddings"), (OwnStep, "shard_optimizer")):
        task = KerasTask(functools.partial(build, kind), (np.int32(X[:, 0] // 10), Y))
        run = Trainer(task, train_steps=1, global_batch_size=8, jit_compile=False, **{option: True})
        run.train(folder / option, backend, _observer=Observer())
        facts = format.read_manifest(folder / option / "checkpoints/1")["facts"]["identity"]
        found.append({key: value for key, value in facts.items() if key.startswith("graphs/")})
    return found


CASES = {
    case.__name__: case
    for case in (
        fit_after_adapting_apart,
        fit_where_only_the_chief_has_adapted,
        train_after_adapting_apart,
        evaluate_after_adapting_apart,
        frozen_for_a_while,
        frozen_on_one_rank,
        rate_changed_on_one_rank,
        given_vocabularies_differ,
        graph_hashes,
    )
}
