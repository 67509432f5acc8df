"""Models with a step of their own, each with data, and a way to train them with no loop."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from keras.optimizers import SGD, Adam

from neurst_like import GradAccumModel
from neurst_like.api.observer import Observer
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import take
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.rounds import Rounds
from neurst_like.step.learner import Learner
from neurst_like.step.options import StepOptions
from support.problems import integers, random

ROWS = 21  # Batches of 8, 8 and 5.


def mlp(inputs, outputs):
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(5, "tanh"), layers.Dense(outputs)]
    )


class GAN(keras.Model):
    """The generator trains against the discriminator that the same step has just updated."""

    def __init__(self):
        super().__init__()
        self.generator, self.discriminator = mlp(2, 3), mlp(3, 1)
        self.d_tracker, self.g_tracker = keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")

    def compile(self, d_optimizer, g_optimizer):
        super().compile(jit_compile=False)
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    @property
    def metrics(self):
        return [self.d_tracker, self.g_tracker]

    def noise(self, data):
        return data[1]

    def critic_loss(self, real, fake, data):
        scores = self.discriminator(ops.concatenate([real, fake]))
        count = ops.shape(real)[0]
        labels = ops.concatenate([ops.ones((count, 1)), ops.zeros((count, 1))])
        return keras.losses.BinaryCrossentropy(from_logits=True)(labels, scores)

    critic_steps = 1

    def train_step(self, data):
        for _ in range(self.critic_steps):
            fake = self.generator(self.noise(data))
            with tf.GradientTape() as tape:
                d_loss = self.critic_loss(data[0], fake, data)
            weights = self.discriminator.trainable_weights
            self.d_optimizer.apply_gradients(
                zip(tape.gradient(d_loss, weights), weights, strict=True)
            )
        with tf.GradientTape() as tape:
            g_loss = ops.mean(ops.softplus(-self.discriminator(self.generator(self.noise(data)))))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        self.d_tracker.update_state(d_loss)
        self.g_tracker.update_state(g_loss)
        return {"d_loss": self.d_tracker.result(), "g_loss": self.g_tracker.result()}


class PenalisedGAN(GAN):
    critic_steps = 3

    def critic_loss(self, real, fake, data):
        mixed = real + ops.sigmoid(data[1][:, :1]) * (fake - real)
        with tf.GradientTape() as inner:
            inner.watch(mixed)
            score = self.discriminator(mixed)
        slope = ops.sqrt(ops.sum(inner.gradient(score, mixed) ** 2, axis=1))
        distance = ops.mean(self.discriminator(fake)) - ops.mean(self.discriminator(real))
        return distance + 10 * ops.mean((slope - 1) ** 2)


class NoisyGAN(GAN):
    """Draws its noise inside the step, in each of the three usual ways."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(7)

    def noise(self, data):
        shape = (ops.shape(data[0])[0], 2)
        seeded = keras.random.normal(shape, seed=self.seeds)
        return seeded + keras.random.normal(shape) + tf.random.normal(shape)


def gan(kind=GAN):
    model = kind()
    model.compile(SGD(0.05, momentum=0.5, global_clipnorm=0.5), Adam(0.01, weight_decay=0.1))
    return model


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(3, 4), mlp(2, 3)
        self.trackers = [keras.metrics.Mean(name) for name in ("total", "reconstruction", "kl")]

    @property
    def metrics(self):
        return self.trackers

    def losses_of(self, data):
        mean, log_variance = ops.split(self.encoder(data[0]), 2, axis=1)
        decoded = self.decoder(mean + ops.exp(log_variance / 2) * data[1])
        error = ops.mean(ops.sum((decoded - data[0]) ** 2, axis=1))
        kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2
        for tracker, value in zip(self.trackers, (error + kl, error, kl), strict=True):
            tracker.update_state(value)
        return error + kl

    @tf.function
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.losses_of(data)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def test_step(self, data):
        self.losses_of(data)
        return {tracker.name: tracker.result() for tracker in self.trackers}


class Student(keras.Model):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(3, 2), mlp(3, 2)
        self.teacher.trainable = False

    def call(self, x):
        return self.student(x)


class Distiller(Student):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        soft = keras.losses.KLDivergence()(ops.softmax(self.teacher(x)), ops.softmax(y_pred))
        return super().compute_loss(x, y, y_pred, sample_weight) + soft


class MeanTeacher(Student):
    """Also keeps a pointer into a ring of seven places, and the largest input so far."""

    def __init__(self):
        super().__init__()
        self.pointer = self.add_weight((), "zeros", dtype="int32", trainable=False)
        self.largest = self.add_weight((), "zeros", trainable=False)

    def train_step(self, data):
        logs = super().train_step(data)
        for average, weight in zip(self.teacher.weights, self.student.weights, strict=True):
            average.assign(0.9 * average + 0.1 * weight)
        self.pointer.assign((self.pointer + ops.shape(data[0])[0]) % 7)
        self.largest.assign(ops.maximum(self.largest, ops.max(data[0])))
        return logs


class SharpnessAware(Student):
    def train_step(self, data):
        weights = self.trainable_weights

        def gradients():
            with tf.GradientTape() as tape:
                loss = self.compute_loss(data[0], data[1], self(data[0]))
            return loss, tape.gradient(loss, weights)

        loss, first = gradients()
        shifts = [0.3 * gradient / tf.linalg.global_norm(first) for gradient in first]
        for weight, shift in zip(weights, shifts, strict=True):
            weight.assign_add(shift)
        second, _ = tf.clip_by_global_norm(gradients()[1], 0.2)
        for weight, shift in zip(weights, shifts, strict=True):
            weight.assign_sub(shift)
        self.optimizer.apply(second, weights)
        return {"first_loss": loss}


class ExtraTerm(keras.Model):
    """Is built by its first call, and divides its loss by the unmasked tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(5, 3, mask_zero=True)
        self.head = layers.Dense(5, kernel_regularizer="l2")

    def call(self, ids):
        return self.head(self.embedding(ids))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + 0.1 * ops.mean(y_pred**2)


class CTC(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = layers.Embedding(5, 3, mask_zero=True)
        self.rnn, self.head = layers.SimpleRNN(3, return_sequences=True), layers.Dense(4)

    def call(self, ids):
        return self.head(self.rnn(self.embedding(ids)))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        frames, labels = (ops.sum(ops.cast(ids != 0, "int32"), axis=1) for ids in (x, y))
        return ops.mean(ops.ctc_loss(y, y_pred, labels, frames))


class OwnStep(keras.Model):
    """The usual hand-written step, for any network."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    @classmethod
    def around(cls, make_network):
        return lambda: cls(make_network())

    def call(self, x):
        return self.network(x)

    def edited(self, gradients):
        """The gradients to apply, and more logs."""
        return gradients, {}

    def train_step(self, data):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True), sample_weight)
            scaled = self.optimizer.scale_loss(loss)
        gradients, logs = self.edited(tape.gradient(scaled, self.trainable_weights))
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"last_loss": loss, **logs}


def compiled(kind, loss="mse", optimizer=lambda: SGD(0.1, momentum=0.5), **options):
    def build():
        model = kind()
        model.compile(optimizer(), loss, jit_compile=False, **options)
        return model

    return build


def padded(limit, length, least, seed):
    ids = 1 + integers(limit - 1, ROWS, length, seed=seed)
    return ids * (np.arange(length) < least + integers(length - least + 1, ROWS, 1, seed=seed + 1))


POINTS = random(ROWS, 3), random(ROWS, 2, seed=1)
_SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
MODELS = {
    "gan": (gan, POINTS),
    "gradient_penalty": (lambda: gan(PenalisedGAN), POINTS),
    "vae": (compiled(VAE, None, lambda: SGD(0.05, use_ema=True, ema_momentum=0.5)), POINTS),
    "distiller": (compiled(Distiller, metrics=["mae"]), POINTS),
    "mean_teacher": (compiled(MeanTeacher), POINTS),
    "sharpness_aware": (compiled(SharpnessAware), POINTS),
    "extra_term": (compiled(ExtraTerm, _SPARSE), (padded(5, 4, 1, 0), padded(5, 4, 4, 2) - 1)),
    "ctc": (compiled(CTC, None), (padded(5, 5, 3, 0), padded(4, 2, 1, 2))),
}


def seeded(build):
    keras.utils.set_random_seed(1)
    return build()


def plain_keras(name):
    """The weights and the logs after an epoch of stock `fit`."""
    build, data = MODELS[name]
    model = seeded(build)
    history = model.fit(*data, batch_size=8, shuffle=False, verbose=0).history
    return model.get_weights(), {key: values[0] for key, values in history.items()}


def _fit(name, micro_batches, backend, folder):
    """In each process of a job: that epoch by our `fit`."""
    build, data = MODELS[name]
    with backend.scope():
        model = seeded(build)
    wrapped = GradAccumModel(model, update_cycle=micro_batches)
    history = wrapped.fit(*data, batch_size=8, shuffle=False, verbose=0).history
    return model.get_weights(), {key: values[0] for key, values in history.items()}


CASES = {f"{name}-{n}": functools.partial(_fit, name, n) for name in MODELS for n in (1, 4)}


def bare_epoch(
    build, data, backend, observer=None, jit_compile=False, class_weight=None, **options
):
    """The same epoch by our step alone. Returns the learner and the logs."""
    options, observer = StepOptions(**options), observer or Observer()
    with backend.scope():
        learner = Learner.of_compiled(seeded(build), backend, options, jit_compile, class_weight)
    learner.build(take(data, slice(8)), 8, "train")
    data = Epochs.of(learner.model, *data, batch_size=8)
    cut = options.micro_batch_size, options.update_cycle
    rounds = Rounds(data, backend, CollectiveKind.FIT, 0, *cut)
    ((chunk, _),) = rounds.chunks(([batch] for batch in data.read(0)), 0, 0, rounds.length)
    step = learner.make_step(chunk.spec, chunk.cutting, observer)
    step.run(chunk.blocks, 0, chunk.end, 0)
    learner.finalize()
    return learner, step.totals.logs()
