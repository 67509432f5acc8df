import keras
import numpy as np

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
