"""The private names of tf.distribute, devices and XLA still do what we use them for."""

import inspect

import keras
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from neurst_like import private


class TwoReplicas(tf.distribute.MirroredStrategy):
    """Keras asks a strategy only for this number, and this process has one device."""

    num_replicas_in_sync = 2


@pytest.fixture(scope="module")
def strategy():
    return TwoReplicas(["CPU:0"])


def test_move_into_current_scope(strategy):
    optimizer = keras.optimizers.SGD(0.5)
    assert optimizer._distribution_strategy is tf.distribute.get_strategy()
    with strategy.scope():
        private.move_into_current_scope(optimizer)
    assert isinstance(private.storage(optimizer.learning_rate), tf.distribute.DistributedValues)
    assert optimizer.learning_rate.numpy() == 0.5


def test_losses_are_not_divided_by_the_replica_count(strategy):
    loss = keras.losses.MeanSquaredError()
    with strategy.scope():
        assert loss([[0.0]], [[2.0]]) == 2.0
        with private.outside_strategy():
            assert loss([[0.0]], [[2.0]]) == 4.0


def test_variables_made_outside_a_strategy_are_plain(strategy):
    with strategy.scope(), private.outside_strategy():
        assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)


def test_start_moving_average():
    optimizer = keras.optimizers.SGD(use_ema=True)
    optimizer.build([keras.Variable(3.0)])
    private.start_moving_average(optimizer)
    optimizer.finalize_variable_values([target := keras.Variable(0.0)])
    assert target.numpy() == 3.0


def test_held_learning_rate():
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    with private.held_learning_rate(optimizer):
        optimizer.iterations.assign(1)
        assert optimizer.learning_rate == 1.0
    assert optimizer.learning_rate == 0.5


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


def test_adjust_batch_moments(monkeypatch):
    layer = keras.layers.BatchNormalization(momentum=0.0)
    monkeypatch.setattr(type(layer), "_moments", type(layer)._moments)
    private.adjust_batch_moments(lambda layer, inputs, mask, mean, variance: (mean + 1, variance))
    layer(tf.constant([[1.0], [3.0]]), training=True)
    assert layer.moving_mean.numpy().tolist() == [3.0]


def test_with_all_copies(strategy):
    with strategy.scope():
        mirrored = tf.Variable(1.0)
    plain = tf.Variable(1.0)
    assert private.with_all_copies(mirrored.values[0]) is mirrored
    assert private.with_all_copies(plain) is plain
