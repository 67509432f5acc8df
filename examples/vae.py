"""A variational autoencoder with a `train_step` of its own, which draws noise inside the step.

python -m neurst_like run --backend=horovod --replicas=2 examples/vae.py
"""

import argparse

import keras
import tensorflow as tf
from keras import layers, ops

import neurst_like
from neurst_like.tasks.digits import digits_data

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

backend = neurst_like.get_backend()


class VAE(keras.Model):
    """Plain Keras: nothing in it knows of replicas or micro-batches."""

    def __init__(self, code_size=4):
        super().__init__()
        self.encoder = keras.Sequential(
            [keras.Input([64]), layers.Dense(64, "relu"), layers.Dense(2 * code_size)]
        )
        self.decoder = keras.Sequential(
            [keras.Input([code_size]), layers.Dense(64, "relu"), layers.Dense(64)]
        )
        self.seeds = keras.random.SeedGenerator(0)
        self.trackers = [keras.metrics.Mean(name) for name in ("loss", "reconstruction", "kl")]

    @property
    def metrics(self):
        return self.trackers

    def negative_elbo(self, pixels):
        mean, log_variance = ops.split(self.encoder(pixels), 2, axis=1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        errors = ops.binary_crossentropy(pixels, logits, from_logits=True)
        reconstruction = ops.mean(ops.sum(errors, axis=1))
        kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2
        loss = reconstruction + kl
        for tracker, value in zip(self.trackers, (loss, reconstruction, kl), strict=True):
            tracker.update_state(value)
        return loss

    def train_step(self, pixels):
        with tf.GradientTape() as tape:
            loss = self.negative_elbo(pixels)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {tracker.name: tracker.result() for tracker in self.trackers}

    def test_step(self, pixels):
        self.negative_elbo(pixels)
        return {tracker.name: tracker.result() for tracker in self.trackers}


train, held_out = (digits_data(split)[0].reshape(-1, 64) / 16 for split in ("train", "validation"))

keras.utils.set_random_seed(0)
with backend.scope():
    vae = VAE()
    vae.compile(keras.optimizers.Adam(0.003))

model = neurst_like.GradAccumModel(vae)
model.fit(train, batch_size=64, epochs=args.epochs, verbose=2)
scores = model.evaluate(held_out, return_dict=True, verbose=0)

if backend.is_chief:
    print(f"Negative ELBO on held-out digits: {scores['loss']:.3f}")
