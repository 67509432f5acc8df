"""Buckets, rows and the lossy ways of sending less."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, TrainingError
from neurst_like.api.backend import Alone
from neurst_like.data.order import stream_indices
from neurst_like.step.core.layout import Layout, Segment
from neurst_like.step.core.reducer import Exchange
from neurst_like.step.reducers.compression import PowerSGD, SixteenBits
from neurst_like.step.reducers.local_steps import LocalSteps
from support import problems
from support.groups import groups_of, outcome
from support.problems import assert_close

WIDE_BYTES = 4 * (30 * 40 + 40 + 40 * 20 + 20 + 20 + 1)
MATRIX = Layout((Segment("gradient", "matrix", (30, 20), 0),), tf.float32)


@functools.cache
def reference(name):
    return getattr(problems, name).reference()[0].get_weights()


@functools.cache
def lookup_alone():
    return problems.LOOKUP.train().weights_sha256


def through(reducer, gradient):
    """What one replica's step makes of a gradient."""
    flat = MATRIX.join([gradient])
    (total,) = reducer.reduce([(flat,)], Exchange(Alone()))
    reducer.commit(0, total)
    return reducer.values(total)[0].numpy()


@groups_of("many_buckets")
def test_buckets_change_nothing(backend, replicas):
    for found in outcome(backend, replicas, "many_buckets"):
        assert_close(found["weights"], reference("WIDE"))
        assert {4 * 30 * 40, 4 * 40 * 20} < set(found["sizes"])


@groups_of("rows")
def test_a_large_table_travels_as_rows_and_stays_exact(backend, replicas):
    table, *others = reference("LOOKUP")
    for found in outcome(backend, replicas, "rows"):
        assert_close(found["weights"], [table[::2000], *others])
        assert found["hash"] == lookup_alone()
        assert sum(found["sizes"]) < table.nbytes / 2


@groups_of("sixteen_bits")
def test_sixteen_bits_halve_the_bytes_and_stay_close(backend, replicas):
    for found in outcome(backend, replicas, "sixteen_bits"):
        assert_close(found["weights"], reference("WIDE"), within=1e-3)
        assert sum(found["sizes"]) < 0.6 * WIDE_BYTES


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_sixteen_bits_hold_what_float16_cannot(scale):
    gradient = problems.random(30, 20) * np.float32(scale)
    found = through(SixteenBits().reducer(MATRIX, Alone()), gradient)
    assert 0 < np.abs(found - gradient).max() < np.abs(gradient).max() * 2.0**-15


@groups_of("power_sgd")
def test_power_sgd_across_a_resume_is_the_unbroken_run_on_one_replica(backend, replicas):
    for found in outcome(backend, replicas, "power_sgd"):
        assert_close(found["weights"], unbroken_power_sgd())
        assert found["sizes"][:2] == [4 * (32 + 48), 4 * (48 + 32)]  # Two factors of each matrix.


@functools.cache
def unbroken_power_sgd():
    return problems.WIDE.train(compression=PowerSGD(1)).model.get_weights()


def test_power_sgd_sends_later_what_its_rank_leaves_out():
    gradient = problems.random(30, 3) @ problems.random(3, 20, seed=1)
    reducer = PowerSGD(1).reducer(MATRIX, Alone())
    sent = [through(reducer, gradient * (step == 0)) for step in range(8)]
    assert np.linalg.matrix_rank(sent[0], tol=1e-4) == 1
    np.testing.assert_allclose(sum(sent), gradient, atol=1e-2)


def gradients_of_half(worker, step, half):
    rows = stream_indices(12 * step + half, 12 * step + half + 6, 29, 1)
    x, y = (array[rows] for array in problems.WIDE.data)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((worker(x) - y) ** 2)
    return tape.gradient(loss, worker.weights)


@functools.cache
def diloco():
    """Two workers take rounds of 2, 2 and 1 steps, each on its half of every batch."""
    keras.utils.set_random_seed(1)
    agreed, worker = problems.wide(), problems.wide()
    outer = keras.optimizers.SGD(0.7, momentum=0.9, nesterov=True)
    for steps in ([0, 1], [2, 3], [4]):
        ends = []
        for half in (0, 6):
            worker.set_weights(agreed.get_weights())
            for step in steps:
                gradients = gradients_of_half(worker, step, half)
                for weight, g in zip(worker.weights, gradients, strict=True):
                    weight.assign_sub(0.1 * g)
            ends.append(worker.get_weights())
        changes = [w - (a + b) / 2 for w, a, b in zip(agreed.get_weights(), *ends, strict=True)]
        outer.apply([tf.constant(change) for change in changes], agreed.weights)
    return agreed.get_weights()


@groups_of("local_steps")
def test_local_steps_across_a_resume_match_a_plain_diloco(backend, replicas):
    for found in outcome(backend, replicas, "local_steps"):
        assert_close(found, diloco())


@functools.cache
def streaming_diloco():
    """In NumPy: of each 3 steps, the first carries one half and the second the other.

    The workers also meet for the saves after 2 and 7 steps.
    """
    keras.utils.set_random_seed(1)
    worker = problems.wide()
    ends = np.cumsum([weight.size for weight in worker.get_weights()])
    agreed = np.concatenate([weight.ravel() for weight in worker.get_weights()])
    own, velocity = np.stack([agreed, agreed]), np.zeros_like(agreed)
    halves = [slice(0, (ends[-1] + 1) // 2), slice((ends[-1] + 1) // 2, None)]

    def agree(part, sent):
        move = 0.7 * (sent[:, part].mean(0) - agreed[part])
        velocity[part] = 0.5 * velocity[part] + move
        agreed[part] += 0.5 * velocity[part] + move
        own[:, part] += agreed[part] - sent[:, part]

    for step in range(7):
        sent = own.copy()
        for flat, half in zip(own, (0, 6), strict=True):
            for weight, values in zip(worker.weights, np.split(flat, ends[:-1]), strict=True):
                weight.assign(values.reshape(weight.shape))
            flat -= 0.1 * np.concatenate(
                [np.ravel(g) for g in gradients_of_half(worker, step, half)]
            )
        if step % 3 < 2:
            agree(halves[step % 3], sent)
        if step + 1 in (2, 7):
            agree(slice(None), own.copy())
    pieces = np.split(agreed, ends[:-1])
    return [piece.reshape(w.shape) for piece, w in zip(pieces, worker.weights, strict=True)]


@groups_of("streamed_local_steps")
def test_local_steps_in_parts_across_a_resume_match_a_plain_streaming_diloco(backend, replicas):
    for found in outcome(backend, replicas, "streamed_local_steps"):
        assert_close(found["weights"], streaming_diloco())
        assert max(found["sizes"]) == WIDE_BYTES // 2 + 2


@pytest.mark.parametrize(("parts", "cause"), [(0, "parts"), (5, "more than LocalSteps.steps")])
def test_a_number_of_parts_that_the_steps_cannot_carry_is_refused(parts, cause):
    with pytest.raises(ConfigError, match=cause):
        LocalSteps(4, parts=parts)


def test_a_resume_knows_local_steps_by_the_words_in_released_checkpoints():
    assert repr(LocalSteps(4, keras.optimizers.SGD())) == "LocalSteps(steps=4)"
    assert repr(LocalSteps(4, parts=2)) == "LocalSteps(steps=4, parts=2)"


@pytest.mark.parametrize("compression", [SixteenBits(), PowerSGD(1), LocalSteps()], ids=repr)
def test_a_lossy_method_is_refused_in_exact_mode_and_hides_no_nan(compression):
    with pytest.raises(ConfigError, match="is lossy"):
        problems.WIDE.train(compression=compression, exact=True)

    def model():
        """The root of zero is finite, and its gradient is not."""
        root = keras.layers.Dense(
            20, keras.ops.sqrt, False, kernel_initializer="zeros", name="root"
        )
        return keras.Sequential([keras.Input((30,)), root, keras.layers.Dense(1)])

    with pytest.raises(TrainingError, match=r"At step 1, the gradient of .*root/kernel is not"):
        problems.Problem(model, problems.WIDE.data).train(compression=compression)
