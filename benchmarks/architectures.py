"""The benchmarks' Keras models. They need nothing else, so Keras on JAX builds them too."""

from collections.abc import Callable

import keras
from keras import layers, ops

from benchmarks.cases import LENGTH, ROWS, VOCABULARY, WIDTH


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


def _transformer(dropout: float = 0.0) -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    return keras.Model(tokens, layers.Dense(VOCABULARY)(_encoded(tokens, 4, dropout)))


def _pair_encoder() -> keras.Model:
    """Takes the two halves of a sequence for a pair of texts, and gives a unit vector for each."""
    text = keras.Input((LENGTH // 2,), dtype="int32")
    mean = layers.GlobalAveragePooling1D()(_encoded(text, blocks=2))
    encoder = keras.Model(text, layers.UnitNormalization()(mean))
    pair = keras.Input((LENGTH,), dtype="int32")
    vectors = [encoder(half) for half in ops.split(pair, 2, axis=1)]
    return keras.Model(pair, ops.stack(vectors, axis=1))


def _encoded(tokens: keras.KerasTensor, blocks: int, dropout: float = 0.0) -> keras.KerasTensor:
    """With dropout wherever PyTorch's `TransformerEncoderLayer` has it."""

    def dropped(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.Dropout(dropout)(x) if dropout else x

    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(blocks):
        attended = layers.MultiHeadAttention(4, WIDTH // 4, dropout=dropout)(x, x)
        x = layers.LayerNormalization()(x + dropped(attended))
        hidden = dropped(layers.Dense(512, "relu")(x))
        x = layers.LayerNormalization()(x + dropped(layers.Dense(WIDTH)(hidden)))
    return x


BY_CASE: dict[str, Callable[[], keras.Model]] = {
    "mlp": _mlp,
    "mlp_dropout": lambda: _mlp(layers.Dropout(0.2)),
    "lstm": _lstm,
    "pairs": _pair_encoder,
    "cnn": _cnn,
    "cnn_bn": _cnn_with_batch_norm,
    "mlp_18m": _wide,
    "transformer": _transformer,
    "transformer_dropout": lambda: _transformer(0.1),
    **dict.fromkeys(("deep", "balanced_1000", "balanced_100"), _deep),
    "large": _large,
    "table": _table,
}
