"""`GradAccumModel` with `update_cycle=4` on every backend, against stock Keras on whole batches."""

import functools

import keras
import numpy as np
import pytest
from compat.keras_fit import problems
from compat.keras_fit.problems import assert_close, stock_classifier, stock_tagger

from neurst_like.data.order import scramble
from support.groups import ENGINES, MULTI_PROCESS, quick_with
from support.shared_job import of_script

pytestmark = quick_with("byteps", "mirrored", among=["single", *ENGINES])


def job(backend):
    return of_script("tests/compat/keras_fit/cases.py", backend, 1 if backend == "single" else 2)


def assert_all_match(processes, expected):
    for found in processes:
        assert_close(found, expected)
        np.testing.assert_equal(found, processes[0])


@functools.cache
def example_reference():
    points = np.random.default_rng(0).normal(size=(500, 2)).astype("float32")[:400]
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(16, "tanh"), keras.layers.Dense(4, "softmax")]
    model = keras.Sequential([keras.Input([2]), *layers])
    model.compile(keras.optimizers.SGD(0.2, momentum=0.9), "crossentropy")
    for first_step in (0, 7):
        x = points[np.random.default_rng(int(scramble(0, first_step)[0])).permutation(400)]
        model.fit(x, (x > 0) @ [1, 2], 64, shuffle=False, verbose=0)
    return model.get_weights()


def test_the_library_example_matches_stock_keras(backend):
    assert_all_match(job(backend)["library_example"], example_reference())
    assert job(backend).finished.status == 0


@pytest.mark.parametrize("kind", ["arrays", "dataset", "py_dataset", "compiled_already"])
def test_weights_and_history_match_with_class_weights_and_a_short_last_batch(backend, kind):
    assert_all_match(job(backend)[kind], stock_classifier())


def test_dict_inputs_masks_and_weighted_outputs_match(backend):
    assert_all_match(job(backend)["tagger"], stock_tagger())


def test_uneven_shards_count_every_example(backend):
    assert_all_match(job(backend)["shards"], stock_classifier(batch_size=2, rows=9))


@pytest.mark.parametrize("case", ["unseeded", "other_arrays"])
def test_ranks_whose_pipelines_differ_take_rank_0s_batches_and_say_so(backend, case):
    found, warnings = zip(*job(backend)[case], strict=True)
    assert_all_match(found, stock_classifier())
    assert set(warnings) == {int(backend in MULTI_PROCESS)}


def test_lone_batches_are_trained_on_and_scored_from_rank_0s_weights(backend):
    expected = problems.on_batches(problems.compile_classifier(problems.classifier()))
    assert_all_match(job(backend)["on_batches"], (expected, expected[-1][-1]))


def test_arrays_that_differ_by_rank_are_refused(backend):
    assert set(job(backend)["split_by_hand"]) == {None if backend in MULTI_PROCESS else "trained"}


def test_one_ranks_callback_stops_all_at_the_same_step(backend):
    assert_all_match(job(backend)["stopped"], stock_classifier(epochs=1, rows=8))


def test_a_failed_fit_goes_on_from_the_middle_of_an_epoch(backend):
    weights, history = stock_classifier().values()
    last_epoch = {name: values[1:] for name, values in history.items()}
    assert_all_match(job(backend)["resumed"], {"weights": weights, "history": last_epoch})


def test_stock_fit_with_a_wrapped_optimizer_stays_in_step(backend):
    assert_all_match(job(backend)["stock_fit"], stock_classifier(rows=16)["weights"])
