"""The checks that stand in for a GPU: a walk of each traced step, and exact mode's determinism."""

from unittest import mock

import pytest
import tensorflow as tf
from gpu import stand_ins
from gpu.stand_ins import PROBLEMS, STEPS

from neurst_like import private
from neurst_like.api.backend import Alone
from neurst_like.data.feed import BatchSpec
from neurst_like.step.reducers.rows import RowSum
from support import problems, shared_job
from support.groups import ENGINES

# Horovod and the two strategies walk every step. The others differ from Horovod only in their
# adapter, and take the steps that use it in different ways.
_BY_ADAPTER = ("float", "exact", "sixteen_bits")
ALL = {
    "single": (*_BY_ADAPTER, *PROBLEMS),
    "mirrored": (*STEPS, *PROBLEMS),
    "horovod": (*STEPS, "CONV"),
    "byteps": (*_BY_ADAPTER, "LOOKUP"),
    "multi_worker_mirrored": (*STEPS, "TOKENS"),
}
QUICK = {
    "single": ("CONV",),
    "mirrored": ("float", "exact", "exact_gan", "CONV"),
    "horovod": (),
    "byteps": (),
    "multi_worker_mirrored": ("sixteen_bits", "int32_on_the_device"),
}


def on(backends, cases):
    pairs = [(backend, case) for backend in backends for case in cases if case in ALL[backend]]
    slow = [[pytest.mark.cluster] * (case not in QUICK[backend]) for backend, case in pairs]
    pairs = [pytest.param(*pair, marks=marks) for pair, marks in zip(pairs, slow, strict=True)]
    return pytest.mark.parametrize(("backend", "case"), pairs)


def found(backend, case):
    names = QUICK[backend]
    if case not in names:
        names = tuple(name for name in ALL[backend] if name not in names)
    return shared_job.of_module("gpu.stand_ins", names, backend, 1 if backend == "single" else 2)[
        case
    ]


@on(QUICK, STEPS)
def test_every_op_of_a_step_has_a_gpu_kernel_or_a_reason_to_be_on_the_host(backend, case):
    for step in found(backend, case):
        faults = step["faults"]
        if case == "sixteen_bits":  # Its words are int32, which TensorFlow keeps in host memory.
            faults = [f for f in faults if f[0] != "bucket in host memory" or "int32" not in f[1]]
        assert faults == []
        assert "MatMul" in step["in_micro_batch"]
        assert {"AssignVariableOp", "AssignSubVariableOp"} & step["outside"]
        assert step["read_block"] == {"Slice"}


@on(ENGINES, PROBLEMS)
def test_exact_mode_gives_one_hash_under_op_determinism(backend, case):
    assert set(found(backend, case)) == set(found("single", case))


def test_the_walk_finds_an_int32_all_reduce_on_the_device():
    for step in found("multi_worker_mirrored", "int32_on_the_device"):
        assert ("int32 collective", "CollectiveReduceV2 int32") in step["faults"]


def test_the_walk_finds_other_faults_that_are_put_back():
    def added_on_the_device(self, gathered):
        ids = tf.bitcast(gathered[:, -1], tf.int32)
        return tf.math.unsorted_segment_sum(gathered[:, :-1], ids, self.segments[0].shape[0])

    def on_the_device(self, block, index):
        return self._sliced(block, tf.pad([index], [[0, 1]])[0])

    with (
        mock.patch.object(RowSum, "_whole", added_on_the_device),
        mock.patch.object(BatchSpec, "unpack", on_the_device),
        mock.patch.object(private, "ops_are_deterministic", lambda: False),
    ):
        faults = stand_ins.walked("exact", Alone())["faults"]
    assert ("replicas drift", "UnsortedSegmentSum float32") in faults
    assert ("block on the device", "Slice int32") in faults
    assert ("raises under determinism", "Timestamp") in faults
    assert ("no kernel", "Pad int64") in faults


def test_a_step_that_reads_tf_timestamp_fails_under_op_determinism():
    with (
        mock.patch.object(private, "ops_are_deterministic", lambda: False),
        stand_ins.op_determinism(),
        pytest.raises(tf.errors.FailedPreconditionError, match="Timestamp"),
    ):
        problems.TEN_AND_MINUS_TWO.train(exact=True, update_cycle=1)
