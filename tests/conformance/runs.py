"""Runs a case in plain Keras or through one of our ways in, and collects what is compared."""

import contextlib
import dataclasses
import os
from pathlib import Path
from unittest import mock

import keras
import tensorflow as tf
from conformance.case import BATCH, ROWS, Case
from conformance.settings import Setting

from neurst_like import Backend, GradAccumModel, KerasTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.collectives.replicated import layers
from neurst_like.compat import tf_distribute
from neurst_like.data.reading import stream

EPOCHS, STOP_AFTER = 2, 3  # An epoch has two steps, so the stop comes in the middle of the second.


class Preempted(Exception):
    pass


@dataclasses.dataclass
class Run:
    """One start of a case. Without a backend, it is plain Keras's.

    Attributes:
        model: The case's own model.
        driver: What has `fit` and `evaluate`: the model, or its wrapper. None for `Trainer`.
        logs: Those of each epoch.
        steps: How many steps were begun, in this start and any before it.
    """

    case: Case
    setting: Setting
    folder: Path
    backend: Backend | None = None
    model: keras.Model = None
    driver: keras.Model = None
    callbacks: list = dataclasses.field(default_factory=list)
    logs: dict = dataclasses.field(default_factory=dict)
    steps: int = 0

    def dataset(self):
        """Its last batch leaves a replica idle. `Trainer` would fill it from the next epoch."""
        is_full = self.case.full_batches or self.setting.way == "trainer"
        rows = BATCH if self.case.one_step else ROWS if is_full else BATCH + 2
        return self.case.dataset(self.case.data(), rows)

    def options(self):
        cut = {"micro_batch_size": 2, "batch_norm_size": BATCH} if self.setting.accumulated else {}
        return cut | dict(self.case.options)

    def build(self):
        """Makes and compiles the model as this way in does, and returns the driver."""
        way = self.setting.way if self.backend else "keras"
        keras.utils.set_random_seed(1)
        with _scope(way, self.backend):
            self.model = self.driver = self.case.model()
            if way == "fit":
                self.driver = GradAccumModel(self.model, self.backend, **self.options())
            arguments = {"optimizer": keras.optimizers.SGD(0.05), "loss": "mse"}
            arguments |= {"jit_compile": False}
            arguments |= (
                {"run_eagerly": True} if way == "keras" and self.case.eager_reference else {}
            )
            self.driver.compile(**arguments | self.case.compile())
        return self.driver


def _scope(way, backend):
    if way == "script":
        return tf.distribute.MultiWorkerMirroredStrategy().scope()
    return backend.scope() if way == "fit" else contextlib.nullcontext()  # Trainer enters its own.


def train(run):
    """The usual program: two epochs with validation, and then the scores and the saved model."""
    start = _by_trainer if run.backend and run.setting.way == "trainer" else _by_fit
    if run.backend and run.setting.resumed:
        with contextlib.suppress(Preempted):
            start(run, stops=True)
            raise AssertionError("It ended before it could be stopped. Set resumes=False.")
    scores = start(run, stops=False)
    optimizer = (run.model if run.driver is None else run.driver).optimizer
    found = {
        "steps": run.steps,
        "weights": [weight.numpy() for weight in run.model.weights],
        "optimizer": [variable.numpy() for variable in optimizer.variables],
        "logs": run.logs,
        "evaluate": scores,
    }
    if not run.case.one_step and (run.backend is None or run.backend.is_chief):
        found["predictions"] = _predictions(run)
    return found | run.case.observe(run)


def _callbacks(run, stops):
    def begin_step(batch, logs=None):
        if stops and run.steps == STOP_AFTER:
            raise Preempted
        run.steps += 1

    def end_epoch(epoch, logs=None):
        run.logs[epoch] = dict(logs)

    run.callbacks = run.case.callbacks(run.folder)
    watch = keras.callbacks.LambdaCallback(on_train_batch_begin=begin_step, on_epoch_end=end_epoch)
    return [*run.callbacks, watch]


def _by_fit(run, stops):
    driver, callbacks = run.build(), _callbacks(run, stops)
    if run.backend and run.setting.resumed:
        callbacks.append(keras.callbacks.BackupAndRestore(run.folder / "backup", STOP_AFTER))
    arguments = {"x": run.dataset(), "callbacks": callbacks, "shuffle": False, "verbose": 0}
    if not run.case.one_step:
        arguments |= {"epochs": EPOCHS, "validation_data": run.dataset()}
    driver.fit(**arguments | dict(run.case.fit))
    return {} if run.case.one_step else driver.evaluate(run.dataset(), verbose=0, return_dict=True)


def _by_trainer(run, stops):
    one_step = run.case.one_step
    trainer = Trainer(
        KerasTask(run.build, run.dataset(), None if one_step else run.dataset()),
        global_batch_size=BATCH,
        train_epochs=1 if one_step else EPOCHS,
        checkpoint_steps=STOP_AFTER,
        callbacks=_callbacks(run, stops),
        **{"jit_compile": False} | run.options(),
    )
    folder = run.folder / "run" if run.setting.resumed else None
    with mock.patch.object(stream, "shuffled", lambda order, *_: order):  # Keras's order.
        result = trainer.train(folder, run.backend, _observer=Observer())
    run.driver = None
    return result.metrics


def _predictions(run):
    model = run.model
    if run.backend and run.case.saves:
        (model if run.driver is None else run.driver).save(run.folder / "model.keras")
        model = keras.saving.load_model(run.folder / "model.keras", compile=False, safe_mode=False)
    x = keras.tree.map_structure(lambda array: tf.constant(array[:BATCH]), run.case.data()[0])
    return keras.tree.map_structure(keras.ops.convert_to_numpy, model(x, training=False))


@contextlib.contextmanager
def as_under_run(backend):
    """Adapts tf.distribute and Keras as the `run` command does, and then puts them back."""
    distribute, optimizers = tf.distribute, keras.optimizers
    adapted = [distribute.MultiWorkerMirroredStrategy, distribute.MirroredStrategy]
    adapted += [distribute.ParameterServerStrategy, distribute.experimental.CentralStorageStrategy]
    adapted += [optimizers.Optimizer, optimizers.LossScaleOptimizer, *keras.Model.__mro__[:-1]]
    before = {owner: dict(vars(owner)) for owner in adapted}
    try:
        with mock.patch.dict(os.environ), mock.patch.object(layers, "note_calls"):
            tf_distribute.install(backend)
            yield
    finally:
        for owner, attributes in before.items():
            for name, value in list(vars(owner).items()):
                if name not in attributes:
                    delattr(owner, name)
                elif value is not attributes[name]:
                    setattr(owner, name, attributes[name])
