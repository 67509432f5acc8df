"""Models and data that `GradAccumModel` and stock Keras both train. Last batches are short."""

import functools

import keras
import numpy as np

_random = np.random.default_rng(0)
FEATURES = _random.normal(size=(22, 3)).astype("float32")
CLASSES = _random.integers(3, size=22)
CLASS_WEIGHT = {0: 3.0, 2: 0.5}  # With a Dataset, Keras 3.15 needs a weight for the last class.
TOKENS = _random.integers(1, 6, (22, 5)) * (np.arange(5) < _random.integers(1, 6, (22, 1)))
WEIGHTS = _random.uniform(0, 2, 22).astype("float32")
QUIET = {"shuffle": False, "verbose": 0}


def classifier(seed=0):
    keras.utils.set_random_seed(seed)
    hidden = keras.layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l2")
    return keras.Sequential([keras.Input([3]), hidden, keras.layers.Dense(3, "softmax")])


def compile_classifier(model, **options):
    model.compile(keras.optimizers.SGD(0.5), "crossentropy", metrics=["accuracy"], **options)
    return model


def on_batches(model):
    """Trains on two batches of one shape and one of another, and scores after each."""
    return [
        [
            model.train_on_batch(FEATURES[rows], CLASSES[rows]),
            model.test_on_batch(FEATURES, CLASSES),
        ]
        for rows in np.s_[:8, 8:16, 16:]
    ]


def tagger():
    """Dict inputs and two outputs, one of them masked."""
    keras.utils.set_random_seed(0)
    inputs = {
        "tokens": keras.Input([None], dtype="int64", name="tokens"),
        "features": keras.Input([3], name="features"),
    }
    embedded = keras.layers.Embedding(6, 4, mask_zero=True)(inputs["tokens"])
    tags = keras.layers.Dense(3, "softmax", name="tags")(embedded)
    score = keras.layers.Dense(1, name="score")(inputs["features"])
    return keras.Model(inputs, {"tags": tags, "score": score})


def train_tagger(model, **options):
    model.compile(
        keras.optimizers.SGD(0.3, momentum=0.5),
        {"tags": "sparse_categorical_crossentropy", "score": "mse"},
        loss_weights={"tags": 2.0, "score": 0.5},
        metrics={"tags": ["accuracy"], "score": [keras.metrics.RootMeanSquaredError()]},
        weighted_metrics={"score": ["mae"]},
        **options,
    )
    x, y = {"tokens": TOKENS, "features": FEATURES}, {"tags": TOKENS % 3, "score": FEATURES[:, 0]}
    weights = {"tags": np.tile(WEIGHTS[:, None], 5), "score": WEIGHTS[::-1]}
    history = model.fit(x, y, 8, epochs=2, sample_weight=weights, **QUIET).history
    scores = model.evaluate(x, y, 22, sample_weight=weights, verbose=0)
    return {
        "weights": model.get_weights(),
        "loss": history["loss"],
        "names": sorted(history),
        "scores": scores,
        "predicted": model.predict(x, verbose=0),
    }


@functools.cache
def stock_tagger():
    return train_tagger(tagger(), run_eagerly=True)


@functools.cache
def stock_classifier(batch_size=8, epochs=2, rows=22):
    model = compile_classifier(classifier(), run_eagerly=True)
    x, y = FEATURES[:rows], CLASSES[:rows]
    history = model.fit(
        x, y, batch_size, epochs, class_weight=CLASS_WEIGHT, validation_data=(x, y), **QUIET
    )
    return {"weights": model.get_weights(), "history": history.history}


def assert_close(found, expected):
    keras.tree.assert_same_structure(found, expected)
    for pair in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        if isinstance(pair[0], str):
            assert pair[0] == pair[1]
        else:
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-5)
