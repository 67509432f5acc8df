"""The private names of tf.data and Keras's data adapters still do what we use them for."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import private


def test_shards_of():
    numbers = tf.data.Dataset.range(4)
    assert private.shards_of(numbers.batch(2)) == []
    assert private.shards_of(tf.data.Dataset.zip(numbers, numbers.shard(3, 1)).batch(2)) == [(3, 1)]


def test_graph_of_counts_the_arrays_that_a_map_captures(monkeypatch):
    table = tf.range(100)
    dataset = tf.data.Dataset.range(4).map(lambda index: tf.gather(table, index))
    assert private.graph_of(dataset).node
    monkeypatch.setattr(private.dataset_graphs, "MAX_GRAPH_BYTES", 399)
    assert private.graph_of(dataset) is None


@pytest.mark.cluster
def test_graph_of_notices_protobufs_own_limit():
    table = tf.Variable(tf.ones([2100, 1 << 18]))
    dataset = tf.data.Dataset.range(4).map(lambda index: tf.gather(table, index))
    assert private.graph_of(dataset) is None


def test_data_adapter_and_seed_next_pass():
    adapter = private.data_adapter(np.arange(20), batch_size=15, shuffle=True)

    def order(seed):
        private.seed_next_pass(adapter, seed)
        adapter.on_epoch_begin()
        batches = list(adapter.get_numpy_iterator())
        adapter.on_epoch_end()
        assert len(batches) == adapter.num_batches == 2
        return np.concatenate(batches).tolist()

    assert order(5) == order(5) != order(6)


class Numbers(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return (np.array([index]),)


@pytest.mark.parametrize(
    ("data", "shuffle", "order"),
    [
        (np.arange(6), True, np.random.default_rng(5).permutation(6).tolist()),
        (np.arange(6), "batch", [3, 1, 2, 0, 5, 4]),
        (Numbers(), True, [1, 0, 3, 5, 2, 4]),
        (Numbers(workers=2), True, [1, 0, 3, 5, 2, 4]),
    ],
)
def test_every_keras_version_shuffles_alike(data, shuffle, order):
    adapter = private.data_adapter(data, batch_size=4, shuffle=shuffle)
    private.seed_next_pass(adapter, 5)
    adapter.on_epoch_begin()
    assert np.concatenate(keras.tree.flatten(list(adapter.get_numpy_iterator()))).tolist() == order
    adapter.on_epoch_end()


def test_yields_batches():
    assert private.yields_batches(tf.data.Dataset.range(2))
    assert not private.yields_batches((np.ones(2), np.ones(2)))


def test_given_batches_and_as_numpy():
    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return (tf.ones(2),)

    for data in (Batches(), (batch for batch in [(tf.ones(2),)])):
        given = list(private.given_batches(private.data_adapter(data)))
        assert tf.is_tensor(given[0][0])
        assert isinstance(next(private.as_numpy(given))[0], np.ndarray)


def test_flat_elements():
    dataset = tf.data.Dataset.from_tensor_slices({"b": [1, 2], "a": ([3, 4],)})
    assert np.array(list(private.flat_elements(iter(dataset)))).tolist() == [[3, 1], [4, 2]]


def test_mapped_like():
    for calls in (None, 2):
        mapped = tf.data.Dataset.range(9).map(lambda n: {"n": -n}, calls)
        other = private.mapped_like(mapped, tf.data.Dataset.range(5, 7))
        assert list(other.as_numpy_iterator()) == [{"n": -5}, {"n": -6}]
        assert len(list(mapped)) == 9


def test_stage_of():
    numbers = tf.data.Dataset.range(9)
    mapped = private.stage_of(numbers.map(tf.negative, 2))
    assert (mapped.name, mapped.inputs, mapped.parallel) == ("map", [numbers], True)
    assert mapped.function(tf.constant(2, tf.int64)) == [-2]
    assert private.stage_of(numbers.padded_batch(2)).apply is None
    tf.random.set_seed(1)
    shuffled = numbers.shuffle(9)
    again = private.shuffled_like(shuffled, numbers, 0)
    tf.random.set_seed(1)
    twin = numbers.shuffle(9)
    assert [list(again), list(shuffled), list(again)] == [list(twin) for _ in range(3)]


def test_arrays_behind():
    arrays = ({"b": ["x", "y"], "a": [[1, 2], [3, 4]]}, [0.5, 1.5])
    slices = tf.data.Dataset.from_tensor_slices(arrays)
    assert private.stage_of(slices).name == "tensor_slice"
    found = tf.nest.map_structure(lambda array: array.tolist(), private.arrays_behind(slices))
    assert found == ({"b": [b"x", b"y"], "a": [[1, 2], [3, 4]]}, [0.5, 1.5])


def test_is_stateful():
    assert private.is_stateful("RandomUniform")
    assert not private.is_stateful("AddV2")


def test_class_weigher():
    *_, weights = private.class_weigher({1: 3.0})(tf.zeros(2), tf.constant([0.0, 1.0]))
    assert weights.numpy().tolist() == [1, 3]


def test_reads_shared_job():
    def served(job):
        service = tf.data.experimental.service
        reader = service.distribute("parallel_epochs", server.target, job)
        return tf.data.Dataset.range(2).apply(reader).batch(2)

    server = tf.data.experimental.service.DispatchServer()
    assert private.reads_shared_job(served("shared"))
    assert not private.reads_shared_job(served(None))


def test_cache_files_and_may_reorder():
    numbers = tf.data.Dataset.range(4)
    assert private.cache_files(numbers.cache().cache("file").batch(2)) == ["file"]
    assert private.may_reorder(numbers.map(tf.negative, 2, deterministic=False).batch(2))
    assert not private.may_reorder(numbers.map(tf.negative, 2))


def test_a_dataset_made_from_its_graph_still_reads_its_variables():
    offset = tf.Variable(0, dtype=tf.int64)
    dataset = tf.data.Dataset.range(2).map(lambda number: number + offset)
    copy = private.dataset_from(private.graph_of(dataset), dataset)
    offset.assign(5)
    assert list(copy) == [5, 6]
