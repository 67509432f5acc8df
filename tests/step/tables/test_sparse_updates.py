"""`sparse_updates` on one replica: its arithmetic, and what it refuses."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from neurst_like import ConfigError, GradAccumModel, LocalSteps, Pruning, TrainingError
from support import table_models

BATCHES = np.array([[1, 1, 2, 5], [2, 3, 3, 3], [1, 5, 5, 2]])
TARGETS = np.array([[3.0], [-2.0], [1.0], [4.0]], np.float32)


class Damped(optimizers.Optimizer):
    """Element-wise, which nothing but its update shows."""

    def build(self, variables):
        super().build(variables)
        self.totals = self.add_optimizer_variables(variables, "total", "ones")

    def update_step(self, gradient, variable, learning_rate):
        total = self.totals[self._get_variable_index(variable)]
        self.assign_add(total, keras.ops.abs(gradient))
        variable.assign_sub(learning_rate * gradient / total)


OPTIMIZERS = {
    "SGD": lambda: optimizers.SGD(0.1, clipvalue=0.3),
    "Nesterov": lambda: optimizers.SGD(0.1, 0.9, nesterov=True, global_clipnorm=0.5),
    "Adagrad": lambda: optimizers.Adagrad(optimizers.schedules.ExponentialDecay(0.3, 1, 0.5)),
    "Adam": lambda: optimizers.Adam(0.1, beta_2=0.5, amsgrad=True, clipnorm=0.2),
    "AdamW": lambda: optimizers.AdamW(0.1, weight_decay=0.3),
    "Ftrl": lambda: optimizers.Ftrl(0.3, -0.6, 0.1, 0.01, 0.02, 0.03, 0.04),
    **{
        name: functools.partial(getattr(optimizers, name), 0.1)
        for name in ("RMSprop", "Adadelta", "Adamax", "Nadam", "Lion", "ScheduleFreeAdamW")
    },
    "own": lambda: Damped(0.1, weight_decay=0.2),
    "several": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Lamb(0.1), {".*table.*": optimizers.Nadam(0.1)})
    ),
}


def small(head=True, **arguments):
    keras.utils.set_random_seed(0)
    table = layers.Embedding(7, 3 if head else 1, "random_normal", name="table", **arguments)
    return keras.Sequential([keras.Input((), dtype="int32"), table, *[layers.Dense(1)] * head])


def wrapped(model, optimizer="sgd", **options):
    model = GradAccumModel(model, sparse_updates=True, **options)
    model.compile(optimizer, "mse")
    return model


def keras_on_the_rows(model, optimizer):
    """Keras's own step, after which the rows that it didn't look up are put back."""
    optimizer.build(model.trainable_weights)
    by_row = [v for v in [*model.weights, *optimizer.variables] if v.shape[:1] == [7]]
    for ids in BATCHES:
        before = [variable.numpy() for variable in by_row]
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(ids) - TARGETS) ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply([tf.convert_to_tensor(gradient) for gradient in gradients])
        for variable, old in zip(by_row, before, strict=True):
            variable.assign(np.where(np.isin(range(7), ids)[:, None], variable.numpy(), old))
    return [variable.numpy() for variable in [*model.weights, *optimizer.variables]]


@pytest.mark.parametrize(
    ("name", "head", "eager"),
    [
        *((name, True, name not in ("Nesterov", "own", "several")) for name in OPTIMIZERS),
        *(("AdamW", False, False), ("Nadam", False, True)),
    ],
)
def test_the_rows_that_were_looked_up_get_keras_update_and_no_others_change(name, head, eager):
    optimizer = OPTIMIZERS[name]()
    model = wrapped(small(head), optimizer, micro_batch_size=2, run_eagerly=eager)
    model.fit(BATCHES.ravel(), np.tile(TARGETS, (3, 1)), 4, shuffle=False, verbose=0)
    expected = keras_on_the_rows(small(head), OPTIMIZERS[name]())
    found = [variable.numpy() for variable in [*model.model.weights, *optimizer.variables]]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(found[0][[0, 4, 6]], small(head).get_weights()[0][[0, 4, 6]])


def test_under_xla_and_clipping_plain_sgd_gives_the_weights_of_a_dense_step():
    def weights(**settings):
        optimizer = optimizers.SGD(0.5)
        settings |= {"clip_norm": 0.5, "clip_value": 0.2, "validation": table_models.data(10)}
        result = table_models.train(optimizer=optimizer, **settings)
        return [*result.model.get_weights(), result.metrics["loss"]]

    pairs = zip(weights(sparse_updates=True, jit_compile=True), weights(), strict=True)
    for sparse, dense in pairs:
        np.testing.assert_allclose(sparse, dense, rtol=1e-4, atol=1e-6)


class Words(keras.Model):
    """Its second table's ids follow the shape of the first one's rows."""

    def __init__(self, use=lambda model, rows: rows):
        super().__init__()
        self.words = layers.Embedding(7, 2, mask_zero=True, activity_regularizer="l2", name="words")
        self.places = layers.Embedding(4, 2, name="places")
        self.use = use

    def call(self, ids):
        rows = self.words(ids)
        places = self.places(keras.ops.arange(keras.ops.shape(rows)[1]))
        return self.use(self, layers.add([rows, keras.ops.broadcast_to(places, tf.shape(rows))]))


def test_a_masked_subclassed_model_with_a_frozen_table_trains_as_a_dense_one():
    ids = np.array([[1, 2, 0], [3, 0, 0], [4, 4, 5], [6, 1, 0]])

    def weights(**options):
        keras.utils.set_random_seed(0)
        model = GradAccumModel(Words(), update_cycle=2, freeze_variables="places", **options)
        model.compile(optimizers.SGD(0.5), "mse")
        model.fit(ids, np.ones((4, 3, 2)), 4, epochs=2, verbose=0)
        return model.get_weights()

    for sparse, dense in zip(weights(sparse_updates=True), weights(), strict=True):
        np.testing.assert_allclose(sparse, dense, rtol=1e-5)


@pytest.mark.parametrize("wrong", [7, -1])
def test_an_id_out_of_range_is_named_and_its_step_is_not_taken(wrong):
    model = wrapped(small(), optimizers.LossScaleOptimizer(optimizers.SGD()))
    ids = np.array([*[1] * 70, wrong, 2])
    message = f"The id {wrong} is out of range for .*table/embeddings, whose ids go from 0 to 6"
    with pytest.raises(ConfigError, match=f"^Step 18 was not taken. {message}"):
        model.fit(ids, np.ones(72), 4, shuffle=False, verbose=0)
    assert int(model.optimizer.inner_optimizer.iterations) == 17
    with pytest.raises(ConfigError, match=message):
        model.evaluate(ids, np.ones(72), verbose=0)


def tied(model, rows):
    return rows + keras.ops.mean(model.words.embeddings)


def chained(model, rows):
    return model.places(keras.ops.argmax(rows, -1))


def in_a_branch(model, rows):
    return tf.cond(tf.size(rows) > 0, lambda: rows + model.places(tf.constant(0)), lambda: rows)


REFUSED = {
    r"^The table .*words/embeddings at .*updates.py:\d+ is used as a whole, as tied": Words(tied),
    r"places/embeddings at .* are computed from rows of .*embeddings": Words(chained),
    r"^The table .*places/embeddings is looked up at .* inside a tf.cond": Words(in_a_branch),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_use_of_a_table_that_is_no_plain_lookup_is_refused(message):
    with pytest.raises(ConfigError, match=message):
        wrapped(REFUSED[message]).fit(np.ones((2, 3), int), np.ones((2, 3, 2)), verbose=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wrapped(small(), optimizers.Lamb()), "Lamb can't update only some rows.*op Sum"),
        (lambda: wrapped(small(), optimizers.Muon()), "Muon can't update only some rows"),
        (lambda: wrapped(small(), optimizers.Adam(use_ema=True)), "use_ema"),
        (lambda: wrapped(small(embeddings_regularizer="l2")), "table has an embeddings_regul"),
        (lambda: wrapped(small(embeddings_constraint="unit_norm")), "has an embeddings_constr"),
        (lambda: wrapped(small(lora_rank=1)), "has LoRA"),
        (lambda: wrapped(small(), pruning=Pruning(include=None)), "Pruning would rewrite"),
        (lambda: wrapped(small(), compression=LocalSteps()), "Local steps average whole"),
    ],
)
def test_what_works_on_whole_tables_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make().fit(BATCHES[0], TARGETS, verbose=0)


def test_a_gradient_that_is_not_finite_is_explained_and_changes_no_row():
    model = wrapped(small())
    targets = np.array([*[1.0] * 11, np.nan])
    with pytest.raises(TrainingError, match="look at the loss and the targets"):
        model.fit(np.array([*[1] * 11, 4]), targets, 4, shuffle=False, verbose=0)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
