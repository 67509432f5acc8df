"""Embedding tables: a step's time as the rows grow, and a run whose tables fit no one process."""

import argparse
import json
import resource
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import STOCK_HOROVOD
from neurst_like.api.observer import Observer, Observers
from neurst_like.errors import TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.supervisor import launch

WIDTH, IDS, BATCH = 32, 8, 512
WINDOW, WINDOWS = 50, 7  # A figure is the median of the windows, after one more to warm up.
_MEGABYTE = 1 << 20


def model_of(rows: int, tables: int = 1) -> Any:
    import keras

    ids = keras.Input((IDS,), dtype="int32")
    found = [keras.layers.Embedding(rows, WIDTH)(ids) for _ in range(tables)]
    mean = keras.layers.GlobalAveragePooling1D()(sum(found[1:], found[0]))
    return keras.Model(ids, keras.layers.Dense(1)(mean))


def examples(rows: int, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    return rng.integers(rows, size=(count, IDS), dtype=np.int32), rng.random((count, 1), "f")


def trainer_of(rows: int, tables: int, **settings: Any) -> Any:
    from neurst_like import SupervisedTask, Trainer

    data = examples(rows, BATCH * WINDOW * (WINDOWS + 1))
    task = SupervisedTask(lambda: model_of(rows, tables), "mse", data)
    return Trainer(task, optimizer="adam", global_batch_size=BATCH, **settings)


class _Clock(Observer):
    def __init__(self) -> None:
        self.moments: list[float] = []

    def emit(self, event: str, **fields: Any) -> None:
        if event == "record":
            self.moments.append(time.perf_counter())


def ours(
    backend: Any, observer: Observer, rows: list[int], window: int, option: str
) -> list[float]:
    found = []
    for count in rows:
        settings = {"train_steps": window * (WINDOWS + 1), "summary_steps": window, option: True}
        trainer, clock = trainer_of(count, 1, **settings), _Clock()
        trainer.train(None, backend, _observer=Observers(clock, observer))
        found.append(1000 * statistics.median(np.diff(clock.moments).tolist()) / window)
    return found


def stock_horovod(backend: Any, observer: Observer, rows: list[int], window: int) -> list[float]:
    return [_stock_horovod(count, window if count == rows[0] else 2) for count in rows]


def _stock_horovod(rows: int, window: int) -> float:
    """Horovod gathers the rows' gradients, and Keras's Adam then decays every row's moments."""
    import horovod.tensorflow as hvd
    import keras
    import tensorflow as tf

    model, optimizer = model_of(rows), keras.optimizers.Adam()
    sources = [weight.value for weight in model.trainable_weights]  # Horovod can't take Keras 3's.

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, sources)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    batch, times = BATCH // hvd.size(), []
    data = examples(rows, batch * window * (WINDOWS + 1), seed=hvd.rank())
    batches = list(tf.data.Dataset.from_tensor_slices(data).batch(batch))
    for first in range(0, len(batches), window):
        started = time.perf_counter()
        for x, y in batches[first : first + window]:
            step(x, y)
        times.append(1000 * (time.perf_counter() - started) / window)
    return statistics.median(times[1:])


def pytorch(python: str, rows: list[int], window: int, replicas: int) -> list[float]:
    sizes = {"width": WIDTH, "ids": IDS, "batch": BATCH, "window": window, "windows": WINDOWS}
    argument = json.dumps(sizes | {"rows": rows, "replicas": replicas})
    command = [python, str(Path(__file__).with_name("tables_torch.py")), argument]
    return json.loads(subprocess.check_output(command))


def capped(
    backend: Any, observer: Observer, megabytes: int, folder: str, rows: int, **settings: Any
) -> dict[str, Any]:
    """Trains two tables in a process that is killed if over `megabytes` were ever resident.

    Not by `setrlimit`, which would also count what TensorFlow reserves and never touches.
    """

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

    def enforce() -> None:
        while peak() <= megabytes:
            time.sleep(0.05)
        signal.raise_signal(signal.SIGKILL)

    threading.Thread(target=enforce, daemon=True).start()
    trainer = trainer_of(rows, 2, keep_checkpoints=1, jit_compile=False, **settings)
    result = trainer.train(folder, backend, _observer=observer)
    return {"step": result.step, "peak": peak()}


def run(
    function: str, backend: str, replicas: int, arguments: dict[str, Any], **job: Any
) -> list[Any]:
    with tempfile.TemporaryDirectory() as logs:
        target = f"benchmarks.tables:{function}"
        return launch(Job(backend, replicas, target, Path(logs), arguments, **job), Observer())


def speed(options: argparse.Namespace) -> None:
    rows = [options.rows // 100, options.rows]
    sizes = {"rows": rows, "window": options.window}

    def show(title: str, times: Sequence[float]) -> None:
        few, many = times
        print(f"| {title} | {few:.3g} | {many:.3g} | {many / few:.2f} |", flush=True)

    print(f"| Milliseconds a step | {rows[0]:,} rows | {rows[1]:,} rows | Ratio |")
    print("| --- | --- | --- | --- |")
    for option, backend, replicas in (
        ("sparse_updates", options.backend, 2),
        ("shard_embeddings", options.backend, 2),
        ("sparse_updates", "single", 1),
    ):
        times = run("ours", backend, replicas, sizes | {"option": option})[0]
        show(f"`{option}`, {backend}, {replicas} replica(s)", times)
    released = {"environment": STOCK_HOROVOD, "placed": False}
    times = run("stock_horovod", "horovod", 2, sizes, fast_kernels=False, **released)[0]
    show("Stock Horovod and Keras's Adam, 2 replica(s)", times)
    for replicas in (2, 1) if options.torch_python else ():
        times = pytorch(options.torch_python, rows, options.window, replicas)
        show(f"PyTorch's `SparseAdam`, {replicas} replica(s)", times)


def memory(options: argparse.Namespace) -> None:
    row_bytes = 2 * 3 * WIDTH * 4  # Two tables, each with two moments.
    rows = int(2.1 * options.cap * _MEGABYTE / row_bytes)
    print(f"Tables and moments: {rows * row_bytes // _MEGABYTE} MB. Cap: {options.cap} MB.")
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"megabytes": options.cap, "folder": folder, "rows": rows}
        for title, settings in {
            "Not sharded": {"sparse_updates": True, "train_steps": 20},
            "Trained and saved": {"shard_embeddings": True, "train_steps": 20},
            "Resumed and saved": {"shard_embeddings": True, "train_steps": 40},
        }.items():
            try:
                ranks = run("capped", options.backend, 4, arguments | settings)
            except TrainingError as error:
                print(f"{title}: failed. {str(error).splitlines()[0][:200]}", flush=True)
            else:
                peaks = [rank["peak"] for rank in ranks]
                print(f"{title}: at step {ranks[0]['step']}, with peaks of {peaks} MB.", flush=True)


MEASURES = {"speed": speed, "memory": memory}


@shared_fork_server()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--rows", type=int, default=2_000_000, help="of the larger timed table")
    parser.add_argument("--window", type=int, default=WINDOW, help="steps in each timed sample")
    parser.add_argument("--cap", type=int, default=1536, help="megabytes for each of 4 processes")
    parser.add_argument("--torch_python", help="a Python that has PyTorch, to compare with it")
    options = parser.parse_args()
    for name in options.only:
        MEASURES[name](options)


if __name__ == "__main__":
    main()
