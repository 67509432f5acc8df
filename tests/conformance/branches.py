"""Cases in which several layers stand side by side, since a run's cost is mostly its start."""

import keras
import numpy as np
from conformance.case import ROWS, Case, floats, integers, subclasses
from keras import layers, ops


def public_layers(preprocessing):
    found = subclasses(layers, keras.Layer).items()
    return {n: kind for n, kind in found if (".preprocessing." in kind.__module__) == preprocessing}


def squared_error(y, prediction):
    """A sequence has one target for all of its steps, so that its mask reaches the loss."""
    return ops.mean(ops.square(prediction - (y if len(prediction.shape) == 2 else y[:, None])), -1)


def padded(*shape):
    """Sequences whose last steps are zeros. They have from one step to all of them."""
    kept = np.arange(shape[0]) <= integers(shape[0], 1, seed=5)
    return floats(*shape) * kept.reshape(ROWS, -1, *[1] * (len(shape) - 1))


def made(name, *arguments, **options):
    """A branch that is one layer, looked up late since not every Keras has it."""
    return lambda x: getattr(layers, name)(*arguments, **options)(x)


def each(names, *arguments, **options):
    """Branches for layers that take the same arguments. `names` is parted by spaces."""
    return {name: made(name, *arguments, **options) for name in names.split()}


def trained(x):
    """What comes before a layer, so that the gradient through the layer counts."""
    return layers.Dense(x.shape[-1], "tanh", use_bias=False)(x)


def masked(x):
    return trained(layers.Masking()(x))


def as_given(x):
    return x


def side_by_side(label, x, branches, before=trained, **fields):
    """A case whose model sends one input through each of several branches.

    Args:
        label: Follows the first layer's name in the case's.
        x: The inputs.
        branches: Functions of a Keras tensor. The first word of each key is a public name.
        before: Makes the branches' input from the model's.
        **fields: Those of `Case`.
    """
    first, *others = dict.fromkeys(key.split()[0] for key in branches)
    # A random branch has a head and a log of its own, so that no other's spread hides its own.
    is_random = fields.get("is_random", False)
    heads = [key.replace(" ", "_") + "_head" for key in branches] if is_random else ["head"]

    def model():
        inputs = keras.Input(x.shape[1:], dtype="string" if x.dtype == object else x.dtype.name)
        start = before(inputs)
        ends = [branch(start) for branch in branches.values()]
        groups = [[end] for end in ends] if is_random else [ends]
        return keras.Model(inputs, dict(zip(heads, map(_head, groups, heads), strict=True)))

    own = {
        "also_covers": [*others, *fields.pop("also_covers", ())],
        "model": model,
        "compile": lambda: {"loss": squared_error},
        "data": lambda: (x, dict.fromkeys(heads, floats(2, seed=1))),
        "optimized": False,
    }
    return Case(f"{first}{f' and {len(others)} more' * bool(others)}, {label}", **own | fields)


def _head(ends, name):
    """If all of `ends` are masked sequences, so is the result."""
    if not all(len(x.shape) == 3 and getattr(x, "_keras_mask", None) is not None for x in ends):
        ends = [x if len(x.shape) == 2 else layers.Flatten()(x) for x in ends]
    x = layers.Concatenate()(ends) if ends[1:] else ends[0]
    small = keras.initializers.RandomNormal(stddev=0.5 / x.shape[-1] ** 0.5)
    return layers.Dense(2, use_bias=False, kernel_initializer=small, name=name)(x)
