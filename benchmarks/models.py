"""The speed benchmark's models."""

import os
from typing import Any

import gin
import keras
import numpy as np
from keras import layers, ops

from benchmarks.cases import LENGTH, ROWS, VOCABULARY, WIDTH, examples
from benchmarks.turns import WEIGHTS
from neurst_like.api.observer import Observer
from neurst_like.tasks.images.models import conv_net

_built: list[tuple[keras.Model, np.ndarray]] = []


@gin.configurable
def bench_model(case: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    makers = {
        "mlp": _mlp,
        "mlp_dropout": lambda: _mlp(layers.Dropout(0.2)),
        "lstm": _lstm,
        "pairs": _pair_encoder,
        "cnn": _cnn,
        "cnn_bn": _cnn_with_batch_norm,
        "mlp_18m": _wide,
        "transformer": _transformer,
        **dict.fromkeys(("deep", "balanced_1000", "balanced_100"), _deep),
        "fashion_128": lambda: conv_net((28, 28, 1), 10),
        "fashion_1024": lambda: conv_net((28, 28, 1), 10, units=1024),
        "large": _large,
        "table": _table,
    }
    model = makers[case]()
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


def _mlp(*after_hidden: keras.Layer) -> keras.Model:
    hidden = layers.Dense(128, "relu"), *after_hidden
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def _lstm() -> keras.Model:
    tokens, table = keras.Input((LENGTH,), dtype="int32"), layers.Embedding(VOCABULARY, WIDTH)
    recurrent = layers.LSTM(WIDTH, return_sequences=True)
    return keras.Sequential([tokens, table, recurrent, layers.Dense(VOCABULARY)])


def _deep() -> keras.Model:
    """Its 16 MB of gradients come at an even pace through the backward pass."""
    hidden = [layers.Dense(512, "relu") for _ in range(16)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def _wide() -> keras.Model:
    """18 million parameters."""
    hidden = [layers.Dense(2048, "relu") for _ in range(5)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def _large() -> keras.Model:
    """100 million parameters."""
    hidden = [layers.Dense(2048, "relu") for _ in range(24)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(1000)])


def _table() -> keras.Model:
    ids, table = keras.Input((LENGTH,), dtype="int32"), layers.Embedding(ROWS, 16)
    return keras.Sequential([ids, table, layers.Flatten(), layers.Dense(10)])


def _cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(128, 3, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )


def _cnn_with_batch_norm() -> keras.Model:
    blocks = []
    for filters in (32, 64, 128):
        convolution = layers.Conv2D(filters, 3, padding="same", use_bias=False)
        blocks += [convolution, layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    head = layers.Flatten(), layers.Dense(10)
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks[:-1], *head])


def _transformer() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    return keras.Model(tokens, layers.Dense(VOCABULARY)(_encoded(tokens, blocks=4)))


def _pair_encoder() -> keras.Model:
    """Takes the two halves of a sequence for a pair of texts, and gives a unit vector for each."""
    text = keras.Input((LENGTH // 2,), dtype="int32")
    mean = layers.GlobalAveragePooling1D()(_encoded(text, blocks=2))
    encoder = keras.Model(text, layers.UnitNormalization()(mean))
    pair = keras.Input((LENGTH,), dtype="int32")
    vectors = [encoder(half) for half in ops.split(pair, 2, axis=1)]
    return keras.Model(pair, ops.stack(vectors, axis=1))


def _encoded(tokens: keras.KerasTensor, blocks: int) -> keras.KerasTensor:
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(blocks):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, WIDTH // 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(layers.Dense(512, "relu")(x)))
    return x
