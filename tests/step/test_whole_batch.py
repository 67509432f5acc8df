"""A step is plain Keras's on the whole batch, on any replicas and micro-batches."""

import functools
import inspect
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, GradAccumModel, Source, SupervisedTask, Trainer
from neurst_like.private import patches
from neurst_like.step.graphs.partition import markers
from neurst_like.step.graphs.partition.partitioner import Partitioner
from neurst_like.step.graphs.partition.values import Unsplittable
from support.batch_models import (
    APART,
    BATCH,
    CASES,
    POINTS,
    SERIES,
    TARGETS,
    Adds,
    Case,
    Does,
    Notices,
    dense,
    doing,
    pooled,
)
from support.groups import outcome
from support.in_memory import InMemory
from support.merging_cases import MEETINGS
from support.problems import assert_close

CUTS = {
    "replicas": lambda: {"backend": InMemory(3)},
    "accumulated": lambda: {"micro_batch_size": 3, "batch_norm_size": BATCH},
}


@functools.cache
def by_keras(name):
    return CASES[name].by_keras()


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), (ours, theirs)


QUICK = {
    "replicas": ("convolutions", "batch norm of images", "fixed seeds"),
    "accumulated": ("lstm", "contrastive", "queue"),
}


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        pytest.param(name, cut, marks=[pytest.mark.cluster] * (name not in QUICK[cut]))
        for name in CASES
        for cut in CUTS
        if name not in APART or name in QUICK[cut] or cut == "accumulated"
    ],
)
def test_a_step_is_that_of_keras_and_only_what_must_is_gathered(name, cut):
    notices = Notices()
    assert_same(CASES[name].by_us(observer=notices, **CUTS[cut]()), by_keras(name))
    assert any("is gathered" in each for each in notices.said) == CASES[name].gathers, notices.said
    assert not (name in APART and notices.said), notices.said


@pytest.mark.parametrize(("backend", "replicas", "name"), [(*g, n) for n, g in MEETINGS.items()])
def test_examples_meet_across_the_replicas_of_each_engine(backend, replicas, name):
    for found in outcome(backend, replicas, name.replace(" ", "_")):
        assert_same(found, by_keras(name))


def rounds_unsteadily(x):
    """Its last bits differ from call to call, as a graph optimiser's fusions can make them."""

    def nudge(values):
        return -values * np.float32(next(calls) * 3e-8)

    calls, each = itertools.count(), tf.stop_gradient(x)
    nudges = tf.numpy_function(nudge, [markers.enter_rows(each, each)], tf.float32)
    return x + markers.leave_rows(tf.ensure_shape(nudges, [None, 4]), each)


def less_the_maximum_of_its_group(x):
    groups = tf.range(tf.shape(x)[0]) % 2
    return x - tf.gather(tf.math.unsorted_segment_max(x, groups, 2), groups)


SELECTIONS = {
    "maximum": lambda x: x - tf.reduce_max(x, 0),
    "norm": lambda x: x / tf.norm(x, np.inf),
    "groups": less_the_maximum_of_its_group,
    "threshold": lambda x: tf.where(x >= tf.math.top_k(tf.reshape(x, [-1]), 3)[0][-1], x, 0),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_an_entry_still_equals_the_value_that_was_selected_from_it_when_computed_again(name):
    case = doing(lambda x: SELECTIONS[name](rounds_unsteadily(x)))
    assert_same(case.by_us(micro_batch_size=2), doing(SELECTIONS[name]).by_keras())


def test_a_maximum_gathers_nothing_where_activations_are_kept():
    case, notices = Case(lambda: dense(Adds(keras.ops.max))), Notices()
    assert_same(case.by_us(InMemory(3), notices), case.by_keras())
    assert not notices.said


def test_a_layer_that_is_called_only_in_training_is_trained():
    class Auxiliary(keras.Model):
        def __init__(self):
            super().__init__()
            self.main, self.extra = keras.layers.Dense(2), keras.layers.Dense(2)

        def call(self, x, training=False):
            return self.main(x) + (self.extra(x) if training else 0)

    model = GradAccumModel(network := Auxiliary(), update_cycle=2)
    model.compile("sgd", "mse")
    model.fit(POINTS, TARGETS, verbose=0)
    assert network.extra.bias.numpy().all()


def test_python_code_that_draws_runs_once_however_many_passes_need_its_results():
    def twins(x):
        return (x + np.float32(np.random.rand()),) * 2

    def difference(x):
        drawn = tf.numpy_function(twins, [tf.stop_gradient(x)], [tf.float32] * 2)
        first, second = (tf.stop_gradient(tf.reshape(each, tf.shape(x))) for each in drawn)
        return (
            x + tf.reduce_mean(first, 0) - tf.reduce_mean(second + 0 * tf.math.reduce_std(first), 0)
        )

    assert_close(doing(difference).by_us(micro_batch_size=3)[0], Case(dense).by_keras()[0])


def test_a_graph_that_cannot_be_partitioned_runs_on_the_gathered_batch(monkeypatch):
    monkeypatch.setattr(Partitioner, "_made", mock.Mock(side_effect=Unsplittable))
    assert_same(CASES["lstm"].by_us(InMemory(2)), by_keras("lstm"))


def test_the_ops_of_a_call_of_cudnn_see_one_micro_batch(monkeypatch):
    """A stand-in takes the kernel's place, with an op that has no rule, as cuDNN's has none."""

    def gru(
        inputs,
        initial_state,
        kernel,
        recurrent_kernel,
        bias,
        mask,
        time_major,
        go_backwards,
        return_sequences,
    ):
        last = tf.map_fn(tf.tanh, inputs[:, -1] @ kernel[:, :2] + initial_state)
        return last, last[:, tf.newaxis], [last]

    module = patches.CUDNN_CALLS[1].owner
    assert inspect.signature(gru) == inspect.signature(module._cudnn_gru)
    monkeypatch.setattr(module, "_cudnn_gru", gru)
    monkeypatch.setattr(module, "cudnn_ok", lambda *_, **__: True)
    case, notices = Case(lambda: [keras.layers.GRU(2)], SERIES), Notices()
    assert_same(case.by_us(InMemory(2), notices), case.by_keras())
    assert not notices.said


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("batch norm", {"jit_compile": True}),
        ("contrastive", {"jit_compile": True, "micro_batch_size": 2}),
        ("texts padded to the longest", {"sparse_updates": True}),
        ("masked batch norm", {"shard_embeddings": True, "shard_optimizer": True}),
        ("batch norm of images", {"recompute": True}),
    ],
    ids=str,
)
def test_meetings_go_with_other_features(name, options):
    assert_same(CASES[name].by_us(InMemory(2), **options), by_keras(name))


@pytest.mark.parametrize("name", ["contrastive", "batch norm of images"])
def test_exact_mode_keeps_its_bits_through_meetings(name):
    options = {"exact": True, "micro_batch_size": 2, "batch_norm_size": BATCH}
    one, three = (CASES[name].by_us(InMemory(replicas), **options) for replicas in (1, 3))
    assert_close(three[0], one[0], within=0)
    assert three[1:] == one[1:]


def test_a_batch_that_is_cut_keeps_the_padding_of_the_whole():
    class Sequences(Source):
        lengths = np.arange(1, 9)

        def __len__(self):
            return 8

        def read(self, indices):
            lengths = self.lengths[indices]
            return np.float32(np.arange(lengths.max()) < lengths[:, None])[..., None], np.stack(
                [lengths / 8] * 2, 1
            )

    def trained(**settings):
        task = SupervisedTask(
            lambda: keras.Sequential([keras.Input((None, 1)), *pooled()]), "mse", Sequences()
        )
        return Trainer(task, global_batch_size=4, train_steps=2, **settings).train().model

    assert_close(trained(micro_batch_size=1).get_weights(), trained().get_weights())


def test_a_custom_gradient_under_a_weighted_mean_is_not_computed_twice():
    def trained(**settings):
        def model():
            return keras.Sequential([keras.Input((3,)), *dense(keras.layers.Dense(4, "silu"))])

        data = POINTS[:8], TARGETS[:8], np.linspace(0.1, 2, 8, dtype="float32")
        trainer = Trainer(SupervisedTask(model, "mse", data), optimizer="sgd", **settings)
        trainer.global_batch_size, trainer.train_steps = 8, 2
        return trainer.train(_observer=notices).model.get_weights()

    notices = Notices()
    assert_close(trained(micro_batch_size=2), trained(run_eagerly=True))
    assert not any("passes" in each for each in notices.said)


def test_a_loss_that_keeps_state_outside_the_model_is_refused():
    centre = keras.Variable(np.zeros(2, "float32"), trainable=False, name="centre")

    def loss(y, prediction):
        centre.assign(0.5 * centre + 0.5 * tf.reduce_mean(prediction, 0))
        return tf.reduce_sum((prediction - centre - y) ** 2, -1)

    with pytest.raises(ConfigError, match="changes centre, which is not one of the model's"):
        Case(dense, loss=loss).by_us()


def test_tokens_that_meet_but_differ_in_length_are_refused():
    def rows():
        yield from ((np.ones((n, 1), "float32"), np.ones(2, "float32")) for n in (2, 2, 3, 3))

    def model():
        return keras.Sequential([keras.Input((None, 1)), *pooled(Does(lambda x: tf.roll(x, 1, 0)))])

    signature = tf.TensorSpec([None, 1]), tf.TensorSpec([2])
    data = tf.data.Dataset.from_generator(rows, output_signature=signature).batch(2)
    with pytest.raises(ConfigError, match="differ in length"):
        Trainer(SupervisedTask(model, "mse", data), global_batch_size=4, train_steps=1).train()
