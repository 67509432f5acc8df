"""`spawn` from a process that has used TensorFlow."""

import os
import re
import signal
import stat
import sys
import threading
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import neurst_like
from neurst_like import ConfigError, GradAccumModel, TrainingError, spawn
from neurst_like.api.backend import Alone, Backend
from neurst_like.cluster.topology import Topology
from neurst_like.run_folder.outputs import weights_sha256
from support.commands import job_processes, saved_steps
from support.groups import quick_with

X = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
Y = X.sum(axis=1, keepdims=True)
GAIN = 2.0


class Gain(keras.layers.Layer):
    def call(self, inputs):
        return inputs * GAIN


class Huber(keras.Loss):
    """Keras's config would leave `delta` out."""

    def __init__(self, delta=1.0, **kwargs):
        super().__init__(**kwargs)
        self.delta = delta

    def call(self, y_true, y_pred):
        return keras.losses.huber(y_true, y_pred, self.delta)


class Pair(keras.Model):
    """Keras can't make a config for it, since its argument is a layer."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, inputs):
        return self.inner(inputs)


def scaled_by(factor):
    def relu(x):  # Each has the same name, which is also that of one of Keras's.
        return x * factor

    return relu


def network():
    keras.utils.set_random_seed(0)
    layers = [
        keras.layers.Dense(4, scaled_by(0.5)),
        Gain(),
        keras.layers.Lambda(lambda x: tf.tanh(x) * GAIN),
        keras.layers.Dense(1, scaled_by(3.0)),
    ]
    return keras.Sequential([keras.Input([3]), *layers])


def folders(temporary):
    return list(temporary.glob("neurst-like-spawn-*"))


@quick_with("mirrored", among=("horovod", "mirrored"))
def test_a_model_with_code_of_its_own_goes_there_and_returns_trained(backend, temporary, capsys):
    def fit(model, optimizer, loss, job):
        print(f"rank {job.rank} of {job.size} on {job.name}")
        wrapped = GradAccumModel(model, job)
        wrapped.compile(optimizer, loss, jit_compile=False)
        return wrapped, wrapped.fit(X, Y, batch_size=16, epochs=2, verbose=0), model.weights[0]

    def arguments():
        model = network()
        model.layers[0].bias.trainable = False
        return model, keras.optimizers.SGD(0.05, momentum=0.9), Huber(0.1)

    call = Gain.call
    model, history, kernel = spawn(fit, *arguments(), Alone(), backend=backend, replicas=2)
    assert capsys.readouterr().out == f"rank 0 of 2 on {backend}\n"

    plain, optimizer, loss = arguments()
    plain.compile(optimizer, loss, jit_compile=False)
    expected = plain.fit(X, Y, batch_size=16, epochs=2, verbose=0)
    np.testing.assert_allclose(history.history["loss"], expected.history["loss"], rtol=1e-5)
    np.testing.assert_allclose(model(X), plain(X), atol=1e-5)
    np.testing.assert_array_equal(kernel.numpy(), model.weights[0].numpy())
    assert int(model.optimizer.iterations) == 2
    assert not model.layers[0].bias.trainable
    assert type(model.layers[1]) is Gain and Gain.call is call
    assert not job_processes() and not folders(temporary)


def test_an_interrupt_saves_and_the_same_call_resumes(tmp_path, temporary, capsys):
    caller = os.getpid()

    def train(steps, interrupts):
        def interrupt(epoch, logs):
            if interrupts and epoch == 0:
                os.kill(caller, signal.SIGINT)

        task = neurst_like.SupervisedTask(network, "mse", (X, Y))
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        settings = {"global_batch_size": 8, "eval_steps": 2, "jit_compile": False}
        settings["optimizer"] = keras.optimizers.SGD(0.001)
        trainer = neurst_like.Trainer(task, train_steps=steps, callbacks=callbacks, **settings)
        return trainer.train(tmp_path / "run")

    with pytest.raises(KeyboardInterrupt):
        spawn(train, 10**7, True)
    step = saved_steps(tmp_path / "run")[-1]
    assert f"at step {step}, with a checkpoint saved" in capsys.readouterr().err
    assert not job_processes() and not folders(temporary)

    result = spawn(train, step + 2, False)
    assert f"step {step}" in capsys.readouterr().out
    assert isinstance(result, neurst_like.Result) and result.step == step + 2
    assert weights_sha256(result.model) == result.weights_sha256


def test_an_exception_comes_back_with_its_traceback_and_the_logs_stay(temporary):
    def fail():
        print("said on", rank := neurst_like.get_backend().rank)
        if rank == 1:
            raise KeyError("no such column")

    with pytest.raises(TrainingError, match="rank 1 failed: KeyError") as caught:
        spawn(fail, backend="horovod", replicas=2)
    (folder,) = folders(temporary)
    assert 'in fail\n    raise KeyError("no such column")' in str(caught.value)
    assert str(folder) in str(caught.value)
    assert "said on 1" in (folder / "rank-1.log").read_text()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not job_processes()


def test_a_worker_has_the_callers_modules_settings_and_registered_names(tmp_path, monkeypatch):
    (tmp_path / "found_by_path.py").write_text("ANSWER = 42\n")
    monkeypatch.syspath_prepend(tmp_path)

    @keras.saving.register_keras_serializable("spawned")
    class Registered(keras.layers.Layer):
        pass

    @tf.function
    def absolute(x):
        if x < 0:
            return -x
        return x

    def look():
        import found_by_path

        name = keras.saving.get_registered_name(Registered)
        policy = keras.config.dtype_policy().name
        return found_by_path.ANSWER, name, policy, int(absolute(tf.constant(-3)))

    assert absolute(tf.constant(-1)) == 1
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        assert spawn(look) == (42, "spawned>Registered", "mixed_bfloat16", 3)
    finally:
        keras.config.set_dtype_policy("float32")
        del keras.saving.get_custom_objects()["spawned>Registered"]


class Unloadable(Pair):
    def get_config(self):
        return {}


@pytest.mark.parametrize(("kind", "cause"), [(Pair, "get_config"), (Unloadable, "'inner'")])
def test_the_weights_of_a_model_that_cannot_return_are_kept(kind, cause):
    def built(value):
        model = kind(keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(value)))
        model(X)
        return model

    with pytest.raises(ConfigError, match=cause) as caught:
        spawn(lambda: {"model": built(7.0)})
    model = built(0.0)
    model.load_weights(Path(re.search(r"trained from (\S+)\.$", str(caught.value))[1]))
    assert model.inner.kernel.numpy().tolist() == [[7.0]] * 3


def test_a_function_that_exits_has_no_value():
    with pytest.raises(TrainingError, match=r"called sys\.exit"):
        spawn(sys.exit)


def wrapped_optimizer():
    return Alone().wrap_optimizer(keras.optimizers.SGD())


def with_a_lossy_config():
    model = network()
    model.compile("sgd", Huber(0.1))
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tf.data.Dataset.range(3), "Dataset can't be copied"),
        (threading.Lock, "can't copy an argument.*_thread.lock"),
        (lambda: GradAccumModel(network()), "wrap that there"),
        (wrapped_optimizer, "Wrap it inside"),
        (lambda: [model := network(), model.layers[0]], "share weights"),
        (lambda: [model := network(), model.weights], "share weights"),
        (with_a_lossy_config, "Huber.get_config leaves out `delta`"),
    ],
)
def test_what_a_copy_would_spoil_is_refused_before_the_start(make, message, temporary):
    with pytest.raises(ConfigError, match=message):
        spawn(print, make())
    assert not folders(temporary)


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (None, {}, "takes a function"),
        (print, {"backend": "horovd"}, "Did you mean 'horovod'"),
        (print, {"replicas": 2}, "single backend can't run 2"),
        (print, {"backend": "mirrored", "replicas": "2"}, "replicas must be a positive whole"),
        (print, {"backend": "mirrored", "replicas": 9999}, "over the limit"),
        (print, {"stall_timeout": 0}, "stall_timeout must be"),
    ],
)
def test_bad_arguments_are_named(function, settings, message, temporary):
    with pytest.raises(ConfigError, match=message):
        spawn(function, **settings)
    assert not folders(temporary)


def test_the_ranks_of_a_job_do_not_each_spawn_one(monkeypatch):
    for name, value in Topology(processes=2, replicas=2).to_environment().items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match="Each of this job's 2 processes"):
        spawn(print)


def test_get_backend_names_both_ways_to_start_processes(monkeypatch):
    monkeypatch.setattr(Backend, "current", None)
    with pytest.raises(ConfigError) as caught:
        neurst_like.get_backend("horovod", 3)
    assert "neurst_like.spawn(function, backend='horovod', replicas=3)" in str(caught.value)
    assert "neurst-like run --backend=horovod --replicas=3 script.py" in str(caught.value)
