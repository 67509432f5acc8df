"""`make test-gpu`: every backend trains on this machine's GPUs, on two of them if it has two.

`GPU_TESTS_ON_CPUS=1` runs the same bodies on two CPU replicas, which tests only the tests.
"""

import functools
import os
import subprocess
import sys

import pytest
from gpu.on_gpus import TRAINING

from support import shared_job
from support.groups import ENGINES
from support.problems import assert_close

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", ["single", *ENGINES])

ON_CPUS = os.environ.get("GPU_TESTS_ON_CPUS") == "1"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_USERS_CHOICE = os.environ.get(_VISIBLE)  # Read on import, before the suite hides every GPU.
_COUNT_GPUS = "import tensorflow as tf; print(len(tf.config.list_physical_devices('GPU')))"


@pytest.fixture(scope="module")
def found():
    """Gives a function from a backend and a case to what each process returned."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_CPUS and _USERS_CHOICE is None:
            patch.delenv(_VISIBLE)
        elif not ON_CPUS:
            patch.setenv(_VISIBLE, _USERS_CHOICE)
        replicas = 2 if ON_CPUS else min(2, count_gpus())

        def of(backend, case):
            count = 1 if backend == "single" else replicas
            return shared_job.of_module("gpu.on_gpus", TRAINING, backend, count)[case]

        of.replicas = replicas
        yield of


def count_gpus():
    """In another process, so that this one takes no GPU's memory."""
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    if counted.returncode or not int(counted.stdout):
        pytest.exit(
            f"{counted.stderr}\nThese tests need a GPU, and TensorFlow sees none. Check "
            f"nvidia-smi and {_VISIBLE}, and install the `gpu` extra: see docs/gpus.md.",
            returncode=1,
        )
    return int(counted.stdout)


@functools.cache
def reference(name):
    job = shared_job.of_module("gpu.on_gpus", ("references",), "single", 1, **{_VISIBLE: ""})
    return job["references"][0][name]


@each_backend
def test_each_replica_has_a_gpu_and_the_result_says_so(found, backend):
    kind, replicas = "CPU" if ON_CPUS else "GPU", 1 if backend == "single" else found.replicas
    for devices in found(backend, "devices"):
        assert [name[:3] for name in devices["shown"]] == [kind] * replicas
        assert set(devices["placed"]) == {kind}


@each_backend
@pytest.mark.parametrize(
    ("case", "expected"),
    [("accumulated", "WEIGHTED"), ("xla", "WEIGHTED"), ("rows", "LOOKUP"), ("own_step", "gan")],
)
def test_weights_match_plain_keras_on_a_cpu(found, backend, case, expected):
    for weights in found(backend, case):
        assert_close(weights, reference(expected), within=1e-4)


@each_backend
def test_mixed_precision_comes_near_float32(found, backend):
    for dtype, weights in found(backend, "mixed_precision"):
        assert dtype == "float16"
        assert_close(weights, reference("WEIGHTED"), within=5e-3)


@each_backend
def test_compressed_gradients_train_as_on_a_cpu(found, backend):
    for sixteen_bits, power_sgd in found(backend, "compressed"):
        assert_close(sixteen_bits, reference("WIDE"), within=1e-3)
        assert_close(power_sgd, reference("power_sgd"), within=1e-3)


@each_backend
def test_exact_mode_gives_one_hash_on_every_backend_and_after_a_resume(found, backend):
    (expected,) = found("single", "exact")
    assert expected["resumed"] == expected["conv"]
    for hashes in found(backend, "exact"):
        assert hashes == expected
