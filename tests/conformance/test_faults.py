"""The suite can fail: each of these faults was in a release, and a case finds it again."""

from unittest import mock

import pytest
import tensorflow as tf
from conformance.checks import check
from conformance.settings import Setting

from neurst_like.step.front_ends import base
from neurst_like.step.graphs.partition import markers
from neurst_like.step.graphs.partition.micro_batch import MicroBatch
from neurst_like.step.tracing import row_hints
from neurst_like.step.tracing.batch_norm import Groups
from neurst_like.training.scoring.evaluation import Evaluation


def draws_follow_the_micro_batch():
    indices = MicroBatch.indices

    def from_zero(*arguments):
        found = indices(*arguments)
        return found - tf.reduce_min(found)

    return mock.patch.object(MicroBatch, "indices", from_zero)


def batch_norm_sees_only_the_micro_batch():
    return mock.patch.object(base, "_batch_norm_groups", lambda *_: Groups(None, True))


def texts_are_padded_to_the_longest_in_the_micro_batch():
    def vectorise(stock, layer, texts):
        return markers.leave_rows(stock(layer, markers.enter_rows(texts, texts)), texts)

    return mock.patch.object(row_hints, "vectorise_text", vectorise)


def a_gather_scrambles_the_examples():
    gathered = MicroBatch._gathered

    def scrambled(batch, value, rows):
        return tf.roll(gathered(batch, value, rows), 1, rows.axis)

    return mock.patch.object(MicroBatch, "_gathered", scrambled)


def trainer_skips_the_test_hooks():
    scored = Evaluation.scored
    return mock.patch.object(Evaluation, "scored", lambda self, callbacks: scored(self, None))


FAULTS = {
    draws_follow_the_micro_batch: "layers/SpatialDropout3D and 1 more, plain",
    batch_norm_sees_only_the_micro_batch: "layers/BatchNormalization, with options",
    texts_are_padded_to_the_longest_in_the_micro_batch: "preprocessing/TextVectorization unmasked",
    a_gather_scrambles_the_examples: "layers/Flatten and 6 more, plain",
    trainer_skips_the_test_hooks: "callbacks/SwapEMAWeights",
}


@pytest.mark.cluster
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_case_passes_and_then_fails_with_a_fault(fault, tmp_path):
    name, setting = FAULTS[fault], Setting("trainer", 3)
    check(name, setting, tmp_path / "without")
    with fault(), pytest.raises(AssertionError, match="the outcome"):
        check(name, setting, tmp_path / "with")
