"""The whole interface, imported as `horovod.tensorflow`, against Horovod's own results."""

import os
from unittest import mock

import numpy as np
import pytest

from support.groups import MULTI_PROCESS
from support.shared_job import of_script

pytestmark = [pytest.mark.cluster, pytest.mark.parametrize("backend", MULTI_PROCESS)]


def job(backend):
    with mock.patch.dict(os.environ, HOROVOD_TIMELINE="DYNAMIC"):
        return of_script("tests/compat/horovod/api_cases.py", backend, 3)


@pytest.mark.parametrize(
    ("mode", "subject"),
    [
        ("ours", "values"),
        ("ours", "gradients"),
        ("ours", "uneven"),
        ("graph", "gradients"),
    ],
)
def test_results_are_horovods_own(backend, mode, subject):
    for ours, theirs in zip(job(backend)[mode], job("horovod")["theirs"], strict=True):
        assert ours[subject]
        for name, parts in ours[subject].items():
            for part, expected in zip(parts, theirs[subject][name], strict=True):
                np.testing.assert_array_equal(part, expected, name, strict=True)


def test_each_error_is_of_horovods_type(backend):
    for ours, theirs in zip(job(backend)["ours"], job("horovod")["theirs"], strict=True):
        wrong = {
            name: (kinds[0], ours["errors"][name])
            for name, kinds in theirs["errors"].items()
            if kinds[0] not in (ours["errors"][name] or ())
        }
        assert not wrong


def test_names_in_another_order_are_an_error(backend):
    assert all("same order" in message for message in job(backend)["names"])


def test_join_stands_in_for_all_reduces_only(backend):
    assert job(backend)["join_beside_an_optimizer"] == [[[-6.0], [-6.0, -6.0]]] * 3
    for message in job(backend)["join_beside_a_gather"]:
        assert "rank 0 is in an all-gather, while ranks 1, 2 are in join()" in message


def test_a_new_shape_is_not_traced(backend):
    assert job(backend)["new_shapes"] == [0] * 3


def test_local_variables_keep_their_own_gradients(backend):
    assert job(backend)["local_variables"] == [[3, rank, -3, -3 * rank] for rank in range(3)]


def test_only_training_on_unreduced_gradients_is_warned_of(backend):
    assert job(backend)["drift"] == [[1, 0, 1, 0, 0]] * 3


def test_probes_describe_the_running_backend(backend):
    gloo = backend == "horovod"
    assert job(backend)["probes"] == [(gloo, gloo, False, True)] * 3


def test_the_timeline_is_kept_where_the_engine_has_one(backend):
    found = job(backend)["timeline"][0]
    assert found is True if backend == "horovod" else f"the timeline on {backend}" in found


def test_process_sets_work_where_the_engine_has_them(backend):
    first, outside, last = job(backend)["process_sets"]
    if backend == "byteps":
        assert "does not offer process sets on byteps" in first
        return
    for index, found in enumerate([first, last]):
        assert found["place"] == (index, 2, 2)
        assert (found["mean"], found["gather"], found["broadcast"]) == ([2, 1], [1, 3], [3, 2])
        assert found["objects"] == [0, 2]
        a, b = np.array([1, 0]), np.array([3, 2])
        assert found["adasum"] == pytest.approx((1 - 3 / 2) * a + (1 - 3 / 26) * b)
    assert "Rank 1 is not in" in outside["outside"]
    for found in (first, outside, last):
        assert "duplicate" in found["duplicate"]
        assert (found["removed"], found["all"]) == (True, 3)
