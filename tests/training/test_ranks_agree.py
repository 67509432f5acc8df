"""Two processes end with the chief's whole model, or say why they can't."""

import numpy as np
import pytest

from neurst_like.api.backend import Alone
from support import shared_job
from support.state_cases import CASES, SAMPLES, Freeze, X, Y, adapted, fitted, plain, trainer

pytestmark = pytest.mark.cluster


def found(case):
    return shared_job.of_module("support.state_cases", tuple(CASES), "multi_worker_mirrored", 2)[
        case
    ]


def unwrapped(model):
    return model


@pytest.mark.parametrize(
    "case", ["fit_after_adapting_apart", "fit_where_only_the_chief_has_adapted"]
)
def test_fit_gives_every_rank_what_keras_makes_of_the_chiefs_state(case):
    expected = fitted(adapted(SAMPLES[0]), unwrapped)
    np.testing.assert_allclose(found(case), [expected] * 2, atol=1e-5)


def test_trainer_gives_every_rank_the_chiefs_state():
    expected = trainer(lambda: adapted(SAMPLES[0])).train().model(X)
    np.testing.assert_allclose(found("train_after_adapting_apart"), [expected] * 2, atol=1e-5)


def test_evaluate_scores_the_chiefs_state_though_it_has_traced_another():
    model = adapted(SAMPLES[0])
    first = np.mean((model(X) - Y) ** 2)
    model.get_layer("ids").adapt(SAMPLES[1][:, 0].astype("int64"))
    expected = [first, np.mean((model(X) - Y) ** 2)]
    assert abs(expected[0] - expected[1]) > 1e-4
    np.testing.assert_allclose(found("evaluate_after_adapting_apart"), [expected] * 2, atol=1e-5)


def test_a_layer_is_frozen_and_thawed_as_in_keras_under_a_sharded_optimizer():
    expected = fitted(plain(), unwrapped, [Freeze()], "adam")
    np.testing.assert_allclose(found("frozen_for_a_while"), [expected] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("frozen_on_one_rank", "list of frozen weights is [] on rank 0 and [0, 1] on rank 1"),
        ("rate_changed_on_one_rank", "the end of training, the replicas' weights have drifted"),
        ("given_vocabularies_differ", "has another vocabulary than in rank 0's model"),
    ],
)
def test_ranks_that_cannot_agree_all_say_why(case, words):
    assert [words in message for message in found(case)] == [True, True]


def test_a_models_graphs_are_the_same_on_every_backend(tmp_path):
    expected = CASES["graph_hashes"](Alone(), tmp_path)
    assert all(expected)
    mirrored = shared_job.of_module("support.state_cases", ("graph_hashes",), "mirrored", 2)
    assert [*found("graph_hashes"), *mirrored["graph_hashes"]] == [expected] * 3
