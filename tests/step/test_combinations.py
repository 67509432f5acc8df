"""Features that go together because neither knows of the other."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from keras.optimizers import SGD, LossScaleOptimizer

from neurst_like import ConfigError, GradAccumModel, KerasTask, LoRA, Trainer, sharded_embeddings
from neurst_like.api.backend import Alone
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.scatter import ScatteredSum
from support import table_models
from support.in_memory import InMemory
from support.own_models import MODELS, ExtraTerm, OwnStep, bare_epoch, compiled, seeded
from support.problems import assert_close, integers, random

LOOKUPS = table_models.data(21)
POINTS = random(21, 3), integers(3, 21)
SPARSE = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


class OwnLoss(OwnStep):
    train_step = keras.Model.train_step

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight) + 0.1 * ops.mean(y_pred**2)


class OwnMetrics(OwnStep):
    train_step = keras.Model.train_step

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, y_pred, sample_weight) | {"top": ops.max(y_pred)}


class ClipsByHand(OwnStep):
    def edited(self, gradients):
        clipped, norm = tf.clip_by_global_norm(gradients, 0.5)
        return clipped, {"norm": norm}


def classifier():
    hidden = [layers.Dense(32, "tanh", name="hidden"), layers.Dense(16, "tanh")]
    return keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(3)])


def keras_epoch(build, data, **arguments):
    model = seeded(build)
    history = model.fit(*data, batch_size=8, shuffle=False, verbose=0, **arguments).history
    return model.get_weights(), {name: values[0] for name, values in history.items()}


def our_epoch(build, data, backend=None, **options):
    learner, logs = bare_epoch(build, data, backend or Alone(), micro_batch_size=2, **options)
    return learner.model.get_weights(), logs


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    assert found[1] == pytest.approx(expected[1], rel=1e-4)


def with_tables(kind, optimizer=lambda: SGD(0.1)):
    return compiled(kind.around(table_models.model), optimizer=optimizer)


@pytest.mark.parametrize(
    ("kind", "replicas", "options"),
    [
        (OwnStep, 1, {"sparse_updates": True, "run_eagerly": True}),
        (OwnStep, 2, {"shard_embeddings": True, "jit_compile": True, "recompute": True}),
        (OwnLoss, 2, {"sparse_updates": True, "shard_optimizer": True}),
        (OwnMetrics, 3, {"shard_embeddings": True}),
    ],
    ids=str,
)
def test_an_own_method_with_tables_takes_keras_step(kind, replicas, options):
    """Under plain SGD, a row that is not looked up stays as it is in Keras too."""
    found = our_epoch(with_tables(kind), LOOKUPS, InMemory(replicas), **options)
    assert_same(found, keras_epoch(with_tables(kind), LOOKUPS))


def test_a_masked_model_that_its_own_step_builds_has_its_table_split():
    build, data = compiled(ExtraTerm, SPARSE, lambda: SGD(0.1)), MODELS["extra_term"][1]
    learner, logs = bare_epoch(build, data, InMemory(2), shard_embeddings=True)
    assert shards.of(learner.model.embedding.embeddings)
    assert_same((learner.model.get_weights(), logs), keras_epoch(build, data))


def test_a_step_that_clips_and_logs_its_gradients_sees_all_of_a_split_tables_rows():
    """Keras would count a row that is looked up twice as two rows, so the reference is ours."""
    build = with_tables(ClipsByHand)
    found = our_epoch(build, LOOKUPS, InMemory(3), shard_embeddings=True, jit_compile=True)
    assert found[1]["norm"] > 0.5
    assert_same(found, our_epoch(build, LOOKUPS))


@pytest.mark.parametrize("name", ["Nadam", "ScheduleFreeAdamW"])
def test_split_tables_keep_the_bits_of_whole_ones_under_an_own_step(name):
    build = with_tables(OwnStep, lambda: getattr(keras.optimizers, name)(0.05))
    options = {"exact": True, "clip_norm": 0.5}
    split = our_epoch(build, LOOKUPS, InMemory(3), shard_embeddings=True, **options)
    np.testing.assert_equal(split, our_epoch(build, LOOKUPS, sparse_updates=True, **options))


def test_tables_are_clipped_under_a_loss_scale_and_skip_an_overflow():
    options = {"clip_norm": 0.5, "clip_value": 0.2}
    data = LOOKUPS[0], np.where(np.arange(21)[:, None] < 8, 1e3, LOOKUPS[1] / 8).astype("float32")
    scaled = with_tables(OwnStep, lambda: LossScaleOptimizer(SGD(0.1), 2.0**120))
    found, _ = our_epoch(scaled, data, InMemory(2), shard_embeddings=True, **options)
    rest = keras.tree.map_structure(lambda array: array[8:], data)
    assert_close(found, our_epoch(with_tables(OwnStep), rest, **options)[0])


class MakesDense(OwnStep):
    def edited(self, gradients):
        return [tf.convert_to_tensor(gradient) / 2 for gradient in gradients], {}


class UsesOldRows(OwnStep):
    def train_step(self, data):
        before = self(data[0])
        super().train_step(data)
        return {"moved": ops.mean((self(data[0]) - before) ** 2)}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (MakesDense, r"applied at .*own_models.py:\d+ has been made dense"),
        (UsesOldRows, "are used after the table has been updated"),
    ],
)
def test_what_an_own_step_cannot_do_with_rows_is_an_error(kind, message):
    with pytest.raises(ConfigError, match=message):
        our_epoch(with_tables(kind), LOOKUPS, sparse_updates=True)


@pytest.mark.parametrize(("kind", "one_hot"), [(OwnStep, False), (OwnLoss, True)])
def test_class_weights_reach_an_own_method_as_they_do_in_keras(kind, one_hot):
    loss = keras.losses.CategoricalCrossentropy(from_logits=True) if one_hot else SPARSE
    data = POINTS[0], np.eye(3, dtype="float32")[POINTS[1]] if one_hot else POINTS[1]
    build, weights = compiled(kind.around(classifier), loss), {0: 4.0, 1: 0.5}
    expected = keras_epoch(build, data, class_weight=weights | {2: 1.0})
    assert_same(our_epoch(build, data, class_weight=weights), expected)


@pytest.mark.parametrize(
    ("optimizer", "ours", "keras_own"),
    [
        (lambda **k: LossScaleOptimizer(SGD(0.1, **k), 2.0**9, 1), "clip_norm", "global_clipnorm"),
        (lambda **k: SGD(0.1, loss_scale_factor=100.0, **k), "clip_value", "clipvalue"),
    ],
)
def test_an_own_step_is_clipped_under_a_loss_scale_as_by_keras(optimizer, ours, keras_own):
    def build(**clipping):
        return compiled(OwnStep.around(classifier), SPARSE, lambda: optimizer(**clipping))

    expected = keras_epoch(build(**{keras_own: 0.02}), POINTS)
    assert_same(our_epoch(build(), POINTS, **{ours: 0.02}), expected)


@pytest.mark.parametrize(("kind", "is_scattered"), [(OwnStep, True), (ClipsByHand, False)])
def test_an_own_steps_gradients_are_reduce_scattered_unless_it_reads_them(kind, is_scattered):
    def optimizer():
        return LossScaleOptimizer(SGD(0.1, 0.9, global_clipnorm=0.2), 4.0)

    build = compiled(kind.around(classifier), SPARSE, optimizer)
    model = GradAccumModel(seeded(build), InMemory(3), shard_optimizer=True)
    model.fit(*POINTS, batch_size=8, shuffle=False, verbose=0)
    assert_close(model.get_weights(), keras_epoch(build, POINTS)[0])
    reducers = model.step_cache.current.hooks
    assert any(isinstance(reducer, ScatteredSum) for reducer in reducers) == is_scattered


@pytest.mark.parametrize("kind", [OwnLoss, keras.Model])
def test_a_trainers_class_weights_reach_a_compiled_model_as_in_keras(kind):
    def build():
        network = classifier()
        model = keras.Model(network.inputs[0], network.outputs[0])
        if kind is OwnLoss:
            model = kind(model)
            model(POINTS[0])
        model.compile(SGD(0.1), SPARSE, jit_compile=False)
        return model

    weights = {0: 4.0, 1: 0.5, 2: 1.0}
    settings = {"global_batch_size": 21, "micro_batch_size": 7, "train_steps": 2, "seed": 1}
    result = Trainer(KerasTask(build, POINTS), class_weight=weights, **settings).train()
    expected = seeded(build)
    expected.fit(*POINTS, batch_size=21, epochs=2, class_weight=weights, verbose=0)
    assert_close(result.model.get_weights(), expected.get_weights())


def test_split_tables_beside_lora_train_as_whole_ones_do():
    def weights(backend, **options):
        lora = LoRA(2, layers="hidden", also_train="users")
        with sharded_embeddings(backend):
            network = seeded(table_models.model)
        model = GradAccumModel(network, backend, lora=lora, **options)
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
        model.fit(*LOOKUPS, batch_size=8, shuffle=False, verbose=0)
        split = [weight.path for weight in network.weights if shards.of(weight)]
        assert split == ["users/embeddings"] * (backend.size > 1)
        return [weight.numpy() for weight in network.weights]

    assert_close(weights(InMemory(2), shard_embeddings=True), weights(Alone()))
