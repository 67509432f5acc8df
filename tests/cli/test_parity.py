"""`parity` passes a program that keeps the promise, and names what is at fault in any other."""

import numpy as np
import pytest

from neurst_like.cli.differences import bitwise, first_difference
from support.commands import SMALL

SCRIPT = """
import sys
import keras
import numpy as np
import tensorflow as tf

epochs_seen = []  # No checkpoint holds this.


class Decay(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        epochs_seen.append(epoch)
        self.model.optimizer.learning_rate = 0.1 / len(epochs_seen)


x = np.random.normal(size=(12, 3)).astype("float32")
with tf.distribute.MultiWorkerMirroredStrategy().scope():
    layers = [keras.layers.Dense(4, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input([3]), *layers])
    model.compile("adam", "mse", metrics=["mae"], jit_compile=False)
model.fit(x, x[:, 0], batch_size=6, epochs=4, validation_data=(x, x[:, 0]), callbacks=[Decay()])
open(sys.argv[1], "w").close()
"""


@pytest.mark.cluster
def test_an_unseeded_layer_is_named(cli):
    flags = [f"--gin_file={SMALL}", "--gin_param=small_model.unseeded = True"]
    done = cli("parity", *flags, "--steps=2", "--backend=horovod")
    assert done.status == 1
    assert "horovod first differs from single at step 1, in the output of lambda." in done.out


@pytest.mark.cluster
def test_a_script_agrees_with_keras_but_loses_a_callbacks_state_in_a_resume(cli, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = cli("parity", "--backend=mirrored", script, tmp_path / "saved")
    assert done.status == 1, done.out + done.err
    assert [line for line in done.out.splitlines() if "first differs" in line] == [
        "a resumed run first differs from single at step 7, in the learning_rate."
    ]
    assert "equal bits" in done.out and "agrees" in done.out
    assert not (tmp_path / "saved").exists()


def test_a_script_and_a_config_together_are_refused(cli):
    done = cli("parity", f"--gin_file={SMALL}", "script.py")
    assert (done.status, "not both" in done.err) == (2, True)


def _steps(*kernels, checksum=0):
    return {step: {"kernel": (np.array([value]), checksum)} for step, value in enumerate(kernels)}


def test_rounding_is_measured_against_the_distance_trained():
    expected = _steps(1.0, 1.1, 1.2)
    assert first_difference(_steps(1.0, 1.100001, 1.2), expected) is None
    assert first_difference(_steps(1.0, 1.1, 1.201), expected) == (2, "kernel")
    assert first_difference(_steps(1.0, np.nan, 1.2), expected) == (1, "kernel")
    assert first_difference(_steps(1.0, 1.1), expected) == (2, "whether training goes on")
    assert bitwise(_steps(1.0, 1.1, 1.2, checksum=1), expected) == (0, "kernel")


def test_what_a_nudge_to_the_first_weights_also_does_is_put_down_to_rounding():
    expected, nudged = _steps(1.0, 1.1), _steps(1.00001, 1.1005)
    assert first_difference(_steps(1.0, 1.101), expected, nudged) is None
    assert first_difference(_steps(1.0, 1.11), expected, nudged) == (1, "kernel")
