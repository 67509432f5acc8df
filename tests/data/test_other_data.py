"""A resume refuses other data of any size and kind, and goes on with the same in another order."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel, Source, SupervisedTask, Trainer
from neurst_like.api.backend import Alone
from neurst_like.data import arrays
from neurst_like.data.batches import SourceBatches
from neurst_like.data.cut import Cut
from neurst_like.data.datasets import as_data
from support.cases import Records
from support.problems import random, scalar

X, Y = random(600, 1), random(600, 1, seed=1)
RELABELLED = np.where(np.arange(600)[:, None] == 301, -Y, Y)
REFUSAL = "content.of.the.training.data|does not give the examples"


class Loader(keras.utils.PyDataset):
    """With `by_chance`, it shuffles, adds noise and drops the last examples, all with no seed."""

    def __init__(self, y, by_chance=False):
        super().__init__()
        self.y, self.by_chance, self.order = y, by_chance, np.arange(600)
        self.on_epoch_end()

    def on_epoch_end(self):
        if self.by_chance:
            np.random.default_rng().shuffle(self.order)

    def __len__(self):
        return 11 if self.by_chance else 12

    def __getitem__(self, index):
        rows = self.order[50 * index : 50 * index + 50]
        return X[rows] + np.float32(self.by_chance * np.random.default_rng().random()), self.y[rows]


class Rows(Source):
    def __init__(self, y):
        self.y = y

    def __len__(self):
        return len(X)

    def read(self, indices):
        return X[indices], self.y[indices]


def records(y, folder):
    folder.mkdir(exist_ok=True)
    (folder / "rows.txt").write_text("".join(f"{value:+.6f}\n" for value in y[:, 0]))
    lines = tf.data.TextLineDataset(str(folder / "rows.txt")).shuffle(99)
    return lines.map(lambda line: (tf.strings.to_number([line]),) * 2).batch(50)


KINDS = {
    "large arrays": lambda y, _: (X, y),
    "a Source": lambda y, _: Rows(y),
    "slices": lambda y, _: tf.data.Dataset.from_tensor_slices((X, y)).shuffle(99).batch(50),
    "a file": records,
    "a map": lambda y, _: (
        tf.data.Dataset.from_tensor_slices(X).map(lambda x: (x, x * y.sum())).batch(50)
    ),
    "a PyDataset": lambda y, _: Loader(y),
    "a generator": lambda y, _: (Loader(y)[n % 12] for n in range(10**4)),
}


@pytest.fixture(autouse=True)
def _no_global_seed():
    """Under an earlier test's, each new shuffle would take the next seed, and differ."""
    tf.random.set_seed(None)


def resumed(before, after, step):
    """What Trainer's data does at a resume. Returns its warnings."""

    def batches(data):
        data = as_data(data, "train", scalar())
        if isinstance(data, Source):
            return SourceBatches(data, Cut((50,)), 0)
        return data.batches(Cut((50,)), 0, Alone())

    first, second, observer = batches(before), batches(after), Records()
    if first.content(observer) != second.content(observer):
        raise ConfigError("content of the training data")
    if first.source is None:
        list(map(first.pieces, range(step)))
        second.restore(step, first.state(step), observer)
    return observer.warnings


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("step", [1, 30])
def test_one_changed_label_is_noticed_and_data_may_move(kind, step, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_HASHED_BYTES", 0)
    make, here, there = KINDS[kind], tmp_path / "here", tmp_path / "there"
    assert resumed(make(Y, here), make(Y, there), step) == []
    with pytest.raises(ConfigError, match=REFUSAL):
        resumed(make(Y, here), make(RELABELLED, there), step)


@pytest.mark.parametrize("step", [1, 15, 40])
def test_a_loader_without_a_seed_is_not_taken_for_other_data(step):
    (warning,) = resumed(Loader(Y, by_chance=True), Loader(Y, by_chance=True), step)
    assert "seed its randomness" in warning


@pytest.mark.parametrize("kind", ["a Source", "a PyDataset"])
def test_trainer_refuses_other_data_before_any_step(kind, tmp_path):
    def train(y, steps):
        task = SupervisedTask(scalar, "mse", KINDS[kind](y, None))
        return Trainer(task, train_steps=steps, jit_compile=False).train(
            tmp_path, _observer=Records()
        )

    train(Y, 2)
    with pytest.raises(ConfigError, match=REFUSAL):
        train(RELABELLED, 4)
    assert train(Y, 4).step == 4


@pytest.mark.parametrize("kind", ["large arrays", "slices", "a PyDataset"])
def test_fit_refuses_other_data(kind, tmp_path):
    model = GradAccumModel(scalar())
    model.compile("sgd", "mse", jit_compile=False)

    def fit(y, epochs):
        data = KINDS[kind](y, None)
        backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
        model.optimizer.iterations.assign(0)
        given = data if isinstance(data, tuple) else (data,)
        return model.fit(*given, epochs=epochs, callbacks=[backup], verbose=0).epoch

    fit(Y, 1)
    with pytest.raises(ConfigError, match=REFUSAL):
        fit(RELABELLED, 2)
    assert fit(Y, 2) == [1]
