"""A conditional GAN for the bundled digits. It is plain Keras, which `KerasTask` trains as is."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

_DIGITS = 10
_SIDE = 8
_WHITE = 16  # The data's brightest pixel.
_SAMPLES_A_DIGIT = 16


@keras.saving.register_keras_serializable("neurst_like")
class DigitsGAN(keras.Model):
    """Draws a digit from a code: the digit, one-hot, followed by `noise_size` normal numbers."""

    def __init__(self, noise_size: int = 16, units: int = 128, **options: Any) -> None:
        super().__init__(**options)
        self.noise_size, self.units = noise_size, units
        self.generator = _mlp("generator", _DIGITS + noise_size, units, _SIDE**2, "sigmoid")
        self.discriminator = _mlp("discriminator", _DIGITS + _SIDE**2, units, 1, None)
        self.seeds = keras.random.SeedGenerator(0)
        self.d_tracker = keras.metrics.Mean(name="d_loss")
        self.g_tracker = keras.metrics.Mean(name="g_loss")
        self.input_spec = keras.InputSpec(shape=(None, _DIGITS + noise_size))  # For `export`.
        self.built = True

    def compile(self, d_optimizer: keras.Optimizer, g_optimizer: keras.Optimizer) -> None:
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer
        d_optimizer.build(self.discriminator.trainable_weights)
        g_optimizer.build(self.generator.trainable_weights)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.d_tracker, self.g_tracker]

    def call(self, codes: tf.Tensor) -> tf.Tensor:
        return ops.reshape(self.generator(codes), (-1, _SIDE, _SIDE))

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        images, digits = data
        with tf.GradientTape() as tape:
            d_loss = self.d_loss(images, digits)
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply(tape.gradient(d_loss, weights), weights)

        with tf.GradientTape() as tape:
            g_loss = self.g_loss(digits)
        weights = self.generator.trainable_weights
        self.g_optimizer.apply(tape.gradient(g_loss, weights), weights)
        return self._logs(d_loss, g_loss)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        images, digits = data
        return self._logs(self.d_loss(images, digits), self.g_loss(digits))

    def report_samples(self) -> np.ndarray:
        """For report.html: a row for each digit, and a column for each draw of the noise."""
        noise = np.random.default_rng(0).normal(size=(_SAMPLES_A_DIGIT, self.noise_size))
        codes = [[*digit, *draw] for digit in np.eye(_DIGITS) for draw in noise]
        images = ops.convert_to_numpy(self(np.array(codes, np.float32)))
        return images.reshape(_DIGITS, _SAMPLES_A_DIGIT, _SIDE, _SIDE, 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "noise_size": self.noise_size, "units": self.units}

    def get_compile_config(self) -> dict[str, Any] | None:
        if not self.compiled:
            return None
        optimizers = {"d_optimizer": self.d_optimizer, "g_optimizer": self.g_optimizer}
        return keras.saving.serialize_keras_object(optimizers)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))

    def d_loss(self, images: tf.Tensor, digits: tf.Tensor) -> tf.Tensor:
        real = self._score(images / _WHITE, digits)
        fake = self._score(self._draw(digits), digits)
        return ops.mean(ops.softplus(-real) + ops.softplus(fake))

    def g_loss(self, digits: tf.Tensor) -> tf.Tensor:
        return ops.mean(ops.softplus(-self._score(self._draw(digits), digits)))

    def _draw(self, digits: tf.Tensor) -> tf.Tensor:
        noise = keras.random.normal((ops.shape(digits)[0], self.noise_size), seed=self.seeds)
        return self(ops.concatenate([ops.one_hot(digits, _DIGITS), noise], axis=1))

    def _score(self, images: tf.Tensor, digits: tf.Tensor) -> tf.Tensor:
        """The logit that each image is a real one of its digit."""
        pixels = ops.reshape(images, (-1, _SIDE**2))
        return self.discriminator(ops.concatenate([ops.one_hot(digits, _DIGITS), pixels], axis=1))

    def _logs(self, d_loss: tf.Tensor, g_loss: tf.Tensor) -> dict[str, tf.Tensor]:
        self.d_tracker.update_state(d_loss)
        self.g_tracker.update_state(g_loss)
        return {metric.name: metric.result() for metric in self.metrics}


def digits_gan(
    noise_size: int = 16, units: int = 128, d_rate: float = 1e-3, g_rate: float = 1e-3
) -> keras.Model:
    """A compiled `DigitsGAN`. Its generator ends with a moving average of its weights."""
    model = DigitsGAN(noise_size, units)
    model.compile(
        d_optimizer=keras.optimizers.Adam(d_rate, beta_1=0.5),
        g_optimizer=keras.optimizers.Adam(g_rate, beta_1=0.5, use_ema=True),
    )
    return model


def _mlp(name: str, inputs: int, units: int, outputs: int, activation: str | None) -> keras.Model:
    hidden = [layers.Dense(units, "leaky_relu", name=f"hidden_{i}") for i in range(2)]
    head = layers.Dense(outputs, activation, name="head")
    return keras.Sequential([keras.Input((inputs,)), *hidden, head], name=name)
