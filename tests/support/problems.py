"""Small training problems, and a plain reference that shares no code with the step."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from neurst_like import SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.data.order import stream_indices


@dataclasses.dataclass
class Problem:
    model_fn: Callable
    data: tuple
    optimizer: Callable = lambda: keras.optimizers.SGD(0.1)
    loss: str = "mse"
    batch: int = 12
    steps: int = 3
    settings: dict = dataclasses.field(default_factory=dict)

    def trainer(self, validation=None, metrics=(), **settings):
        task = SupervisedTask(self.model_fn, self.loss, self.data, validation, metrics)
        defaults = {"train_steps": self.steps, "jit_compile": False, "seed": 1}
        return Trainer(
            task,
            optimizer=self.optimizer(),
            global_batch_size=self.batch,
            **defaults | self.settings | settings,
        )

    def train(self, model_dir=None, **settings):
        return self.trainer(**settings).train(model_dir, _observer=Observer())

    def reference(self):
        """Eager steps on the whole batch, in one process. Returns the model and the optimizer."""
        keras.utils.set_random_seed(1)
        model, optimizer = self.model_fn(), self.optimizer()
        for step in range(self.steps):
            rows = stream_indices(step * self.batch, (step + 1) * self.batch, len(self.data[0]), 1)
            x, y, *weight = (tf.constant(array[rows]) for array in self.data)
            with tf.GradientTape() as tape:
                values = keras.losses.get(self.loss)(y, model(x, training=True))
                weights = weight[0] if weight else tf.ones_like(values)
                mean = tf.math.divide_no_nan(
                    tf.reduce_sum(values * weights), tf.reduce_sum(weights)
                )
                loss = mean + sum(model.losses)
            pairs = zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights)  # noqa: B905
            gradients, variables = zip(
                *((tf.convert_to_tensor(g), v) for g, v in pairs if g is not None), strict=True
            )
            if limit := self.settings.get("clip_value"):
                gradients = [tf.clip_by_value(g, -limit, limit) for g in gradients]
            if limit := self.settings.get("clip_norm"):
                gradients, _ = tf.clip_by_global_norm(gradients, limit)
            optimizer.apply(list(gradients), variables)
        return model, optimizer


class RowMeans(keras.Layer):
    """Of ragged rows. Padding would change its result."""

    def call(self, rows):
        return tf.reduce_mean(rows, axis=1)

    def compute_output_shape(self, shape):
        return shape[0], shape[2]


def assert_close(found, expected, within=1e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=within, rtol=0)


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integers(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(0, limit, shape, np.int32)


def mlp(seed=0):
    start = keras.initializers.RandomNormal(stddev=0.5, seed=seed)
    decay = keras.regularizers.L2(0.01)
    hidden = layers.Dense(5, "tanh", kernel_initializer=start, kernel_regularizer=decay, name="a")
    return keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1, name="b")])


def scalar(start=0.0):
    """y = w * x."""
    start = keras.initializers.Constant(start)
    return keras.Sequential(
        [keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer=start)]
    )


class Tagger(keras.Model):
    """Has sparse gradients, and a weight that the loss never uses."""

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(7, 4)
        self.head = layers.Dense(3, "softmax")
        self.unused = self.add_weight(shape=(2,), initializer="ones")

    def call(self, ids):
        return self.head(self.embedding(ids))


def wide():
    hidden = layers.Dense(40, "tanh")
    return keras.Sequential([keras.Input((30,)), hidden, layers.Dense(20), layers.Dense(1)])


def lookup():
    """Its table is large enough to be sent as rows."""
    table = layers.Embedding(20_000, 4, embeddings_initializer="zeros")
    return keras.Sequential(
        [keras.Input((3,), dtype="int32"), table, layers.Flatten(), layers.Dense(1)]
    )


def _conv():
    return keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            layers.GaussianNoise(0.1),
            layers.Conv2D(3, 3),
            layers.BatchNormalization(),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ]
    )


def _tokens():
    return keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            layers.Embedding(7, 4, mask_zero=True),
            layers.SimpleRNN(4, return_sequences=True, recurrent_dropout=0.3, unroll=True),
            layers.Dense(7, "softmax"),
        ]
    )


def _adamw():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
    return keras.optimizers.AdamW(schedule, weight_decay=0.1)


_SPARSE = "sparse_categorical_crossentropy"
_UNEVEN = {"micro_batch_size": 2, "exact": True, "clip_norm": 0.5}
_ONE_AND_NINE = np.array([[1] + [0] * 8, [1] * 9], np.float32)
_REGRESSION = (random(29, 3), random(29, 1, seed=1))

WEIGHTED = Problem(mlp, (*_REGRESSION, np.abs(random(29, seed=2))), settings={"clip_norm": 1.0})
ADAMW = Problem(mlp, _REGRESSION, _adamw)
WIDE = Problem(wide, (random(29, 30), random(29, 1)), settings={"micro_batch_size": 3})
LOOKUP = Problem(lookup, (integers(9, 29, 3) * 2000, random(29, 1)), _adamw, settings=_UNEVEN)
TOKENS_1_AND_9 = Problem(
    Tagger,
    (integers(7, 2, 9), integers(3, 2, 9), _ONE_AND_NINE),
    lambda: keras.optimizers.SGD(0.5, momentum=0.9, weight_decay=0.1),
    _SPARSE,
    batch=2,
    settings={"micro_batch_size": 1},
)
# With w = 0 and x = 1, an example's gradient is -2y: here +10 and -2.
TEN_AND_MINUS_TWO = Problem(
    scalar,
    (np.ones((2, 1), np.float32), np.array([[-5], [1]], np.float32)),
    lambda: keras.optimizers.SGD(1.0),
    batch=2,
    steps=1,
)
# One example of eight has weight, so most micro-batches and every other batch have none.
WEIGHTLESS = Problem(
    mlp, (random(8, 3), random(8, 1), np.eye(8, dtype=np.float32)[0]), batch=4, steps=4
)
CONV = Problem(_conv, (random(23, 6, 6, 1), integers(3, 23)), _adamw, _SPARSE, 10, 6, _UNEVEN)
# Its two large kernels each fill a bucket, and seven micro-batches make an uneven tree.
BUCKETS = Problem(
    lambda: keras.Sequential([keras.Input((130,)), *map(keras.layers.Dense, (131, 129, 1))]),
    (random(33, 130), random(33, 1)),
    keras.optimizers.Adam,
    batch=14,
    settings={"exact": True, "micro_batch_size": 2, "bucket_megabytes": 0.05},
)
TOKENS = Problem(
    _tokens, (integers(7, 23, 4), integers(7, 23, 4, seed=1)), _adamw, _SPARSE, 10, 6, _UNEVEN
)
