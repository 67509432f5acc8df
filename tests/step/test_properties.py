"""Drawn models and settings train as in plain Keras, and to one hash on any number of replicas.

`PROPERTY_EXAMPLES=200 pytest tests/step/test_properties.py` is a long search. Keep what it finds as
a named test here.
"""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.groups import on_groups, outcome
from support.in_memory import InMemory
from support.recipe_cases import DEFAULT_GROUPS, GROUPS, NUMBERS
from support.recipes import BLOCKS, EXAMPLES, RANDOM, Recipe, default_recipe, exact_recipe, recipes

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")


def assert_same_weights(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def assert_fit_matches_keras(recipe):
    (weights, loss), (expected_weights, expected_loss) = recipe.by_fit(), recipe.by_keras()
    assert_same_weights(weights, expected_weights)
    assert loss == pytest.approx(expected_loss, rel=1e-4)


def assert_trainer_matches_keras(recipe):
    assert_same_weights(recipe.by_trainer().model.get_weights(), recipe.by_keras(as_task=True)[0])


@settings(max_examples=EXAMPLES)
@given(recipes())
def test_fit_makes_the_updates_of_plain_keras_on_whole_batches(recipe):
    assert_fit_matches_keras(recipe)


@settings(max_examples=EXAMPLES)
@given(recipes())
def test_trainer_makes_the_updates_of_plain_keras_on_whole_batches(recipe):
    assert_trainer_matches_keras(recipe)


@settings(max_examples=EXAMPLES)
@given(recipes(BLOCKS | RANDOM), st.sampled_from(list(RANDOM)), st.integers(1, 4))
def test_a_random_model_trains_on_any_replicas_and_cut_as_on_one(recipe, block, replicas):
    # Outside a step, in-memory replicas share no assignment, such as that of the final average.
    recipe = dataclasses.replace(recipe, blocks=(*recipe.blocks[:2], (block, "once")), ema=None)
    whole = dataclasses.replace(recipe, cut=("update_cycle", None))
    assert_same_weights(recipe.by_fit(InMemory(replicas))[0], whole.by_fit()[0])


@pytest.mark.parametrize(
    ("backend", "replicas", "number"), [(*g, n) for n, g in DEFAULT_GROUPS.items()]
)
def test_default_settings_give_the_result_of_keras_or_of_one_replica(backend, replicas, number):
    recipe = default_recipe(number)
    expected, _ = recipe.by_fit() if number % 2 else recipe.by_keras()
    for found in outcome(backend, replicas, f"default_recipe_{number}"):
        assert_same_weights(found, expected)


@on_groups(GROUPS)
@pytest.mark.parametrize("number", NUMBERS)
def test_exact_mode_gives_one_hash_on_any_replica_count(backend, replicas, number):
    expected = outcome("single", 1, f"recipe_{number}_on_single")
    found = outcome(backend, replicas, f"recipe_{number}_on_{backend}")
    assert set(found) == set(expected), exact_recipe(number)


def test_nadam_under_a_loss_scale_has_all_its_state_on_every_replica():
    """Keras doesn't list some of it: see `optimizer_state`."""
    recipe = Recipe(optimizer="nadam", loss_scale="dynamic")
    assert_same_weights(recipe.by_fit(InMemory(2))[0], recipe.by_keras()[0])


def test_a_repeated_ids_gradients_are_added_before_an_optimizer_squares_them():
    assert_fit_matches_keras(Recipe(inputs="large_table", optimizer="nadam"))
