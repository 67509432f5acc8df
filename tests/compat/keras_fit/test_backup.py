"""`BackupAndRestore` and signals under `GradAccumModel.fit`, in one process."""

import signal

import keras
import pytest
import tensorflow as tf
from compat.keras_fit.problems import CLASSES, FEATURES
from keras.callbacks import BackupAndRestore

from neurst_like import ConfigError, GradAccumModel


class At(keras.callbacks.Callback):
    """Calls `action` once `steps` have been taken in all."""

    def __init__(self, steps, action):
        super().__init__()
        self.steps, self.action = steps, action

    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == self.steps:
            self.action()


def crash():
    raise MemoryError


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def fit():
    """Fits from the start, as a new process would. An epoch is three steps."""
    layers = [keras.layers.Dense(4), keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax")]
    model = GradAccumModel(
        keras.Sequential([keras.Input([3]), *layers]), micro_batch_size=3, exact=True
    )
    model.compile("adam", "crossentropy", metrics=["accuracy"], jit_compile=False)
    model.fit(FEATURES, CLASSES, 8, epochs=0, verbose=0)
    start = [(v, v.numpy()) for v in (*model.weights, *model.optimizer.variables)]
    fresh = dict(model.step_cache.current.state())

    def fit(*callbacks, data=(FEATURES, CLASSES, 8), epochs=4):
        for variable, value in start:
            variable.assign(value)
        model.step_cache.current.restore(fresh)
        decay = keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=10)
        found = model.fit(*data, epochs=epochs, callbacks=[decay, plateau, *callbacks], verbose=0)
        return [weight.tobytes() for weight in model.get_weights()], found.history["loss"]

    return fit


def shuffled():
    return [tf.data.Dataset.from_tensor_slices((FEATURES, CLASSES)).shuffle(22, 1).batch(8)]


@pytest.mark.parametrize("data", [lambda: (FEATURES, CLASSES, 8), shuffled])
@pytest.mark.parametrize("save_freq", ["epoch", 2])
def test_a_crashed_fit_goes_on_to_the_same_bits(fit, tmp_path, data, save_freq):
    weights, losses = fit(data=data())
    with pytest.raises(MemoryError):
        fit(BackupAndRestore(tmp_path / "b", save_freq), At(6, crash), data=data())
    resumed = fit(BackupAndRestore(tmp_path / "b", save_freq), data=data())
    assert resumed == (weights, losses[1:])
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("steps", [4, 6, 12])
def test_ctrl_c_saves_first_and_is_still_a_keyboard_interrupt(fit, tmp_path, steps):
    with pytest.raises(KeyboardInterrupt):
        fit(BackupAndRestore(tmp_path), At(steps, ctrl_c))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [str(steps)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert fit(BackupAndRestore(tmp_path), epochs=5)[0] == fit(epochs=5)[0]


def test_with_nowhere_to_save_a_signal_ends_the_fit_at_once_and_says_so(fit, capfd):
    with pytest.raises(KeyboardInterrupt):
        fit(At(1, ctrl_c), At(1, crash))
    assert "No checkpoint was saved. Give fit a keras.callbacks.Backup" in capfd.readouterr().err


def test_a_kept_backup_of_a_finished_fit_is_not_taken_for_training(fit, tmp_path):
    fit(BackupAndRestore(tmp_path, delete_checkpoint=False), epochs=1)
    with pytest.warns(UserWarning, match="No step is taken"), pytest.raises(KeyError, match="loss"):
        fit(BackupAndRestore(tmp_path, delete_checkpoint=False), epochs=1)
    with pytest.raises(ConfigError, match=r"batch size is 8 in the checkpoint.*another backup_dir"):
        fit(BackupAndRestore(tmp_path), data=(FEATURES, CLASSES, 9))
    with pytest.raises(ConfigError, match=r"content of the training data.*another backup_dir"):
        fit(BackupAndRestore(tmp_path), data=(-FEATURES, CLASSES, 8))


def test_a_backup_that_cannot_be_honoured_is_refused(fit, tmp_path):
    class Own(BackupAndRestore):
        pass

    (tmp_path / "latest.weights.h5").touch()
    for words, callback in {
        "that Keras wrote": BackupAndRestore(tmp_path),
        "local or mounted": BackupAndRestore("memory://backup"),
        "never be called": Own(tmp_path),
    }.items():
        with pytest.raises(ConfigError, match=words):
            fit(callback)


def test_a_variable_that_the_step_reads_is_restored_if_a_callback_has_changed_it(tmp_path):
    def run(*callbacks, shift=0.0):
        annealed, constant = tf.Variable(1.0), keras.Variable(shift)
        keras.utils.set_random_seed(0)
        model = GradAccumModel(keras.Sequential([keras.Input([3]), keras.layers.Dense(1)]))
        model.compile("sgd", lambda y, found: annealed * (found - y) ** 2 + constant)
        halve = keras.callbacks.LambdaCallback(lambda *_: annealed.assign(annealed / 2))
        model.fit(FEATURES, FEATURES[:, :1], 8, 3, verbose=0, callbacks=[halve, *callbacks])
        return [w.tobytes() for w in model.get_weights()], annealed.numpy(), constant.numpy()

    with pytest.raises(MemoryError):
        run(BackupAndRestore(tmp_path, save_freq=1), At(5, crash))
    assert run(BackupAndRestore(tmp_path, save_freq=1), At(0, crash), shift=2.0) == run(shift=2.0)
