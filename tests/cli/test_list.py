import os
from unittest import mock

import pytest

from support.commands import ROOT


@pytest.fixture(autouse=True)
def _own_environment():
    import keras  # noqa: F401  The tests that follow must not get TensorFlow as `list` sets it up.

    with mock.patch.dict(os.environ):
        yield


def test_every_config_and_the_parameters_of_gins_names_are_shown(cli):
    done = cli("list")
    assert done.status == 0
    lines = done.out.splitlines()
    for config in (ROOT / "configs").glob("*.gin"):
        assert lines[lines.index(f"  configs/{config.name}") + 1].startswith("      ")
    assert "global_batch_size=32" in done.out
    assert "beta_1=0.9" in lines[lines.index("  keras.optimizers.Adam") + 1]


def test_a_word_selects_names(cli):
    assert cli("list", "keepbest").out.splitlines()[:2] == ["Gin's names:", "  KeepBest"]
    done = cli("list", "Trainr")
    assert (done.status, done.out) == (2, "")
    assert "Trainer" in done.err
