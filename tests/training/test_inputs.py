"""`Trainer` takes the data and the losses that `fit` takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError, KeepBest, SupervisedTask, Trainer, WarmStart
from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.data.cut import Cut
from neurst_like.data.datasets import as_data
from neurst_like.data.reading.stream import StreamBatches
from neurst_like.errors import NotFiniteError
from neurst_like.private import dataset_graphs
from support.problems import assert_close, random, scalar

X, Y = random(8, 3), random(8, 1, seed=1)


def train(task, model_dir=None, **settings):
    settings = {"global_batch_size": 8, "train_steps": 2, "jit_compile": False} | settings
    trainer = Trainer(task, optimizer=keras.optimizers.SGD(0.1), **settings)
    return trainer.train(model_dir, _observer=Observer())


def pooled():
    """Padding would change its result."""
    parts = [keras.Input((None, 1)), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    return keras.Sequential(parts)


def test_padded_batches_keep_their_own_lengths_also_across_a_resume(tmp_path):
    given = [
        (random(rows, length, 1), random(rows, 1)) for rows, length in [(9, 2), (3, 5), (4, 3)]
    ]
    given[0] = tuple(np.repeat(part[:1], 9, 0) for part in given[0])  # So their order is moot.
    spec = (tf.TensorSpec([None, None, 1]), tf.TensorSpec([None, 1]))
    dataset = tf.data.Dataset.from_generator(lambda: given, output_signature=spec)
    task = SupervisedTask(pooled, "mse", dataset, dataset)
    train(task, tmp_path, update_cycle=2)
    result = train(task, tmp_path, update_cycle=2, train_steps=4)

    x, y = np.concatenate([x.mean(1) for x, _ in given]), np.concatenate([y for _, y in given])
    keras.utils.set_random_seed(0)
    plain = pooled()
    plain.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    plain.fit(x[:, None], y, 8, epochs=2, shuffle=False, verbose=0)
    assert_close(result.model.get_weights(), plain.get_weights())
    assert result.metrics["loss"] == pytest.approx(plain.evaluate(x[:, None], y, verbose=0))


def test_a_loss_for_each_output_is_reduced_as_keras_reduces_it():
    def two_heads():
        given = keras.Input((3,))
        return keras.Model(given, {name: layers.Dense(1, name=name)(given) for name in "ab"})

    losses = {"a": "mse", "b": keras.losses.MeanAbsoluteError(reduction="sum")}
    data, weights, metrics = (X, {"a": Y, "b": -Y}), {"a": 1.0, "b": 0.1}, {"a": ["mae"]}
    task = SupervisedTask(two_heads, losses, data, data, metrics, weights)
    result = train(task, update_cycle=4)
    keras.utils.set_random_seed(0)
    plain = two_heads()
    plain.compile(keras.optimizers.SGD(0.1), losses, weights, metrics, run_eagerly=True)
    plain.fit(*data, 8, epochs=2, verbose=0)
    assert_close(result.model.get_weights(), plain.get_weights())
    assert result.metrics == pytest.approx(plain.evaluate(*data, return_dict=True, verbose=0))
    with pytest.raises(ConfigError, match=r"class_weight needs .* one output"):
        train(task, class_weight={0: 2.0})


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[3 * index : 3 * index + 3], Y[3 * index : 3 * index + 3]


KINDS = {
    "PyDataset": Batches,
    "generator": lambda: (Batches()[index % 3] for index in range(30)),
    "sparse arrays": lambda: (tf.sparse.from_dense(X), Y),
    "sparse dataset": lambda: tf.data.Dataset.from_tensors((tf.sparse.from_dense(X), Y)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_example_comes_as_often_and_a_resume_goes_on(kind):
    def batches():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        return as_data(KINDS[kind](), "train", model).batches(Cut((2, 2)), 1, Alone())

    def read(batches, steps):
        return np.concatenate([x for step in steps for x, _ in batches.pieces(step)])

    unbroken, resumed = batches(), batches()
    whole = read(unbroken, range(20))
    np.testing.assert_equal(np.sort(whole, 0), np.sort(np.repeat(X, 10, 0), 0))
    resumed.restore(15, unbroken.state(15), Observer())
    np.testing.assert_equal(read(resumed, range(15, 20)), whole[60:])


def test_data_that_cannot_be_honoured_is_refused():
    with pytest.raises(ConfigError, match="read only once"):
        as_data(KINDS["generator"](), "validation", scalar())
    with pytest.raises(ConfigError, match="no known length"):
        len(as_data(KINDS["generator"](), "train", scalar()).batches(Cut((2,)), 0, Alone()))


@pytest.mark.parametrize("given", [tuple, tf.data.Dataset.from_tensor_slices])
def test_a_loss_that_is_not_finite_names_the_users_example(given):
    x = np.ones((64, 1), np.float32)
    x[37] = np.nan
    task = SupervisedTask(scalar, "mse", given((x, np.ones_like(x))))
    with pytest.raises(NotFiniteError, match=r"\b37 of the training data"):
        train(task, train_steps=8, update_cycle=2)


def test_a_random_map_draws_anew_in_each_epoch_and_alike_after_a_resume():
    def batches():
        keras.utils.set_random_seed(3)  # As Trainer does, under which tf.data repeats its draws.
        noise = tf.data.Dataset.range(4).map(lambda _: tf.random.uniform([1]))
        return as_data(noise, "train", scalar()).batches(Cut((4,)), 3, Alone())

    def draws(batches, steps):
        return [sorted(batches.pieces(step)[0][-1].ravel().tolist()) for step in steps]

    unbroken, resumed = batches(), batches()
    whole = draws(unbroken, range(4))
    assert len(set(np.ravel(whole))) == 16
    resumed.restore(2, unbroken.state(2), Observer())
    assert draws(resumed, [2, 3]) == whole[2:]


def noisy(x, y):
    return x + tf.random.uniform(tf.shape(x)), y


LARGE = {
    "deferred": lambda data: data.shuffle(8).map(lambda x, y: (x + tf.random.uniform([1]), y)),
    "before a shuffle": lambda data: data.map(noisy).shuffle(8).batch(3).prefetch(2),
    "of unknown length": lambda data: data.cache().filter(lambda x, y: True).batch(3).map(noisy),
}


@pytest.mark.parametrize("form", LARGE)
def test_a_random_map_over_arrays_too_large_to_copy_draws_anew_too(form, monkeypatch):
    monkeypatch.setattr(dataset_graphs, "MAX_GRAPH_BYTES", 0)
    labels = np.arange(8, dtype=np.float32)[:, None]

    def started():
        keras.utils.set_random_seed(3)
        dataset = LARGE[form](tf.data.Dataset.from_tensor_slices((labels, labels)))
        reader = as_data(dataset, "train", scalar()).reader(3, 3)
        batches = StreamBatches(reader, Cut((8,)), 3, Alone())
        assert len(batches) == 8
        return batches, lambda steps: np.stack(
            [reader.decoded(batches.pieces(s))[0] for s in steps]
        )

    unbroken, read = started()
    whole = read(range(5))
    x, y = whole[:, 0], whole[:, 1]
    np.testing.assert_equal(np.sort(y, 1), np.stack([labels] * 5))
    np.testing.assert_equal(np.floor(x), y)
    assert len(np.unique(x)) == x.size
    resumed, read = started()
    resumed.restore(4, unbroken.state(4), Observer())
    np.testing.assert_equal(read([4]), whole[4:])


def test_an_endless_repeat_gives_each_example_once_before_any_twice():
    dataset = tf.data.Dataset.from_tensor_slices(X[:, :1]).shuffle(8).repeat().batch(3)
    batches = as_data(dataset, "train", scalar()).batches(Cut((8,)), 0, Alone())
    for step in range(3):
        assert sorted(*batches.pieces(step)) == list(range(8))


def test_a_grain_dataset_has_epochs():
    import grain

    data = grain.MapDataset.source(list(zip(Y, Y, strict=True))).batch(3)
    task = SupervisedTask(scalar, "mse", data, data)
    assert train(task, train_steps=None, train_epochs=3).step == 3


def test_validation_calls_the_test_hooks_and_keeps_the_weights_that_it_scored(tmp_path):
    def sgd():
        return keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9)

    def swap():
        return [keras.callbacks.SwapEMAWeights()]

    data, plain = (X[:, :1], Y), scalar()
    plain.compile(sgd(), "mse")
    expected = plain.fit(*data, 8, 3, 0, swap(), validation_data=data).history["val_loss"]
    settings = {"global_batch_size": 8, "train_epochs": 3, "jit_compile": False}
    task = SupervisedTask(scalar, "mse", data, data)
    trainer = Trainer(task, optimizer=sgd(), callbacks=swap(), keep_best=KeepBest(), **settings)
    history = trainer.train(tmp_path, _observer=Observer()).history
    assert [line["val_loss"] for line in history] == pytest.approx(expected)
    WarmStart(str(tmp_path / "best" / "3")).load(plain, Observer())
    assert plain.evaluate(*data, verbose=0) == pytest.approx(expected[-1])
