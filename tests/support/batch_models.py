"""Small models whose examples meet in some way, or look as if they might."""

import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.rounds import Rounds
from neurst_like.step.options import StepOptions
from neurst_like.training.scoring.evaluation import Evaluation
from neurst_like.training.step_cache import CompiledStepCache, compiled_learner
from support.problems import integers, random

ROWS, BATCH = 16, 7  # The last batch has two examples, so a third replica gets none.
POINTS, IMAGES, SERIES = random(ROWS, 3), random(ROWS, 6, 6, 2), random(ROWS, 5, 3)
TOKENS = integers(6, ROWS, 5) * (np.arange(5) <= integers(5, ROWS, 1, seed=3)) + np.eye(
    1, 5, dtype="i"
)
TEXTS = np.array(
    [" ".join(["a", "b", "é"][: 1 + n % 3] * (1 + n // 5)) for n in range(ROWS)], object
)
TARGETS = random(ROWS, 2, seed=1)


class Notices(Observer):
    def __init__(self):
        self.said = []

    def emit(self, event, **fields):
        if event in ("notice", "warning") and not fields["message"].startswith("Still"):
            self.said.append(fields["message"])


class Does(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@dataclasses.dataclass
class Case:
    """`gathers` says whether the examples' own values have to travel."""

    middle: Callable
    x: np.ndarray = dataclasses.field(default_factory=lambda: POINTS)
    y: np.ndarray = dataclasses.field(default_factory=lambda: TARGETS)
    loss: object = "mse"
    metrics: Callable = lambda: None
    gathers: bool = False
    kind: type = keras.Sequential
    rows: int = ROWS
    varying: bool = False

    def model(self, eager=False):
        keras.utils.set_random_seed(1)
        dtype = "string" if self.x.dtype == object else self.x.dtype.name
        shape = (None, *self.x.shape[2:]) if self.varying else self.x.shape[1:]
        model = self.kind([keras.Input(shape, dtype=dtype), *self.middle()])
        optimizer = keras.optimizers.SGD(0.05)
        model.compile(
            optimizer, self.loss, metrics=self.metrics(), run_eagerly=eager, jit_compile=False
        )
        return model

    @property
    def data(self):
        examples = tf.data.Dataset.from_tensor_slices((self.x[: self.rows], self.y[: self.rows]))
        batches = examples.batch(BATCH, drop_remainder=self.rows % BATCH == 0)
        if self.varying:
            vague = tf.compat.v1.placeholder_with_default
            return batches.map(lambda x, y: (vague(x, [None, None, *x.shape[2:]]), y))
        return batches

    def by_keras(self):
        """The weights and the logs after an epoch, and then the scores."""
        model = self.model(eager=self.kind is not Float8)  # Keras can't run float8 eagerly.
        history = model.fit(self.data, shuffle=False, verbose=0).history
        scores = model.evaluate(self.data, verbose=0, return_dict=True)
        return model.get_weights(), {name: each[0] for name, each in history.items()}, scores

    def by_us(self, backend=None, observer=None, jit_compile=False, **options):
        backend, observer = backend or Alone(), observer or Observer()
        with backend.scope():
            model = self.model()
        options = StepOptions(**options)
        cache = CompiledStepCache(compiled_learner(model, backend, options, jit_compile))
        data = Epochs.of(model, self.data)
        cut = options.micro_batch_size, options.update_cycle
        rounds = Rounds(data, backend, CollectiveKind.FIT, 0, *cut)
        if self.varying:
            rounds.use_spec(
                rounds.spec.widened([(1, 1, *self.x.shape[2:]), (1, *self.y.shape[1:])])
            )
        cache.build(rounds.first_examples, BATCH, "train", observer)
        ((chunk, _),) = rounds.chunks(([b] for b in data.read(0)), 0, options.seed, rounds.length)
        step = cache.step(chunk.spec, chunk.cutting, observer)
        step.run(chunk.blocks, 0, chunk.end, 0)
        scores = Evaluation(cache, Epochs.of(model, self.data), observer)()
        return model.get_weights(), step.totals.logs(), scores


def dense(*middle):
    return [layers.Dense(4, "tanh"), *middle, layers.Dense(2)]


def pooled(*middle):
    return [*middle, layers.GlobalAveragePooling1D(), layers.Dense(2)]


def flat(*middle):
    return [*middle, layers.Flatten(), layers.Dense(2)]


def doing(function, **fields):
    return Case(lambda: dense(Does(function)), **fields)


def similarities(y, vectors):
    return tf.matmul(vectors, y + tf.tanh(vectors), transpose_b=True)


def contrastive(y, vectors):
    logits, labels = similarities(y, vectors), tf.range(tf.shape(y)[0])
    both = [logits, tf.transpose(logits)]
    return sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, each) for each in both)


def top_1(y, vectors):
    best = tf.argmax(similarities(y, vectors), 1, tf.int32)
    return tf.cast(best == tf.range(tf.shape(y)[0]), "float32")


def ranking(y, scores):
    return ops.mean(ops.softplus((scores[:, :1] - scores[:, 0]) * ops.sign(y[:, :1] - y[:, 0])))


def masked_mean(y, prediction):
    keep = ops.cast(y > 0, "float32")
    return ops.sum(keep * (y - prediction) ** 2) / ops.maximum(ops.sum(keep), 1)


@tf.custom_gradient
def clips_backward(x):
    return x, lambda gradient: tf.clip_by_value(gradient, -0.02, 0.02)


@tf.custom_gradient
def clips_backward_by_norm(x):
    return x, lambda gradient: tf.clip_by_norm(gradient, 0.05)


def joined_and_parted(x):
    both = tf.tanh(tf.concat([x, 2 * x, x * x], 0))
    first, second, _ = tf.split(both, 3)
    return first * second + both[2 * tf.shape(x)[0] :]


def with_fixed_seeds(x):
    features = (
        x @ keras.random.normal((4, 4), seed=42) @ keras.initializers.Orthogonal(seed=3)((4, 4))
    )
    return features + tf.random.stateless_uniform(tf.shape(x), [1, 2])


def mixes_tokens(x):
    return tf.reshape(tf.roll(tf.reshape(x, [-1, 2]), 1, 0), tf.shape(x))


def in_a_loop(x):
    return ops.fori_loop(0, 3, lambda _, state: ops.tanh(state) + x, x)


@tf.function
def flipped_if_negative(x):
    if tf.reduce_sum(x) < 0:
        x = -x
    return x


def centred_in_a_loop(x):
    return ops.fori_loop(0, 2, lambda _, state: ops.tanh(state - ops.mean(state, 0)) + x, x)


class Adds(layers.Layer):
    def __init__(self, term):
        super().__init__()
        self.term = term

    def call(self, x):
        self.add_loss(self.term(x))
        return x


class Queue(layers.Layer):
    def build(self, shape):
        self.rows = self.add_weight((10, shape[1]), "zeros", trainable=False)

    def call(self, x, training=False):
        outputs = x + ops.mean(self.rows[:3], 0)
        if training:
            self.rows.assign(ops.concatenate([x, self.rows])[:10])
        return outputs


class Cell(layers.Layer):
    state_size = 3

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1] + 3, 3))

    def call(self, x, states):
        outputs = ops.tanh(ops.concatenate([x, states[0]], 1) @ self.kernel)
        return outputs, [outputs]


class Attends(layers.Layer):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 2, dropout=dropout)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=True)


class Smoothed(keras.Metric):
    """Its state follows the order of the batches."""

    def __init__(self):
        super().__init__(name="smoothed")
        self.value = self.add_variable((), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        self.value.assign(0.9 * self.value + ops.mean(ops.abs(y - prediction - self.value)))

    def result(self):
        return self.value * 1


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(*data)
        gradients = tape.gradient(loss, self.trainable_weights)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"loss": loss, "norm": tf.linalg.global_norm(gradients)}


class ConstantSize(OwnStep):
    def loss_of(self, x, y):
        noise = tf.constant(random(BATCH, 3, seed=5))
        return tf.reduce_sum((self(x + noise, training=True) - y) ** 2) / x.shape[0]


class ConstantRows(OwnStep):
    def loss_of(self, x, y):
        return tf.reduce_mean(
            (self(x + tf.constant(random(BATCH, 3, seed=5)), training=True) - y) ** 2
        )


class Penalised(OwnStep):
    def loss_of(self, x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            outputs = self(x, training=True)
        return tf.reduce_mean((outputs - y) ** 2) + 0.1 * tf.reduce_mean(
            tape.gradient(outputs, x) ** 2
        )


class Float8(keras.Sequential):
    def compile(self, *arguments, **options):
        for layer in self.layers:
            layer.quantize("float8")
        super().compile(*arguments, **options)


def embedded(*middle):
    return [layers.Embedding(7, 4, mask_zero=True), *middle]


def vectorised(**options):
    return pooled(
        layers.TextVectorization(vocabulary=["a", "é"], **options), layers.Embedding(4, 3)
    )


Norm = layers.BatchNormalization
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
CLASSES = (TARGETS > 0).astype("float32")

APART = {
    "dense": Case(lambda: dense(layers.LayerNormalization(), layers.PReLU())),
    "convolutions": Case(
        lambda: flat(
            layers.Conv2D(3, 3, padding="same"),
            layers.DepthwiseConv2D(2, dilation_rate=2),
            layers.GroupNormalization(3),
            layers.MaxPooling2D(),
            layers.Conv2DTranspose(2, 2),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.AveragePooling2D(3),
        ),
        IMAGES,
    ),
    "attention": Case(lambda: embedded(Attends(), layers.Dense(7)), TOKENS, TOKENS, SPARSE),
    "attention of any length": Case(
        lambda: pooled(Attends(), layers.Conv1D(2, 2)), SERIES, varying=True
    ),
    "lstm": Case(lambda: embedded(layers.Bidirectional(layers.LSTM(2)), layers.Dense(2)), TOKENS),
    "own cell": Case(
        lambda: pooled(layers.RNN(Cell(), return_sequences=True)), SERIES, varying=True
    ),
    "loop": doing(in_a_loop),
    "branch": doing(
        lambda x: tf.cond(tf.random.uniform(()) < 2, lambda: tf.tanh(x) * x, lambda: x)
    ),
    "fixed seeds": doing(with_fixed_seeds),
    "joined batches": doing(joined_and_parted),
    "along an axis": doing(lambda x: ops.take_along_axis(x, ops.argsort(x, 1), 1) * x),
    "texts of a fixed length": Case(lambda: vectorised(output_sequence_length=4), TEXTS),
    "stock metrics": Case(
        lambda: [*dense(), layers.Activation("sigmoid")],
        y=CLASSES,
        loss="binary_crossentropy",
        metrics=lambda: [
            "auc",
            "precision",
            keras.metrics.R2Score(),
            keras.metrics.BinaryIoU(name="iou"),
        ],
    ),
    "multi-hot": Case(lambda: [layers.CategoryEncoding(7), *dense()], TOKENS),
    "ctc": Case(lambda: [layers.Dense(7)], SERIES, TOKENS[:, :2], keras.losses.CTC()),
    "accuracy of tokens": Case(
        lambda: embedded(layers.Dense(7)),
        TOKENS,
        TOKENS,
        SPARSE,
        lambda: ["sparse_categorical_accuracy"],
    ),
    "gradient that clips": doing(lambda x: clips_backward(x)),
}
MEETING = {
    "batch norm": Case(lambda: dense(Norm(), layers.Dense(3, "tanh"), Norm(synchronized=True))),
    "batch norm of images": Case(
        lambda: flat(layers.Conv2D(3, 3), Norm(), layers.Conv2D(2, 3, activation="tanh"), Norm()),
        IMAGES,
    ),
    "masked batch norm": Case(
        lambda: pooled(*embedded(Norm(), layers.GRU(2, return_sequences=True))), TOKENS
    ),
    "dice": Case(
        lambda: [*dense(), layers.Activation("sigmoid")], y=CLASSES, loss=keras.losses.Dice()
    ),
    "masked mean": Case(dense, loss=masked_mean),
    "added losses": Case(lambda: dense(Adds(lambda x: ops.sum(ops.relu(x - 0.9))), Adds(ops.std))),
    "gradient that clips by norm": doing(lambda x: clips_backward_by_norm(x)),
    "gradient penalty": Case(
        lambda: flat(layers.Conv2D(2, 3, activation="tanh"), Norm()), IMAGES, kind=Penalised
    ),
    "float8": Case(
        lambda: [layers.Dense(4, "tanh", False), layers.Dense(2, None, False)], kind=Float8
    ),
    "metric with a memory": Case(dense, metrics=lambda: [Smoothed(), "mae"]),
    "constant size": Case(lambda: dense(Norm()), kind=ConstantSize, rows=14),
    "constant rows": Case(dense, kind=ConstantRows, rows=14),
    "contrastive": Case(dense, loss=contrastive, metrics=lambda: [top_1], gathers=True),
    "ranking": Case(dense, loss=ranking, gathers=True),
    "roll": doing(lambda x: x * tf.roll(x, 1, 0), gathers=True),
    "tokens that mix": Case(
        lambda: pooled(layers.Dense(2), Does(mixes_tokens)), SERIES, gathers=True, varying=True
    ),
    "first rows": doing(lambda x: x - x[:1] + tf.cumsum(x)[::-1], gathers=True),
    "selection": Case(dense, loss=lambda y, p: tf.reduce_sum(((y - p) ** 2)[y > 0]), gathers=True),
    "autograph": doing(flipped_if_negative),
    "autograph in map_fn": doing(lambda x: tf.map_fn(flipped_if_negative, x), gathers=True),
    "loop that mixes": doing(centred_in_a_loop, gathers=True),
    "queue": Case(lambda: dense(Queue()), gathers=True),
    "texts padded to the longest": Case(vectorised, TEXTS, gathers=True),
}
CASES = APART | MEETING
