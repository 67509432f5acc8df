"""Small runs in exact mode, whose results a release gave and later ones must give too.

They use public names only, so that any release can run them. A change here voids the record in
tests/checkpoints/released.json.
"""

from unittest import mock

import keras
import numpy as np
from keras import layers

import neurst_like

SPARSE = "sparse_categorical_crossentropy"


def without_dropout():
    """Each release may draw other masks, so the record was made with none."""
    return mock.patch.object(layers.Dropout, "call", lambda self, inputs, training=False: inputs)


def points(count=44):
    random = np.random.default_rng(0)
    x = random.integers(-16, 16, (count, 3)).astype(np.float32) / 8
    return x, (x[:, 0] > x[:, 1]).astype(np.int32)


def sentences(count=22):
    """Ids that are padded with zeros, their tags, and a weight for each token."""
    random = np.random.default_rng(0)
    real = np.arange(5) < random.integers(1, 6, (count, 1))
    ids, tags = (random.integers(1, 7, (count, 5), np.int32) * real for _ in range(2))
    return ids, tags, (random.integers(1, 5, (count, 5)) * real / 2).astype(np.float32)


def classifier():
    """But for `stem`, Keras numbers its layers by how many the process has made."""
    return keras.Sequential(
        [
            keras.Input((3,)),
            layers.Dense(4, "tanh", name="stem"),
            layers.Dense(4, "tanh"),
            layers.BatchNormalization(),
            layers.Dropout(0.25),
            layers.Dense(2, "softmax"),
        ]
    )


def tagger():
    return keras.Sequential(
        [
            keras.Input((5,), dtype="int32"),
            layers.Embedding(7, 4, mask_zero=True),
            layers.Dropout(0.25),
            layers.Dense(7, "softmax"),
        ]
    )


def _trainer(task, **settings):
    sizes = {"global_batch_size": 8, "micro_batch_size": 2}
    optimizer = keras.optimizers.Adam(0.01)
    return neurst_like.Trainer(
        task, optimizer=optimizer, exact=True, jit_compile=False, seed=1, **sizes | settings
    )


def resumable(folder=None, steps=12):
    """Its first five steps are tests/checkpoints/release_0_1/."""
    task = neurst_like.SupervisedTask(classifier, SPARSE, points(), points(12), ["accuracy"])
    # No score ever counts as better than the first, so the rate falls at steps 6 and 10.
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10)
    result = _trainer(
        task,
        train_steps=steps,
        eval_steps=2,
        checkpoint_steps=4,
        freeze_variables="stem/",
        callbacks=[plateau],
        keep_best=neurst_like.KeepBest(1),
    ).train(folder)
    return result.model


def token_weighted():
    task = neurst_like.SupervisedTask(tagger, SPARSE, sentences())
    result = _trainer(task, train_steps=6, clip_norm=0.5).train()
    return result.model


def _fit(model_fn, x, y, weight=None):
    """Neither set is a multiple of 8 long, so each epoch ends with a short batch."""
    keras.utils.set_random_seed(1)
    inner = model_fn()
    model = neurst_like.GradAccumModel(inner, micro_batch_size=2, exact=True, seed=1)
    model.compile(keras.optimizers.Adam(0.01), SPARSE, jit_compile=False)
    model.fit(x, y, batch_size=8, epochs=2, sample_weight=weight, verbose=0)
    return inner


def fit_plain():
    return _fit(classifier, *points(44))


def fit_masked():
    return _fit(tagger, *sentences(21))


def backed_up(folder, epochs):
    """Its first two epochs are tests/checkpoints/format_2/backup/."""
    keras.utils.set_random_seed(1)
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(2, "softmax")])
    model = neurst_like.GradAccumModel(inner)
    model.compile(keras.optimizers.Adam(0.01), SPARSE, jit_compile=False)
    callbacks = [
        keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False),
        keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10),
    ]
    quiet = {"shuffle": False, "verbose": 0}
    return inner, model.fit(*points(), batch_size=8, epochs=epochs, callbacks=callbacks, **quiet)


SEQUENCES = np.random.default_rng(0).normal(size=(8, 3, 4)).astype(np.float32)


def attending():
    """Attention of two heads, whose first weights are the same in every release."""
    x = keras.Input((3, 4))
    model = keras.Model(x, layers.MultiHeadAttention(2, 3, name="attention")(x, x))
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    return model


def adapted(folder, steps, **settings):
    """Its first two steps are tests/checkpoints/per_head_lora/run/."""
    task = neurst_like.SupervisedTask(attending, "mse", (SEQUENCES, SEQUENCES))
    return (
        _trainer(task, train_steps=steps, lora=neurst_like.LoRA(1), **settings).train(folder).model
    )


def adapted_by_fit(folder, epochs):
    """Its first two epochs are tests/checkpoints/per_head_lora/backup/."""
    model = neurst_like.GradAccumModel(inner := attending(), lora=neurst_like.LoRA(1))
    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
    model.fit(SEQUENCES, SEQUENCES, batch_size=8, epochs=epochs, callbacks=[backup], verbose=0)
    return inner


# Each returns its model.
RUNS = {run.__name__: run for run in (token_weighted, resumable, fit_plain, fit_masked)}
