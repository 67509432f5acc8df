import keras
import numpy as np
import pytest

import neurst_like


def test_a_model_in_a_relative_folder_keeps_its_vocabulary(tmp_path, monkeypatch):
    x = np.array([[10], [20], [30], [10]] * 8)

    def build():
        lookup = keras.layers.IntegerLookup(output_mode="one_hot")
        lookup.adapt(x)
        return keras.Sequential([keras.Input((1,), dtype="int64"), lookup, keras.layers.Dense(1)])

    monkeypatch.chdir(tmp_path)
    task = neurst_like.SupervisedTask(build, "mse", (x, x.astype("float32")))
    trained = neurst_like.Trainer(task, train_steps=1).train("runs/relative").model
    np.testing.assert_allclose(keras.saving.load_model("runs/relative/model.keras")(x), trained(x))


def test_a_model_that_keras_cannot_save_is_refused_before_the_first_step(tmp_path):
    class Shifts(keras.Layer):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def call(self, x):
            return x + self.by.real

    def build():
        return keras.Sequential([keras.Input((1,)), Shifts(1j), keras.layers.Dense(1)])

    x = np.ones((32, 1), "float32")
    trainer = neurst_like.Trainer(neurst_like.SupervisedTask(build, "mse", (x, x)), train_steps=1)
    with pytest.raises(neurst_like.ConfigError, match=r"can't save this model.*Shifts.*get_config"):
        trainer.train(tmp_path)
    assert not list(tmp_path.glob("checkpoints/*"))
    assert trainer.train().step == 1
