"""A draw that a model makes in Python as it is traced follows the run's seed, and nothing else."""

import random

import keras
import numpy as np

from neurst_like import GradAccumModel
from neurst_like.api.backend import Alone


class Scaled(keras.Layer):
    def call(self, x):
        return x * random.uniform(1, 2) * np.random.uniform(1, 2)


def loss(seed, global_seed):
    keras.utils.set_random_seed(global_seed)
    stack = [keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones"), Scaled()]
    model = GradAccumModel(keras.Sequential(stack), Alone(), seed=seed)
    model.compile("sgd", "mse", jit_compile=False)
    return model.train_on_batch(np.ones((2, 1)), np.zeros((2, 1)))


def test_processes_whose_global_generators_differ_trace_one_graph():
    assert loss(1, global_seed=1) == loss(1, global_seed=2) != loss(2, global_seed=1)
