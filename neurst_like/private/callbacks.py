"""Private names of Keras's callbacks."""

import keras

from neurst_like.private.sharding import overridden

TENSORBOARD_COUNTERS = ("_global_train_batch", "_global_test_batch")
"""The attributes in which `TensorBoard` counts batches, to number their summaries."""
ORBAX_PENDING_SAVES = "_async_futures"
"""The attribute in which `OrbaxCheckpoint` keeps the saves that run in the background."""


def write_layer_graph(callback: keras.callbacks.TensorBoard, model: keras.Model) -> None:
    """Writes the graph of `model`'s layers, whichever model the callback was given."""
    with overridden(callback, _model=model):
        callback._write_keras_model_summary()
