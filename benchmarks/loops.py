"""What our loop is compared with. Each reports after every window of steps, as ours does.

The stock loops follow each engine's guide to custom training loops, in a `tf.function`. All read
the batches that ours reads, through `tf.data`.
"""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.cases import CASES, GIN_FILE, REPLICAS, bindings
from benchmarks.models import FirstWindow, bench_data, bench_model
from neurst_like.api.backend import Alone, Backend
from neurst_like.api.observer import Observer
from neurst_like.config import files
from neurst_like.config.targets import configured_trainer
from neurst_like.data.order import stream_indices
from neurst_like.step.graphs import xla

_STEPS_AHEAD = 2048


def stock_horovod(backend: Backend, observer: Observer, case: str, tuned: bool) -> None:
    import horovod.tensorflow as hvd

    horovod_loop(hvd, observer, case, tuned)


def one_line(backend: Backend, observer: Observer, case: str, tuned: bool) -> None:
    """The same script, with its import changed."""
    import neurst_like.hvd as hvd

    hvd.init()
    horovod_loop(hvd, observer, case, use_xla=False)


def horovod_loop(hvd: Any, observer: Observer, case: str, use_xla: bool) -> None:
    model, optimizer = bench_model(case), keras.optimizers.Adam()
    sources = [weight.value for weight in model.trainable_weights]
    hvd.broadcast_variables(sources, root_rank=0)
    loss = _loss_of(model, case, use_xla)

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(x, y)
        gradients = hvd.DistributedGradientTape(tape).gradient(value, sources)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return value

    batches = iter(_dataset(case, hvd.rank(), hvd.size()))
    _repeat(lambda: step(*next(batches)), observer, case, hvd.rank() == 0)


def stock_strategy(backend: Any, observer: Observer, case: str, tuned: bool) -> None:
    strategy = backend._strategy
    with strategy.scope():
        model, optimizer = bench_model(case), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)
    losses: dict[str, Callable[..., tf.Tensor]] = {}

    def on_replica(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        # A function for each replica, which has its own copy of the variables.
        loss = losses.setdefault(x.device, _loss_of(model, case, tuned))
        with tf.GradientTape() as tape:
            value = loss(x, y)  # Keras itself divides by the replica count.
        gradients = tape.gradient(value, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return value

    @tf.function
    def step(iterator: Any) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(on_replica, next(iterator)), axis=None)

    def dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        return _dataset(case, context.input_pipeline_id, context.num_input_pipelines)

    batches = iter(strategy.distribute_datasets_from_function(dataset))
    _repeat(lambda: step(batches), observer, case, backend.is_chief)


def keras_fit(backend: Backend, observer: Observer, case: str, tuned: bool) -> None:
    model, window = bench_model(case), CASES[case].window
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    def after_batch(batch: int, logs: Any) -> None:
        if (batch + 1) % window == 0:
            _report(observer, batch + 1, logs["loss"], True)

    hook = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
    data = _dataset(case, 0, 1, REPLICAS * CASES[case].batch_per_replica)
    model.fit(data, steps_per_epoch=10**8, shuffle=False, verbose=0, callbacks=[hook])


def limit(backend: Backend, observer: Observer, case: str, tuned: bool) -> None:
    """Our step with no communication: every worker trains alone, on one replica's batch."""
    trainer = configured_trainer(backend, files.read([GIN_FILE], bindings(case, 1)))
    trainer.trackers = ()
    trainer.train(None, Alone(), _observer=observer)


def _loss_of(model: keras.Model, case: str, tuned: bool) -> Callable[..., tf.Tensor]:
    """If `tuned`, XLA compiles it and its gradient where our step would choose that."""
    crossentropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def loss(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return crossentropy(y, model(x, training=True))

    chosen = tuned and not case.startswith("cnn") and xla.helps_update(model.trainable_weights)
    return tf.function(loss, jit_compile=True) if chosen else loss


def _dataset(case: str, part: int, parts: int, rows: int | None = None) -> tf.data.Dataset:
    x, y = map(tf.constant, bench_data(case))
    rows = rows or CASES[case].batch_per_replica
    order = stream_indices(0, _STEPS_AHEAD * parts * rows, len(x), 0).reshape(-1, rows)
    indices = tf.data.Dataset.from_tensor_slices(np.ascontiguousarray(order[part::parts])).repeat()
    return indices.map(lambda i: (tf.gather(x, i), tf.gather(y, i))).prefetch(tf.data.AUTOTUNE)


def _repeat(step: Callable[[], tf.Tensor], observer: Observer, case: str, is_chief: bool) -> None:
    window = CASES[case].window
    for done in itertools.count(window, window):
        for _ in range(window):
            loss = step()
        _report(observer, done, float(loss), is_chief)


def _report(observer: Observer, step: int, loss: float, is_chief: bool) -> None:
    for each in (observer, FirstWindow()) if is_chief else (observer,):
        each.emit("record", values={"step": step, "loss": float(loss)})
