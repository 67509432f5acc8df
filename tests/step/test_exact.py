import dataclasses
import functools
import math
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from neurst_like import TrainingError
from neurst_like.api.observer import Observer
from neurst_like.data.cut import share
from neurst_like.step.core.layout import Layout, Segment
from neurst_like.step.core.order import SumOrder, schedule
from neurst_like.step.core.reducer import Exchange
from neurst_like.step.evaluator import UnroundedSum
from neurst_like.step.reducers.exact import exact_sum
from neurst_like.step.sharding.scatter import ExactScatteredSum
from support import problems
from support.groups import groups_of, outcome
from support.in_memory import InMemory

LAYOUT = Layout((Segment("gradient", "a", (70,), 0), Segment("gradient", "b", (2,), 1)), tf.float32)


@groups_of("exact")
@pytest.mark.parametrize("problem", ["CONV", "TOKENS", "sharded", "fit"])
def test_weights_and_optimizer_state_are_equal_bit_for_bit(backend, replicas, problem):
    expected = outcome("single", 1, "exact")[0][problem]
    for hashes in outcome(backend, replicas, "exact"):
        assert hashes[problem] == expected


def test_another_seed_gives_another_hash_even_from_the_same_start():
    def fixed_start():
        keras.utils.set_random_seed(0)
        return problems.TOKENS.model_fn()

    problem = dataclasses.replace(problems.TOKENS, model_fn=fixed_start)
    assert problem.train(seed=1).weights_sha256 != problem.train(seed=2).weights_sha256


def by_halves(terms):
    middle = (len(terms) + 1) // 2
    return terms[0] if len(terms) == 1 else by_halves(terms[:middle]) + by_halves(terms[middle:])


def summed(terms, counts, known_in_advance):
    """Each replica's total and flags, if replica `r` has the next `counts[r]` of `terms`."""
    backend = InMemory(len(counts))
    order = SumOrder(backend, tuple(counts) if known_in_advance else None)
    reducer, plan, partials = exact_sum(LAYOUT, order), schedule(tf.constant(counts)), []
    for replica, own in enumerate(np.split(terms, np.cumsum(counts)[:-1])):
        partial = reducer.begin(replica, plan) or reducer.zero()
        for values in own:
            partial = reducer.add(partial, [LAYOUT.join([values[:70], values[70:]])])
        partials.append(partial)
    totals = reducer.reduce(partials, Exchange(backend), tf.constant([0, 1]))
    return [(np.concatenate(reducer.values(t)), reducer.flags(t).numpy().tolist()) for t in totals]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 7), min_size=1, max_size=5).filter(any), st.booleans())
def test_the_sum_follows_one_tree_whoever_holds_the_micro_batches(counts, known_in_advance):
    rng = np.random.default_rng(sum(counts))
    terms = np.float32(rng.normal(size=(sum(counts), 72)) * 10 ** rng.uniform(-3, 3, 72))
    for total, flags in summed(terms, counts, known_in_advance):
        assert total.tobytes() == by_halves(terms).tobytes()
        assert flags == [0, len(counts)]


@pytest.mark.parametrize("counts", [[2], [1, 1], [0, 2, 0]], ids=str)
def test_zeros_lose_their_sign_and_subnormal_numbers_are_flushed(counts):
    terms = np.float32([[-0.0] * 70 + [1.5e-38, -1.5e-38], [-0.0] * 70 + [-1.4e-38, 1.4e-38]])
    assert summed(terms, counts, True)[0][0].tobytes() == bytes(72 * 4)


@pytest.mark.parametrize("count", [1, 2, 5, 8, 33])
def test_two_replicas_need_only_the_engines_sum(count):
    counts = [len(share(count, 2, replica)) for replica in range(2)]
    assert schedule(tf.constant(counts)).subtrees.numpy().tolist() == [1, int(count > 1)]


def test_a_step_with_no_micro_batch_sums_to_zero():
    for total, _ in summed(np.zeros((0, 72), np.float32), [0, 0, 0], False):
        assert not total.any()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_sharding_scatters_large_gradients_and_changes_no_bit(jit_compile):
    def train(replicas, **settings):
        trainer = problems.BUCKETS.trainer(jit_compile=jit_compile, **settings)
        return trainer.train(None, InMemory(replicas), _observer=Observer()).weights_sha256

    expected, scatter = train(1), ExactScatteredSum.reduce
    for replicas in (2, 3):
        with mock.patch.object(ExactScatteredSum, "reduce", autospec=True) as spy:
            spy.side_effect = scatter
            assert train(replicas, shard_optimizer=True) == expected
        assert spy.call_count == 2


@given(st.lists(st.floats(-1e300, 1e300), min_size=1, max_size=8), st.randoms())
def test_validation_sums_are_never_rounded(values, random):
    parts, whole = [UnroundedSum(1), UnroundedSum(1)], UnroundedSum(1)
    for value in values:
        random.choice(parts).add(np.array([value]))
    for part in parts:
        whole.merge(part.dump())
    assert whole.value()[0] == math.fsum(values)


class TwoScales(keras.Model):
    """The gradients of its two weights lie near 1e-12 and 1e12."""

    def __init__(self):
        super().__init__()
        self.tiny = self.add_weight(shape=(3, 1), initializer="zeros", name="tiny")
        self.huge = self.add_weight(shape=(3, 1), initializer="zeros", name="huge")

    def call(self, x):
        return (x * 1e-12) @ self.tiny + (x * 1e12) @ self.huge


@pytest.mark.parametrize("jit_compile", [False, True])
def test_tiny_and_huge_gradients_train_as_in_float_mode(jit_compile):
    class Scaled(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            scale = 1e24 if "tiny" in variable.name else 1e-24
            super().update_step(gradient * scale, variable, learning_rate)

    problem = problems.Problem(TwoScales, problems.ADAMW.data, lambda: Scaled(0.05), steps=5)
    exact = problem.train(micro_batch_size=4, exact=True, jit_compile=jit_compile).model
    for ours, theirs in zip(exact.get_weights(), problem.reference()[0].get_weights(), strict=True):
        assert theirs.all()
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_a_gradient_far_below_its_tensors_largest_is_kept():
    x = problems.random(12, 2) * np.array([1, 1e-20], np.float32)
    dense = functools.partial(keras.layers.Dense, 1, kernel_initializer="zeros")
    problem = problems.Problem(lambda: keras.Sequential([dense()]), (x, x[:, :1]))
    kernel = problem.train(exact=True, update_cycle=2).model.get_weights()[0]
    assert kernel.all()
    np.testing.assert_allclose(kernel, problem.reference()[0].get_weights()[0], rtol=1e-4)


def test_exact_mode_needs_a_micro_batch_size():
    with pytest.raises(TrainingError, match="needs micro_batch_size"):
        problems.ADAMW.train(exact=True)
