"""Start-up time and memory, each as a ratio within one run."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import saving
from benchmarks.cases import GIN_FILE, bindings
from benchmarks.turns import megabytes
from neurst_like.api.observer import Observer
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import ForkServer, shared_fork_server
from neurst_like.launch.supervisor import launch

BACKENDS = ("single", "horovod", "byteps", "multi_worker_mirrored", "mirrored")

_MEGABYTE = 1 << 20
_BATCH_SIZES, _EXAMPLES = (256, 4096), 16384
_BARE_KERAS = """
from neurst_like.tasks.digits import digits_data, digits_model
model, (x, y) = digits_model(), digits_data()
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x[:96], y[:96], batch_size=96, verbose=0)
print("step 1/1", flush=True)
"""


def start_up() -> Iterator[tuple[str, float]]:
    def seconds(*arguments: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen([sys.executable, *arguments], cwd=folder, **pipes) as process:
                next(line for line in process.stdout or () if line.startswith(b"step 1/"))
                process.kill()
                return time.perf_counter() - started

    ours = ["-m", "trainer", "--gin_file=digits.gin", "--gin_param=Trainer.summary_steps=1"]
    commands = {
        "bare Keras": ["-c", _BARE_KERAS],
        "single": ours,
        "horovod": [*ours, "--backend=horovod", "--replicas=2"],
    }
    rounds = [{name: seconds(*words) for name, words in commands.items()} for _ in range(3)]
    for name in commands:
        yield f"seconds to the first step, {name}", statistics.median(r[name] for r in rounds)


class Watch(Observer):
    """At each report: the time, and the memory of the job's processes, now and at their peak."""

    def __init__(self) -> None:
        self.moments = [time.perf_counter()]
        self.now: list[float] = []
        self.peaks: dict[str, float] = {}

    def emit(self, event: str, **fields: Any) -> None:
        if event not in ("record", "finish"):
            return
        self.moments.append(time.perf_counter())
        fork_server_pid = ForkServer.shared._process.pid
        sizes = {}
        for child in psutil.Process().children():
            if child.pid != fork_server_pid:
                role = child.environ().get("DMLC_ROLE", "worker")
                sizes[child.pid] = megabytes(child.pid, "VmRSS")
                self.peaks[role] = max(self.peaks.get(role, 0), megabytes(child.pid, "VmHWM"))
        self.now.append(max(sizes.values()))


def watched(backend: str, gin_file: str, params: Sequence[str]) -> Watch:
    watch = Watch()
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"files": [gin_file], "params": list(params), "model_dir": folder}
        target = "neurst_like.config.targets:train"
        launch(
            Job(backend, 1 if backend == "single" else 2, target, Path(folder), arguments), watch
        )
    return watch


def compiling() -> Iterator[tuple[str, float]]:
    watched("single", GIN_FILE, bindings("mlp", steps=1))  # Imports TensorFlow.
    for choice in ("False", "'auto'"):
        params = [*bindings("transformer", steps=1), f"Trainer.jit_compile = {choice}"]
        launched, first_step, *_ = watched("horovod", GIN_FILE, params).moments
        yield f"seconds to the Transformer's first step, XLA {choice}", first_step - launched


def batch() -> Iterator[tuple[str, float]]:
    for size in _BATCH_SIZES:
        sizes = [f"Trainer.global_batch_size = {size}", "Trainer.micro_batch_size = 128"]
        watch = watched("horovod", GIN_FILE, [*bindings("cnn", steps=_EXAMPLES // size), *sizes])
        yield f"peak MB of the CNN at a global batch of {size}", watch.peaks["worker"]


def long_run() -> Iterator[tuple[str, float]]:
    params = ["Trainer.train_steps = 100000", "Trainer.eval_steps = 1000"]
    now = watched("horovod", "digits.gin", [*params, "Trainer.micro_batch_size = None"]).now
    yield "MB after 10,000 steps", statistics.median(now[90:110])
    yield "MB after 100,000 steps", statistics.median(now[-22:-2])


def large_model() -> Iterator[tuple[str, float]]:
    """Peak memory above the MLP's, in gradient sizes. The weights and Adam's state are three."""
    gradient = 4 * 100_000_000 / _MEGABYTE
    saves = ["Trainer.checkpoint_steps = 2"]
    for backend in BACKENDS:
        small, large = (
            watched(backend, GIN_FILE, [*bindings(case, steps=4), *saves]).peaks
            for case in ("mlp", "large")
        )
        replicas = 2 if backend == "mirrored" else 1
        for role in ("worker", "server") if "server" in large else ("worker",):
            name = f"gradient-sized buffers of a 100M-parameter model, {backend}, a {role}"
            yield name, (large[role] - small[role]) / gradient / replicas
    for what, milliseconds in saving.measure("large", saves=4).items():
        yield f"a save of a 100M-parameter model, {what}", milliseconds


MEASURES = {each.__name__: each for each in (start_up, compiling, batch, long_run, large_model)}


@shared_fork_server()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    for name in parser.parse_args().only:
        for what, figure in MEASURES[name]():
            print(json.dumps({what: round(figure, 2)}), flush=True)


if __name__ == "__main__":
    main()
