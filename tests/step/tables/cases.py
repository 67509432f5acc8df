"""What each process does for test_shard_embeddings.py."""

import functools
import os
from pathlib import Path
from unittest import mock

import keras
import numpy as np

from neurst_like import (
    ConfigError,
    GradAccumModel,
    KeepBest,
    KerasTask,
    LoRA,
    Trainer,
    WarmStart,
    sharded_embeddings,
)
from neurst_like.api.observer import Observer
from neurst_like.data.datasets import as_data
from neurst_like.run_folder.outputs import weights_sha256
from neurst_like.step.sharding import shards
from neurst_like.training import settings, trained
from neurst_like.training.progress.timing import Speed
from neurst_like.training.scoring.predictions import joined, predictions
from neurst_like.training.scoring.validation import Validation
from neurst_like.training.step_cache import CompiledStepCache
from support import table_models

X, Y = table_models.data(24)
ONE_LONG_EPOCH = {"examples": table_models.data(144), "train_steps": 12, "summary_steps": 8}


def leg(backend, folder):
    """Takes the run that the environment names some steps further."""
    run, steps, options = (os.environ[name] for name in ("RUN", "STEPS", "OPTIONS"))
    switches = dict.fromkeys(options.split(), True)
    result = table_models.exact(Path(run), train_steps=int(steps), **switches)
    split = list(filter(None, map(shards.of, result.model.weights)))
    return {
        "result": (result.weights_sha256, result.metrics),
        "rows": [[variable.shape[0] for variable in each.local] for each in split],
    }


def opened(backend, folder):
    """Opens the run's checkpoint and its model.keras, as `evaluate` and `predict` do."""
    run, hashes = Path(os.environ["RUN"]), []
    chosen = table_models.trainer(validation=table_models.data(10), shard_embeddings=True)
    for source in (run / "checkpoints" / os.environ["STEPS"], run):
        task, learner = trained.opened(chosen, run, source, backend, Observer())
        hashes.append(weights_sha256(learner.model))
    data = as_data((X, Y), "input", learner.model)
    columns = joined(predictions(task, learner.model, data, 8, backend, Observer()))
    rows = functools.partial(settings.rows_at_once, chosen)
    return {
        "hashes": hashes,
        "split": sum(shards.of(weight) is not None for weight in learner.model.weights),
        "predictions": np.array(columns["prediction"]),
        "metrics": Validation(task, CompiledStepCache(learner), rows, Observer())(),
    }


def fitted(backend, folder, **options):
    """Uses a model as a script would, with ranks that read its tables at different times."""
    keras.utils.set_random_seed(0)
    with backend.scope(), sharded_embeddings():
        inner = table_models.model()
    model = GradAccumModel(inner, micro_batch_size=4, exact=True, **options)
    model.compile(keras.optimizers.Adagrad(0.1), "mse")
    if backend.is_chief:
        folder.mkdir()
    saving = keras.callbacks.ModelCheckpoint(folder / "epoch.keras")
    model.fit(X, Y, 8, 2, 0, [saving], validation_data=(X, Y))
    found = {"weights": model.get_weights(), "loss": model.evaluate(X, Y, verbose=0)}
    found["predictions"] = model.predict(X, 24 // (1 + backend.topology.rank), verbose=0)
    if backend.is_chief:
        saved = keras.saving.load_model(folder / "epoch.keras")
        found["saved"] = [v.numpy() for v in [*saved.weights, *saved.optimizer.variables]]
    model.set_weights([0 * weight for weight in found["weights"]])
    model.load_weights(folder / "epoch.keras")
    model.train_on_batch(X, Y)
    found["later"] = model.get_weights()
    return model, found


def script(backend, folder):
    model, found = fitted(backend, folder, shard_embeddings=True)
    wrong = {**X, "user": np.where(np.arange(24) == 23, table_models.USERS, X["user"])}
    table = model.get_layer("users").embeddings
    mistakes = {
        "id": lambda: model.train_on_batch(wrong, Y),
        "whole": lambda: GradAccumModel(model.model).compile("sgd", "mse"),
        "export": lambda: model.export(folder / "export", verbose=False),
        "assign": lambda: table.assign(np.full(table.shape, backend.topology.rank)),
    }
    for name, mistake in mistakes.items():
        try:
            mistake()
        except ConfigError as error:
            found[name] = str(error)
    return found


def warm_start(backend, folder):
    """Starts from the chief's file, in float mode, with all else that reads or shares weights."""
    file = folder.with_suffix(".keras")
    if backend.is_chief:
        keras.utils.set_random_seed(1)
        table_models.model().save(file)
    result = table_models.train(
        folder,
        shard_embeddings=True,
        shard_optimizer=True,
        clip_norm=0.5,
        warm_start=WarmStart(str(file)),
        freeze_variables="users",
        keep_best=KeepBest(monitor="loss"),
        histograms=True,
    )
    return result.model.get_weights()


def other_clocks(backend, folder):
    """Each rank takes another number of steps in a call, as when their speeds differ."""
    with mock.patch.object(
        Speed, "steps_in", lambda self, _: 2 + backend.rank if self.steps else 1
    ):
        return table_models.exact(shard_embeddings=True, **ONE_LONG_EPOCH).weights_sha256


class OwnStep(keras.Model):
    def train_step(self, data):
        return super().train_step(data)


def own_step_with_lora(backend, folder):
    """A frozen table, and two trained ones that are split, through a warm start and a resume."""

    def build():
        network = table_models.model()
        model = OwnStep(network.input, network.output)
        model.compile(keras.optimizers.RMSprop(0.05), "mse", jit_compile=False)
        return model

    file = folder.with_suffix(".keras")
    if backend.is_chief:
        keras.utils.set_random_seed(5)
        table_models.model().save(file)
    lora = LoRA(2, layers="hidden", also_train="users|parity")
    settings = {"global_batch_size": 12, "micro_batch_size": 4, "exact": True, "clip_norm": 0.5}
    settings["warm_start"] = WarmStart(str(file))
    for steps in (2, 4):
        task = KerasTask(build, (X, Y), (X, Y))
        trainer = Trainer(task, train_steps=steps, lora=lora, shard_embeddings=True, **settings)
        result = trainer.train(folder, _observer=Observer())
    split = sum(shards.of(weight) is not None for weight in result.model.weights)
    return result.weights_sha256, result.metrics, split


_CASES = (leg, opened, script, warm_start, other_clocks, own_step_with_lora)
CASES = {each.__name__: each for each in _CASES}
