"""Every loss under each reduction. Each is a head of one model, with its own weights and log."""

import itertools

import keras
import numpy as np
from conformance.case import ROWS, Case, Family, floats, integers
from conformance.targets import (
    binary,
    callables,
    class_ids,
    heads,
    masked_heads,
    one_hot,
    positive,
    weights,
)
from keras import layers, losses, ops

REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none")


def _signs(*shape):
    """Hinge losses take labels of 0 and 1 for -1 and 1, unless the batch has any other."""
    labels = binary(*shape)
    labels[0] = -1
    return labels


class OwnLoss(keras.Loss):
    def call(self, y_true, y_pred):
        return ops.mean(ops.abs(y_true - y_pred) ** 3, -1)


# By a class's name: its function's name, the head's activation, and what makes the targets.
ELEMENTWISE = {
    "MeanSquaredError": ("mean_squared_error", None, floats),
    "MeanAbsoluteError": ("mean_absolute_error", None, floats),
    "MeanAbsolutePercentageError": (
        "mean_absolute_percentage_error",
        None,
        lambda *shape: 50 + positive(*shape),
    ),
    "MeanSquaredLogarithmicError": ("mean_squared_logarithmic_error", "softplus", positive),
    "Huber": ("huber", None, floats),
    "LogCosh": ("log_cosh", None, floats),
    "CosineSimilarity": ("cosine_similarity", "sigmoid", floats),
    "Poisson": ("poisson", "softplus", positive),
}
PROBABILISTIC = {
    "BinaryCrossentropy": ("binary_crossentropy", "sigmoid", binary),
    "BinaryFocalCrossentropy": ("binary_focal_crossentropy", "sigmoid", binary),
    "CategoricalCrossentropy": ("categorical_crossentropy", "softmax", one_hot),
    "CategoricalFocalCrossentropy": ("categorical_focal_crossentropy", "softmax", one_hot),
    "SparseCategoricalCrossentropy": ("sparse_categorical_crossentropy", "softmax", class_ids),
    "KLDivergence": ("kl_divergence", "softmax", one_hot),
}
HINGES = {
    "Hinge": ("hinge", None, _signs),
    "SquaredHinge": ("squared_hinge", None, _signs),
    "CategoricalHinge": ("categorical_hinge", None, one_hot),
}
# Each of these is one number for the batch, or depends on all of its examples.
OVERLAPS = {"Dice": ("dice", "sigmoid", binary), "Tversky": ("tversky", "sigmoid", binary)}
CIRCLE = {"Circle": ("circle", ops.normalize, class_ids)}
GENERALIZED = {
    "CategoricalGeneralizedCrossEntropy": (
        "categorical_generalized_cross_entropy",
        "softmax",
        class_ids,
    )
}
SPARSE_FOCAL = {
    "SparseCategoricalFocalCrossentropy": (
        "sparse_categorical_focal_crossentropy",
        "softmax",
        class_ids,
    )
}


def _case(group, label, make, masked=False, covers=None, **fields):
    """`make` gives the loss for a class's name. With `masked`, examples are padded sequences."""
    activations = {name: activation for name, (_, activation, _) in group.items()}
    steps = [4] * masked

    def data():
        x = integers(4, *steps) if masked else floats(3)
        return x, {name: each[2](*steps, 3) for name, each in group.items()}, weights(*steps)

    first, *others = covers or group
    return Case(
        f"{first}{f' and {len(others)} more' * bool(others)}, {label}",
        also_covers=[first, *others],
        model=lambda: (masked_heads if masked else heads)(activations),
        compile=lambda: {"loss": {name: make(name) for name in group}},
        data=data,
        saves=False,
        **fields,
    )


def _reduced(group, reduction, masked=False, **fields):
    arguments = {"gamma": 2.0} if group is CIRCLE else {}

    def make(name):
        return getattr(losses, name)(reduction=reduction, **arguments)

    return _case(group, reduction + ", masked" * masked, make, masked, **fields)


def _functions(group, **fields):
    names = {name: each[0] for name, each in group.items()}
    arguments = {"categorical_generalized_cross_entropy": {"q": 0.5}, "circle": {"gamma": 2.0}}

    def make(name):
        function = getattr(losses, names[name])
        if given := arguments.get(names[name]):
            return lambda y, prediction: function(y, prediction, **given)
        return function

    return _case(group, "as a function", make, covers=list(names.values()), **fields)


def _ctc(name, loss):
    def data():
        labels = 1 + integers(3, 2)
        labels[::3, 1] = 0
        return floats(5, 3), labels, weights()

    return Case(
        name,
        model=lambda: keras.Sequential([keras.Input([5, 3]), layers.Dense(4)]),
        compile=lambda: {"loss": loss()},
        data=data,
    )


_ARGUMENTS = {
    "BinaryCrossentropy": {"label_smoothing": 0.1},
    "BinaryFocalCrossentropy": {"apply_class_balancing": True},
    "CategoricalCrossentropy": {"label_smoothing": 0.1},
    "CategoricalFocalCrossentropy": {"alpha": np.array([0.2, 0.3, 0.5], "float32")},
    "SparseCategoricalCrossentropy": {"ignore_class": 1},
    "Dice": {"axis": -1},
    "Tversky": {"axis": -1, "alpha": 0.3},
}
_NEW = {"needs": "keras.losses.SparseCategoricalFocalCrossentropy"}
_BY_EXAMPLE = ELEMENTWISE | PROBABILISTIC

CASES = [
    *itertools.starmap(
        _reduced,
        itertools.product([_BY_EXAMPLE | GENERALIZED, HINGES, OVERLAPS, CIRCLE], REDUCTIONS),
    ),
    *(_reduced(_BY_EXAMPLE | HINGES, reduction, masked=True) for reduction in REDUCTIONS[1:]),
    *(_reduced(SPARSE_FOCAL, reduction, **_NEW) for reduction in REDUCTIONS),
    *map(_functions, [_BY_EXAMPLE | GENERALIZED | HINGES, OVERLAPS | CIRCLE]),
    _functions(SPARSE_FOCAL, **_NEW),
    _case(
        PROBABILISTIC | OVERLAPS,
        "with options",
        lambda name: getattr(losses, name)(**_ARGUMENTS.get(name, {})),
    ),
    *(_ctc(f"CTC {each}", lambda each=each: losses.CTC(each)) for each in REDUCTIONS),
    _ctc("ctc as a function", lambda: losses.ctc),
    Case("Loss of one's own", compile=lambda: {"loss": OwnLoss()}, saves=False),
    Case(
        "MeanSquaredError with a batch of no weight",
        compile=lambda: {"loss": losses.MeanSquaredError("mean_with_sample_weight")},
        data=lambda: (floats(3), floats(2), (np.arange(ROWS) < 2).astype("float32")),
        ways=("fit", "script"),
    ),
]

FAMILY = Family(title="Losses", public=lambda: callables(losses), cases=CASES)
