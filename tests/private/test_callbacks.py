"""The private names of Keras's callbacks that we rely on."""

import keras
import tensorflow as tf

from neurst_like import private


def test_tensorboard_counters(tmp_path):
    board = keras.callbacks.TensorBoard(tmp_path)
    board.on_train_batch_begin(5)
    board.on_test_batch_begin(5)
    assert [getattr(board, name) for name in private.TENSORBOARD_COUNTERS] == [1, 1]


def test_orbax_pending_saves():
    assert private.ORBAX_PENDING_SAVES in keras.callbacks.OrbaxCheckpoint.__init__.__code__.co_names


def test_write_layer_graph(tmp_path):
    board, given = keras.callbacks.TensorBoard(tmp_path), keras.Model()
    board.set_model(given)
    private.write_layer_graph(board, keras.Sequential([keras.Input([1]), keras.layers.ReLU()]))
    board.on_train_end()
    (path,) = tmp_path.glob("train/events.*")
    events = tf.compat.v1.train.summary_iterator(str(path))
    assert [value.tag for event in events for value in event.summary.value] == ["keras"]
    assert board.model is given
