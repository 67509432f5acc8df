"""Input from a real tf.data dispatcher and two workers, in a process of their own."""

import json
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, SupervisedTask, Trainer
from neurst_like.api.backend import Alone
from neurst_like.data import datasets
from neurst_like.data.cut import Cut
from neurst_like.data.service import DataService
from support.commands import result, train

SERVICE = """
import sys
from tensorflow.data.experimental import service

busy, idle = service.DispatchServer(), service.DispatchServer()
addresses = [server.target.removeprefix("grpc://") for server in (busy, idle)]
workers = [service.WorkerServer(service.WorkerConfig(addresses[0])) for _ in range(2)]
print(*addresses, flush=True)
sys.stdin.read()
"""

PROJECT = """
import json, gin, tensorflow as tf
from neurst_like import get_backend
from neurst_like.data import service as data_service

def noting(self, step, indices, read=data_service._ServiceBatches.read):
    batches = read(self, step, indices)
    with open(f"seen-{get_backend().rank}.jsonl", "a") as file:
        for x, _ in batches:
            print(json.dumps(x[:, 0].round().tolist()), file=file)
    return batches

data_service._ServiceBatches.read = noting

@gin.configurable
def served(address, timeout=120):
    examples = tf.data.Dataset.range(2000).map(lambda n: (tf.fill([3], float(n)), 1.0))
    return data_service.DataService(examples, address, timeout)
"""


@pytest.fixture(scope="module")
def addresses():
    """Of a dispatcher with two workers, and of one with none."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVICE], **pipes) as process:
        try:
            yield process.stdout.readline().split()
        finally:
            process.kill()


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "served.py").write_text(PROJECT)
    return ["import served", "SupervisedTask.train = @served()", "Trainer.exact = False"]


def line():
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def examples():
    x = np.linspace(-1, 1, 200, dtype=np.float32)[:, None]
    return tf.data.Dataset.from_tensor_slices((x, 3 * x + 1))


def fit(data, validation=None, **settings):
    task = SupervisedTask(model_fn=line, loss="mse", train=data, validation=validation)
    settings = {"train_steps": 60, "jit_compile": False, "global_batch_size": 20} | settings
    return Trainer(task, optimizer=keras.optimizers.SGD(0.2), **settings).train()


def test_a_model_learns_from_the_service_for_a_number_of_epochs(addresses):
    served = DataService(examples(), f"grpc://{addresses[0]}")
    trained = fit(served, examples(), train_steps=None, train_epochs=6)
    assert trained.step == 60
    assert trained.metrics["loss"] < 1e-3


def test_uneven_micro_batches_have_their_own_sizes(addresses):
    stream = datasets.served(DataService(examples(), addresses[0]), line())
    batches = stream.batches(Cut((4, 3, 3)), 0, Alone())
    read = [batch for step in range(5) for batch in batches.read(step, [0, 1, 2])]
    assert [len(x) for x, _ in read] == [4, 3, 3] * 5
    for x, y in read:
        np.testing.assert_allclose(y, 3 * x + 1, atol=1e-6)


def test_each_rank_is_given_examples_of_its_own(addresses, cli, tmp_path, served):
    bindings = [*served, f"served.address = '{addresses[0]}'"]
    done = cli(*train(tmp_path / "run", *bindings, backend="horovod", replicas=2))
    assert done.status == 0, done.err
    assert result(tmp_path / "run")["step"] == 16
    seen = [
        [n for row in (tmp_path / f"seen-{rank}.jsonl").open() for n in json.loads(row)]
        for rank in range(2)
    ]
    assert [len(ids) for ids in seen] == [16 * 12, 16 * 8]
    assert len({*seen[0], *seen[1]}) == 16 * 20


def test_the_service_has_no_fixed_order_for_exact_mode():
    with pytest.raises(ConfigError, match="Exact mode can't be used with a DataService"):
        fit(DataService(examples(), "127.0.0.1:1"), None, exact=True, micro_batch_size=4)


def test_validation_data_is_refused():
    with pytest.raises(ConfigError, match="validation data can't come from a DataService"):
        fit(examples(), DataService(examples(), "127.0.0.1:1"))


def test_a_dispatcher_that_is_not_there_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"No tf.data dispatcher answered at {address}"):
            fit(DataService(examples(), address, timeout=0.3))


def test_a_service_without_workers_is_no_silent_hang(addresses, cli, tmp_path, served):
    bindings = [*served, f"served.address = '{addresses[1]}'", "served.timeout = 1"]
    done = cli(*train(tmp_path / "run", *bindings))
    assert done.status == 1
    assert "Check that it has workers" in done.err


def test_a_pipeline_that_calls_python_is_explained(addresses):
    spec = (tf.TensorSpec([1]), tf.TensorSpec([1]))
    dataset = tf.data.Dataset.from_generator(lambda: [([1.0], [1.0])], output_signature=spec)
    with pytest.raises(ConfigError, match="can't call Python"):
        fit(DataService(dataset, addresses[0]))
