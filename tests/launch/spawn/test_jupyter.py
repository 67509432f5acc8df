"""`spawn` in real Jupyter kernels, which listen on loopback."""

import re
from typing import NamedTuple

import nbclient
import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from support.commands import ROOT, alive, saved_steps, wait_for
from support.groups import ENGINES

pytestmark = pytest.mark.cluster

DEFINITIONS = """
import keras, numpy as np, tensorflow as tf
import neurst_like

x = np.random.default_rng(0).normal(size=(64, 3)).astype("float32")
y = x.sum(axis=1, keepdims=True)

class Folded(keras.layers.Layer):
    def call(self, inputs):
        return tf.abs(inputs)

@tf.function
def at_least_one(number):
    if number < 1:  # AutoGraph needs this cell's text.
        number = tf.constant(1)
    return number

def network():
    return keras.Sequential([keras.Input([3]), Folded(), keras.layers.Dense(1)])

def train(steps, folder=None):
    steps = int(at_least_one(tf.constant(steps)))
    trainer = neurst_like.Trainer(
        neurst_like.SupervisedTask(network, "mse", (x, y)), optimizer=keras.optimizers.SGD(0.01),
        global_batch_size=16, micro_batch_size=8, exact=True, train_steps=steps, jit_compile=False,
    )
    return trainer.train(folder)

def fail():
    if neurst_like.get_backend().rank == 1:
        return 1 / len([])

expected = train(20).model(x)  # So the kernel has used TensorFlow.
"""

TRAIN = """
result = neurst_like.spawn(train, 20, backend={backend!r}, replicas=2)
assert (result.backend, result.replicas) == ({backend!r}, 2)
assert type(result.model.layers[0]) is Folded
np.testing.assert_allclose(result.model(x), expected, atol=1e-5)
"""


class Cell(NamedTuple):
    output: str
    error: str | None


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(startup_timeout=120, cwd=folder)
        self.process = psutil.Process(self.manager.provisioner.pid)

    def run(self, code, interrupt_at=None):
        """`interrupt_at` is a text, at whose first showing the user interrupts the kernel."""
        shown = [""]

        def show(message):
            seen = interrupt_at is None or interrupt_at in shown[0]
            shown[0] += message["content"].get("text", "")
            if not seen and interrupt_at in shown[0]:
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=show, timeout=300)["content"]
        return Cell(shown[0], reply.get("ename") and f"{reply['ename']}: {reply['evalue']}")

    def descendants(self):
        return self.process.children(recursive=True)


@pytest.fixture(autouse=True)
def _no_settings_of_the_users(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def kernel(tmp_path):
    kernel = Kernel(tmp_path)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


def test_a_kernel_trains_twice_on_each_engine_around_an_interrupt_and_an_error(kernel, tmp_path):
    def train_on_each_engine():
        for backend in ENGINES:
            cell = kernel.run(TRAIN.format(backend=backend))
            assert cell.error is None
            assert "Finished at step 20." in cell.output
            assert not kernel.descendants()

    assert kernel.run(DEFINITIONS).error is None
    train_on_each_engine()

    endless = "neurst_like.spawn(train, 10**7, 'run', backend='byteps', replicas=2)"
    cell = kernel.run(endless, interrupt_at="/10000000 |")  # The progress bar.
    assert cell.error == "KeyboardInterrupt: "
    assert f"at step {saved_steps(tmp_path / 'run')[-1]}, with a checkpoint saved" in cell.output
    assert not kernel.descendants()

    cell = kernel.run("neurst_like.spawn(fail, backend='multi_worker_mirrored', replicas=2)")
    assert "rank 1 failed: ZeroDivisionError" in cell.error
    assert "in fail\n    return 1 / len([])" in cell.error
    assert not kernel.descendants()

    train_on_each_engine()


def test_a_kernel_that_is_killed_leaves_no_process_and_no_data(kernel, tmp_path, temporary):
    kernel.client.execute("""
import multiprocessing, pathlib, subprocess, time
import neurst_like

def wait():
    with multiprocessing.get_context("fork").Pool(1), subprocess.Popen(["sleep", "600"]):
        neurst_like.get_backend().barrier()
        pathlib.Path("started").touch()
        time.sleep(600)

neurst_like.spawn(wait, backend="byteps", replicas=2)
""")
    wait_for((tmp_path / "started").exists)
    processes = kernel.descendants()
    assert len(processes) >= 7  # Two workers, with two helpers each, and BytePS's own.
    kernel.process.kill()
    try:
        wait_for(lambda: not alive(processes), seconds=20)
    finally:
        for process in alive(processes):
            process.kill()
    (folder,) = temporary.glob("neurst-like-spawn-*")
    assert {path.suffix for path in folder.iterdir()} == {".log"}


def test_threads_spawn_at_once_as_optunas_do(kernel):
    cell = kernel.run("""
from concurrent.futures import ThreadPoolExecutor
import neurst_like

def total(number):
    return int(neurst_like.get_backend().all_reduce(number))

with ThreadPoolExecutor() as pool:
    jobs = [pool.submit(neurst_like.spawn, total, n, backend="horovod", replicas=2) for n in (1, 5)]
assert [job.result() for job in jobs] == [2, 10]
""")
    assert cell.error is None
    assert not kernel.descendants()


def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text", "") for output in outputs)
    assert len(re.findall(r"Trial \d finished", shown)) == 3
    assert shown.count("multi_worker_mirrored, 2 replica(s)") == 4
    assert float(re.search(r"held-out points: (\S+)", shown)[1]) > 0.95
