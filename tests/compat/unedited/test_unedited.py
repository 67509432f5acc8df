"""Scripts that import Horovod or BytePS, on each engine and each Keras, against NumPy."""

import numpy as np
import pytest
from compat.unedited import problem

from support.shared_job import of_script

# Horovod and BytePS differ only in their collectives, so each takes one Keras.
JOBS = [("horovod", "tf_keras"), ("byteps", "keras")]
JOBS += [("multi_worker_mirrored", keras) for keras in ("keras", "tf_keras")]

pytestmark = [pytest.mark.cluster, pytest.mark.parametrize(("backend", "keras"), JOBS)]

STEADY, HALVING = [0.1] * 4, [0.1, 0.1, 0.05, 0.05]
SCRIPTS = {
    "horovod_fit": HALVING,
    "horovod_tape": STEADY,
    "byteps_fit": [0.075, 0.1, 0.05, 0.05],
    "byteps_tape": STEADY,
}
CASES = {"optimizers": STEADY, "schedules": HALVING, "resumed": STEADY, "elastic": STEADY}


def job(backend, keras):
    return of_script("tests/compat/unedited/cases.py", backend, 2, keras)


def assert_in_step(ranks, keras, rates):
    (first_keras, first, _), (second_keras, second, _) = ranks
    assert first_keras == second_keras == keras
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, problem.reference(rates)[0], atol=1e-5)


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_matches_one_process(backend, keras, script):
    ranks = job(backend, keras)[script]
    assert_in_step(ranks, keras, SCRIPTS[script])
    if script.endswith("fit"):
        means = np.reshape(problem.reference(SCRIPTS[script])[1], [2, 2]).mean(axis=1)
        assert ranks[0][2]["loss"] == ranks[1][2]["loss"] == pytest.approx(means, rel=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_optimizer_matches_one_process(backend, keras, case):
    runs = list(zip(*job(backend, keras)[case], strict=True))
    assert runs
    for ranks in runs:
        assert_in_step(ranks, keras, CASES[case])


def test_statistics_adapted_on_a_share_give_way_to_rank_0s(backend, keras):
    first, second = job(backend, keras)["adapted"]
    assert first == second


def test_batch_norm_takes_in_both_ranks(backend, keras):
    expected = (problem.X - problem.X.mean(axis=0)) / problem.X.std(axis=0)
    for rank, found in enumerate(job(backend, keras)["batch_norm"]):
        np.testing.assert_allclose(found, expected[rank::2], atol=1e-5)


def test_push_pull_has_the_defaults_of_byteps(backend, keras):
    assert job(backend, keras)["push_pull"] == [[[1.5], [3], [0.5, 0.5], [2]]] * 2
