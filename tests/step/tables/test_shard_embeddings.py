"""`shard_embeddings` on real engines changes where the rows are, and never the result."""

import keras
import numpy as np
import pytest
from step.tables import cases

from neurst_like.api.backend import Alone
from neurst_like.run_folder.outputs import weights_sha256
from support import shared_job, table_models

pytestmark = pytest.mark.cluster

LEGS = [
    ("byteps", 4, "shard_embeddings"),
    ("mirrored", 2, "sparse_updates"),
    ("mirrored", 2, "shard_embeddings"),
    ("multi_worker_mirrored", 2, "shard_embeddings shard_optimizer"),
]


def ranks(case):
    names = ("script", "warm_start", "other_clocks", "own_step_with_lora")
    return shared_job.of_module(cases.__name__, names, "horovod", 2)[case]


def test_a_run_that_changes_engine_replicas_and_option_ends_as_an_unbroken_one(tmp_path):
    for number, (backend, replicas, options) in enumerate(LEGS, 1):
        leg = {"RUN": str(tmp_path), "STEPS": str(2 * number), "OPTIONS": options}
        names = ("leg", "opened") if number == len(LEGS) else ("leg",)
        job = shared_job.of_module(cases.__name__, names, backend, replicas, **leg)
        shares = [-(-rows // replicas) for rows in (2, table_models.WORDS, table_models.USERS)]
        for rank in job["leg"]:
            assert sorted(map(max, rank["rows"])) == shares * ("shard_embeddings" in options)
    unbroken = table_models.exact(train_steps=2 * len(LEGS), sparse_updates=True)
    assert all(rank["result"] == (unbroken.weights_sha256, unbroken.metrics) for rank in job["leg"])
    whole = keras.saving.load_model(tmp_path / "model.keras")
    assert weights_sha256(whole) == unbroken.weights_sha256
    for rank in job["opened"]:
        assert rank["hashes"] == [unbroken.weights_sha256] * 2
        assert rank["split"] == 3 and rank["metrics"] == unbroken.metrics
        np.testing.assert_allclose(rank["predictions"], whole(cases.X), rtol=1e-5, atol=1e-6)


def test_a_script_fits_scores_predicts_saves_and_loads_as_on_one_replica(tmp_path):
    found = ranks("script")
    _, alone = cases.fitted(Alone(), tmp_path / "run", sparse_updates=True)
    np.testing.assert_equal(found[0]["saved"], alone["saved"])
    for rank in found:
        for name in ("weights", "loss", "later"):
            np.testing.assert_equal(rank[name], alone[name])
        np.testing.assert_allclose(rank["predictions"], alone["predictions"], rtol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("id", "The id 101 is out of range for users/embeddings"),
        ("whole", "needs shard_embeddings=True"),
        ("export", "Save the model, load it again, and export that"),
        ("assign", "did not all assign the same values to users/embeddings"),
    ],
)
def test_every_rank_is_told_of_a_mistake(mistake, message):
    assert all(message in rank[mistake] for rank in ranks("script"))


def test_a_warm_start_with_a_sharded_optimizer_and_clipping_ends_as_on_one_replica(tmp_path):
    found = ranks("warm_start")
    alone = cases.warm_start(Alone(), tmp_path / "run")
    for weights in found:
        for ours, expected in zip(weights, alone, strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-5)


def test_ranks_may_end_their_calls_of_the_step_at_different_steps():
    alone = table_models.exact(sparse_updates=True, **cases.ONE_LONG_EPOCH)
    assert ranks("other_clocks") == [alone.weights_sha256] * 2


def test_an_own_step_with_lora_resumes_and_ends_as_on_one_replica(tmp_path):
    weights, metrics, _ = cases.own_step_with_lora(Alone(), tmp_path / "run")
    assert ranks("own_step_with_lora") == [(weights, metrics, 2)] * 2
