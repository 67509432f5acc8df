"""What a callback sees of the model, and what becomes of the changes that it makes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import LambdaCallback

from neurst_like import ConfigError, GradAccumModel
from support.state_cases import Freeze, X, fitted, plain, trainer


def unwrapped(model):
    return model


class Scaled(keras.Model):
    """Has a step of its own, and a setting that the step reads when it is traced."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(1)
        self.hidden, self.head, self.factor = keras.layers.Dense(3), keras.layers.Dense(1), 1e-3
        self(X)

    def call(self, x):
        return self.head(self.hidden(x / 30))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.factor * tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Raise(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.factor *= 30
        self.model.make_train_function(force=True)


class FreezeAtOnce(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.model.layers[-2].trainable = False


class FreezeInVain(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.layers[-2].trainable = False


@pytest.mark.parametrize(
    ("build", "callbacks"),
    [(plain, [Freeze]), (Scaled, [Freeze, Raise]), (plain, [FreezeAtOnce])],
    ids=["stock step", "own step", "before the first batch"],
)
def test_a_callbacks_changes_take_effect_as_in_keras(build, callbacks):
    def train(wrap, kinds):
        return fitted(build(), wrap, [kind() for kind in kinds])

    expected = train(unwrapped, callbacks)
    assert np.abs(expected - train(unwrapped, [])).max() > 1e-4
    np.testing.assert_allclose(train(GradAccumModel, callbacks), expected, atol=1e-5)


@pytest.mark.cluster
@pytest.mark.parametrize(("kind", "steps"), [(Freeze, [3, 4, 7]), (FreezeInVain, [4])])
def test_a_resume_goes_on_with_the_layers_that_were_frozen(tmp_path, kind, steps):
    def train(steps, folder=None):
        settings = {"exact": True, "micro_batch_size": 4, "eval_steps": 3, "jit_compile": False}
        return trainer(plain, steps, callbacks=[kind()], **settings).train(folder)

    for step in steps:
        train(step, tmp_path)
    assert train(8, tmp_path).weights_sha256 == train(8).weights_sha256


def test_a_callback_can_ask_the_users_own_model_to_trace_again():
    def train(wrap):
        model = plain()

        def freeze(epoch, logs):
            model.layers[-2].trainable = False
            model.make_train_function(force=True)

        return fitted(model, wrap, [LambdaCallback(on_epoch_end=freeze)])

    np.testing.assert_allclose(train(GradAccumModel), train(unwrapped), atol=1e-5)


def test_what_cannot_take_effect_is_refused():
    class Compile(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.compile("adam", "mae")

    with pytest.raises(ConfigError, match="can't compile the model during training"):
        trainer(plain, callbacks=[Compile()]).train()
    (model := plain()).layers[-2].trainable = False
    with pytest.raises(ConfigError, match=r"kernel, .*bias became trainable"):
        fitted(model, callbacks=[Freeze()])
