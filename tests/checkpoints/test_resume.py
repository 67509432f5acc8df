"""Checkpoints, on one replica. Resuming on other backends is in tests/launch."""

import dataclasses
import errno
import json
import resource
import shutil
import threading
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, KeepBest, TrainingError
from neurst_like.checkpoints import format, manager
from neurst_like.checkpoints.lock import locked
from support import problems
from support.cases import Records
from support.commands import metrics

PROBLEM = dataclasses.replace(
    problems.ADAMW, settings={"checkpoint_steps": 2, "summary_steps": 1, "update_cycle": 2}
)
EXACT = {"exact": True}


@pytest.fixture(scope="module")
def six_steps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, PROBLEM.train(folder, train_steps=6, **EXACT)


@pytest.fixture
def run(six_steps, tmp_path):
    return Path(shutil.copytree(six_steps[0], tmp_path / "run"))


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_the_saved_model_is_the_users_own(six_steps):
    folder, result = six_steps
    loaded = keras.saving.load_model(folder / "model.keras")
    assert type(loaded) is keras.Sequential
    np.testing.assert_equal(loaded.get_weights(), result.model.get_weights())


def test_a_cut_checkpoint_and_an_unfinished_save_are_passed_over(six_steps, run):
    arrays = run / "checkpoints/6/arrays-0.safetensors"
    arrays.write_bytes(arrays.read_bytes()[:-4])
    shutil.copytree(run / "checkpoints/4", run / "checkpoints/.partial-6")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    records = Records()
    result = PROBLEM.trainer(train_steps=6, **EXACT).train(run, _observer=records)
    assert "checkpoint 6 is damaged" in records.warnings[0]
    assert [line["step"] for line in records.lines] == [5, 6]
    assert result.weights_sha256 == six_steps[1].weights_sha256
    assert [line["step"] for line in metrics(run)] == [1, 2, 3, 4, 5, 6]


def test_a_write_that_a_kill_cut_short_is_cleared_though_no_step_is_left(run):
    (run / ".partial-config.gin").write_text("Trainer.tra")
    PROBLEM.trainer(train_steps=6, **EXACT).train(run)
    assert not list(run.glob(".partial-*"))


def test_a_finished_run_takes_no_step_and_keeps_its_result(six_steps, run):
    records = Records()
    assert PROBLEM.trainer(train_steps=6, **EXACT).train(run, _observer=records) == six_steps[1]
    assert metrics(run) == metrics(six_steps[0])
    (warning,) = records.warnings
    assert warning.startswith("No step was taken")


def test_a_new_rate_is_refused_until_there_is_a_step_to_take(tmp_path):
    def train(rate, steps):
        records = Records()
        problem = dataclasses.replace(PROBLEM, optimizer=lambda: keras.optimizers.SGD(rate))
        problem.trainer(train_steps=steps).train(tmp_path, _observer=records)
        return records

    train(0.5, 2)
    before = contents(tmp_path)
    with pytest.raises(
        ConfigError, match=r"has ended.* rate is 0.5 in the checkpoint and 0.25 now"
    ):
        train(0.25, 2)
    assert contents(tmp_path) == before
    assert not train(0.25, 3).warnings
    assert [line["learning_rate"] for line in metrics(tmp_path)] == [0.5, 0.5, 0.25]
    assert json.loads((tmp_path / "result.json").read_text())["step"] == 3


def test_another_frozen_layer_of_the_same_shape_is_refused(tmp_path):
    def twins():
        return keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, name=n) for n in "ab")])

    problem = dataclasses.replace(PROBLEM, model_fn=twins)
    problem.train(tmp_path, train_steps=1, freeze_variables="/a/")
    with pytest.raises(ConfigError, match=r"trained sequential/b/bias.* trains sequential/a/bias"):
        problem.train(tmp_path, train_steps=2, freeze_variables="/b/")


def wider():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(6), keras.layers.Dense(1)])


def other_activation():
    model = problems.mlp()
    model.layers[0].activation = keras.activations.relu
    return model


@pytest.mark.parametrize(
    ("problem", "settings", "message"),
    [
        ({"batch": 6}, {}, "global batch size is 12 in the checkpoint and 6 now"),
        ({}, {"update_cycle": 3}, "micro-batch size is 6 in the checkpoint and 4 now"),
        ({"model_fn": wider}, {}, r"weight 0 is \(3, 5\) float32 in the checkpoint"),
        ({"model_fn": other_activation}, {}, "activation of the model's layer 0"),
        ({"data": (PROBLEM.data[0] + 1, PROBLEM.data[1])}, {}, "the training data is"),
        ({"optimizer": keras.optimizers.SGD}, {}, "optimizer is AdamW in the checkpoint"),
        ({}, {"train_steps": 4}, "is at step 6, past the 4 asked for"),
    ],
)
def test_another_run_is_refused_by_name_and_nothing_is_touched(run, problem, settings, message):
    before = contents(run)
    with pytest.raises(ConfigError, match=message):
        dataclasses.replace(PROBLEM, **problem).train(run, **{"train_steps": 8} | EXACT | settings)
    assert contents(run) == before


def test_a_model_without_checkpoints_is_not_trained_over(run):
    (run / "checkpoints").rename(run / "best")
    before = contents(run)
    with pytest.raises(ConfigError, match="no checkpoint to go on from"):
        PROBLEM.train(run, keep_best=KeepBest(monitor="loss"))
    assert contents(run) == before


def test_a_live_folder_is_refused(run):
    with locked(run), pytest.raises(ConfigError, match=r"Another job \(process \d+"):
        PROBLEM.train(run)


def test_a_broken_condition_of_exact_mode_gets_a_warning(run, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "9.9")
    records = Records()
    PROBLEM.trainer(train_steps=7, **EXACT).train(run, _observer=records)
    assert [w for w in records.warnings if "keras is 3." in w and "9.9 now" in w]
    assert json.loads((run / "result.json").read_text())["conditions"]["keras"] == "9.9"


def test_a_large_state_is_let_go_before_training_goes_on_but_committed_later(tmp_path, monkeypatch):
    write, went_on, held = format.write_part, threading.Event(), []

    def slowly(folder, writer, arrays, release):
        held.append(arrays)
        time.sleep(0.2)
        part = write(folder, writer, arrays, release)
        assert went_on.wait(60)
        return part

    def look(batch, logs):
        if batch == 2:
            assert held == [{}]
            went_on.set()

    monkeypatch.setattr(manager, "_MOST_BYTES_HELD_TWICE", 0)
    monkeypatch.setattr(format, "write_part", slowly)
    watcher = keras.callbacks.LambdaCallback(on_train_batch_begin=look)
    PROBLEM.train(tmp_path, train_steps=4, eval_steps=4, callbacks=[watcher])
    assert "model/sequential/a/kernel" in format.read(tmp_path / "checkpoints" / "2").arrays


@pytest.mark.parametrize("large", [False, True])
def test_a_full_disk_is_a_clear_error_and_harms_no_checkpoint(run, monkeypatch, large):
    write = format.write_part
    if large:
        monkeypatch.setattr(manager, "_MOST_BYTES_HELD_TWICE", 0)

    def onto_a_full_disk(*arguments):
        # safetensors writes a new file, so no link to /dev/full can stand in its way.
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    monkeypatch.setattr(format, "write_part", onto_a_full_disk)
    before = contents(run / "checkpoints")
    with pytest.raises(TrainingError, match="checkpoints/8: File too large") as caught:
        PROBLEM.train(run, train_steps=8, keep_checkpoints=1, **EXACT)
    assert caught.value.__cause__.errno == errno.EFBIG
    assert contents(run / "checkpoints") == before


def test_callbacks_go_on_with_their_best_score_patience_and_rate(tmp_path):
    def train(steps, folder=None):
        x, y = PROBLEM.data
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5, min_delta=10),
            keras.callbacks.EarlyStopping(patience=5, min_delta=10, restore_best_weights=True),
        ]
        problem = dataclasses.replace(PROBLEM, optimizer=lambda: keras.optimizers.Adam(0.05))
        settings = {"validation": (x, y), "eval_steps": 2, "callbacks": callbacks}
        return problem.train(tmp_path / folder, train_steps=steps, **settings)

    unbroken = train(50, "unbroken")
    train(7, "broken")
    resumed = train(50, "broken")
    assert unbroken.step == resumed.step == 12
    assert resumed.weights_sha256 == unbroken.weights_sha256
    rates = [
        [line["learning_rate"] for line in metrics(tmp_path / f)] for f in ("unbroken", "broken")
    ]
    assert rates[0] == rates[1]
    assert train(50, "broken").step == 12


def test_a_shuffled_dataset_goes_on_where_it_was(tmp_path):
    def train(steps, folder=None):
        keras.utils.set_random_seed(1)
        data = tf.data.Dataset.from_tensor_slices(PROBLEM.data).shuffle(29)
        return dataclasses.replace(PROBLEM, data=data).train(folder, train_steps=steps)

    train(6, tmp_path)
    assert train(11, tmp_path).weights_sha256 == train(11).weights_sha256


def test_state_that_a_loss_scale_optimizer_does_not_list_is_resumed(tmp_path):
    def scaled_nadam():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.05), 16.0)

    problem = dataclasses.replace(PROBLEM, optimizer=scaled_nadam)
    problem.train(tmp_path, train_steps=2, **EXACT)
    resumed, unbroken = (problem.train(to, train_steps=4, **EXACT) for to in (tmp_path, None))
    assert resumed.weights_sha256 == unbroken.weights_sha256
