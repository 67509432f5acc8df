"""Every optimizer and schedule, and each option of an optimizer with all of them."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from conformance.case import ROWS, Case, Family, floats, integers
from conformance.runs import train
from conformance.targets import callables, heads
from keras import layers, ops, optimizers
from keras.optimizers import schedules

# The arguments that give each the most state.
KINDS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {},
    "Adamax": {},
    "Ftrl": {"l1_regularization_strength": 0.01, "l2_shrinkage_regularization_strength": 0.1},
    "Lamb": {},
    "Lion": {},
    "Muon": {},
    "Nadam": {},
    "ScheduleFreeAdamW": {"warmup_steps": 2},
}
OPTIONS = {
    "clipnorm": {"clipnorm": 0.1},
    "clipvalue": {"clipvalue": 0.05},
    "global_clipnorm": {"global_clipnorm": 0.1},
    "weight_decay": {"weight_decay": 0.3},
    "use_ema": {"use_ema": True, "ema_momentum": 0.6},
    "ema_overwrite_frequency": {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": 3},
    "loss_scale_factor": {"loss_scale_factor": 64.0, "clipvalue": 0.05},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 2, "clipnorm": 0.1},
}
SCHEDULES = {
    "CosineDecay": (0.01, 3, 0.1, "CosineDecay", 0.1, 2),
    "CosineDecayRestarts": (0.1, 2),
    "ExponentialDecay": (0.1, 2, 0.5, True),
    "InverseTimeDecay": (0.1, 1, 0.5),
    "PiecewiseConstantDecay": ([0, 2], [0.1, 0.05, 0.01]),
    "PolynomialDecay": (0.1, 2, 0.01, 2.0, True),
}


class SignSGD(keras.Optimizer):
    def __init__(self, learning_rate=0.05, **options):
        super().__init__(learning_rate=learning_rate, **options)

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, learning_rate * ops.tanh(gradient * 10))


class Halving(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 * 0.5 ** ops.cast(step, "float32")


def _made(name, rate=0.05, **options):
    return getattr(optimizers, name)(rate, **KINDS[name] | options)


def _constrained():
    """It has a constraint, a regularizer, and a weight that is not trained."""
    limit, penalty = keras.constraints.MaxNorm(0.8), keras.regularizers.L2(0.1)
    hidden = layers.Dense(4, "tanh", kernel_constraint=limit, kernel_regularizer=penalty)
    frozen = layers.Dense(3, trainable=False)
    return keras.Sequential([keras.Input([3]), hidden, frozen, layers.Dense(2)])


def _case(name, make, **fields):
    fields = {"model": _constrained, "saves": False} | fields
    return Case(name, compile=lambda: {"optimizer": make()}, **fields)


def _several(optimizers_by_head, **options):
    *others, default = optimizers_by_head.items()
    by_path = {f"{name}/.*": optimizer for name, optimizer in others}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(default[1], by_path), **options)


def _on_heads(name, names, make, **fields):
    """A `MultiOptimizer` gives each of `names` a head of its own."""
    return _case(
        name,
        make,
        model=lambda: heads(dict.fromkeys(names)),
        data=lambda: (floats(3), {each: floats(3, seed=1) for each in names}),
        **fields,
    )


def _all_with(options):
    outer = {key: options[key] for key in options.keys() & {"loss_scale_factor"}}
    return _several({name: _made(name, **options) for name in KINDS}, **outer)


def _on_table(name, make, ids, **fields):
    """No step uses all of the rows."""

    def model():
        table = layers.Embedding(ROWS + 1, 2, "random_normal")
        return keras.Sequential([keras.Input([], dtype="int32"), table])

    return _case(name, make, model=model, data=lambda: (ids, floats(2, seed=1)), **fields)


def _with_dense_gradients(run):
    """On TensorFlow, Keras clips and squares a repeated id's rows before it adds them up.

    We add them first, as Keras does on its other backends. So its gradients are made dense here.
    """
    apply = keras.Optimizer.apply_gradients

    def densely(optimizer, pairs):
        return apply(optimizer, [(tf.convert_to_tensor(g), weight) for g, weight in pairs])

    with mock.patch.object(keras.Optimizer, "apply_gradients", apply if run.backend else densely):
        return train(run)


def _scaled(inner, **options):
    return optimizers.LossScaleOptimizer(inner, **{"dynamic_growth_steps": 3} | options)


def _sparing_biases():
    optimizer = optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


_CYCLE = [*OPTIONS, *OPTIONS]
CASES = [
    *(
        _case(f"{name} {key}", lambda name=name, key=key: _made(name, **OPTIONS[key]), saves=True)
        for name, key in zip(KINDS, _CYCLE, strict=False)
    ),
    *(
        _on_heads(f"MultiOptimizer of all, {key}", KINDS, lambda given=given: _all_with(given))
        for key, given in OPTIONS.items()
    ),
    _on_heads("LossScaleOptimizer of all", KINDS, lambda: _scaled(_all_with({}))),
    _case("LossScaleOptimizer of Nadam", lambda: _scaled(_made("Nadam", **OPTIONS["use_ema"]))),
    _case(
        "LossScaleOptimizer with gradient_accumulation_steps",
        lambda: _scaled(_made("Adam", **OPTIONS["gradient_accumulation_steps"])),
    ),
    _case(
        "LossScaleOptimizer that overflows",
        lambda: _scaled(_made("SGD"), initial_scale=2.0**127),
        data=lambda: (floats(3), 6 + floats(2)),
    ),
    _case("AdamW exclude_from_weight_decay", _sparing_biases),
    _case("Optimizer of one's own", SignSGD),
    _on_table("SGD on a table", lambda: _made("SGD"), integers(4)),
    _on_table(
        "Adam on a table, with no id twice", lambda: _made("Adam"), np.arange(ROWS, dtype="int32")
    ),
    _on_table(
        "RMSprop on a table, against a dense gradient",
        lambda: _made("RMSprop", clipnorm=0.1),
        integers(4),
        program=_with_dense_gradients,
    ),
    _on_heads(
        "OptimizerMap of every schedule",
        SCHEDULES,
        lambda: _several(
            {k: _made("SGD", getattr(schedules, k)(*v)) for k, v in SCHEDULES.items()}
        ),
        also_covers=list(SCHEDULES),
    ),
    _case("LearningRateSchedule of one's own", lambda: _made("AdamW", Halving())),
    _case(
        "CosineDecay with gradient_accumulation_steps",
        lambda: _made("Adam", schedules.CosineDecay(0.1, 4), gradient_accumulation_steps=2),
    ),
    _case("SGD with a function for its rate", lambda: _made("SGD", lambda: 0.05)),
]

FAMILY = Family(
    title="Optimizers and schedules",
    public=lambda: callables(optimizers) | callables(schedules),
    cases=CASES,
)
