"""`shard_optimizer` changes who holds the optimizer's state, and never the result.

The reference is `single`, on which nothing is sharded.
"""

from itertools import chain

import numpy as np
import pytest
from step.sharding.cases import OPTIMIZERS

from support import shared_job
from support.problems import assert_close

# Each job's cases. Every backend takes both ways through the collectives, here or in
# test_resume.py. The optimizers don't depend on the backend, so the cheapest one takes those.
QUICK = {
    ("mirrored", 3): ("exact-adamw", "own-sharpness_aware"),
    ("horovod", 2): ("float-adamw", "every_optimizer"),
}
SLOW = {
    ("mirrored", 2): (
        *("exact-several", "xla-adamw", "tables-float", "own-gan"),
        *("float-pruned", "float-clipnorm", "float-loss_scale"),
        *("own-scaled_teacher", "compressed", "not_finite", "refusals"),
    ),
    ("horovod", 2): (
        "tables-exact",
        "fit",
        "horovods_callbacks",
        "regrouped",
        "scattered_own_step",
    ),
    ("byteps", 2): ("float-adamw",),
    ("multi_worker_mirrored", 2): ("float-adamw",),
}
_NEED_NO_REFERENCE = ("every_optimizer", "regrouped", "compressed", "not_finite", "refusals")


def on(*prefixes):
    runs = [
        pytest.param(*job, name, marks=marks)
        for jobs, marks in [(QUICK, []), (SLOW, [pytest.mark.cluster])]
        for job, names in jobs.items()
        for name in names
        if name.startswith(prefixes)
    ]
    return pytest.mark.parametrize(("backend", "replicas", "case"), runs)


def found(backend, replicas, case):
    jobs = QUICK if case in QUICK.get((backend, replicas), ()) else SLOW
    return shared_job.of_module("step.sharding.cases", jobs[backend, replicas], backend, replicas)[
        case
    ]


def unsharded(case):
    quick, slow = ({*chain(*jobs.values())} - {*_NEED_NO_REFERENCE} for jobs in (QUICK, SLOW))
    names = sorted(quick if case in quick else slow - quick)
    return shared_job.of_module("step.sharding.cases", tuple(names), "single", 1)[case][0]


@on("exact", "xla")
def test_exact_mode_gives_the_same_bits_in_weights_and_checkpoints(backend, replicas, case):
    expected = unsharded(case)
    for rank in found(backend, replicas, case):
        np.testing.assert_equal(rank["state"], expected["state"])
        assert rank["hash"] == expected["hash"]


@on("float")
def test_float_mode_agrees_but_for_rounding(backend, replicas, case):
    expected, ranks = unsharded(case), found(backend, replicas, case)
    assert len({rank["hash"] for rank in ranks}) == 1
    assert_close(ranks[0]["weights"], expected["weights"], 1e-4)
    assert ranks[0]["state"].keys() == expected["state"].keys()
    for name, array in expected["state"].items():
        np.testing.assert_allclose(ranks[0]["state"][name], array, 1e-3, 1e-4, err_msg=name)


@on("exact-adamw")
def test_a_replica_holds_about_its_share_of_the_state(backend, replicas, case):
    assert unsharded(case)["share"] == 1
    assert max(rank["share"] for rank in found(backend, replicas, case)) < 1.3 / replicas


@on("every_optimizer")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_gives_the_same_bits_with_a_part_of_its_state(backend, replicas, case, name):
    for rank in found(backend, replicas, case):
        (sharded, share), (whole, _) = rank[name]
        assert sharded == whole
        assert share < 0.75


@on("regrouped")
def test_a_traced_update_rounds_as_it_does_without_sharding(backend, replicas, case):
    for rank in found(backend, replicas, case):
        assert [name for name, (sharded, whole) in rank.items() if sharded != whole] == []


@on("own", "horovods_callbacks")
def test_own_steps_and_horovods_callbacks_give_the_same_bits(backend, replicas, case):
    for rank in found(backend, replicas, case):
        assert rank == unsharded(case)


@on("scattered_own_step")
def test_an_own_step_is_reduce_scattered_on_a_real_engine(backend, replicas, case):
    for weights in found(backend, replicas, case):
        assert_close(weights, unsharded(case), 1e-4)


@on("tables")
def test_it_goes_with_sparse_updates_and_split_tables(backend, replicas, case):
    for rank in found(backend, replicas, case):
        assert_close(rank["dense"], unsharded(case)["dense"], 1e-4)
        assert case == "tables-float" or rank["hash"] == unsharded(case)["hash"]


@on("fit")
def test_fit_shards_a_used_optimizer_and_goes_on_from_a_backup(backend, replicas, case):
    for weights, warnings, refused in found(backend, replicas, case):
        np.testing.assert_equal(weights, unsharded(case)[0])
        assert any("leaves out the optimizer's state" in warning for warning in warnings)
        assert "only Trainer or GradAccumModel can apply it" in refused[0]
        assert "so it needs shard_optimizer=True" in refused[1]
        assert "can't be read whole" in refused[2]


@on("compressed")
def test_compression_gives_what_it_gives_without_sharding(backend, replicas, case):
    for sharded, whole in found(backend, replicas, case):
        assert sharded == whole


@on("not_finite")
def test_every_rank_names_a_scattered_gradient_that_is_not_finite(backend, replicas, case):
    for message in found(backend, replicas, case):
        assert "At step 1, the gradient of " in message
        assert "zero/kernel is not finite" in message


@on("refusals")
def test_what_needs_the_whole_state_is_refused(backend, replicas, case):
    for shared_variable, own_apply, swapping in found(backend, replicas, case):
        assert "can't split OneCount: its variable sum0 changes with" in shared_variable
        assert "can't split Lookahead: its own `apply` fails" in own_apply
        assert "SwapEMAWeights needs the whole moving averages" in swapping
