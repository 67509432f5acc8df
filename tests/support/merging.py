"""One model with every kind of metric, added loss and assigned weight."""

import hashlib

import keras
import numpy as np
from keras import layers, ops

from neurst_like import GradAccumModel
from support.problems import integers, random

X, Y = random(21, 3), random(21, 1, seed=1)
LOGS = ["loss", "largest", "least", "last", "total", "batch_mean", "batch_peak", "running", "kept"]


class Stateful(keras.Metric):
    def __init__(self, name, start, rule):
        super().__init__(name=name)
        self.start, self.rule = start, rule
        self.value = self.add_variable((), keras.initializers.Constant(start))

    def update_state(self, y, prediction, sample_weight=None):
        self.value.assign(self.rule(self.value, ops.abs(y - prediction)))

    def reset_state(self):
        self.value.assign(self.start)

    def result(self):
        return self.value * 1


class RunningMean(keras.Metric):
    def __init__(self):
        super().__init__(name="running")
        self.mean, self.count = self.add_variable((), "zeros"), self.add_variable((), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.count.assign_add(ops.cast(ops.shape(y)[0], "float32"))
        self.mean.assign_add(ops.sum(ops.abs(y - prediction) - self.mean) / self.count)

    def result(self):
        return self.mean * 1


def batch_mean(y, prediction):
    return ops.mean(ops.abs(y - prediction))


def batch_peak(y, prediction):
    return ops.max(ops.abs(y - prediction))


class Adds(layers.Layer):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def call(self, x):
        self.add_loss(0.1 * self.term(x))
        return x


class Assigns(layers.Layer):
    def __init__(self, rule, shape=()):
        super().__init__()
        self.rule = rule
        self.value = self.add_weight(shape, "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.value.assign(self.rule(self.value, x))
        return x


class KeepsAMetric(layers.Layer):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean("kept")

    def call(self, x):
        self.tracker.update_state(ops.mean(x * x))
        return x


def network(*middle):
    return keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), *middle, layers.Dense(1)])


def every_kind():
    keras.utils.set_random_seed(0)
    terms = [lambda x: ops.sum(x * x), lambda x: ops.mean(x * x), ops.max, lambda x: -ops.min(x)]
    rules = [
        lambda old, x: old + 1,
        lambda old, x: old + ops.sum(x),
        lambda old, x: 0.5 * old + ops.mean(x),
        lambda old, x: ops.maximum(old, ops.max(x)),
        lambda old, x: ops.minimum(old, ops.min(x)),
    ]
    normalised = layers.SpectralNormalization(layers.Dense(4))
    return network(*map(Adds, terms), *map(Assigns, rules), normalised, KeepsAMetric())


def fitted(wrap, model=None):
    model = wrap(model or every_kind())
    metrics = [
        Stateful("largest", 0.0, lambda old, errors: ops.maximum(old, ops.max(errors))),
        Stateful("least", np.inf, lambda old, errors: ops.minimum(old, ops.min(errors))),
        Stateful("last", 0.0, lambda old, errors: ops.mean(errors)),
        Stateful("total", 5.0, lambda old, errors: old + ops.sum(errors)),
        *(batch_mean, batch_peak, RunningMean()),
    ]
    optimizer = keras.optimizers.SGD(0.05, weight_decay=0.5)
    model.compile(optimizer, "mse", metrics=metrics, jit_compile=False)
    history = model.fit(X, Y, batch_size=8, shuffle=False, verbose=0).history
    return {
        "fit": {name: values[0] for name, values in history.items()},
        "evaluate": model.evaluate(X, Y, batch_size=8, verbose=0, return_dict=True),
        "weights": [weight.tolist() for weight in model.get_weights()],
    }


def table_at_the_edge():
    """Its table costs less as rows for one micro-batch a step, and more for two."""
    keras.utils.set_random_seed(0)
    table = [keras.Input((4,), dtype="int32"), layers.Embedding(4200, 16), layers.Flatten()]
    model = GradAccumModel(
        keras.Sequential([*table, layers.Dense(1)]), micro_batch_size=8, exact=True
    )
    model.compile("adam", "mse", jit_compile=False)
    model.fit(integers(50, 96, 4), random(96, 1), batch_size=32, verbose=0)
    return hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()
