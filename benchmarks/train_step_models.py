"""What the workers of benchmarks.train_step run."""

import itertools
from typing import Any

import gin
import keras
import tensorflow as tf

from benchmarks.models import bench_model
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.tasks.digits import digits_data
from neurst_like.tasks.images.gan import digits_gan


class Classifier(keras.Model):
    """Takes the usual step, written out as Keras's guide to `train_step` writes it."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network
        self.crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.tracker]

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.crossentropy(y, self.network(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}

    def get_config(self) -> dict[str, Any]:
        return {"network": keras.saving.serialize_keras_object(self.network)}


@gin.configurable
def own_step_model(case: str) -> keras.Model:
    model = Classifier(bench_model(case))
    model.compile(keras.optimizers.Adam())
    return model


def horovod_gan(
    backend: Backend, observer: Observer, units: int, window: int, rows: int, use_xla: bool
) -> None:
    """The bundled GAN's step, as Horovod's guide to custom loops would have it."""
    import horovod.tensorflow as hvd

    gan = digits_gan(units=units)
    hvd.broadcast_variables([weight.value for weight in gan.trainable_weights], root_rank=0)
    gan.seeds.state.assign([hvd.rank(), 0])
    d_loss, g_loss = (
        tf.function(loss, jit_compile=True) if use_xla else loss
        for loss in (gan.d_loss, gan.g_loss)
    )

    def update(tape: tf.GradientTape, loss: tf.Tensor, part: keras.Model, optimizer: Any) -> None:
        sources = [weight.value for weight in part.trainable_weights]
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, sources)
        optimizer.apply(gradients, part.trainable_weights)

    @tf.function
    def step(images: tf.Tensor, digits: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = d_loss(images, digits)
        update(tape, loss, gan.discriminator, gan.d_optimizer)
        with tf.GradientTape() as tape:
            loss = g_loss(digits)
        update(tape, loss, gan.generator, gan.g_optimizer)
        return loss

    data = tf.data.Dataset.from_tensor_slices(digits_data()).shard(hvd.size(), hvd.rank())
    data = data.cache().repeat().shuffle(1000).batch(rows, drop_remainder=True)
    batches = iter(data.prefetch(tf.data.AUTOTUNE))
    for done in itertools.count(window, window):
        for _ in range(window):
            loss = step(*next(batches))
        observer.emit("record", values={"step": done, "loss": float(loss)})
