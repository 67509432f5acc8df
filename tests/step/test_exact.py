import dataclasses
import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from neurst_like import TrainingError
from neurst_like.step.core.layout import Layout, Segment
from neurst_like.step.core.reducer import Exchange
from neurst_like.step.evaluator import UnroundedSum
from neurst_like.step.reducers.exact import ExactSum
from support import problems
from support.cases import Records
from support.groups import groups_of, outcome
from support.in_memory import InMemory

LAYOUT = Layout((Segment("gradient", "a", (3,), 0), Segment("gradient", "b", (2,), 1)), tf.float32)
MICRO_BATCHES = st.lists(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=5, max_size=5),
    min_size=1,
    max_size=6,
)


@groups_of("exact")
@pytest.mark.parametrize("problem", ["CONV", "TOKENS"])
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


def exact_sum(shares):
    """Sums each replica's micro-batches as the step does, and again if the scales didn't fit."""
    backend = InMemory(len(shares))
    reducer = ExactSum(LAYOUT, backend, 6, use_xla=False)
    for _ in range(2):
        partials = [reducer.zero() for _ in shares]
        for replica, share in enumerate(shares):
            for values in share:
                flat = LAYOUT.join([values[:3], values[3:]])
                partials[replica] = reducer.add(partials[replica], [flat])
        total = reducer.reduce(partials, Exchange(backend))[0]
        if reducer.fits(total):
            return np.concatenate(reducer.values(total))
        reducer.adapt(total, True)
    raise AssertionError("The exponents did not settle.")


@settings(max_examples=25)
@given(MICRO_BATCHES, st.randoms(), st.integers(1, 4))
def test_the_integer_sum_is_right_in_any_order_and_any_split(micro_batches, random, replicas):
    expected = exact_sum([micro_batches])
    shares = [[] for _ in range(replicas)]
    for values in random.sample(micro_batches, len(micro_batches)):
        random.choice(shares).append(values)
    assert exact_sum(shares).tobytes() == expected.tobytes()

    true = np.sum(micro_batches, axis=0, dtype=np.float64)
    peaks = np.repeat(
        [np.abs(micro_batches)[:, :3].max(), np.abs(micro_batches)[:, 3:].max()], [3, 2]
    )
    representable = np.abs(true) < np.finfo(np.float32).max
    allowed = peaks * 2.0**-31 + np.abs(true) * 2.0**-23 + 1e-37
    assert (np.abs(expected - true) <= allowed)[representable].all()


@pytest.mark.parametrize("use_xla", [False, True])
@pytest.mark.parametrize(
    "sizes", [(3, 5), (2048, 1024), (1, 9000, 0, 7, 5000, 30), (1024, 4096, 17)], ids=str
)
def test_each_tensor_gets_its_own_peak_and_count_wherever_it_lies(sizes, use_xla):
    segments = (Segment("gradient", "", (size,), index) for index, size in enumerate(sizes))
    layout, rng = Layout(tuple(segments), tf.float32), np.random.default_rng(0)
    tensors = [rng.choice(np.float32([0, 1e-30, -0.5]), size) for size in sizes]
    for index, tensor in enumerate(tensors):
        tensor[-1:] = -(2.0**index)
    tensors[1][len(tensors[1]) // 2] = np.nan
    _, lost, peaks = ExactSum(layout, InMemory(1), 1, use_xla).add(None, [layout.join(tensors)])
    assert lost.numpy().tolist() == [np.sum(tensor == np.float32(1e-30)) for tensor in tensors]
    expected = [1023 + index if size else 0 for index, size in enumerate(sizes)]
    expected[1] = 2047
    assert peaks.numpy().tolist() == expected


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


def test_values_that_the_grid_cannot_hold_are_counted_and_warned_of():
    x = problems.random(12, 2) * np.array([1, 1e-20], np.float32)
    model = lambda: keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="wide")])  # noqa: E731
    records = Records()
    problem = problems.Problem(model, (x, x[:, :1]), settings={"exact": True, "update_cycle": 2})
    problem.trainer().train(_observer=records)
    assert records.lines[0]["rounded_to_zero"] == 3 * 2
    assert "50% of the values in the gradient of" in records.warnings[0]


def test_exact_mode_needs_a_micro_batch_size():
    with pytest.raises(TrainingError, match="needs micro_batch_size"):
        problems.ADAMW.train(exact=True)
