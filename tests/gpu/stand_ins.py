"""What each process does for test_stand_ins.py: see support.shared_job."""

import contextlib
import dataclasses
import functools
from unittest import mock

import keras
import pytest
import tensorflow as tf
from gpu import walk
from keras import layers, ops
from tensorflow.python.framework import config

from neurst_like.step.reducers.compression import PowerSGD, SixteenBits
from neurst_like.step.reducers.local_steps import LocalSteps
from neurst_like.step.step import Step
from neurst_like.step.transforms.pruning import Pruning
from support import own_models, problems
from support.recipes import Tracker


@contextlib.contextmanager
def op_determinism():
    """As exact mode has it wherever there is a GPU. No public call turns it off again."""
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()


def _every_reducer():
    """A table that is sent as rows, a matrix that is worth compressing, and a maximum."""
    peak = Tracker(lambda peak, x: ops.maximum(peak, ops.max(x)))
    table = [keras.Input((3,), dtype="int32"), layers.Embedding(20_000, 4), layers.Flatten()]
    return keras.Sequential([*table, layers.Dense(400), peak, layers.Dense(1)])


_PROBLEM = dataclasses.replace(problems.LOOKUP, model_fn=_every_reducer)


def _float(backend, **settings):
    _PROBLEM.train(exact=False, **settings)


def _own(name, backend, **options):
    own_models.bare_epoch(*own_models.MODELS[name], backend, micro_batch_size=2, **options)


STEPS = {
    "float": functools.partial(_float, pruning=Pruning(), precision="mixed_float16"),
    "exact": lambda backend: _PROBLEM.train(),
    "sixteen_bits": functools.partial(_float, compression=SixteenBits()),
    "power_sgd": functools.partial(_float, compression=PowerSGD(1)),
    "local_steps": functools.partial(_float, compression=LocalSteps(2)),
    "own_step": functools.partial(_own, "mean_teacher"),
    "exact_gan": functools.partial(_own, "gan", exact=True),
}


class _Traced(Exception):
    """Ends the training once its step has been traced."""


@contextlib.contextmanager
def _as_if_on_gpus(backend):
    """Makes the adapter name GPUs in what it traces, which then can't be run."""
    pretended = {
        "mirrored": {"_devices": [f"/device:GPU:{index}" for index in range(backend.size)]},
        "multi_worker_mirrored": {"_device_type": "GPU", "_implementation": "NCCL"},
    }.get(backend.name, {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(backend.transport, "_functions", {}))
        for name, value in pretended.items():
            stack.enter_context(mock.patch.object(backend, name, value))
        yield


def walked(name, backend, folder=None):
    """The faults of one of `STEPS`, and enough of its ops to show that the walk saw the step."""
    build = Step.__init__

    def trace(step, *arguments):
        with _as_if_on_gpus(backend):
            build(step, *arguments)
        raise _Traced(step)

    exact = name.startswith("exact")
    with (
        op_determinism() if exact else contextlib.nullcontext(),
        mock.patch.object(Step, "__init__", trace),
        pytest.raises(_Traced) as traced,
    ):
        STEPS[name](backend)
    found = walk.ops_of(traced.value.args[0]._loop)
    return {
        "faults": walk.faults(found, exact),
        "in_micro_batch": {op.node.op for op in found if op.in_micro_batch},
        "outside": {op.node.op for op in found if not op.in_micro_batch},
        "read_block": {op.node.op for op in found if op.reads_block},
    }


def with_int32_on_the_device(backend, folder):
    """Puts a fault back: MultiWorkerMirrored's adapter no longer moves an int32 sum to the host."""
    device = tf.device

    def on_the_gpu(name):
        return device(name.replace("CPU", "GPU") if name.startswith("/job:worker") else name)

    with mock.patch.object(tf, "device", on_the_gpu):
        return walked("sixteen_bits", backend)


def deterministic_hash(name, backend, folder):
    with op_determinism():
        return getattr(problems, name).train().weights_sha256


PROBLEMS = ("CONV", "TOKENS", "LOOKUP")
CASES = {
    **{name: functools.partial(walked, name) for name in STEPS},
    **{name: functools.partial(deterministic_hash, name) for name in PROBLEMS},
    "int32_on_the_device": with_int32_on_the_device,
}
