"""`GradAccumModel`'s Keras interface, in one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from compat.keras_fit import problems
from compat.keras_fit.problems import CLASSES, FEATURES, QUIET, TOKENS, WEIGHTS, assert_close

from neurst_like import ConfigError, GradAccumModel, TrainingError
from support.problems import random, scalar


@pytest.fixture(scope="module")
def classifier():
    model = GradAccumModel(problems.classifier(), micro_batch_size=3)
    return problems.compile_classifier(model, jit_compile=False)


def test_each_of_kerass_reductions_is_kept_while_sequence_lengths_vary():
    def train(wrap, **options):
        keras.utils.set_random_seed(0)
        tokens = keras.Input([None], dtype="int64")
        embedded = keras.layers.Embedding(6, 2, mask_zero=True)(tokens)
        pooled = keras.layers.GlobalAveragePooling1D()(embedded)
        heads = [
            keras.layers.Dense(2, name=name)(source)
            for name, source in (("each", embedded), ("weighed", pooled), ("summed", pooled))
        ]
        model = wrap(keras.Model(tokens, heads))
        losses = [
            keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1),
            keras.losses.Huber(reduction="mean_with_sample_weight"),
            keras.losses.MeanSquaredError(reduction="sum"),
        ]
        model.compile(keras.optimizers.SGD(0.1), losses, [1.0, 2.0, 0.1], **options)

        def batches():
            for rows, length in ((slice(8), 5), (slice(8, 16), 3), (slice(16, 22), 4)):
                x, y, weights = TOKENS[rows, :length], FEATURES[rows, :2], WEIGHTS[rows]
                yield x, (x % 2, y, y), (np.ones(x.shape), weights, weights)

        return model.fit(batches(), **QUIET).history, model.get_weights()

    ours = train(lambda model: GradAccumModel(model, update_cycle=4), jit_compile=False)
    assert_close(ours, train(lambda model: model, run_eagerly=True))


def test_callbacks_hear_of_every_batch_and_save_plain_keras(classifier, tmp_path):
    heard = []
    callbacks = [
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: heard.append((batch, sorted(logs)))
        ),
        keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"),
        keras.callbacks.EarlyStopping("val_accuracy", min_delta=1.0),
    ]
    history = classifier.fit(
        FEATURES, CLASSES, 8, epochs=5, validation_split=0.25, callbacks=callbacks, verbose=0
    )
    assert history.epoch == [0, 1]
    assert heard == [(batch, ["accuracy", "loss"]) for batch in (0, 1)] * 2
    saved = keras.saving.load_model(tmp_path / "last.keras")
    assert type(saved) is keras.Sequential
    np.testing.assert_equal(saved.get_weights(), classifier.get_weights())
    assert int(saved.optimizer.iterations) == int(classifier.optimizer.iterations) > 0
    assert len(saved.evaluate(FEATURES, CLASSES, verbose=0)) == 2
    assert not hasattr(classifier.model, "optimizer")


def test_two_calls_go_on_as_one_and_epochs_of_steps_go_on_through_the_data(classifier):
    def weights_after(*fits):
        classifier.set_weights(start)
        classifier.optimizer.iterations.assign(0)
        for arguments in fits:
            classifier.fit(FEATURES, CLASSES, 6, verbose=0, **arguments)
        return classifier.get_weights()

    start = classifier.get_weights()
    whole = weights_after({"epochs": 2})
    np.testing.assert_equal(weights_after({}, {}), whole)
    np.testing.assert_equal(weights_after({"epochs": 4, "steps_per_epoch": 2}), whole)
    assert not np.allclose(weights_after({"epochs": 2, "shuffle": False})[0], whole[0])


def test_every_validation_scores_the_same_batches(classifier):
    held_out = tf.data.Dataset.from_tensor_slices((FEATURES, CLASSES)).batch(4).repeat()
    still = keras.callbacks.LearningRateScheduler(lambda _: 0.0)
    arguments = {"validation_data": held_out, "validation_steps": 2, "callbacks": [still]}
    history = classifier.fit(FEATURES, CLASSES, 8, epochs=3, **arguments, **QUIET).history
    classifier.optimizer.learning_rate = 0.5
    loss, _ = classifier.test_on_batch(FEATURES[:8], CLASSES[:8])
    assert history["val_loss"] == pytest.approx([loss] * 3)


def test_single_batches_are_trained_on_and_scored_as_in_keras(classifier):
    plain = problems.compile_classifier(problems.classifier(), run_eagerly=True)
    classifier.set_weights(plain.get_weights())

    def steps(model):
        logs = [model.train_on_batch(FEATURES[rows], CLASSES[rows]) for rows in np.s_[:8, 8:13]]
        return logs, model.test_on_batch(FEATURES, CLASSES, return_dict=True), model.get_weights()

    assert_close(steps(classifier), steps(plain))


def test_a_loss_that_is_not_finite_names_the_users_row(classifier):
    x = FEATURES.copy()
    x[17] = np.nan
    with pytest.raises(TrainingError, match=r"\b17 of the training data"):
        classifier.fit(x, CLASSES, 8, verbose=0)


def test_batches_of_changing_kinds_are_trained_on_and_scored_as_by_keras():
    ours, plain = GradAccumModel(scalar(), micro_batch_size=2), scalar()
    for model in ours, plain:
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"], jit_compile=False)
    x, y = random(4, 1), random(4, 1, seed=1)
    batches = [(x, y), (y, x), (x[:3], y[:3]), (x, y, y[:, 0]), (tf.constant(x), np.float64(y))]
    for batch in batches:
        for call in "train_on_batch", "test_on_batch":
            assert_close(getattr(ours, call)(*batch), getattr(plain, call)(*batch))
    assert_close(ours.get_weights(), plain.get_weights())


def test_a_callbacks_own_steps_stay_out_of_the_next_epochs_logs():
    def losses(model):
        x, y = random(8, 1), random(8, 1, seed=1)
        replay = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: model.train_on_batch(y, x))
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
        return model.fit(x, y, 4, 2, verbose=0, callbacks=[replay], shuffle=False).history["loss"]

    assert_close(losses(GradAccumModel(scalar())), losses(scalar()))


def test_a_callback_can_stop_an_evaluation():
    class Stop(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = batch == 1

    model = GradAccumModel(scalar())
    model.compile("sgd", "mae")
    values = np.arange(8.0)
    assert model.evaluate(values, values, 2, verbose=0, callbacks=[Stop()]) == 1.5
    assert model.evaluate(values, values, 2, verbose=0) == 3.5


def test_mistakes_are_named(classifier):
    examples = tf.data.Dataset.from_tensor_slices((FEATURES, CLASSES))
    fresh = GradAccumModel(problems.classifier())
    for words, call in {
        "compile": lambda: fresh.fit(FEATURES, CLASSES),
        "Did you mean 'mse'": lambda: fresh.compile(loss="mes"),
        "doesn't fit the model": lambda: classifier.fit(FEATURES[:, :2], CLASSES),
        "needs targets": lambda: classifier.evaluate(FEATURES),
        "call its batch": lambda: classifier.fit(examples),
        "never ends": lambda: classifier.fit(examples.batch(2).repeat()),
        "has no examples": lambda: classifier.fit(examples.take(0).batch(2)),
        "needs arrays": lambda: classifier.fit(examples.batch(2), validation_split=0.5),
    }.items():
        with pytest.raises(ConfigError, match=words):
            call()


def test_a_metric_of_ones_own_is_left_as_keras_leaves_it():
    def results(wrap):
        model, total = wrap(scalar()), keras.metrics.MeanAbsoluteError()
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=[total], jit_compile=False)
        x = np.arange(6, dtype="float32")[:, None] / 6
        model.fit(x, x + 1, 3, epochs=2, shuffle=False, verbose=0)
        found = [float(total.result())]
        model.evaluate(x, -x, verbose=0)
        found.append(float(total.result()))
        history = model.fit(x, x + 1, 3, shuffle=False, verbose=0).history
        return [*found, *history["mean_absolute_error"]]

    assert results(GradAccumModel) == pytest.approx(results(lambda model: model))
