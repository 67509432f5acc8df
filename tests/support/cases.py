"""What each process of a group does. The tests judge the results: see support.groups."""

import dataclasses
import hashlib
import json
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from neurst_like import GradAccumModel, SupervisedTask, Trainer, TrainingError
from neurst_like.api.observer import Observer
from neurst_like.data import feed
from support import problems
from support.groups import ENGINES, pairs
from support.problems import Problem

# A case that tests an engine runs on all of them. Those that test the step or the loop take turns.
CASES, GROUPS = {}, {}


def case(*replicas, only=ENGINES):
    """Runs `function(backend, folder)` in the groups that `groups` gives for these arguments."""
    return case_on(*pairs(*replicas, only=only))


def case_on(*groups, name=None):
    """Runs it in each group, a backend and a replica count. Its result must suit JSON."""

    def register(function):
        key = name or function.__name__
        assert key not in CASES, f"Two cases are called {key}."
        CASES[key] = lambda *arguments: json.loads(json.dumps(function(*arguments)))
        GROUPS[key] = groups
        return function

    return register


def listed(nest):
    return tf.nest.map_structure(lambda value: np.asarray(value).tolist(), nest)


def weights(result):
    return listed(result.model.get_weights())


class Spy(keras.callbacks.Callback):
    """Keeps the optimizer, and the weights as the last epoch left them."""

    def on_epoch_end(self, epoch, logs=None):
        self.optimizer = self.model.optimizer
        self.seen = [listed(self.model.get_weights())]


class Records(Observer):
    def __init__(self):
        self.lines, self.warnings = [], []

    def emit(self, event, **fields):
        if event == "record":
            self.lines.append(fields["values"])
        if event == "warning":
            self.warnings.append(fields["message"])


@case(1, 2, 3)
def whole_batch(backend, folder):
    return weights(problems.WEIGHTED.train())


@case(1, 2, 3)
def accumulated(backend, folder):
    return weights(problems.WEIGHTED.train(micro_batch_size=3))


@case_on(*pairs(2), ("single", 1), ("horovod", 3), ("mirrored", 3), ("byteps", 4))
def exact(backend, folder):
    hashes = {}
    for name in ("CONV", "TOKENS"):
        spy = Spy()
        result = getattr(problems, name).train(callbacks=[spy])
        state = b"".join(variable.numpy().tobytes() for variable in spy.optimizer.variables)
        hashes[name] = [result.weights_sha256, hashlib.sha256(state).hexdigest()]
    hashes["sharded"] = problems.BUCKETS.train(shard_optimizer=backend.size > 1).weights_sha256
    # `fit` ends on a short batch, so it learns only in each step who has how many micro-batches.
    keras.utils.set_random_seed(0)
    with backend.scope():
        model = problems.BUCKETS.model_fn()
        model.compile("adam", "mse", jit_compile=False)
    fitted = GradAccumModel(model, backend, **problems.BUCKETS.settings)
    fitted.fit(*problems.BUCKETS.data, batch_size=15, shuffle=False, verbose=0)
    hashes["fit"] = hashlib.sha256(
        b"".join(map(np.ndarray.tobytes, model.get_weights()))
    ).hexdigest()
    return hashes


@case(2, only=["byteps", "multi_worker_mirrored"])
def different_starts(backend, folder):
    problem = Problem(lambda: problems.mlp(seed=backend.rank), problems.ADAMW.data)
    synchronised, spy = weights(problem.train()), Spy()
    backend.sum_each = lambda vectors: vectors
    try:
        problem.train(callbacks=[spy], eval_steps=3)
    except TrainingError as error:
        return {"with": synchronised, "without": spy.seen[0], "error": str(error)}
    finally:
        del backend.sum_each


@case(2, only=["horovod", "mirrored"])
def tokens_1_and_9(backend, folder):
    return weights(problems.TOKENS_1_AND_9.train())


@case(2, only=["multi_worker_mirrored"])
def clipping(backend, folder):
    by_optimizer = problems.TEN_AND_MINUS_TWO.trainer()
    by_optimizer.optimizer = keras.optimizers.SGD(1.0, global_clipnorm=1.0)
    runs = [problems.TEN_AND_MINUS_TWO.trainer(clip_norm=1.0), by_optimizer]
    return [weights(run.train(_observer=Observer())) for run in runs]


@case(2, only=["horovod"])
def adamw_3_by_4(backend, folder):
    spy = Spy()
    result = problems.ADAMW.train(update_cycle=3, callbacks=[spy])
    state = [variable.numpy() for variable in spy.optimizer.variables]
    return [weights(result), listed(state), float(spy.optimizer.learning_rate)]


@case(2, only=["mirrored"])
def weightless(backend, folder):
    records = Records()
    result = problems.WEIGHTLESS.trainer(summary_steps=1).train(_observer=records)
    return [weights(result), [line["loss"] for line in records.lines]]


def scored_110():
    """Scores, which a model of weight 1 passes through, and labels: 100 right and 10 wrong."""
    scores = np.linspace(0.01, 0.99, 110, dtype=np.float32)[:, None]
    labels = (scores > 0.5).astype(np.float32)
    labels[20:30] = 1
    return scores, labels


@case_on(("single", 1), ("multi_worker_mirrored", 2), ("mirrored", 2), ("horovod", 3))
def validation_of_110(backend, folder):
    """As a dataset of nine batches, which two ranks can only share as five and four."""
    data = scored_110()
    nine = tf.data.Dataset.from_tensor_slices(data).batch(13)
    problem = Problem(lambda: problems.scalar(1.0), data, lambda: keras.optimizers.SGD(0.0))
    problem.batch = 39
    metrics = ["accuracy", keras.metrics.AUC(name="auc"), keras.metrics.TruePositives(name="hits")]
    return problem.train(validation=nine, metrics=metrics, micro_batch_size=13).metrics


class CountIds(keras.metrics.Metric):
    """How often each id, given as the target, has been seen."""

    def __init__(self, ids):
        super().__init__(name="seen")
        self.counts = self.add_variable((ids,), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        seen = tf.one_hot(tf.cast(tf.reshape(y_true, [-1]), tf.int32), self.counts.shape[0])
        self.counts.assign_add(tf.reduce_sum(seen, 0))

    def result(self):
        return self.counts


def ids_by_step(data, ids, batch, steps):
    task = SupervisedTask(problems.scalar, "mse", data, metrics=[CountIds(ids)])
    trainer = Trainer(task, global_batch_size=batch, train_steps=steps, summary_steps=1)
    trainer.jit_compile, trainer.optimizer, records = False, "sgd", Records()
    trainer.train(_observer=records)
    return [np.repeat(range(ids), np.int64(line["seen"])).tolist() for line in records.lines]


@case(3, only=["horovod", "mirrored"])
def ids_in_files(backend, folder):
    found = {}
    for count in (4, 1):
        mine = folder / f"{backend.rank}-{count}"
        mine.mkdir(parents=True)
        for index, part in enumerate(np.split(np.arange(20), count)):
            np.savetxt(mine / f"{index}.txt", part, "%d")
        lines = tf.data.TextLineDataset(sorted(map(str, mine.iterdir())))
        found[count] = ids_by_step(lines.map(lambda s: ([0.0], tf.strings.to_number(s))), 20, 5, 8)
    return found


@case(2, only=["byteps"])
def nine_batches(backend, folder):
    data = np.zeros((18, 1), np.float32), np.arange(18, dtype=np.float32)
    return ids_by_step(tf.data.Dataset.from_tensor_slices(data).shuffle(18).batch(2), 18, 4, 9)


class SumOfOutputs(CountIds):
    def update_state(self, y_true, y_pred, sample_weight=None):
        self.counts.assign_add(tf.reduce_sum(y_pred, 0))


@case(2, only=["horovod", "mirrored"])
def dropout_masks(backend, folder):
    """Each of two replicas drops out a row of ones. Only the chief has the run's folder."""

    def model():
        ones = keras.layers.Dense(32, kernel_initializer="ones", use_bias=False)
        return keras.Sequential([keras.Input((1,)), ones, keras.layers.Dropout(0.5)])

    data = np.ones((2, 1), np.float32), np.zeros((2, 32), np.float32)
    problem = Problem(model, data, lambda: keras.optimizers.SGD(0.0), batch=2)

    def sums(steps, model_dir=None):
        records = Records()
        trainer = problem.trainer(metrics=[SumOfOutputs(32)], train_steps=steps, summary_steps=1)
        trainer.train(model_dir, _observer=records)
        return [line["seen"] for line in records.lines]

    return {"first": sums(1, folder), "resumed": sums(2, folder), "unbroken": sums(2)}


@case(2, only=["multi_worker_mirrored"])
def chief_alone_sees_checkpoints(backend, folder):
    mine = folder / f"rank-{backend.rank}"
    problem = Problem(problems.mlp, problems.ADAMW.data, lambda: keras.optimizers.Adam(0.05))
    problem.train(mine, train_steps=3)
    return {"weights": weights(problem.train(mine, train_steps=6)), "has_folder": mine.exists()}


@case(2)
def calls_of_unequal_length(backend, folder):
    """One rank's input comes a step at a time, so it leaves the compiled loop more often."""
    with mock.patch.object(feed, "_BLOCK_STEPS", 1 if backend.rank else 128):
        return weights(dataclasses.replace(problems.WEIGHTED, steps=9).train())
