"""Metrics start anew in each epoch and evaluation, wherever they keep their state."""

import keras
import numpy as np
import pytest

from neurst_like import ConfigError, GradAccumModel
from support.problems import random, scalar

X, Y = random(10, 1), random(10, 1, seed=1)


class MedianError(keras.Metric):
    def __init__(self):
        super().__init__(name="median")
        self.errors = np.zeros(0)

    def update_state(self, y, prediction, sample_weight=None):
        self.errors = np.append(self.errors, np.abs(y - prediction))

    def result(self):
        return np.median(self.errors) if self.errors.size else 0.0

    def reset_state(self):
        self.errors = np.zeros(0)


class ScaledCount(keras.Metric):
    """Its `scale` is a constant, which no reset needs to touch."""

    def __init__(self, resets):
        super().__init__(name="count")
        self.count, self.scale = self.add_variable((), "zeros"), self.add_variable((), "ones")
        self.resets = resets

    def update_state(self, y, prediction, sample_weight=None):
        self.count.assign_add(keras.ops.sum(keras.ops.ones_like(y)))

    def result(self):
        return self.count * self.scale

    def reset_state(self):
        if self.resets:
            self.count.assign(0)


def logs(model, metric, **options):
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=[metric], **options)
    found = model.fit(X, Y, 4, 2, 0, validation_data=(Y[:5], X[:5]), shuffle=False).history
    in_order = [found[name] for name in sorted(found)]
    return [*in_order, model.train_on_batch(X, Y), model.evaluate(X, Y, verbose=0)]


def test_an_eager_metric_with_state_in_python_gives_the_logs_of_keras():
    found = logs(GradAccumModel(scalar()), MedianError(), run_eagerly=True)
    np.testing.assert_allclose(found, logs(scalar(), MedianError(), run_eagerly=True), rtol=1e-5)


def test_running_state_that_is_never_reset_is_refused_and_a_constant_is_not():
    assert logs(GradAccumModel(scalar()), ScaledCount(resets=True))[0] == [10, 10]
    with pytest.raises(ConfigError, match="reset_state leaves count/"):
        logs(GradAccumModel(scalar()), ScaledCount(resets=False))
