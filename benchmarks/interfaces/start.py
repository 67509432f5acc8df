"""What it takes to reach the first step of a deep model, in a new process."""

import os
import time

import keras
import numpy as np

from benchmarks.turns import megabytes
from neurst_like import GradAccumModel

_ROWS, _SIDE, _CLASSES = 8, 64, 10


def first_step(*_: object, application: str, ours: bool) -> dict[str, float]:
    """The time from making the model to the end of a `fit` on one batch, and the peak memory."""
    images = np.random.default_rng(0).random((_ROWS, _SIDE, _SIDE, 3), np.float32)
    started = time.perf_counter()
    make = getattr(keras.applications, application)
    model = make(weights=None, input_shape=images.shape[1:], classes=_CLASSES)
    model = GradAccumModel(model) if ours else model
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(images, np.arange(_ROWS), batch_size=_ROWS, verbose=0)
    return {"seconds": time.perf_counter() - started, "GB": megabytes(os.getpid(), "VmHWM") / 1024}
