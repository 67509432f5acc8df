"""Scripts on two ranks, against one process that uses neither `hvd` nor a backend."""

import functools
import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from compat.horovod import models

from support.groups import quick_with
from support.shared_job import of_script

pytestmark = quick_with("multi_worker_mirrored")


def job(backend):
    return of_script("tests/compat/horovod/training_cases.py", backend, 2)


def assert_in_step(ranks, reference):
    for first, second, expected in zip(*ranks, reference, strict=True):
        np.testing.assert_array_equal(first, second)
        np.testing.assert_allclose(first, expected, atol=1e-5)


@functools.cache
def fit_reference():
    """Momentum as in "ImageNet in 1 hour", whose velocity holds no learning rate."""
    points = np.random.default_rng(0).normal(size=(768, 2)).astype("float32")
    quadrants = (points > 0) @ [1, 2]
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(16, "tanh"), keras.layers.Dense(4, "softmax")])
    model(points)
    velocities, losses = [0] * 4, []
    for rate in (0.2, 0.16):
        for x, y in zip(np.split(points, 3), np.split(quadrants, 3), strict=True):
            with tf.GradientTape() as tape:
                losses.append(keras.losses.SparseCategoricalCrossentropy()(y, model(x)))
            for index, gradient in enumerate(tape.gradient(losses[-1], model.weights)):
                velocities[index] = 0.9 * velocities[index] + gradient
                model.weights[index].assign_sub(rate * velocities[index])
    return model.get_weights(), np.reshape(losses, [2, 3]).mean(axis=1)


@functools.cache
def tape_reference():
    digits = np.random.default_rng(0).integers(10, size=(768, 2))[:256]
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(10, 8), keras.layers.Flatten(), keras.layers.Dense(16, "tanh")]
    model = keras.Sequential([keras.Input([2], dtype="int64"), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", run_eagerly=True)
    model.fit(digits, digits.prod(axis=1) / 81, batch_size=64, shuffle=False, verbose=0)
    return model.get_weights()


@functools.cache
def normalised_reference():
    model = models.normalised(keras.layers.BatchNormalization, 0)
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", run_eagerly=True)
    model.fit(models.X[:6], models.Y[:6], epochs=2, verbose=0)
    return model.get_weights(), model(models.X)


def test_the_fit_example_matches_one_process(backend):
    weights, histories = zip(*job(backend)["fit_example"], strict=True)
    assert_in_step(weights, fit_reference()[0])
    assert histories[0] == histories[1]
    assert histories[0]["loss"] == pytest.approx(fit_reference()[1], abs=1e-5)
    assert histories[0]["lr"] == pytest.approx([0.2, 0.16])
    assert job(backend).finished.out.count("Accuracy on all points") == 1


def test_the_tape_example_matches_one_process(backend):
    assert_in_step(job(backend)["tape_example"], tape_reference())


def test_an_update_comes_at_every_fourth_pass(backend):
    for found in job(backend)["passes"]:
        assert found[True] == ([(i + 1) // 4 * 0.5 for i in range(9)], 9)
        assert found[False] == ([(i + 1) // 4 * 2.0 for i in range(9)], 9)


def test_a_tape_honours_its_options(backend):
    for table, unused in job(backend)["options"]:
        np.testing.assert_array_equal(table, np.float32(np.float16([4 / 3, 1 / 3, 1 / 3])))
        assert unused is None


def test_all_ranks_skip_an_overflow_whichever_wrapper_is_outside(backend):
    assert job(backend)["overflow"] == [[(3.0, 2.0)] * 2] * 2


def test_synchronised_batch_norm_and_a_resume_on_rank_0_match_one_process(backend):
    weights, predicted, _ = zip(*job(backend)["resumed"], strict=True)
    assert_in_step(weights, normalised_reference()[0])
    np.testing.assert_allclose(predicted[0], normalised_reference()[1], atol=1e-5)


def test_what_rank_0_saves_is_plain_keras(backend, tmp_path):
    path = tmp_path / "best.keras"
    path.write_bytes(job(backend)["resumed"][0][2])
    assert "neurst" not in json.dumps(zipfile.Path(path, "config.json").read_text())
    optimizer = keras.saving.load_model(path).optimizer
    assert type(optimizer) is keras.optimizers.SGD
    assert int(optimizer.iterations) == 1


def test_a_log_that_one_rank_has_is_given_to_all(backend):
    assert job(backend)["logs"] == [{"loss": 1.5, "name": "text", "val_loss": 5.0}] * 2


def test_warm_up_climbs_to_the_full_rate(backend):
    for rates in job(backend)["warm_up"]:
        assert rates == pytest.approx([0.005, 0.006, 0.007, 0.008, 0.008, 0.008])


def test_state_is_synchronised_committed_and_restored(backend):
    assert job(backend)["state"] == [(5, [0], 6.0, 1.0)] * 2


def test_a_rank_that_runs_out_of_data_ends_the_job_with_the_reason(backend):
    status, _, err = job(backend).finished
    assert status == 1
    assert "rank 0 is in an all-reduce, while rank 1 is averaging an epoch's metrics" in err
    assert "ran out of data" in err
    assert "Traceback" not in err
