"""The time to a trained model through `spawn`, and through the same function under `run`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import keras
import numpy as np

import neurst_like
from benchmarks.interfaces.cases import SIZES
from neurst_like.launch.local import kernels
from neurst_like.launch.local.fork_server import ForkServer


def train() -> keras.Model:
    size = SIZES["large"]
    keras.utils.set_random_seed(0)
    with neurst_like.get_backend().scope():
        model = size.model(ours=True)
    model.fit(*size.arrays, batch_size=size.rows, verbose=0)
    return model


def _as_script(backend: str, replicas: int) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        flags = [f"--backend={backend}", f"--replicas={replicas}"]
        command = [sys.executable, "-m", "neurst_like", "run", *flags, "-m", __name__, str(path)]
        subprocess.run(command, env=os.environ | kernels.fastest(), check=True)
        return keras.saving.load_model(path)


def _spawned(backend: str, replicas: int) -> keras.Model:
    # The other parts share one import of TensorFlow, which a user's calls don't.
    with mock.patch.object(ForkServer, "shared", None):
        return neurst_like.spawn(train, backend=backend, replicas=replicas)


def compare(backend: str, replicas: int, rounds: int) -> None:
    """Each side is timed until this process holds the model. They take turns."""
    SIZES["small"].network()  # As in a notebook, TensorFlow has been used.
    times: dict[object, list[float]] = {_spawned: [], _as_script: []}
    for _ in range(rounds):
        weights = []
        for side, taken in times.items():
            started = time.perf_counter()
            weights.append(side(backend, replicas).get_weights())
            taken.append(time.perf_counter() - started)
        for pair in zip(*weights, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-4)
    ours, script = map(statistics.median, times.values())
    print(
        f"spawn to a trained model, seconds: {ours:.2f} against the script's {script:.2f}, "
        f"{ours / script:.2f} times",
        flush=True,
    )


if __name__ == "__main__":
    trained = train()
    if neurst_like.get_backend().is_chief:
        trained.save(sys.argv[1])
