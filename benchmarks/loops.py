"""What our loop is compared with. Each emits a `record` after every window of steps, as ours does.

The stock loops follow each engine's guide to custom training loops, in a `tf.function`.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from benchmarks.cases import CASES, REPLICAS
from benchmarks.models import bench_data, bench_model
from neurst_like.config import files
from neurst_like.config.targets import configured_trainer
from neurst_like.contracts.backend import Alone, Backend
from neurst_like.contracts.observer import Observer
from neurst_like.training.keeper import Keeper


def stock_horovod(backend: Backend, observer: Observer, case: str, windows: int) -> None:
    import horovod.tensorflow as hvd

    model, optimizer = bench_model(case), keras.optimizers.Adam()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    hvd.broadcast_variables([weight.value for weight in model.weights], root_rank=0)
    sources = [weight.value for weight in model.trainable_weights]

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(value, sources)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return value

    batches = iter(_dataset(case, hvd.rank()))
    _repeat(lambda: step(*next(batches)), observer, case, windows)


def stock_strategy(backend: Any, observer: Observer, case: str, windows: int) -> None:
    strategy = backend._strategy
    with strategy.scope():
        model, optimizer = bench_model(case), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)
    loss = keras.losses.SparseCategoricalCrossentropy(
        from_logits=True
    )  # Keras divides by replicas.

    def on_replica(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        gradients = tape.gradient(value, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return value

    @tf.function
    def step(iterator: Any) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(on_replica, next(iterator)), axis=None)

    batches = iter(
        strategy.distribute_datasets_from_function(lambda c: _dataset(case, c.input_pipeline_id))
    )
    _repeat(lambda: step(batches), observer, case, windows)


def limit(backend: Backend, observer: Observer, gin_file: str, params: list[str]) -> None:
    """Our step with no communication: every worker trains alone, on its own share of the batch."""
    trainer = configured_trainer(backend, files.read([gin_file], params))
    trainer.global_batch_size //= REPLICAS
    trainer.train(None, Alone(), _observer=observer)


def save_pause(
    backend: Backend, observer: Observer, gin_file: str, params: list[str], model_dir: str
) -> dict[str, float]:
    """The median time for which a save holds training up, and that of one copy of the state."""
    pauses, copies = [], []
    save = Keeper.save

    def timed_save(keeper: Keeper, *arguments: Any) -> None:
        backend.exchange(b"")  # Both ranks start together, or the pause would include their gap.
        started = time.perf_counter()
        save(keeper, *arguments)
        pauses.append(time.perf_counter() - started)
        keeper.wait()
        started = time.perf_counter()
        held = [variable.numpy() for variable in keeper.variables.named.values()]
        copies.append(time.perf_counter() - started)
        del held

    Keeper.save = timed_save  # type: ignore[method-assign,assignment]
    configured_trainer(backend, files.read([gin_file], params)).train(
        model_dir, backend, _observer=observer
    )
    return {
        "pause_ms": 1000 * statistics.median(pauses[1:]),
        "copy_ms": 1000 * statistics.median(copies[1:]),
    }


def _dataset(case: str, seed: int) -> tf.data.Dataset:
    examples = tf.data.Dataset.from_tensor_slices(bench_data(case))
    batches = examples.repeat().shuffle(4096, seed).batch(CASES[case].batch_per_replica, True)
    return batches.prefetch(tf.data.AUTOTUNE)


def _repeat(step: Callable[[], tf.Tensor], observer: Observer, case: str, windows: int) -> None:
    for _ in range(windows):
        for _ in range(CASES[case].window):
            loss = step()
        observer.emit("record", values={"loss": float(loss)})
