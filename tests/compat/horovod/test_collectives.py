import numpy as np
import pytest

from support.groups import quick_with
from support.shared_job import of_script

pytestmark = quick_with("horovod")


def job(backend):
    return of_script("tests/compat/horovod/collective_cases.py", backend, 3)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_values_dtypes_and_gradients_are_horovods_own(backend, mode):
    for ours, theirs in zip(job(backend)[mode], job("horovod")["horovod"], strict=True):
        assert len(ours) >= 15
        for name, value in ours.items():
            np.testing.assert_array_equal(value, theirs[name], name, strict=True)


def test_a_function_takes_lengths_that_it_was_not_traced_for(backend):
    for calls in job(backend)["unknown_shapes"]:
        for n, (gathered, summed) in zip((2, 70_000), calls, strict=True):
            np.testing.assert_array_equal(gathered, [1] * n + [2] * 2 * n)
            np.testing.assert_array_equal(summed, [3] * n)


def test_ranks_know_their_place(backend):
    assert job(backend)["places"] == [[rank, 3, rank, 3, 0, 1] for rank in range(3)]


def test_objects_are_sent_whole(backend):
    assert job(backend)["objects"] == [({"from": 1}, [[], [1], [2, 2]])] * 3


def test_variables_are_broadcast_but_dropout_seeds_are_not(backend):
    assert job(backend)["variables"] == [[2, [3.0], [rank, 0]] for rank in range(3)]


def test_unequal_shapes_raise_on_every_rank_and_leave_the_engine_usable(backend):
    for message, later_sum in job(backend)["mismatch"]:
        assert "all are in an all-reduce, but not the same one" in message
        assert later_sum == 3


def test_a_rank_that_ends_early_is_named(backend):
    status, _, err = job(backend).finished
    assert status == 1
    assert "ranks 0, 2 are in an all-reduce, while rank 1 is at the end of the script" in err
    assert "Traceback" not in err
