"""A model is given the ragged tensors that Keras would give it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.data.batches import regrouped
from neurst_like.data.feed import as_tensors
from neurst_like.data.reading.epochs import Epochs
from support.in_memory import InMemory
from support.problems import RowMeans, assert_close, random

IDS = tf.ragged.constant([[1, 2, 3], [4], [0, 0], [5, 1, 2, 3, 4], [2], [3, 3], [1], [0, 5, 4]])
Y = random(8, 1)
SLICES = tf.data.Dataset.from_tensor_slices((IDS, Y))


def network():
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32", ragged=True)
    return keras.Model(ids, keras.layers.Dense(1)(RowMeans()(keras.layers.Embedding(6, 3)(ids))))


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.5), "mse", **options)
    return model


def test_fit_and_evaluate_match_keras_on_each_kind_of_data():
    plain = compiled(network(), run_eagerly=True)
    ours = compiled(GradAccumModel(network(), InMemory(2), micro_batch_size=2))
    kinds = [
        lambda: {"x": IDS, "y": Y, "batch_size": 5},
        lambda: {"x": SLICES.batch(5)},
        lambda: {"x": ((IDS[n : n + 5], Y[n : n + 5]) for n in (0, 5))},
    ]
    for given in kinds:
        plain.fit(SLICES.batch(5), shuffle=False, verbose=0)
        ours.fit(**given(), shuffle=False, verbose=0)
        assert_close(ours.get_weights(), plain.get_weights())
        expected = plain.evaluate(SLICES.batch(5), verbose=0)
        assert ours.evaluate(**given(), verbose=0) == pytest.approx(expected)


def test_trainer_matches_keras():
    task = SupervisedTask(network, "mse", SLICES, (IDS, Y))
    settings = {"global_batch_size": 8, "train_steps": 2, "optimizer": keras.optimizers.SGD(0.5)}
    result = Trainer(task, update_cycle=2, **settings).train(_observer=Observer())
    plain = compiled(network(), run_eagerly=True)
    plain.fit(SLICES.batch(8), epochs=2, shuffle=False, verbose=0)
    assert_close(result.model.get_weights(), plain.get_weights())
    assert result.metrics["loss"] == pytest.approx(plain.evaluate(SLICES.batch(8), verbose=0))


@pytest.mark.parametrize("rows", [IDS, tf.strings.as_string(IDS), IDS[:, :0]])
def test_batches_of_other_widths_are_regrouped(rows):
    batches = Epochs.of(keras.Sequential(), rows, batch_size=3).read(0)
    found = [as_tensors(batch)[0].to_list() for batch in regrouped(batches, 4)]
    assert found == [rows[:4].to_list(), rows[4:].to_list()]


def test_what_cannot_be_carried_is_refused():
    with pytest.raises(ConfigError, match="ragged_rank=1"):
        Epochs.of(network(), tf.ragged.constant([[[1], [2, 3]]]))
    with pytest.raises(ConfigError, match="ragged labels and their weights"):
        Epochs.of(network(), Y, IDS, np.ones(8))
