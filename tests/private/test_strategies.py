"""The private names under a tf.distribute strategy still do what we use them for."""

import copy
import operator

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import private


class LastOfTwins(private.OneReplicaPerProcess):
    """Rank 1 of two replicas that always hold the same values."""

    def all_reduce(self, op, values):
        return [value * (2 if op.name == "SUM" else 1) for value in values]

    def all_gather(self, value, axis):
        return tf.concat([value, value], axis)

    def create_variable(self, next_creator, **kwargs):
        return next_creator(**kwargs | {"initial_value": 7.0})


@pytest.fixture(scope="module")
def strategy():
    strategy = object.__new__(tf.distribute.Strategy)
    strategy.__init__(LastOfTwins(strategy, 1, 2))
    return strategy


def test_a_strategy_needs_only_the_three_methods(strategy):
    def on_replica(rank):
        context = tf.distribute.get_replica_context()
        assert context.replica_id_in_sync_group == rank
        return context.all_gather(context.all_reduce("SUM", tf.constant([3])), 0)

    rank = strategy.experimental_distribute_values_from_function(
        lambda context: context.replica_id_in_sync_group
    )
    assert strategy.experimental_local_results(rank) == (1,)
    assert (
        strategy.reduce("SUM", strategy.run(on_replica, (rank,)), None).numpy().tolist() == [12] * 2
    )
    with strategy.scope():
        assert tf.Variable(0.0).numpy() == 7


def test_the_datasets_behind_a_distributed_one(strategy):
    whole = tf.data.Dataset.range(4).batch(4)
    shared = strategy.experimental_distribute_dataset(whole)
    made = strategy.distribute_datasets_from_function(lambda context: whole)
    assert (private.dataset_behind(shared), private.dataset_behind(made)) == (whole, None)
    assert [batch.numpy().tolist() for batch in private.dataset_of_process(shared)] == [[2, 3]]
    assert private.dataset_of_process(made) is whole


class Hooked(private.HookedVariable):
    def hooks_reads(self):
        return True

    def on_read(self, own):
        return own + 100

    def on_write(self, value):
        return value * 2


def after_a_plain_variable(variable):
    function = tf.function(lambda given: given * 1, autograph=False)
    function(tf.Variable(variable.numpy()))
    return function(variable)


BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge", "eq"]
READS = {
    **{name: lambda v, name=name: getattr(operator, name)(v, 3.0) for name in BINARY},
    **{f"r{name}": lambda v, name=name: getattr(operator, name)(1.5, v) for name in BINARY},
    "neg": operator.neg,
    "abs": abs,
    "matmul": lambda v: v @ tf.ones([2, 1]),
    "slice": lambda v: v[0],
    "numpy": np.asarray,
    "square": tf.square,
    "raw op": lambda v: tf.raw_ops.Identity(input=v),
    "list of inputs": lambda v: tf.add_n([v, v]),
    "gather": lambda v: tf.gather(v, [0]),
    "gather_nd": lambda v: tf.gather_nd(v, [[0, 1]]),
    "lookup": lambda v: tf.nn.embedding_lookup(v, [0]),
    "keras op": keras.ops.sqrt,
    "copy": lambda v: copy.deepcopy(v) + 0,
    "assignment's result": lambda v: v.assign_add(tf.zeros([1, 2])) + 0,
    "argument": after_a_plain_variable,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", [tf.Variable, keras.Variable])
def test_every_kind_of_read_meets_the_hook(kind, read):
    variable = kind([[1.0, 3.0]])
    Hooked.adopt(variable if kind is tf.Variable else private.storage(variable))
    np.testing.assert_array_equal(READS[read](variable), READS[read](kind([[101.0, 103.0]])))


def test_every_write_of_a_variable_meets_its_hook(strategy, tmp_path):
    Hooked.adopt(variable := tf.Variable(0.0))
    variable.assign(3.0), variable.assign_add(2.0), variable.assign_sub(1.0)
    assert variable.numpy() == (variable + 0).numpy() == 108
    checkpoint = tf.train.Checkpoint(variable=variable)
    checkpoint.read(checkpoint.write(str(tmp_path / "saved")))
    assert strategy.extended.update(variable, lambda own: own.numpy()) == 216


def test_a_strategy_can_be_hidden_and_given_a_resolver(strategy):
    with strategy.scope():
        model = keras.Sequential()
        with private.default_strategy(), private.model_outside_strategy(model):
            assert model.distribute_strategy.num_replicas_in_sync == 1
    assert model.distribute_strategy is strategy
    private.set_cluster_resolver(strategy, "resolver")
    assert strategy.cluster_resolver == "resolver"
