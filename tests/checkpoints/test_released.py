"""Exact mode gives the weights that release 0.1.0 gave, and goes on from released folders.

Releases wrote released.json, release_0_1/ (format 1) and format_2/. Never write them again. Bits
depend on the conditions, such as the CPU, so the test of a hash is skipped under other conditions
than it was recorded under. A sample of each weight is compared everywhere.
"""

import functools
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from neurst_like import ConfigError
from neurst_like.checkpoints import identity
from support import released
from support.commands import metrics

RECORD = json.loads(Path(__file__).with_name("released.json").read_text())


@functools.cache
def trained(name):
    return released.RUNS[name]()


def assert_near_record(name, model):
    weights = model.get_weights()
    samples = np.concatenate([array.ravel()[:: -(-array.size // 4)] for array in weights])
    np.testing.assert_allclose(samples, RECORD[name]["samples"], rtol=0, atol=1e-4)


def assert_recorded_bits(name, model, conditions):
    conditions = conditions or identity.conditions(uses_xla=False)
    if other := [k for k, value in RECORD[name]["conditions"].items() if conditions[k] != value]:
        pytest.skip(f"The hash was recorded with another {' and '.join(other)}.")
    raw = b"".join(array.tobytes() for array in model.get_weights())
    assert hashlib.sha256(raw).hexdigest() == RECORD[name]["sha256"]


def copy_of(folder, tmp_path):
    return shutil.copytree(Path(__file__).parent / folder, tmp_path / "run")


@pytest.mark.parametrize("name", RECORD)
def test_exact_mode_gives_the_recorded_weights(name):
    assert_near_record(name, trained(name)[0])


@pytest.mark.parametrize("name", RECORD)
def test_exact_mode_gives_the_recorded_bits(name):
    assert_recorded_bits(name, *trained(name))


@pytest.fixture(scope="module", params=["release_0_1", "format_2/run"])
def resumed(request, tmp_path_factory):
    run = copy_of(request.param, tmp_path_factory.mktemp("resumed"))
    return run, *released.resumable(run)


def test_a_released_run_folder_goes_on_as_an_unbroken_run_does(resumed):
    run, model, _ = resumed
    assert_near_record("resumable", model)
    assert json.loads((run / "starts.jsonl").read_text().splitlines()[-1])["step"] == 5
    lines = metrics(run)
    assert [line["step"] for line in lines] == [2, 4, 5, 6, 8, 10, 12]
    assert lines[-1]["learning_rate"] == pytest.approx(0.01 / 4)
    best = min(lines, key=lambda line: line["val_loss"])
    assert [path.name for path in (run / "best").iterdir()] == [str(best["step"])]


@pytest.mark.parametrize("resumed", ["release_0_1"], indirect=True)
def test_the_first_releases_folder_goes_on_to_the_recorded_bits(resumed):
    assert_recorded_bits("resumable", *resumed[1:])


def test_a_released_backup_of_fit_goes_on_as_an_unbroken_fit_does(tmp_path):
    model, history = released.backed_up(copy_of("format_2/backup", tmp_path), epochs=3)
    assert history.epoch == [2]
    unbroken, _ = released.backed_up(tmp_path / "unbroken", epochs=3)
    for found, expected in zip(model.get_weights(), unbroken.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("folder", ["release_0_1", "format_2/run"])
def test_a_released_checkpoints_facts_are_still_compared(folder, tmp_path, monkeypatch):
    run, points, classifier = copy_of(folder, tmp_path), released.points, released.classifier

    def with_less_dropout():
        (model := classifier()).layers[3].rate = 0.125
        return model

    monkeypatch.setattr(released, "classifier", with_less_dropout)
    monkeypatch.setattr(released, "points", lambda count=40: points(count))
    with pytest.raises(
        ConfigError, match=r"number of examples is 44 .* rate of the model's layer 3"
    ):
        released.resumable(run)
