"""A run folder of format 1, which every later version must open. Never write it again."""

import shutil
from pathlib import Path

import keras
import numpy as np

from neurst_like.checkpoints import format
from support.commands import metrics, result, train

RUN = Path(__file__).with_name("version_1")


def test_its_checkpoint_holds_its_model():
    arrays = format.read(RUN / "checkpoints/4").arrays
    for index, weight in enumerate(keras.saving.load_model(RUN / "model.keras").get_weights()):
        np.testing.assert_array_equal(arrays[f"model/{index}"], weight)


def test_it_goes_on_with_its_own_config(cli, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    done = cli(*train(run, "Trainer.train_steps = 8", gin_file=run / "config.gin"))
    assert "Resuming from step 4." in done.out, done.err
    assert [line["step"] for line in metrics(run)] == list(range(1, 9))
    # Its dropout now has other masks. test_released.py holds a run without any to its weights.
    assert done.out.count("An earlier release wrote the checkpoint.") == 1
    assert result(run)["metrics"]["loss"] < result(RUN)["metrics"]["loss"]
