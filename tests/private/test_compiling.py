"""The private names of Keras's `compile` still do what we use them for."""

import keras

from neurst_like import private


def test_compile_mark():
    model = keras.Sequential()
    assert private.compile_mark(model) is None
    model.compile("sgd")
    first = private.compile_mark(model)
    assert first is private.compile_mark(model) is not None
    model.compile(model.optimizer)
    assert private.compile_mark(model) is not first


def test_compiled_terms():
    model = keras.Sequential()
    terms = {"loss": "mse", "loss_weights": [2.0], "metrics": ["mae"], "weighted_metrics": None}
    model.compile("sgd", **terms)
    assert private.compiled_terms(model) == terms


def test_compiled_parts_and_in_order_of_metrics():
    model = keras.Sequential([keras.Input([1]), keras.layers.Identity()])
    model.compile("sgd", "mse", metrics=["mae"], run_eagerly=True)
    tracker, loss, metrics = private.compiled_parts(model)
    assert model.metrics == [tracker, metrics]
    assert float(loss(keras.ops.zeros([1, 1]), keras.ops.full([1, 1], 3.0))) == 9
    assert private.in_order_of_metrics(model, {"b": 3, "a": 2, "loss": 1}) == [1, 2, 3]
