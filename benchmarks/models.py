"""The speed benchmark's models, and random data of the right shapes."""

import gin
import keras
import numpy as np
from keras import layers

_EXAMPLES = 8192
_VOCABULARY = 1000
_LENGTH = 32
_WIDTH = 128


@gin.configurable
def bench_model(case: str) -> keras.Model:
    return {"mlp": _mlp, "cnn": _cnn, "transformer": _transformer}[case]()


@gin.configurable
def bench_data(case: str) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if case == "transformer":
        tokens = rng.integers(0, _VOCABULARY, (_EXAMPLES, _LENGTH), np.int32)
        return tokens, np.roll(tokens, -1, axis=1)
    shape = (784,) if case == "mlp" else (28, 28, 1)
    return rng.random((_EXAMPLES, *shape), np.float32), rng.integers(0, 10, _EXAMPLES, np.int32)


def _mlp() -> keras.Model:
    return keras.Sequential([keras.Input((784,)), layers.Dense(128, "relu"), layers.Dense(10)])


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


def _transformer() -> keras.Model:
    tokens = keras.Input((_LENGTH,), dtype="int32")
    x = layers.Embedding(_VOCABULARY, _WIDTH)(tokens)
    for _ in range(4):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, _WIDTH // 4)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(_WIDTH)(layers.Dense(512, "relu")(x)))
    return keras.Model(tokens, layers.Dense(_VOCABULARY)(x))
