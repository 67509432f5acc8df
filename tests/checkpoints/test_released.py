"""Runs give the weights that a release gave, and go on from released folders.

Releases wrote released.json, release_0_1/ (format 1) and format_2/. Never write them again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from neurst_like import ConfigError
from support import released
from support.commands import metrics

RECORD = json.loads(Path(__file__).with_name("released.json").read_text())


def assert_near_record(name, model):
    weights = model.get_weights()
    samples = np.concatenate([array.ravel()[:: -(-array.size // 4)] for array in weights])
    np.testing.assert_allclose(samples, RECORD[name], rtol=0, atol=1e-4)


def copy_of(folder, tmp_path):
    return shutil.copytree(Path(__file__).parent / folder, tmp_path / "run")


@pytest.mark.parametrize("name", released.RUNS)
def test_a_run_gives_the_recorded_weights(name):
    with released.without_dropout():
        assert_near_record(name, released.RUNS[name]())


@pytest.mark.parametrize("folder", ["release_0_1", "format_2/run"])
def test_a_released_run_folder_goes_on_as_in_the_release_and_says_what_has_changed(
    folder, tmp_path, capsys
):
    with released.without_dropout():
        assert_near_record(folder, released.resumable(run := copy_of(folder, tmp_path)))
    assert capsys.readouterr().out.count("An earlier release wrote the checkpoint.") == 1
    assert json.loads((run / "starts.jsonl").read_text().splitlines()[-1])["step"] == 5
    lines = metrics(run)
    assert [line["step"] for line in lines] == [2, 4, 5, 6, 8, 10, 12]
    assert lines[-1]["learning_rate"] == pytest.approx(0.01 / 4)
    best = min(lines, key=lambda line: line["val_loss"])
    assert [path.name for path in (run / "best").iterdir()] == [str(best["step"])]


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
