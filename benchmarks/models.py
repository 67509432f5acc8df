"""The speed benchmark's models, data and losses, as gin knows them."""

import os
from typing import Any

import gin
import keras
import numpy as np
from keras import ops

from benchmarks import architectures
from benchmarks.cases import examples
from benchmarks.turns import WEIGHTS
from neurst_like.api.observer import Observer
from neurst_like.tasks.images.models import conv_net

_BUNDLED = {
    "fashion_128": lambda: conv_net((28, 28, 1), 10),
    "fashion_1024": lambda: conv_net((28, 28, 1), 10, units=1024),
}
_built: list[tuple[keras.Model, np.ndarray]] = []


@gin.configurable
def bench_model(case: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = (architectures.BY_CASE | _BUNDLED)[case]()
    _built[:] = [(model, _flat(model))] if WEIGHTS in os.environ else []
    return model


@gin.configurable
class FirstWindow(Observer):
    """Notes how far the weights have moved by the first report, if the benchmark asks."""

    def emit(self, event: str, **fields: Any) -> None:
        if event == "record" and _built:
            model, start = _built.pop()
            np.save(os.environ[WEIGHTS], _flat(model) - start)


@gin.configurable
def bench_data(case: str) -> tuple[np.ndarray, np.ndarray]:
    return examples(case)


@gin.configurable
def bench_loss() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@gin.configurable
def cosine_distance(_: Any, vectors: Any) -> Any:
    """A loss for the `pairs` model in which examples never meet."""
    return 1 - ops.sum(vectors[:, 0] * vectors[:, 1], axis=-1)


@gin.configurable
def in_batch_negatives(_: Any, vectors: Any) -> Any:
    """Each pair's first text has to pick its own second text out of the whole batch's."""
    logits = 20 * ops.matmul(vectors[:, 0], ops.transpose(vectors[:, 1]))
    own = ops.arange(ops.shape(logits)[0])
    return ops.sparse_categorical_crossentropy(own, logits, from_logits=True)


def _flat(model: keras.Model) -> np.ndarray:
    # Not embeddings. Given a sparse gradient, stock Adam squares a repeated id's rows before it
    # adds them, so its update is not that of the gradient.
    return np.concatenate([w.numpy().ravel() for w in model.weights if w.name != "embeddings"])
