"""Models with many heads, and their targets, so that one run serves many losses or optimizers."""

import keras
import numpy as np
from conformance.case import floats, integers
from keras import layers


def callables(module):
    """For `Family.public`: the classes and functions of `module`, less those that look names up."""
    helpers = ("get", "serialize", "deserialize")
    return {
        name: each for name, each in vars(module).items() if callable(each) and name not in helpers
    }


def heads(activations):
    """The outputs share no weight, so a fault shows in the head that it belongs to."""
    x = keras.Input([3])
    outputs = {name: layers.Dense(3, each, name=name)(x) for name, each in activations.items()}
    return keras.Model(x, outputs)


def masked_heads(activations):
    """As `heads`, on sequences of ids in which 0 is padding."""
    ids = keras.Input([4], dtype="int32")
    x = layers.Embedding(4, 3, "random_normal", mask_zero=True, trainable=False)(ids)
    outputs = {name: layers.Dense(3, each, name=name)(x) for name, each in activations.items()}
    return keras.Model(ids, outputs)


def positive(*shape):
    return 0.5 + np.abs(floats(*shape, seed=1))


def binary(*shape):
    return integers(2, *shape, seed=2).astype("float32")


def class_ids(*shape):
    return integers(shape[-1], *shape[:-1], seed=3)


def one_hot(*shape):
    return np.eye(shape[-1], dtype="float32")[class_ids(*shape)]


def weights(*shape):
    """Uneven sample weights, of which some are zero."""
    return integers(4, *shape, seed=4).astype("float32") / 2
