"""A pipeline whose maps are deferred gives what tf.data gives, and decodes only what is used."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError
from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.data import datasets
from neurst_like.data.cut import Cut
from neurst_like.data.feed import BatchSpec
from neurst_like.data.pipelines.decoder import deferred
from neurst_like.data.reading.epochs import Epochs, Found
from support.groups import TWO_KINDS, groups, outcome
from support.input_cases import Counted, network

Dataset = tf.data.Dataset


def names():
    return Dataset.from_tensor_slices([str(number) for number in range(11)])


def decode(name):
    return tf.reshape(tf.range(12.0) + tf.strings.to_number(name), [2, 2, 3])


def augment(image):
    image = tf.image.random_crop(tf.image.random_flip_left_right(image), [2, 1, 3])
    return tf.cond(tf.random.uniform([]) < 0.5, lambda: -image, lambda: image)


def with_table():
    table = keras.layers.StringLookup(vocabulary=["3", "5"])
    return names().map(lambda name: {"id": table(name), "image": decode(name)}).batch(4)


def with_layer():
    layer = keras.layers.RandomBrightness(0.5, seed=1)
    return names().map(decode).map(layer).batch(4)


def with_seeds():
    pairs = Dataset.zip(names().map(decode), Dataset.random(1, True).batch(2, True))
    return pairs.map(lambda x, seed: x + tf.random.stateless_normal([3], seed)).batch(4)


def in_python(stateful):
    def call(name):
        number = tf.numpy_function(np.float32, [name], tf.float32, stateful)
        return tf.ensure_shape(number, [])

    return names().map(call).batch(4)


DEFERRED = {
    "shuffle first": lambda: names().shuffle(11).map(decode, 2).batch(4).prefetch(1),
    "shuffle later": lambda: names().map(decode).shuffle(5, 3).batch(4, drop_remainder=True),
    "shuffle and repeat": lambda: names().shuffle(5).map(decode).repeat(3).batch(4),
    "repeat and shuffle": lambda: names().map(decode).repeat(3).shuffle(7).batch(4).shuffle(3),
    "a part": lambda: names().map(decode).skip(1).shard(2, 1).take(4).batch(3),
    "options": lambda: names().map(decode).with_options(tf.data.Options()).batch(4),
    "random ops": lambda: names().map(decode).map(augment).shuffle(5).repeat(2).batch(4),
    "a Keras layer's generator": with_layer,
    "zipped seeds": with_seeds,
    "a table": with_table,
    "sparse between maps": lambda: (
        names().map(lambda n: tf.sparse.from_dense(decode(n))).map(tf.sparse.to_dense).batch(4)
    ),
    "stateless Python": lambda: in_python(stateful=False),
}


def two_alike(make):
    """Two copies of a pipeline, with the same seeds and separate states."""
    for _ in range(2):
        keras.utils.set_random_seed(1)
        yield make()


@pytest.mark.parametrize("name", DEFERRED)
def test_each_pass_is_what_tf_data_gives_though_decoded_out_of_order(name):
    plain, dataset = two_alike(DEFERRED[name])
    for _ in range(2):  # As two calls of `fit` would.
        encoded, decoder, note = deferred(dataset, batched=True)
        assert note is None
        found = [decoder(rows) for rows in reversed(list(encoded.as_numpy_iterator()))]
        np.testing.assert_equal(found[::-1], list(plain.as_numpy_iterator()))


def noisy(name):
    return decode(name) + tf.random.uniform([], maxval=tf.strings.to_number(name) + 1)


KEPT = {
    "stateful=False": lambda: in_python(stateful=True),
    "Put it before batch": lambda: names().map(decode).batch(4).map(tf.negative),
    "before filter": lambda: names().map(decode).filter(lambda _: True).batch(4),
    "before cache": lambda: names().map(decode).cache().batch(4),
    "inside or before interleave": lambda: (
        Dataset.range(2).interleave(lambda _: names().map(decode)).batch(4)
    ),
    "stateful op, RandomUniformInt": lambda: (
        Dataset.range(1, 9).map(lambda n: tf.random.uniform([], 0, n, tf.int64)).batch(4)
    ),
    "stateful op, RandomUniform,": lambda: names().map(tf.function(noisy)).batch(4),
    "tf.ensure_shape": lambda: Dataset.range(3).map(tf.range).batch(1),
    "Batch once": lambda: names().map(decode).batch(2).batch(2),
}


@pytest.mark.parametrize("mend", KEPT)
def test_a_map_that_cannot_wait_stays_and_gets_a_note(mend):
    found = deferred(dataset := KEPT[mend](), batched=True)
    assert found.dataset is dataset
    assert found.decoder is None
    assert mend in found.note


def test_a_pipeline_without_a_map_gets_no_note():
    assert deferred(names().cache().batch(2), batched=True)[1:] == (None, None)


def rows():
    inputs = {"word": list("abcdefghijk"), "pixels": np.arange(22.0).reshape(11, 2)}
    return Dataset.from_tensor_slices((inputs, np.arange(11)))


OVER_ARRAYS = {
    "in order": lambda: rows().repeat(2).batch(4).prefetch(tf.data.AUTOTUNE),
    "shuffle and repeat": lambda: rows().shuffle(5).repeat(3).batch(4, drop_remainder=True),
    "shuffled batches": lambda: rows().shuffle(11, 0, False).batch(2).shuffle(3).skip(1),
    "a part": lambda: rows().with_options(tf.data.Options()).shard(2, 1).take(4).batch(3),
}


@pytest.mark.parametrize("name", OVER_ARRAYS)
def test_a_pipeline_over_arrays_is_read_as_row_numbers_in_tf_datas_order(name):
    plain, dataset = two_alike(OVER_ARRAYS[name])
    for _ in range(2):  # As two calls of `fit` would.
        epochs = Epochs.of(network(), dataset)
        numbers = list(epochs.read(0))
        assert {batch.ndim for batch in numbers} == {1}
        np.testing.assert_equal(epochs.reader.decoded(numbers), list(plain.as_numpy_iterator()))


def test_a_resume_notices_other_arrays_behind_the_same_row_numbers():
    def content(first):
        dataset = Dataset.from_tensor_slices(np.arange(first, first + 8)).batch(2)
        return Epochs.of(network(), dataset).reader.content_digest()

    assert content(0) == content(0) != content(1)


@pytest.mark.parametrize("step", [lambda data: data, lambda data: data.map(tf.negative)])
def test_a_split_by_an_unseeded_shuffle_keeps_test_examples_out_of_training(step):
    tf.random.set_seed(None)
    examples = step(Dataset.from_tensor_slices(np.arange(100)))
    shuffled = examples.shuffle(100, reshuffle_each_iteration=False)
    epochs = Epochs.of(network(), shuffled.skip(20).batch(80))
    ((trained,),) = epochs.reader.decoded(list(epochs.read(0)))
    assert len({*trained, *shuffled.take(20).as_numpy_iterator()}) == 100


def stream(dataset):
    return datasets.as_data(dataset, "train", network()).batches(Cut((2, 2)), 1, Alone())


def steps(batches, numbers):
    """The values of each of those steps."""
    spec = BatchSpec(batches.sample())
    blocks = [chunk.blocks[0] for chunk in batches.chunks(spec, numbers)]
    return [np.concatenate(values) for values in zip(*(b.values for b in blocks), strict=True)]


def test_trainer_draws_the_same_steps_and_decodes_nothing_that_a_resume_skips():
    counted = Counted()
    unbroken = stream(counted.examples().filter(lambda *_: True))  # The filter keeps the map.
    steps(unbroken, range(20))
    expected = steps(unbroken, range(20, 30))
    resumed = stream(counted.examples())
    counted.take()
    resumed.restore(20, unbroken.state(20), Observer())
    np.testing.assert_equal(steps(resumed, range(20, 30)), expected)
    assert counted.take() == 10 * 4


def test_examples_that_are_too_large_to_hold_are_decoded_as_they_come(monkeypatch):
    expected = stream(Counted().examples())
    monkeypatch.setattr("neurst_like.data.reading.stream._ENCODED_WINDOW_BYTES", 1)
    found = stream(Counted().examples())
    assert "too large" in found.note
    np.testing.assert_equal(steps(found, range(14)), steps(expected, range(14)))


def test_an_example_that_cannot_be_decoded_is_named():
    dataset = Dataset.from_tensor_slices(["1", "one"]).map(decode)
    with pytest.raises(ConfigError, match=r"(?s)train dataset can't be read.*one"):
        stream(dataset)


def test_fit_finds_its_place_without_decoding():
    counted, weights = Counted(), {0: 2.0, 1: 3.0}
    dataset = counted.examples().batch(4)
    unbroken = Epochs.of(network(), dataset, class_weight=weights)
    expected = unbroken.reader.decoded(list(itertools.islice(unbroken.read(0), 8)))
    counted = Counted()
    resumed = Epochs.of(network(), counted.examples().batch(4), class_weight=weights)
    assert resumed.restore(unbroken.state(0, 7)) is Found.SAME
    assert counted.take() == 0
    np.testing.assert_equal(resumed.reader.decoded([next(resumed.read(0))]), expected[7:])


@groups(2, only=TWO_KINDS)
@pytest.mark.parametrize("door", ["trainer", "fit"])
def test_a_job_decodes_each_example_once_and_ends_as_one_replica_does(backend, replicas, door):
    (alone,) = outcome("single", 1, f"decoding_in_{door}")
    found = outcome(backend, replicas, f"decoding_in_{door}")
    assert {each["weights"] for each in found} == {alone["weights"]}
    assert found[0]["validation"] == pytest.approx(alone["validation"])
    # Two epochs and their validations, and 8 examples of each split to try the model on.
    assert sum(each["calls"] for each in found) == 4 * 48 + 2 * 8 * len(found)
