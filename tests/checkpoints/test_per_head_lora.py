"""LoRA's factors as commit 26c26df stored them, with a first factor for each head.

That commit wrote per_head_lora/, and the `outputs.json` of its models. Never write them again.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import neurst_like
from neurst_like import LoRA, WarmStart
from support import released

STORED = Path(__file__).with_name("per_head_lora")
ADAPTER = STORED / "run" / "adapter.safetensors"
PER_HEAD, MATRICES = [(4, 2, 1), (1, 3)] * 2, [(4, 1), (1, 6)] * 2


def assert_gives(model, name):
    expected = json.loads((STORED / "outputs.json").read_text())[name]
    np.testing.assert_allclose(np.ravel(model(released.SEQUENCES[:1])), expected, atol=1e-5)


def shapes(model):
    return [tuple(weight.shape) for weight in model.trainable_weights]


@pytest.mark.parametrize("has_lora", [False, True])
def test_an_adapter_opens_whole_and_can_be_saved_again(has_lora, tmp_path):
    model = released.attending()
    if has_lora:
        LoRA(1).apply(model)
    neurst_like.load_adapter(model, ADAPTER)
    assert_gives(model, "run after 2")
    if has_lora:
        neurst_like.save_adapter(model, tmp_path / "again.safetensors")
        neurst_like.load_adapter(fresh := released.attending(), tmp_path / "again.safetensors")
        assert_gives(fresh, "run after 2")


def test_a_merged_model_loads_into_todays_factors():
    assert_gives(keras.saving.load_model(STORED / "run" / "model.keras"), "run after 2")
    LoRA(1).apply(model := released.attending())
    model.load_weights(STORED / "run" / "model.keras")
    assert_gives(model, "run after 2")


def test_a_run_goes_on_as_in_the_release_also_from_the_checkpoints_that_follow(tmp_path, capsys):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    released.adapted(run, 3)
    assert "for each head of attention" in capsys.readouterr().out
    assert_gives(released.adapted(run, 5), "run after 5")


def test_a_backup_of_fit_goes_on_as_in_the_release(tmp_path):
    backup = shutil.copytree(STORED / "backup", tmp_path / "backup")
    assert_gives(released.adapted_by_fit(backup, 5), "fit after 5")


def test_a_warm_start_takes_the_factors_whole():
    still = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0)
    model = released.adapted(None, 1, warm_start=WarmStart(str(ADAPTER)), callbacks=[still])
    assert shapes(model) == PER_HEAD
    assert_gives(model, "run after 2")


def test_a_warm_start_from_the_merged_model_trains_todays_factors():
    assert shapes(released.adapted(None, 1, warm_start=WarmStart(str(STORED / "run")))) == MATRICES
