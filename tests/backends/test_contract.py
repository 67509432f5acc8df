"""One suite for every backend, in real processes."""

import os

import numpy as np
import pytest

from support.backend_cases import DTYPES, SPLITS, rows_of, rows_of_step
from support.groups import MULTI_PROCESS, TWO_KINDS, groups, outcome


def by_replica(backend, replicas, case):
    return [each for process in outcome(backend, replicas, case) for each in process]


def as_bits(array):
    return [array.dtype.name, list(array.shape), array.tobytes().hex()]


@groups(1, 2, 3)
def test_replicas_know_their_place(backend, replicas):
    places = by_replica(backend, replicas, "place")
    assert places == [[rank, replicas, rank] for rank in range(replicas)]


@groups(1, 2, 3)
def test_every_replicas_device_is_named(backend, replicas):
    for process in outcome(backend, replicas, "by_process"):
        assert process["devices"] == ["CPU"] * replicas


@groups(1, 2, 3)
def test_all_reduce_sums_and_averages(backend, replicas):
    total = replicas * (replicas + 1) / 2
    for each in by_replica(backend, replicas, "all_reduce"):
        assert each["sum"] == [[total] * 2] * 2
        assert each["mean"] == total / replicas
        assert each["nest"] == {"big": replicas * 2**60 + sum(range(replicas)), "none": []}


@groups(1, 2, 3)
def test_sum_each_takes_its_four_dtypes(backend, replicas):
    for sums in outcome(backend, replicas, "sum_each"):
        assert sums == {dtype: [-replicas, 2**20 * replicas] for dtype in sums}
        assert len(sums) == 4


@groups(1, 2, 3)
def test_independent_sums_in_one_graph_are_not_swapped(backend, replicas):
    total = replicas * (replicas + 1) / 2
    expected = [[[total] * 2] * 2, [[100 * total] * 2] * 2]
    assert by_replica(backend, replicas, "independent_sums") == [expected] * replicas


@groups(1, 2, 3)
def test_broadcast_keeps_every_bit(backend, replicas):
    expected = [as_bits(rows_of(replicas - 1, 3, dtype)) for dtype in DTYPES]
    assert by_replica(backend, replicas, "broadcast") == [expected] * replicas


@groups(1, 3)
def test_all_gather_joins_unequal_rows_bit_for_bit(backend, replicas):
    def joined(rows, dtype):
        return as_bits(np.concatenate([rows_of(r, rows(r), dtype) for r in range(replicas)]))

    expected = [joined(lambda rank: rank + 1, dtype) for dtype in DTYPES]
    expected += [joined(lambda rank: 900 * (rank == 1), "float32"), joined(lambda _: 0, "int64")]
    assert by_replica(backend, replicas, "all_gather") == [expected] * replicas


@groups(1, 2, 3)
def test_reduce_scatter_gives_the_first_ranks_the_rows_left_over(backend, replicas):
    table, total = np.arange(14).reshape(7, 2), replicas * (replicas + 1) // 2
    for rank, each in enumerate(by_replica(backend, replicas, "reduce_scatter")):
        assert each["sum"] == np.array_split(table * total, replicas)[rank].tolist()
        assert each["mean"] == np.array_split(table[:6] * total / replicas, replicas)[rank].tolist()
        assert each["large"] == each["sum"]
        assert each["one row"] == [[0, total]] * (rank == 0)


@groups(1, 3)
def test_all_to_all_deals_rows_by_the_splits(backend, replicas):
    ranks = range(replicas)
    for to, each in enumerate(by_replica(backend, replicas, "all_to_all")):
        for name, split in SPLITS.items():
            counts = [split(rank, to) for rank in ranks]
            rows = [[rank, to] for rank in ranks for _ in range(counts[rank])]
            assert each[name] == [rows, counts], name


@groups(2, only=MULTI_PROCESS)
def test_a_mistake_on_one_rank_raises_on_all(backend, replicas):
    for messages in outcome(backend, replicas, "mistakes"):
        assert "splits must add up" in messages[0]
        assert "all are in an all-gather, but not the same one" in messages[1]
        assert "rank 0 is in a reduce-scatter, while rank 1 is in an all-to-all" in messages[2]


@groups(1, 3)
def test_the_collectives_give_the_same_in_a_graph(backend, replicas):
    for eager, graph in outcome(backend, replicas, "in_a_graph"):
        assert graph == eager


@groups(1, 3)
def test_gather_each_works_in_a_loop_that_ranks_cut_differently(backend, replicas):
    steps = [[rows_of(r, rows_of_step(r, step)) for r in range(replicas)] for step in range(5)]
    expected = as_bits(np.concatenate([rows for step in steps for rows in step]))
    for process in outcome(backend, replicas, "gather_each"):
        assert process["rows"] == [expected] * len(process["rows"])
        assert process["counted"] == (backend in MULTI_PROCESS and replicas > 1)


@groups(3, only=("horovod", "multi_worker_mirrored"))
def test_an_engine_with_its_own_collectives_sums_only_their_lengths(backend, replicas):
    for longest in outcome(backend, replicas, "longest_sum"):
        assert longest <= 3 * replicas


@groups(1, 2, 3)
def test_objects_arrive_whole(backend, replicas):
    processes = outcome(backend, replicas, "by_process")
    sent = [repr({1: (b"\xff" * rank, np.float16([rank]))}) for rank in range(len(processes))]
    for process in processes:
        assert (process["objects"], process["object"]) == (sent, sent[-1])


@groups(1, 2, 3)
def test_bytes_arrive_whether_or_not_they_all_fit_in_the_roll_call(backend, replicas):
    processes = outcome(backend, replicas, "by_process")
    room, others = processes[0]["room"], len(processes) - 1
    for process in processes:
        assert process["at the edge"] == [[room] + [room] * others, [room] + [room + 1] * others]


@groups(2, only=MULTI_PROCESS)
def test_a_barrier_waits_for_the_last_process(backend, replicas):
    assert outcome(backend, replicas, "barrier") == [True, True]


@groups(2, only=MULTI_PROCESS)
def test_a_pickle_never_meets_a_call_for_plain_values(backend, replicas):
    for message in outcome(backend, replicas, "pickle_meets_plain"):
        assert "all are exchanging objects, but not the same one" in message


@groups(1, 2, 3)
def test_shards_hold_each_element_once(backend, replicas):
    shards = [process["shard"] for process in outcome(backend, replicas, "by_process")]
    assert sorted(element for shard in shards for element in shard) == list(range(7))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


@groups(1, 2, 3)
def test_plain_values_of_any_length_arrive(backend, replicas):
    processes = outcome(backend, replicas, "by_process")
    for process in processes:
        assert process["gathered"] == repr([("x" * 1500 * rank,) for rank in range(len(processes))])


@groups(1, 2, 3)
def test_a_wrapped_optimizer_averages_before_it_clips(backend, replicas):
    mean_rank = (replicas - 1) / 2
    for variable in outcome(backend, replicas, "wrapped_optimizer"):
        assert variable == pytest.approx([-mean_rank, -min(4 * mean_rank, 2.5)])


@groups(2, only=TWO_KINDS)
def test_a_wrapped_optimizer_averages_a_loss_however_it_is_written(backend, replicas):
    for process in outcome(backend, replicas, "own_train_step"):
        assert process["held"] == pytest.approx([0.2] * 4)
        if backend == "mirrored":
            assert "must be an attribute of the model" in process["hidden"]
        else:
            assert process["hidden"] == process["held"]


@groups(2, only=MULTI_PROCESS)
def test_workers_share_out_the_cpus_that_the_job_was_given(backend, replicas):
    given = os.sched_getaffinity(0)
    first, second = (set(process["cpus"]) for process in outcome(backend, replicas, "by_process"))
    assert first | second == given
    assert not first & second or first == second == given
