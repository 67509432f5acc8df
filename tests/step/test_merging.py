"""Metrics, added losses and assigned weights that are not plain means, against plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from neurst_like import ConfigError, GradAccumModel, SupervisedTask, Trainer
from support import merging
from support.cases import Records
from support.groups import TWO_KINDS, groups, outcome
from support.merging import X, Y, network
from support.problems import Problem, assert_close


@pytest.fixture(scope="module")
def plain():
    return merging.fitted(lambda model: model)


@pytest.fixture(scope="module")
def accumulated():
    return merging.fitted(lambda model: GradAccumModel(model, micro_batch_size=3))


@pytest.mark.parametrize("name", merging.LOGS)
@pytest.mark.parametrize("stage", ["fit", "evaluate"])
def test_each_kind_of_metric_is_that_of_whole_batches(plain, accumulated, stage, name):
    # The least error is a difference of two float32 near 0.3, each good to 3e-8.
    near = 1e-7 if name == "least" else 0
    assert accumulated[stage][name] == pytest.approx(plain[stage][name], rel=1e-5, abs=near)


def test_each_kind_of_added_loss_and_assigned_weight_is_that_of_whole_batches(plain, accumulated):
    assert_close(accumulated["weights"], plain["weights"])


@groups(2, only=TWO_KINDS)
def test_replicas_merge_them_alike(plain, backend, replicas):
    for found in outcome(backend, replicas, "merging"):
        assert_close(found["weights"], plain["weights"])
        for stage in ("fit", "evaluate"):
            assert found[stage] == pytest.approx(plain[stage], rel=1e-5, abs=1e-7)


def test_a_tasks_sample_weights_leave_an_added_mean_alone():
    def model():
        return network(merging.Adds(lambda x: ops.mean(x * x)))

    problem = Problem(model, (X, Y, np.abs(X[:, 0])), batch=8)
    found = problem.train(micro_batch_size=2).model.get_weights()
    assert_close(found, problem.reference()[0].get_weights())


def test_a_sum_is_told_from_a_mean_though_the_weights_start_at_zero():
    def trained(wrap):
        zeros = layers.Dense(1, kernel_initializer="zeros")
        model = wrap(
            keras.Sequential([keras.Input((3,)), zeros, merging.Adds(lambda x: ops.sum(x * x))])
        )
        model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=False)
        model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
        return model.get_weights()

    assert_close(trained(lambda m: GradAccumModel(m, update_cycle=2)), trained(lambda m: m))


@pytest.mark.parametrize("exact", [False, True])
def test_a_metric_that_is_nan_is_reported_and_ends_nothing(exact):
    def recall(y, prediction):
        return ops.sum(y * ops.round(prediction)) / ops.sum(y)

    problem, records = Problem(network, (X, 0 * Y), batch=8), Records()
    trainer = problem.trainer(metrics=[recall, "mae"], update_cycle=2, exact=exact)
    model = trainer.train(_observer=records).model
    assert np.isnan(records.lines[-1]["recall"])
    assert np.isfinite(records.lines[-1]["mae"])
    assert_close(model.get_weights(), problem.reference()[0].get_weights())


def test_a_stateful_layer_is_refused_by_name():
    rnn = layers.SimpleRNN(2, stateful=True, name="memory")
    model = GradAccumModel(keras.Sequential([keras.Input((3, 1), batch_size=8), rnn]))
    model.compile("sgd", "mse")
    with pytest.raises(ConfigError, match="memory is stateful, which is not supported"):
        model.fit(X[:16, :, None], X[:16, :2], batch_size=8, verbose=0)


def test_a_task_refuses_a_model_whose_own_loss_it_would_drop():
    class Pulled(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + ops.sum(self.weights[0])

    task = SupervisedTask(lambda: Pulled([keras.Input((3,)), layers.Dense(1)]), "mse", (X, Y))
    with pytest.raises(ConfigError, match=r"compute_loss of its own.*KerasTask"):
        Trainer(task, global_batch_size=8, train_steps=1).train()


@groups(2, only=["byteps"])
def test_exact_fit_sends_a_table_the_same_way_on_any_replica_count(backend, replicas):
    assert set(outcome(backend, replicas, "table_at_the_edge")) == {merging.table_at_the_edge()}


def test_a_draw_in_a_loop_or_with_no_seed_is_new_each_time_and_follows_the_runs_seed():
    class Draws(layers.Layer):
        def call(self, x):
            draw = lambda _, last: ops.stack([last[1], keras.random.normal(())])  # noqa: E731
            pair = ops.fori_loop(0, 2, draw, ops.zeros(2))
            return x * 0 + (pair[0] - pair[1]) * tf.random.uniform(())

        def compute_output_shape(self, shape):
            return shape

    def losses():
        model = lambda: keras.Sequential([keras.Input((3,)), layers.Dense(1), Draws()])  # noqa: E731
        records = Records()
        problem = Problem(model, (X, 0 * Y), batch=1)
        problem.trainer(summary_steps=1).train(_observer=records)
        assert not records.warnings
        return [line["loss"] for line in records.lines]

    first = losses()
    assert len(set(first)) == 3
    assert all(first)
    assert losses() == first
