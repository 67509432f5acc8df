"""Each private name of TensorFlow or Keras that we use still does what we use it for."""

import inspect
import os
from unittest.mock import ANY

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute import cross_device_utils
from tensorflow.python.eager import context

from neurst_like import private


class TwoReplicas(tf.distribute.MirroredStrategy):
    """Keras asks a strategy only for this number, and this process has one device."""

    num_replicas_in_sync = 2


@pytest.fixture(scope="module")
def strategy():
    return TwoReplicas(["CPU:0"])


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


def test_move_into_current_scope(strategy):
    optimizer = keras.optimizers.SGD(0.5)
    assert optimizer._distribution_strategy is tf.distribute.get_strategy()
    with strategy.scope():
        private.move_into_current_scope(optimizer)
    assert isinstance(private.storage(optimizer.learning_rate), tf.distribute.DistributedValues)
    assert optimizer.learning_rate.numpy() == 0.5


@pytest.mark.parametrize("undo", [private.outside_strategy, private.unscaled_losses])
def test_losses_are_not_divided_by_the_replica_count(strategy, undo):
    loss = keras.losses.MeanSquaredError()
    with strategy.scope():
        assert loss([[0.0]], [[2.0]]) == 2.0
        with undo():
            assert loss([[0.0]], [[2.0]]) == 4.0


def test_variables_made_outside_a_strategy_are_plain(strategy):
    with strategy.scope(), private.outside_strategy():
        assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)


def test_skip_optimizer_sum():
    optimizer = keras.optimizers.SGD()
    assert "self._all_reduce_sum_gradients(" in inspect.getsource(optimizer._backend_update_step)
    private.skip_optimizer_sum(optimizer)
    assert optimizer._all_reduce_sum_gradients([("gradient", "variable")]) == [
        ("gradient", "variable")
    ]


def test_configure_coordination(monkeypatch):
    unstarted = context.Context()
    monkeypatch.setattr(context, "context", lambda: unstarted)
    private.configure_coordination(2, 7)
    assert unstarted.coordination_service.heartbeat_timeout_in_ms == 7000


def test_collective_key():
    launcher = cross_device_utils.CollectiveReplicaLauncher(
        1,
        2,
        cross_device_utils.CollectiveKeys(),
        "CPU:0",
        tf.distribute.experimental.CommunicationOptions(),
    )
    with private.collective_key(12345):
        traced = tf.function(lambda: launcher.all_reduce(tf.ones(1)), autograph=False)
        graph = traced.get_concrete_function().graph
    (op,) = (op for op in graph.get_operations() if op.type == "CollectiveReduceV2")
    assert tf.get_static_value(op.inputs[3]) == 12345


def test_tracing_for_xla():
    seen = [private.tracing_for_xla()]
    for jit_compile in (False, True):
        function = tf.function(
            lambda: seen.append(private.tracing_for_xla()), jit_compile=jit_compile, autograph=False
        )
        function.get_concrete_function()
    assert seen == [False, False, True]


def test_turn_off_auto_xla(monkeypatch):
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda _: True)  # As on a GPU.
    assert keras.Sequential().jit_compile
    private.turn_off_auto_xla()
    assert not keras.Sequential().jit_compile


def test_note_growth_on_hidden_gpus(monkeypatch):
    """A started TensorFlow, told that it has two GPUs and sees the first."""
    tf.zeros(1)
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in (0, 1)]
    cpus, started = tf.config.list_physical_devices("CPU"), context.context()
    monkeypatch.setattr(started, "_physical_devices", cpus + gpus)
    monkeypatch.setattr(started, "_visible_device_list", cpus + gpus[:1])
    monkeypatch.setattr(started, "_memory_growth_map", {gpus[0]: True, gpus[1]: None})
    with pytest.raises(RuntimeError):
        tf.config.experimental.set_memory_growth(gpus[1], True)
    private.note_growth_on_hidden_gpus()
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.set_visible_devices(gpus[0], "GPU")


def test_optimized_variables():
    variable, optimizer = keras.Variable(0.0), keras.optimizers.SGD()
    optimizer.build([variable])
    assert private.optimized_variables(optimizer)[0] is variable


def test_adjust_batch_moments(monkeypatch):
    layer = keras.layers.BatchNormalization(momentum=0.0)
    monkeypatch.setattr(type(layer), "_moments", type(layer)._moments)
    private.adjust_batch_moments(lambda layer, inputs, mask, mean, variance: (mean + 1, variance))
    layer(tf.constant([[1.0], [3.0]]), training=True)
    assert layer.moving_mean.numpy().tolist() == [3.0]


def test_shards_of():
    numbers = tf.data.Dataset.range(4)
    assert private.shards_of(numbers.batch(2)) == []
    assert private.shards_of(tf.data.Dataset.zip(numbers, numbers.shard(3, 1)).batch(2)) == [(3, 1)]


def test_data_adapter_and_seed_next_pass():
    adapter = private.data_adapter(np.arange(20), batch_size=15, shuffle=True)

    def order(seed):
        private.seed_next_pass(adapter, seed)
        adapter.on_epoch_begin()
        batches = list(adapter.get_numpy_iterator())
        adapter.on_epoch_end()
        assert len(batches) == adapter.num_batches == 2
        return np.concatenate(batches).tolist()

    assert order(5) == order(5) != order(6)


def test_uses_onednn():
    assert str(int(private.uses_onednn())) == os.environ.get("TF_ENABLE_ONEDNN_OPTS", ANY)


def test_compiled_metrics():
    metrics = private.compiled_metrics({"b": "mae"}, None, ["a", "b"])
    metrics.update_state([tf.zeros([1, 1])] * 2, [tf.zeros([1, 1]), tf.ones([1, 1])])
    assert metrics.result() == {"b_mae": 1.0}


def test_loss_matcher():
    matcher = private.LossMatcher(
        {"b": "mae", "a": "mse"}, {"a": 2.0, "b": 3.0}, output_names=["a", "b"]
    )
    outputs = [tf.zeros([1, 1]), tf.ones([1, 1])]
    found = [
        (term.name, term.loss.name, term.coefficient, term.prediction is output)
        for term, output in zip(matcher.terms(outputs, outputs, None), outputs, strict=True)
    ]
    assert found == [("a", "mse", 2.0, True), ("b", "mae", 3.0, True)]
