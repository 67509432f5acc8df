"""An unedited tf.distribute script on each engine, beside the same code in one process."""

import functools
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from support.shared_job import of_script

SCRIPT = Path(__file__).with_name("script.py")
JOBS = {"horovod": 2, "byteps": 3, "multi_worker_mirrored": 2, "mirrored": 2}

pytestmark = [pytest.mark.cluster, pytest.mark.parametrize("engine", JOBS)]


def found(engine, case):
    return of_script(SCRIPT, engine, JOBS[engine])[case]


@functools.cache
def reference(case):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "argv", ["", folder]):
        return runpy.run_path(str(SCRIPT))[case](tf.distribute.get_strategy())


def assert_close(ours, expected):
    tf.nest.map_structure(
        functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), ours, expected
    )


@pytest.mark.parametrize(
    "case",
    [
        "custom_loop",
        "moving_mean",
        "loss_scaling",
        "sparse_gradients",
        "checkpoint",
        "metric_arithmetic",
        "fit",
        "metric_after_evaluate",
        "fit_own_shards",
        "fit_own_train_step",
        "fit_resumes",
        "keras_2",
    ],
)
def test_every_rank_matches_one_process(engine, case):
    for each in found(engine, case):
        assert_close(each, reference(case))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_collectives_and_their_gradients(engine, mode):
    size, processes = JOBS[engine], found(engine, "collectives")
    numbers = np.arange(1.0, size + 1)
    rows = np.repeat(np.arange(size), np.arange(1, size + 1))
    replicas = [replica for each in processes for replica in each[mode]["local"]]
    for own, (total, mean, joined, gradients) in zip(numbers, replicas, strict=True):
        assert (total, mean) == (sum(numbers**2), {"a": numbers.mean()})
        assert joined == [np.repeat(numbers, 2).tolist()]
        assert gradients == [2 * own * size, 2 * size]
    for each in processes:
        assert each[mode]["gathered"] == rows.tolist()
        assert (each[mode]["sum"], each[mode]["mean"]) == pytest.approx((rows.sum(), rows.mean()))


def test_the_example_loop_learns_the_same_on_every_engine(engine):
    for each in found(engine, "example_loop"):
        assert each["accuracy"] > 0.9
        assert_close(each["weights"], found("horovod", "example_loop")[0]["weights"])


def test_variables_aggregate_on_write_and_on_read(engine):
    numbers = np.arange(1, JOBS[engine] + 1) * 2
    expected = {"SUM": numbers.sum(), "MEAN": numbers.mean(), "ONLY_FIRST_REPLICA": 2}
    for added, assigned in found(engine, "aggregation"):
        assert added == {f"ON_{w} {k}": v for w in ("WRITE", "READ") for k, v in expected.items()}
        assert assigned == [6] * 6


def test_xla_is_left_to_the_step_unless_it_is_refused_or_lengths_may_vary(engine):
    for each in found(engine, "xla"):
        assert each == ["auto", False, False]


def test_shard_policies(engine):
    size = JOBS[engine]
    lines = np.array([[10 * file, 10 * file + 1] for file in range(size)])
    in_order = lines.reshape(-1, size).tolist()
    expected = {"DATA": in_order, "FILE": lines.T.tolist(), "AUTO": lines.T.tolist()}
    expected["OFF"] = [[line] * size for line in lines.ravel()]
    if engine == "mirrored":  # One process has nothing to shard.
        expected = dict.fromkeys(expected, in_order)
    expected["function"] = [list(range(5))[at : at + size] for at in range(0, 5, size)]
    for each in found(engine, "shard_policies"):
        assert each == expected | {"total": 10}


def test_each_process_knows_its_place(engine):
    processes = found(engine, "facts")
    for rank, each in enumerate(processes):
        assert each["config"]["task"] == {"type": "worker", "index": rank}
        assert len(each["config"]["cluster"]["worker"]) == len(processes)
        assert each["task"] == ("worker", rank, each["config"]["cluster"])
        assert each["replicas"] == [JOBS[engine]] * 2


def test_mistakes_are_named(engine):
    for each in found(engine, "mistakes"):
        assert "would not join this job's replicas" in each["servers"]
        if engine == "mirrored":
            assert each["mirrored"] is None and "--replicas=1" in each["devices"]
        else:
            assert "Use --backend=mirrored" in each["mirrored"]
            assert "was made outside strategy.scope()" in each["outside"]
