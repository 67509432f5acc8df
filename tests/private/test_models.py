"""The private names of Keras's variables, losses and metrics still do what we use them for."""

import os
from unittest.mock import ANY, Mock

import keras
import pytest
import tensorflow as tf

from neurst_like import private


def test_keras_mask():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    assert private.keras_mask(embedded).numpy().tolist() == [[True, False]]


def test_is_seed_state():
    assert private.is_seed_state(keras.random.SeedGenerator(0).state)
    assert not private.is_seed_state(keras.Variable(0.0))


def test_mark_higher_is_better():
    metric = keras.metrics.Mean()
    private.mark_higher_is_better(metric)
    assert vars(metric).items() >= {"_direction": keras.metrics.AUC()._direction}.items()


def test_storage_and_stored_in():
    variable, copy = keras.Variable(1.0), tf.Variable(5.0)
    with private.stored_in([variable], [copy]):
        variable.assign_add(1.0)
    assert (private.storage(variable).numpy(), copy.numpy()) == (1.0, 6.0)


def test_uses_onednn():
    assert str(int(private.uses_onednn())) == os.environ.get("TF_ENABLE_ONEDNN_OPTS", ANY)


def test_compiled_metrics():
    metrics = private.compiled_metrics({"b": "mae"}, None, ["a", "b"])
    metrics.update_state([tf.zeros([1, 1])] * 2, [tf.zeros([1, 1]), tf.ones([1, 1])])
    assert metrics.result() == {"b_mae": 1.0}


def test_compiled_loss():
    loss = private.compiled_loss({"b": "mae", "a": "mse"}, {"a": 2.0, "b": 3.0}, ["a", "b"])
    assert loss([tf.zeros([1, 1])] * 2, [tf.fill([1, 1], 2.0), tf.ones([1, 1])]) == 2 * 4 + 3 * 1
    assert [metric.name for metric in loss.metrics] == ["a_loss", "b_loss"]


def test_has_own_moments():
    class Own(keras.layers.BatchNormalization):
        def _moments(self, inputs, mask):
            return 0.0, 1.0

    assert private.has_own_moments(Own())
    assert not private.has_own_moments(keras.layers.BatchNormalization())


def test_layer_metrics():
    layer = keras.layers.Dense(1)
    layer.tracker = keras.metrics.Mean()
    model = keras.Sequential([layer])
    model.compile(loss="mse", metrics=["mae"])
    assert private.layer_metrics(model) == [layer.tracker]
    names = [metric.name for metric in private.layer_metrics(model, compiled_too=True)]
    assert names[1:] == ["loss", "compile_metrics"]


def test_with_mask_of():
    embedded = keras.layers.Embedding(3, 2, mask_zero=True)(tf.constant([[1, 0]]))
    copy = private.with_mask_of(embedded, embedded + 0)
    assert private.keras_mask(copy) is private.keras_mask(embedded)


def test_watches_all_variables_and_is_recording():
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        assert private.is_recording(tape)
    assert not private.is_recording(tape)
    assert not private.watches_all_variables(tape)
    assert private.watches_all_variables(tf.GradientTape())


def test_current_scope():
    with keras.StatelessScope() as scope:
        assert private.current_scope() is scope
    assert private.current_scope() is None


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cond", lambda: keras.ops.cond(tf.timestamp() > 0, tf.no_op, tf.no_op)),
        ("while_loop", lambda: tf.map_fn(tf.abs, tf.ones(2))),
        ("random_uniform", lambda: tf.image.random_flip_left_right(tf.ones((1, 1, 1)))),
        ("stateless_random_normal_v2", lambda: keras.random.normal((), seed=0)),
    ],
)
def test_tensorflow_function(name, call):
    owner, attribute = private.tensorflow_function(name)
    # It must not raise: an error in `tf.map_fn` breaks every later `strategy.scope()`.
    watched = Mock(wraps=getattr(owner, attribute))
    with private.replaced(owner, attribute, watched):
        tf.function(call, autograph=False).get_concrete_function()
    assert watched.called


def test_ops_are_deterministic():
    assert private.ops_are_deterministic() is False


def test_replace_input():
    @tf.function(autograph=False)
    def difference(x):
        result = x - 1.0
        private.replace_input(result.op, 1, x * 3)
        return result

    assert difference(tf.constant(2.0)) == -4


def test_wiring():
    x, first, second = keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)
    model = keras.Model(x, second(first(x) * 2 + x))
    found = dict(private.wiring(model))
    assert (found[second], found[model]) == ([[first, model.layers[0]]], [[second]])


def test_given_loss():
    assert private.given_loss(private.compiled_loss(["mse"], [2.0], None)) == (["mse"], [2.0])


def test_saves_more():
    layers = keras.layers
    kinds = [layers.Conv1D(1, 1), layers.Dense(1), layers.Normalization(), layers.StringLookup()]
    assert [private.saves_more(layer) for layer in kinds] == [False, False, True, True]


def test_load_assets(tmp_path):
    def build(ids):
        (lookup := keras.layers.IntegerLookup()).adapt(ids)
        return keras.Sequential([keras.Input((), dtype="int64"), lookup])

    build([7]).save(tmp_path / "model.keras")
    private.load_assets(model := build([8]), tmp_path / "model.keras")
    assert model.layers[0].get_vocabulary() == [-1, 7]


def test_add_state():
    layer = keras.layers.Dense(1)
    layer.build((None, 1))
    private.add_state(layer, variable := keras.Variable(0.0, trainable=False))
    assert layer.non_trainable_weights[0] is variable
