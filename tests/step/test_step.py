"""The step's options, on one replica."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError, Source, SupervisedTask, TrainingError
from neurst_like.step.core.accumulation import Contribution
from support import problems
from support.cases import Records
from support.problems import Problem


def assert_matches_reference(problem, **settings):
    found = problem.train(**settings).model.get_weights()
    for ours, theirs in zip(found, problem.reference()[0].get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_xla_gives_the_reference_too():
    assert_matches_reference(problems.WEIGHTED, micro_batch_size=4, jit_compile=True)


def test_clipping_by_value_and_an_activity_regulariser_match_the_reference():
    def model():
        hidden = layers.Dense(4, activity_regularizer=keras.regularizers.L2(0.1))
        return keras.Sequential([keras.Input((3,)), hidden, layers.Dense(1)])

    problem = Problem(model, problems.ADAMW.data, settings={"clip_value": 0.2})
    assert_matches_reference(problem, micro_batch_size=3)


@pytest.mark.parametrize("name", ["Adafactor", "Ftrl", "Lamb", "Muon", "Nadam"])
def test_optimizers_with_unusual_state_match_the_reference(name):
    optimizer = getattr(keras.optimizers, name)
    problem = Problem(problems.mlp, problems.ADAMW.data, lambda: optimizer(0.01))
    assert_matches_reference(problem, update_cycle=2)


def test_frozen_variables_stay_as_they_were():
    keras.utils.set_random_seed(1)
    before = problems.mlp().get_weights()
    after = problems.ADAMW.train(freeze_variables="/a/").model.get_weights()
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [
        *(True, True),
        *(False, False),
    ]


def test_moving_statistics_are_the_mean_over_micro_batches():
    def model():
        return keras.Sequential([keras.Input((1,)), layers.BatchNormalization(momentum=0.5)])

    x = np.array([[1], [3], [10], [30]], np.float32)
    trained = Problem(model, (x, x), batch=4, steps=1).train(micro_batch_size=1).model
    assert trained.layers[0].moving_mean.numpy() == pytest.approx(0.5 * 11)
    assert trained.layers[0].moving_variance.numpy() == pytest.approx(0.5)  # One example has none.


def test_no_activation_is_larger_than_a_micro_batch_even_where_examples_meet(monkeypatch):
    def model():
        hidden = [layers.Dense(5), layers.BatchNormalization(), layers.Dropout(0.5)]
        return keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1)])

    graphs, call = [], Contribution.call
    monkeypatch.setattr(
        Contribution, "call", lambda self, *a: graphs.append(self.function.graph) or call(self, *a)
    )
    Problem(model, problems.ADAMW.data, batch=96).train(micro_batch_size=4, batch_norm_size=96)
    ops = [op for graph in graphs for op in graph.get_operations()]
    matrices = {tuple(t.shape) for op in ops for t in op.outputs if t.shape.rank == 2}
    assert (4, 5) in matrices
    assert {length for shape in matrices for length in shape} <= {1, 3, 4, 5}


def test_a_task_may_branch_on_a_tensor():
    class Branching(SupervisedTask):
        def prepare(self, batch, seed, training):
            x, y = batch
            if tf.reduce_sum(x * x) > 0:
                x = x * 2
            return x, y, None

    x, y = problems.ADAMW.data
    trainer = problems.ADAMW.trainer()
    trainer.task = Branching(problems.mlp, "mse", (x / 2, y))
    assert trainer.train().weights_sha256 == problems.ADAMW.train().weights_sha256


def test_a_looped_rnn_draws_its_recurrent_dropout_from_the_seed():
    def model():
        return keras.Sequential([keras.Input((3, 2)), layers.LSTM(1, recurrent_dropout=0.5)])

    data = np.ones((1, 3, 2), np.float32), np.ones((1, 1), np.float32)
    problem, records = Problem(model, data, lambda: keras.optimizers.SGD(0.0), batch=1), Records()
    for _ in range(2):
        problem.trainer(train_steps=8, summary_steps=1).train(_observer=records)
    losses = [line["loss"] for line in records.lines]
    assert len(set(losses)) > 1
    assert losses[:8] == losses[8:]


def test_arrays_a_source_and_a_dataset_give_the_same_weights():
    x, y = problems.ADAMW.data

    class Rows(Source):
        def __len__(self):
            return len(x)

        def read(self, indices):
            return x[indices], y[indices]

    dataset = tf.data.Dataset.from_tensor_slices((x, y))
    hashes = {
        dataclasses.replace(problems.ADAMW, data=data).train(train_steps=7).weights_sha256
        for data in [(x, y), Rows(), dataset.batch(5, drop_remainder=False)]
    }
    assert len(hashes) == 1


@pytest.mark.parametrize("exact", [False, True])
def test_a_loss_that_is_not_finite_names_the_step_and_reaches_no_checkpoint(tmp_path, exact):
    class Poison(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                self.model.weights[-1].assign([np.nan])

    settings = {"checkpoint_steps": 1, "update_cycle": 2, "exact": exact, "callbacks": [Poison()]}
    with pytest.raises(TrainingError, match="At step 3, the loss is not finite"):
        problems.ADAMW.train(tmp_path, train_steps=5, **settings)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["1", "2"]


def test_weights_that_the_last_update_overflows_reach_no_checkpoint(tmp_path):
    problem = dataclasses.replace(
        problems.TEN_AND_MINUS_TWO, optimizer=lambda: keras.optimizers.SGD(3e38)
    )
    with pytest.raises(TrainingError, match=r"At step 1, .*kernel is not finite"):
        problem.train(tmp_path)
    assert not list(tmp_path.glob("checkpoints/*")) + list(tmp_path.glob("*.keras"))


def numpy_model():
    def passed(x):
        return tf.ensure_shape(tf.numpy_function(lambda a: a, [x], x.dtype), x.shape)

    return keras.Sequential([keras.Input((3,)), layers.Lambda(passed, (3,)), layers.Dense(1)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"micro_batch_size": 5}, "does not divide global_batch_size = 12. Try .* = 4"),
        ({"micro_batch_size": 4, "update_cycle": 2}, "don't make global_batch_size"),
        ({"micro_batch_size": 0}, "must be a positive whole number"),
        ({"freeze_variables": "nothing"}, "matches no variable. The model has .*kernel"),
        ({"freeze_variables": "."}, "nothing to train"),
        ({"train_epochs": 1}, "Set one of"),
        ({"metrics": ["acuracy"]}, "Did you mean 'accuracy'"),
        ({"callbacks": [keras.callbacks.EarlyStopping]}, "with the brackets"),
        ({"validation": (np.zeros((4, 9)), np.zeros(4))}, "validation data.*doesn't fit"),
        ({"validation": (np.zeros((4, 3)), np.zeros(5))}, r"\[4, 5\] rows"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(change, message):
    with pytest.raises(ConfigError, match=message):
        problems.ADAMW.train(**change)


def test_forcing_xla_on_a_model_that_it_cannot_compile_is_an_error():
    with pytest.raises(ConfigError, match="XLA can't compile"):
        Problem(numpy_model, problems.ADAMW.data).train(jit_compile=True)
