"""A step is plain Keras's on the whole batch, on any replicas and micro-batches."""

import functools

import pytest

from support.batch_models import APART, BATCH, CASES, Notices
from support.in_memory import InMemory
from support.problems import assert_close

CUTS = {
    "replicas": lambda: {"backend": InMemory(3)},
    "accumulated": lambda: {"micro_batch_size": 3, "batch_norm_size": BATCH},
}


@functools.cache
def by_keras(name):
    return CASES[name].by_keras()


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), (ours, theirs)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", CASES)
def test_a_step_is_that_of_keras_and_only_what_must_is_gathered(name, cut):
    notices = Notices()
    assert_same(CASES[name].by_us(observer=notices, **CUTS[cut]()), by_keras(name))
    assert any("is gathered" in each for each in notices.said) == CASES[name].gathers, notices.said
    assert not (name in APART and notices.said), notices.said
