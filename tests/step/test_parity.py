"""Every backend against a plain reference, and the faults that this field keeps reporting."""

import dataclasses
import functools

import keras
import numpy as np
import pytest

from support import cases, problems
from support.groups import groups_of, outcome
from support.problems import assert_close


@functools.cache
def reference(name):
    return getattr(problems, name).reference()


def assert_all_match(found_by_process, name):
    for found in found_by_process:
        assert_close(found, reference(name)[0].get_weights())


@groups_of("accumulated")
@pytest.mark.parametrize("case", ["whole_batch", "accumulated"])
def test_weights_match_the_reference(backend, replicas, case):
    assert_all_match(outcome(backend, replicas, case), "WEIGHTED")


@groups_of("different_starts")
def test_ranks_that_start_apart_match_the_reference_only_with_the_all_reduce(backend, replicas):
    expected = problems.Problem(problems.mlp, problems.ADAMW.data).reference()[0].get_weights()
    for found in outcome(backend, replicas, "different_starts"):
        assert_close(found["with"], expected)
        with pytest.raises(AssertionError):
            assert_close(found["without"], expected)
        assert "drifted apart" in found["error"]


@groups_of("calls_of_unequal_length")
def test_ranks_may_leave_the_compiled_loop_at_different_steps(backend, replicas):
    expected = dataclasses.replace(problems.WEIGHTED, steps=9).reference()[0].get_weights()
    for found in outcome(backend, replicas, "calls_of_unequal_length"):
        assert_close(found, expected)


@groups_of("tokens_1_and_9")
def test_the_mean_is_over_tokens_with_sparse_and_missing_gradients(backend, replicas):
    assert_all_match(outcome(backend, replicas, "tokens_1_and_9"), "TOKENS_1_AND_9")


def test_the_mean_is_over_tokens_on_one_rank_too():
    model = problems.TOKENS_1_AND_9.train().model
    assert_all_match([model.get_weights()], "TOKENS_1_AND_9")
    assert model.unused.numpy().tolist() == [1, 1]


@groups_of("clipping")
def test_clipping_comes_after_the_sum_even_when_set_on_the_optimizer(backend, replicas):
    for runs in outcome(backend, replicas, "clipping"):
        assert np.ravel(runs) == pytest.approx([-1, -1])


@groups_of("adamw_3_by_4")
def test_three_micro_batches_of_four_are_one_adamw_step_of_twelve(backend, replicas):
    model, optimizer = reference("ADAMW")
    for weights, state, rate in outcome(backend, replicas, "adamw_3_by_4"):
        assert_close(weights, model.get_weights())
        assert_close(state, [variable.numpy() for variable in optimizer.variables])
        assert state[0] == 3
        assert rate == pytest.approx(0.05 * 0.8**3)


@groups_of("weightless")
def test_batches_without_weight_leave_everything_finite(backend, replicas):
    for weights, losses in outcome(backend, replicas, "weightless"):
        assert_all_match([weights], "WEIGHTLESS")
        assert np.isfinite(losses).all()
        assert losses.count(0) == 2


@groups_of("validation_of_110")
def test_validation_sees_every_example_once(backend, replicas):
    scores, labels = cases.scored_110()
    for metrics in outcome(backend, replicas, "validation_of_110"):
        assert metrics["accuracy"] == pytest.approx(100 / 110)
        assert metrics["auc"] == pytest.approx(float(keras.metrics.AUC()(labels, scores)))
        assert metrics["hits"] == 55
        assert metrics == outcome("single", 1, "validation_of_110")[0]


@groups_of("ids_in_files")
@pytest.mark.parametrize("files", ["4", "1"])
def test_each_id_comes_once_an_epoch_in_a_new_order(backend, replicas, files):
    for found in outcome(backend, replicas, "ids_in_files"):
        first, second = found[files][:4], found[files][4:]
        assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == list(range(20))
        assert first != second


@groups_of("nine_batches")
def test_a_pipeline_of_nine_batches_is_shared_without_a_hang_or_a_loss(backend, replicas):
    for steps in outcome(backend, replicas, "nine_batches"):
        assert np.bincount(np.ravel(steps)).tolist() == [2] * 18


@groups_of("dropout_masks")
def test_replicas_draw_different_masks_and_the_same_again_after_a_resume(backend, replicas):
    for found in outcome(backend, replicas, "dropout_masks"):
        assert set(found["first"][0]) == {0, 2, 4}  # 2: kept by one replica and not the other.
        assert found["first"] + found["resumed"] == found["unbroken"]
        assert found["unbroken"][0] != found["unbroken"][1]


@groups_of("chief_alone_sees_checkpoints")
def test_three_and_three_adam_steps_are_six_when_only_the_chief_has_the_folder(backend, replicas):
    six = problems.Problem(problems.mlp, problems.ADAMW.data, lambda: keras.optimizers.Adam(0.05))
    six.steps = 6
    expected = six.reference()[0].get_weights()
    for rank, found in enumerate(outcome(backend, replicas, "chief_alone_sees_checkpoints")):
        assert_close(found["weights"], expected)
        assert found["has_folder"] == (rank == 0)


@groups_of("split_validation")
def test_plateau_decay_and_early_stopping_act_at_one_step_everywhere(backend, replicas):
    for step, rates in outcome(backend, replicas, "split_validation"):
        assert step == 4
        assert rates == pytest.approx([0.1, 0.1, 0.1, 0.05])


@groups_of("overflow_on_rank_1")
def test_all_ranks_skip_a_step_that_overflows_on_one_and_keep_one_loss_scale(backend, replicas):
    for dtype, weight, lines in outcome(backend, replicas, "overflow_on_rank_1"):
        assert dtype == "float16"
        assert lines == [[64, 0], [32, 1], [32, 0]]
        assert weight == 0.75  # Two steps, each of which goes half of the way to 1.
