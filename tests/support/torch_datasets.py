"""Trains on a PyTorch dataset that augments its examples, with a break and without."""

import contextlib
import random

import keras
import numpy as np
import torch

from neurst_like import GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.observer import Observer
from neurst_like.run_folder.outputs import weights_sha256
from support.problems import scalar

EXAMPLES, EPOCHS = 16, 30
_OPTIONS = {"micro_batch_size": 4, "exact": True}


class Augmented(torch.utils.data.Dataset):
    def __init__(self):
        self.loads = 0
        self._random = np.random.default_rng()

    def __len__(self):
        return EXAMPLES

    def __getitem__(self, index):
        self.loads += 1
        noise = torch.rand(1) + random.random() + np.random.random() + self._random.random()
        return noise / 4, torch.tensor([index / EXAMPLES])


class _Interruption(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 3:
            raise InterruptedError


def trainer(backend, folder):
    def train(to, epochs):
        task = SupervisedTask(scalar, "mse", data := Augmented(), Augmented())
        settings = {"global_batch_size": 8, "train_epochs": epochs, "jit_compile": False}
        result = Trainer(task, **settings, **_OPTIONS).train(
            to, backend=backend, _observer=Observer()
        )
        return {"weights": result.weights_sha256, "loads": data.loads}

    train(folder, EPOCHS - 1)
    return {"resumed": train(folder, EPOCHS), "unbroken": train(None, EPOCHS)}


def fit(backend, folder):
    model = GradAccumModel(scalar(1.0), backend, **_OPTIONS)
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)

    def train(*callbacks):
        keras.utils.set_random_seed(0)
        model.set_weights([np.ones_like(weight) for weight in model.get_weights()])
        model.optimizer.iterations.assign(0)
        model.fit(Augmented(), batch_size=8, epochs=3, callbacks=callbacks, verbose=0)
        return {"weights": weights_sha256(model.model)}

    def backup():
        return keras.callbacks.BackupAndRestore(folder, save_freq=1)

    unbroken = train()
    with contextlib.suppress(InterruptedError):
        train(backup(), _Interruption())
    backend.barrier()
    return {"resumed": train(backup()), "unbroken": unbroken}


CASES = {"trainer": trainer, "fit": fit}
