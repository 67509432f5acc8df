"""The stock Horovod loop, with the one changed line that a script needs."""

import keras
import tensorflow as tf

import neurst_like.hvd as hvd
from benchmarks.loops import _dataset, _repeat
from benchmarks.models import bench_model
from neurst_like.contracts.backend import Backend
from neurst_like.contracts.observer import Observer


def one_line(backend: Backend, observer: Observer, case: str, windows: int) -> None:
    hvd.init()
    model, optimizer = bench_model(case), keras.optimizers.Adam()
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables(model.variables, root_rank=0)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = cross_entropy(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    batches = iter(_dataset(case, hvd.rank()))
    _repeat(lambda: step(*next(batches)), observer, case, windows)
