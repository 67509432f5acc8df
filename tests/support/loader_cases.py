"""Jobs on loaders that are read by index: see tests/data/test_sharing.py."""

import importlib.util
import warnings

import keras
import numpy as np

from neurst_like import GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.api.source import digest
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.reading.epochs import Epochs
from neurst_like.run_folder.outputs import weights_sha256
from support.cases import case_on
from support.problems import random, scalar

GROUPS = ("single", 1), ("horovod", 2), ("byteps", 3)
BATCHES, ROWS = 11, 4
X, Y = random(BATCHES * ROWS - 1, 1), random(BATCHES * ROWS - 1, 1, seed=1)


class Plain(keras.utils.PyDataset):
    def __init__(self, **workers):
        super().__init__(**workers)
        self.loads = 0

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        self.loads += 1
        return self.batch(index)

    def batch(self, index):
        return X[index * ROWS :][:ROWS], Y[index * ROWS :][:ROWS]


class Reshuffled(Plain):
    def __init__(self):
        super().__init__()
        self.random, self.order = np.random.default_rng(0), np.arange(len(X))

    def on_epoch_end(self):
        self.random.shuffle(self.order)

    def batch(self, index):
        return X[rows := self.order[index * ROWS :][:ROWS]], Y[rows]


class RarelyAugmented(Reshuffled):
    def batch(self, index):
        x, y = super().batch(index)
        return x + (self.random.random() < 0.02), y


class WithCursor(Plain):
    def on_epoch_begin(self):
        self.place = 0

    def batch(self, index):
        self.place += 1
        return super().batch(range(BATCHES)[self.place - 1])


class OverIterator(Plain):
    def on_epoch_begin(self):
        self.rest = iter(range(BATCHES))

    def batch(self, index):
        return super().batch(next(self.rest))


class OverQueue(Plain):
    def on_epoch_begin(self):
        self.rest = list(range(BATCHES))

    def batch(self, index):
        return super().batch(self.rest.pop())


class Examples:
    def __init__(self, is_random=False):
        self.is_random = is_random

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + (self.is_random and np.random.random() < 0.1), Y[index]


def _data_loader(is_random=False, **options):
    import torch

    order = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(Examples(is_random), ROWS, True, generator=order, **options)


def _grain():
    import grain

    return grain.MapDataset.source(Examples()).shuffle(1).batch(ROWS)


SHARED = {"plain": Plain, "reshuffled": Reshuffled, "with threads": lambda: Plain(workers=2)}
LOADERS = SHARED | {
    "rarely augmented": RarelyAugmented,
    "with a cursor": WithCursor,
    "over an iterator": OverIterator,
    "over a queue": OverQueue,
}
if importlib.util.find_spec("torch"):
    LOADERS["DataLoader"] = SHARED["DataLoader"] = _data_loader
    LOADERS["with workers"] = SHARED["with workers"] = lambda: _data_loader(num_workers=1)
    LOADERS["augmented in workers"] = lambda: _data_loader(True, num_workers=1)
if importlib.util.find_spec("grain"):
    LOADERS["Grain"] = SHARED["Grain"] = _grain
    LOADERS["filtered"] = lambda: _grain().filter(lambda batch: batch[0][0, 0] > X.mean())


@case_on(*GROUPS)
def batches_of_loaders(backend, folder):
    """For each loader: a hash of each of two epochs, and whether its loading was shared."""
    found = {}
    for name, make in LOADERS.items():
        epochs = Epochs.of(scalar(), make(), shuffle=True)
        if backend.size > 1:
            epochs.reader.join(backend, CollectiveKind.FIT)
        hashes = [digest(list(epochs.read(seed))) for seed in (5, 6)]
        found[name] = [hashes, epochs.reader.is_collective]
    return found


class _Interruption(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == BATCHES + 6:
            raise InterruptedError


@case_on(*GROUPS)
def training_on_a_loader(backend, folder):
    options = {"micro_batch_size": 1, "exact": True}
    model = GradAccumModel(scalar(1.0), backend, **options)
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)

    def fit(*callbacks):
        model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
        model.optimizer.iterations.assign(0)
        model.fit(data := Reshuffled(), epochs=3, callbacks=callbacks, verbose=0)
        return {"weights": weights_sha256(model.model), "loads": data.loads}

    def backup():
        return keras.callbacks.BackupAndRestore(folder / "backup", save_freq=5)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The ranks read|The result will differ")
        found = {"fit": fit()}
        try:
            fit(backup(), _Interruption())
        except InterruptedError:
            backend.barrier()
            found["resumed"] = fit(backup())
        loss = model.evaluate(data := Plain(), verbose=0)
        found["evaluate"] = {"loss": loss, "loads": data.loads}
        task = SupervisedTask(scalar, "mse", data := Reshuffled())
        steps = {"global_batch_size": len(X), "train_steps": 3, "jit_compile": False}
        result = Trainer(task, **steps, **options).train(backend=backend, _observer=Observer())
    return found | {"Trainer": {"weights": result.weights_sha256, "loads": data.loads}}
