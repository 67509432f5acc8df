"""Models with a step of their own, against stock `fit` on whole batches."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import ops
from keras.optimizers import SGD

from neurst_like import ConfigError, GradAccumModel
from neurst_like.api.backend import Alone
from support import own_models, shared_job
from support.cases import Records
from support.groups import ENGINES
from support.own_models import MODELS, POINTS, Student, bare_epoch, compiled, seeded
from support.problems import assert_close

plain_keras = functools.cache(own_models.plain_keras)


# The GAN runs on every backend. Each other model meets one strategy, and one engine without.
FITS = {backend: ["gan-4"] for backend in ("single", *ENGINES)}
for _turn, _name in enumerate(MODELS):
    FITS[ENGINES[_turn % 4]].append(f"{_name}-1")
    if _name != "gan":
        FITS[ENGINES[(_turn + 2) % 4]].append(f"{_name}-4")


def assert_as_keras(name, weights, logs):
    expected_weights, expected_logs = plain_keras(name)
    assert_close(weights, expected_weights)
    assert logs == pytest.approx(expected_logs, abs=1e-5)


@pytest.mark.cluster
@pytest.mark.parametrize(("backend", "case"), [(b, case) for b in FITS for case in FITS[b]])
def test_fit_is_that_of_plain_keras_on_every_backend(backend, case):
    replicas = 1 if backend == "single" else 2
    job = shared_job.of_module(own_models.__name__, tuple(FITS[backend]), backend, replicas)
    for weights, logs in job[case]:
        assert_as_keras(case.partition("-")[0], weights, logs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gan", {"exact": True, "jit_compile": True}),
        ("gan", {"run_eagerly": True}),
        ("gradient_penalty", {}),
        ("mean_teacher", {}),
        ("sharpness_aware", {}),
        ("extra_term", {}),
    ],
    ids=str,
)
def test_micro_batches_make_the_step_of_the_whole_batch(name, options):
    records = Records()
    learner, logs = bare_epoch(*MODELS[name], Alone(), records, update_cycle=4, **options)
    assert_as_keras(name, learner.model.get_weights(), logs)
    assert not records.warnings


def test_fit_with_no_targets_hands_the_step_a_bare_tensor_as_keras_does():
    class Centre(keras.Model):
        def __init__(self):
            super().__init__()
            self.w = self.add_weight((3,), "ones")

        def train_step(self, x):
            with tf.GradientTape() as tape:
                loss = ops.mean(ops.sum((x - self.w) ** 2, axis=1))
            self.optimizer.apply(tape.gradient(loss, [self.w]), [self.w])
            return {"distance": loss}

    ours, theirs = compiled(Centre, None)(), compiled(Centre, None)()
    for model in (GradAccumModel(ours, update_cycle=2), theirs):
        model.fit(POINTS[0], batch_size=8, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), theirs.get_weights())


def test_a_test_step_scores_whole_batches():
    build, data = MODELS["extra_term"]
    learner, _ = bare_epoch(build, data, Alone(), update_cycle=1)
    found = GradAccumModel(learner.model, micro_batch_size=4).test_on_batch(*data, return_dict=True)
    assert found == pytest.approx(learner.model.test_on_batch(*data, return_dict=True))


def with_step(function):
    """A student whose `train_step` is `function(model, x, y, gradients)`."""

    class Own(Student):
        def __init__(self):
            super().__init__()
            self.count = self.add_weight((), "zeros", trainable=False)
            self.tracker = keras.metrics.Mean("tracked")

        def train_step(self, data):
            def gradients(reduce=ops.mean):
                with tf.GradientTape() as tape:
                    loss = self.optimizer.scale_loss(reduce((self(data[0]) - data[1]) ** 2))
                return tape.gradient(loss, self.trainable_weights)

            return function(self, *data, gradients) or {}

        def apply(self, gradients):
            self.optimizer.apply(gradients, self.trainable_weights)

    return Own


def sums_its_loss(model, x, y, gradients):
    size = ops.cast(ops.shape(x)[0], "float32")
    model.apply([gradient / size for gradient in gradients(ops.sum)])


def copies_every_other_step(model, x, y, gradients):
    def copy():
        for target, weight in zip(model.teacher.weights, model.student.weights, strict=True):
            target.assign(weight)

    model.apply(gradients())
    tf.cond(model.optimizer.iterations % 2 == 0, copy, lambda: None)


def counts_in_python(model, x, y, gradients):
    model.apply(gradients())
    model.count.assign_add(float(x.shape[0]))


def couples_its_examples(model, x, y, gradients):
    model.apply(gradients(ops.std))


def trains_on_a_metric(model, x, y, gradients):
    model.tracker.update_state(x)
    model.apply([gradient * model.tracker.result() for gradient in gradients()])


def overflowing():
    return keras.optimizers.LossScaleOptimizer(SGD(0.1), 2.0**127, dynamic_growth_steps=1)


def overflows_once(model, x, y, gradients):
    first = ops.cast(model.optimizer.scale_loss(tf.ones(())) > 2.0**126.5, "float32")
    model.apply(gradients(lambda errors: ops.mean(errors) * (1e-3 + first * 1e9)))


@pytest.mark.parametrize(
    ("step", "optimizer", "exact"),
    [
        (sums_its_loss, lambda: SGD(0.1), False),
        (copies_every_other_step, lambda: SGD(0.1), False),
        (counts_in_python, lambda: SGD(0.1), False),
        (couples_its_examples, lambda: SGD(0.1), False),
        (trains_on_a_metric, lambda: SGD(0.1), False),
        (overflows_once, overflowing, True),
    ],
)
def test_unusual_steps_are_those_of_plain_keras(step, optimizer, exact):
    build, data = compiled(with_step(step), optimizer=optimizer), [a[:16] for a in POINTS]
    model = seeded(build)
    for rows in (slice(8), slice(8, None)):
        model.train_step(tuple(tf.constant(array[rows]) for array in data))
    learner, _ = bare_epoch(build, tuple(data), Alone(), micro_batch_size=4, exact=exact)
    assert_close(learner.model.get_weights(), model.get_weights())


def test_noise_on_the_gradient_is_drawn_once_a_step_and_not_averaged_away():
    def step(model, x, y, gradients):
        model.apply(gradients())
        model.wide.assign(tf.random.normal([4000]))

    class Wide(with_step(step)):
        def __init__(self):
            super().__init__()
            self.wide = self.add_weight((4000,), "zeros", trainable=False)

    learner, _ = bare_epoch(compiled(Wide), POINTS, Alone(), update_cycle=4)
    assert np.std(learner.model.wide.numpy()) == pytest.approx(1, abs=0.1)


def applies_in_a_branch(model, x, y, gradients):
    found = gradients()
    tf.cond(ops.sum(x * x) > 0, lambda: model.apply(found), lambda: None)


STRAY = SGD()


def uses_a_stray_optimizer(model, x, y, gradients):
    STRAY.apply(gradients(), model.trainable_weights)


def assigns_a_tf_variable(model, x, y, gradients):
    model.apply(gradients())
    with tf.init_scope():
        model.raw = getattr(model, "raw", None) or [tf.Variable(0.0)]
    model.raw[0].assign_add(1.0)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (applies_in_a_branch, r"applied at .*test_train_step.py:\d+ inside a branch"),
        (uses_a_stray_optimizer, r"test_train_step.py:\d+ is not an attribute of the model"),
        (assigns_a_tf_variable, r"test_train_step.py:\d+, which is not one of the model's weights"),
        (counts_in_python, r"can be traced only for a fixed number, here 8"),
        (lambda *_: None, "applies no optimizer"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(step, message):
    with pytest.raises(ConfigError, match=message):
        bare_epoch(compiled(with_step(step)), POINTS, Alone(), micro_batch_size=4)
