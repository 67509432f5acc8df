"""Keras's kinds of data, read an epoch at a time, and taken up again in another process."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.data.batches import regrouped
from neurst_like.data.feed import as_tensors
from neurst_like.data.reading.epochs import Epochs, Found

IDS = np.arange(14)
MODEL = keras.Sequential()


class Batches(keras.utils.PyDataset):
    """Moves its examples on after each epoch."""

    ids = IDS

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return (self.ids[4 * index : 4 * index + 4],)

    def on_epoch_end(self):
        self.ids = np.roll(self.ids, 1)


def shuffled(seed=1):
    return tf.data.Dataset.from_tensor_slices(IDS).shuffle(14, seed).batch(4)


KINDS = {
    "arrays": lambda: Epochs.of(MODEL, IDS, batch_size=4, shuffle=True),
    "arrays in short epochs": lambda: Epochs.of(MODEL, IDS, batch_size=2, steps=3, shuffle=True),
    "dataset": lambda: Epochs.of(MODEL, shuffled()),
    "dataset of unknown length": lambda: Epochs.of(MODEL, shuffled().filter(lambda _: True)),
    "endless dataset": lambda: Epochs.of(MODEL, shuffled().repeat(), steps=3),
    "PyDataset": lambda: Epochs.of(MODEL, Batches(), shuffle=True),
    "generator": lambda: Epochs.of(MODEL, ((IDS[:2] + n,) for n in itertools.count()), steps=3),
}


def read(data, epochs):
    return [[x.tolist() for (x,) in data.reader.decoded(list(data.read(n)))] for n in epochs]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("epoch", "batch"), [(0, 0), (0, 1), (1, 0), (3, 0), (4, 2)])
def test_the_batches_after_a_saved_place_are_those_of_an_unbroken_run(kind, epoch, batch):
    unbroken, resumed = KINDS[kind](), KINDS[kind]()
    expected = read(unbroken, range(6))[epoch:]
    del expected[0][:batch]
    resumed.first(seed=0)
    assert resumed.restore(json.loads(json.dumps(unbroken.state(epoch, batch)))) is Found.SAME
    assert read(resumed, range(epoch, 6)) == expected


def test_another_order_is_noticed():
    before = Epochs.of(MODEL, shuffled(1))
    read(before, range(2))
    assert Epochs.of(MODEL, shuffled(2)).restore(before.state(2, 0)) is Found.OTHER_ORDER


def test_the_rows_of_a_shuffled_batch_are_known():
    data = KINDS["arrays in short epochs"]()
    *_, last = read(data, range(2))
    assert [data.example_numbers(batch).tolist() for batch in range(3)] == last


RAGGED = tf.ragged.constant([[1.0], [2.0, 3.0]])
SPARSE = tf.sparse.from_dense([[1, 0], [0, 2]])


@pytest.mark.parametrize(
    "given", [lambda x: x, tf.data.Dataset.from_tensors, lambda x: (batch for batch in [(x,)])]
)
def test_zeros_are_added_only_where_they_change_nothing(given):
    assert as_tensors(Epochs.of(MODEL, given(RAGGED)).first(0))[0].to_list() == RAGGED.to_list()
    with pytest.raises(ConfigError, match="count their zeros"):
        Epochs.of(keras.Sequential([keras.layers.CategoryEncoding(3)]), given(SPARSE)).first(0)
    assert Epochs.of(MODEL, given(SPARSE)).first(0)[0].tolist() == [[1, 0], [0, 2]]


def test_examples_are_regrouped_but_never_padded():
    given = [np.ones(shape) for shape in [(3, 1), (4, 1), (2, 5), (1, 1)]]
    shapes = [batch.shape for batch in regrouped(given, 3)]
    assert shapes == [(3, 1), (3, 1), (1, 1), (2, 5), (1, 1)]
