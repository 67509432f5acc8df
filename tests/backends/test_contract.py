"""One suite for every backend, in real processes."""

import os

import numpy as np
import pytest

from support.groups import MULTI_PROCESS, groups, outcome


def by_replica(backend, replicas, mode):
    return [each for process in outcome(backend, replicas, "collectives") for each in process[mode]]


@groups(1, 2, 3)
def test_replicas_know_their_place(backend, replicas):
    places = [each["place"] for each in by_replica(backend, replicas, "eager")]
    assert places == [[rank, replicas, rank] for rank in range(replicas)]


@groups(1, 2, 3)
def test_all_reduce_sums_and_averages(backend, replicas):
    total = replicas * (replicas + 1) / 2
    for each in by_replica(backend, replicas, "eager"):
        assert each["sum"] == [[total] * 2] * 2
        assert each["mean"] == total / replicas
        assert each["nest"] == {"big": replicas * 2**60 + sum(range(replicas)), "none": []}


@groups(1, 2, 3)
def test_independent_sums_in_one_graph_are_not_swapped(backend, replicas):
    total = replicas * (replicas + 1) / 2
    expected = [[[total] * 2] * 2, [[100 * total] * 2] * 2]
    assert by_replica(backend, replicas, "graph") == [expected] * replicas


@groups(1, 2, 3)
def test_broadcast_keeps_every_bit(backend, replicas):
    bits = np.array([-0.0, np.nan, 1e-30], np.float32).view(np.int32).tolist()
    assert [each["bits"] for each in by_replica(backend, replicas, "eager")] == [bits] * replicas


@groups(1, 2, 3)
def test_shards_hold_each_element_once(backend, replicas):
    shards = [process["shard"] for process in outcome(backend, replicas, "collectives")]
    assert sorted(element for shard in shards for element in shard) == list(range(7))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@groups(1, 2, 3)
def test_gather_takes_payloads_of_any_length(backend, replicas):
    processes = outcome(backend, replicas, "collectives")
    for process in processes:
        assert process["gathered"] == ["x" * 1500 * rank for rank in range(len(processes))]


@groups(1, 2, 3)
def test_a_wrapped_optimizer_averages_before_it_clips(backend, replicas):
    mean_rank = (replicas - 1) / 2
    for variable in outcome(backend, replicas, "wrapped_optimizer"):
        assert variable == pytest.approx([-mean_rank, -min(4 * mean_rank, 2.5)])


@groups(2, only=MULTI_PROCESS)
def test_workers_share_out_the_cpus_that_the_job_was_given(backend, replicas):
    given = os.sched_getaffinity(0)
    first, second = (set(process["cpus"]) for process in outcome(backend, replicas, "collectives"))
    assert first | second == given
    assert not first & second or first == second == given
