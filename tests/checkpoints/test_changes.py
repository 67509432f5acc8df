"""What a resume refuses, what it applies, and what it lets pass, under `Trainer` and `fit`."""

import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from keras.optimizers import SGD, Adam, schedules

from neurst_like import ConfigError, GradAccumModel, KerasTask, SupervisedTask, Trainer
from neurst_like.checkpoints import format, identity
from neurst_like.data.order import stream_indices
from support.cases import Records
from support.problems import random

X, Y = random(16, 4), random(16, 1, seed=1)


def functional(skip=False, l2=None, scale=1.0):
    x = keras.Input((4,))
    first = layers.Dense(4, "tanh", kernel_regularizer=l2)(x)
    second = layers.Dropout(0.1)(layers.Dense(4)(first * scale))
    return keras.Model(x, layers.Dense(1)(layers.Add()([second, x if skip else first])))


class Subclassed(keras.Model):
    """Its wiring is in its code, behind a branch on a tensor and a `tf.function`."""

    def __init__(self, skip=False, prints=False):
        super().__init__()
        self.inner, self.head = layers.Dense(4), layers.Dense(1)
        self.wire = tf.function(lambda x, y: x + y if skip else y + y)
        self.look = lambda x: tf.print(tf.size(x)) if prints else None

    def call(self, x, training=False):
        self.look(x)
        hidden = self.inner(x) + keras.random.normal(tf.shape(x), stddev=0.1)
        wired = self.wire(x, hidden)
        return self.head(tf.cond(tf.size(x) > 0, lambda: 2 * wired, lambda: hidden))


def own_step(power=2):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.abs(self(data[0]) - data[1]) ** power)
            weights = self.trainable_weights
            self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
            return {"loss": loss}

    return Own([keras.Input((4,)), layers.Dense(1)])


def weighted(factor):
    return lambda y, prediction: tf.reduce_mean((y - prediction) ** 2 * [factor], -1)


def by_trainer(folder, length, build=functional, loss="mse", optimizer=Adam, **settings):
    def compiled():
        (model := build()).compile(optimizer())
        return model

    task = KerasTask(compiled, (X, Y)) if loss is None else SupervisedTask(build, loss, (X, Y))
    settings |= {} if loss is None else {"optimizer": optimizer()}
    trainer = Trainer(task, train_steps=2 * length, global_batch_size=8, **settings)
    trainer.jit_compile = False
    result = trainer.train(folder, _observer=(records := Records()))
    return result.model, records.warnings


def by_fit(folder, length, build=functional, loss="mse", optimizer=Adam, callbacks=()):
    model = GradAccumModel(build())
    model.compile(optimizer(), loss, jit_compile=False)
    backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
    model.fit(X, Y, 8, epochs=length, callbacks=[backup, *callbacks], verbose=0)


both = pytest.mark.parametrize("train", [by_trainer, by_fit])


def assert_refused(train, folder, length, changes):
    for words, change in changes.items():
        with pytest.raises(ConfigError, match=words):
            train(folder, length, **change)


@pytest.mark.cluster
@both
def test_another_wiring_loss_or_regularizer_is_refused_by_name(train, tmp_path):
    train(tmp_path, 1, lambda: functional(l2="l2"))
    changes = {
        r"input of the model's layer 4 \(Add\)": {"build": lambda: functional(True, "l2")},
        "hash of the model's wiring": {"build": lambda: functional(l2="l2", scale=2.0)},
        "kernel_regularizer of .* is L2 in the checkpoint and None now": {},
        "loss is mean_squared_error in the checkpoint and mean_absolute_error now": {
            "build": lambda: functional(l2="l2"),
            "loss": "mae",
        },
    }
    assert_refused(train, tmp_path, 2, changes)


@both
def test_a_change_of_code_is_refused_only_if_it_changes_what_is_computed(train, tmp_path):
    train(tmp_path, 1, Subclassed, weighted(1.0))
    changes = {
        "hash of the model's wiring": {"build": lambda: Subclassed(True), "loss": weighted(1.0)},
        "Can't resume [^;]*: the hash of the loss": {"build": Subclassed, "loss": weighted(5.0)},
    }
    assert_refused(train, tmp_path, 2, changes)
    train(tmp_path, 2, lambda: Subclassed(prints=True), weighted(1.0))
    assert format.read(tmp_path / "checkpoints/4").step == 4


@both
def test_another_train_step_is_refused(train, tmp_path):
    train(tmp_path, 1, own_step, None)
    assert_refused(train, tmp_path, 2, {"train_step": {"build": lambda: own_step(3), "loss": None}})
    train(tmp_path, 2, own_step, None)


@pytest.mark.cluster
@both
def test_a_finished_folder_is_refused_for_other_settings(train, tmp_path):
    def stopping(patience):
        return [keras.callbacks.EarlyStopping("loss", patience=patience)]

    train(tmp_path, 1, callbacks=stopping(3))
    changes = {
        "has ended.* optimizer's beta_1 is 0.9": {"optimizer": lambda: Adam(beta_1=0.5)},
        "has ended.* patience of EarlyStopping is 3": {"callbacks": stopping(5)},
    }
    assert_refused(train, tmp_path, 1, changes)


def test_weights_are_told_apart_as_the_resume_will_match_them(tmp_path):
    class Pair(keras.Model):
        def __init__(self, made="", called=""):
            super().__init__(name="pair")
            self.parts = {name: layers.Dense(4, "tanh", name=name) for name in made}
            self.called = called

        def call(self, x):
            return self.parts[self.called[1]](self.parts[self.called[0]](x))[:, :1]

    by_trainer(tmp_path, 1, lambda: Pair(made="ab", called="ab"))
    assert_refused(
        by_trainer, tmp_path, 2, {"wiring": {"build": lambda: Pair(made="ba", called="ba")}}
    )
    assert not by_trainer(tmp_path, 2, lambda: Pair(made="ba", called="ab"))[1]
    assert "renamed" in by_trainer(tmp_path, 3, lambda: Pair(made="yx", called="xy"))[1][0]


def test_a_new_metric_does_not_take_over_the_old_ones_sums(tmp_path):
    def train(steps, metric):
        task = SupervisedTask(linear, "mse", (X, Y), metrics=[metric])
        look = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.update(logs))
        Trainer(task, train_steps=steps, callbacks=[look], jit_compile=False).train(tmp_path)

    def one(y, prediction):
        return tf.ones_like(y[:, 0])

    seen = {}
    train(1, "mae")
    train(2, one)
    assert seen["one"] == 1


def test_class_weights_are_part_of_the_loss(tmp_path):
    def train(steps, weights):
        build = lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2, "softmax")])  # noqa: E731
        task = SupervisedTask(build, "sparse_categorical_crossentropy", (X, np.int32(Y[:, 0] > 0)))
        Trainer(task, train_steps=steps, class_weight=weights, jit_compile=False).train(tmp_path)

    train(1, None)
    with pytest.raises(ConfigError, match="class_weight is None in the checkpoint"):
        train(2, [1.0, 3.0])


def linear():
    return keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])


class Constant(schedules.LearningRateSchedule):
    """Can't describe itself."""

    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return tf.constant(self.rate)


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_steps")
    return folder, by_trainer(folder, 1, linear, optimizer=lambda: SGD(0.0))[0].get_weights()[0]


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (lambda: SGD(0.1, global_clipnorm=0.01), "global_clipnorm is None in the checkpoint"),
        (lambda: SGD(0.1, momentum=0.5), "momentum is 0.0 in the checkpoint and 0.5 now"),
        (lambda: SGD(Constant(0.1)), "learning_rate is 'a number' in the checkpoint and Constant"),
        (lambda: SGD(0.1, use_ema=True, ema_momentum=0.5), "use_ema is False in the checkpoint"),
    ],
    ids=["clipping", "new slots", "a schedule", "a moving average"],
)
def test_a_new_setting_of_the_optimizer_is_named_and_applied(two_steps, tmp_path, optimizer, words):
    folder = shutil.copytree(two_steps[0], tmp_path / "run")
    model, warnings = by_trainer(folder, 2, linear, optimizer=optimizer)
    assert any(words in warning for warning in warnings)
    # Steps 3 and 4 are a whole epoch, from the first weights.
    kernel, keras_optimizer = keras.Variable(two_steps[1]), optimizer()
    keras_optimizer.build([kernel])
    keras_optimizer.iterations.assign(2)
    if keras_optimizer.use_ema:
        keras_optimizer._model_variables_moving_average[0].assign(kernel)
    for step in (2, 3):
        rows = stream_indices(8 * step, 8 * step + 8, 16, 0)
        gradient = X[rows].T @ (X[rows] @ kernel.numpy() - Y[rows]) / 4
        keras_optimizer.apply([tf.constant(gradient)], [kernel])
    keras_optimizer.finalize_variable_values([kernel])
    np.testing.assert_allclose(model.get_weights()[0], kernel, atol=1e-6)


@pytest.mark.parametrize(
    "schedule", [Constant, lambda rate: schedules.CosineDecay(rate, 10)], ids=["own", "Keras's"]
)
def test_a_change_within_a_schedule_is_named(schedule):
    first, second = (identity.optimizer_settings(SGD(schedule(rate))) for rate in (0.1, 0.2))
    (change,) = identity.differences(first, second, "before", "now")
    assert change.startswith("the optimizer's learning_rate.")


def test_no_key_of_a_checkpoint_is_a_sentence(two_steps):
    facts = format.read(two_steps[0] / "checkpoints/2").facts
    keys = [key for group in ("identity", "arithmetic", "settings") for key in facts[group]]
    assert "model/layers/0/config/units" in keys
    assert not [key for key in [*facts, *keys] if " " in key]
