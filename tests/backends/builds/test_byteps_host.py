"""The installed `byteps_host` package, started by hand as docs/engines.md describes."""

import os
import socket
import subprocess
import sys

import pytest

SERVE = [sys.executable, "-m", "byteps_host"]

# 1,024,000 float32 values fill one piece exactly.
SUMS = """
import numpy as np, tensorflow as tf, byteps_host as bps
bps.init()
for dtype in "float32", "float64", "int32", "int64":
    for shape in (), (0,), (2, 0), (7, 11), (5,), (1023999,), (1024000,), (1024001,), (2500000,):
        base = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 997
        base = (base + (2**58 if dtype == "int64" else 1)).astype(dtype)
        mine = tf.constant(base * (bps.rank() + 1))
        np.testing.assert_array_equal(bps.push_pull(mine).numpy(), base * 3, strict=True)
        np.testing.assert_array_equal(mine.numpy(), base * (bps.rank() + 1))

def add(length, total):
    return length + 1, total + tf.reduce_sum(bps.push_pull(tf.ones([length], tf.int32)))

loop = tf.function(lambda: tf.while_loop(lambda n, _: n < 300, add, (0, 0)), autograph=False)
assert loop()[1] == 2 * sum(range(300))
bps.shutdown()
print(bps.rank(), bps.size())
"""


@pytest.fixture
def start_job():
    started = []

    def start(script, workers, servers):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        job = os.environ | {
            "DMLC_PS_ROOT_URI": "127.0.0.1",
            "DMLC_PS_ROOT_PORT": str(port),
            "DMLC_NODE_HOST": "127.0.0.1",
            "DMLC_NUM_WORKER": str(workers),
            "DMLC_NUM_SERVER": str(servers),
        }
        for rank in range(workers):
            env = job | {"DMLC_WORKER_ID": str(rank)}
            command = [sys.executable, "-c", script]
            started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        for role in ["scheduler"] + ["server"] * servers:
            started.append(subprocess.Popen(SERVE, env=job | {"DMLC_ROLE": role}))
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_any_dtype_and_shape_is_summed_over_two_servers_and_all_exit_cleanly(start_job):
    processes = start_job(SUMS, workers=2, servers=2)
    for process in processes:
        assert process.wait(180) == 0
    assert [worker.stdout.read() for worker in processes[:2]] == ["0 2\n", "1 2\n"]


def test_a_worker_that_skips_shutdown_fails_instead_of_hanging(start_job, capfd):
    worker, *_ = start_job("import byteps_host; byteps_host.init()", workers=1, servers=1)
    assert worker.wait(120) == 1
    assert "without calling byteps_host.shutdown()" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DMLC_ROLE", "worker"),
        ("DMLC_NODE_HOST", ""),
        ("DMLC_NUM_WORKER", "0"),
        ("DMLC_PS_ROOT_PORT", "http"),
        ("BYTEPS_ENABLE_ASYNC", "1"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    env = os.environ | {
        "DMLC_ROLE": "server",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_WORKER": "1",
        "DMLC_NUM_SERVER": "1",
    }
    with socket.create_server(("127.0.0.1", 0)) as scheduler:
        env |= {"DMLC_PS_ROOT_PORT": str(scheduler.getsockname()[1]), name: value}
        result = subprocess.run(SERVE, env=env, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert name in result.stderr and "Traceback" not in result.stderr
