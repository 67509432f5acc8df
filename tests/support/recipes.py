"""Small models and settings, drawn at random, and three ways to train them.

A `Recipe` is plain values, so its `repr` in a failure can be pasted into a named test.
"""

import dataclasses
import functools
import os
import random

import keras
import numpy as np
import tensorflow as tf
from hypothesis import strategies as st
from keras import layers, ops

from neurst_like import GradAccumModel, SupervisedTask, Trainer
from neurst_like.api.backend import Alone
from neurst_like.api.observer import Observer
from neurst_like.data.order import stream_indices

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", "3"))
"""How many recipes each property is tried on."""

_ROWS, _LENGTH, _WIDTH, _STEPS = 17, 3, 4, 3


class Tracker(layers.Layer):
    """Passes its input on, and assigns `rule(weight, input)` to a weight in training."""

    def __init__(self, rule, dtype="float32"):
        super().__init__()
        self.rule, self.supports_masking = rule, True
        self.value = self.add_weight((), "zeros", dtype=dtype, trainable=False)

    def call(self, x, training=False):
        if training:
            self.value.assign(self.rule(self.value, x))
        return x


class Penalty(layers.Layer):
    def __init__(self, reduce):
        super().__init__()
        self.reduce, self.supports_masking = reduce, True

    def call(self, x):
        self.add_loss(0.05 * self.reduce(x**2))
        return x


class SelfAttention(layers.Layer):
    def __init__(self, causal):
        super().__init__()
        self.attention, self.causal = layers.MultiHeadAttention(2, 2), causal
        self.supports_masking = True

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x, use_causal_mask=self.causal)


class Contrastive(keras.Loss):
    """Each prediction has to pick its own target among those of the batch."""

    def call(self, y, prediction):
        logits = tf.einsum("i...d,j...d->i...j", prediction, y)
        return ops.logsumexp(logits, -1) - ops.sum(prediction * y, -1)


def _dense(**options):
    return layers.Dense(_WIDTH, "tanh", **options)


BLOCKS = {
    "dense": _dense,
    "regularised": lambda: _dense(kernel_regularizer="l2", bias_regularizer="l2"),
    "activity": lambda: _dense(activity_regularizer="l2"),
    "constrained": lambda: _dense(kernel_constraint=keras.constraints.MaxNorm(0.7)),
    "einsum": lambda: layers.EinsumDense("btd,de->bte", (None, _WIDTH), bias_axes="e"),
    "layer_norm": lambda: layers.LayerNormalization(epsilon=0.1),
    "convolution": lambda: layers.Conv1D(_WIDTH, 2, padding="same"),
    "rnn": lambda: layers.SimpleRNN(_WIDTH, return_sequences=True),
    "gru": lambda: layers.GRU(_WIDTH, return_sequences=True, unroll=True),
    "lstm": lambda: layers.Bidirectional(layers.LSTM(_WIDTH // 2, return_sequences=True)),
    "attention": lambda: SelfAttention(causal=False),
    "causal_attention": lambda: SelfAttention(causal=True),
    "spectral_norm": lambda: layers.SpectralNormalization(_dense()),
    "counts_calls": lambda: Tracker(lambda count, x: count + 1, "int32"),
    "counts_examples": lambda: Tracker(lambda count, x: count + ops.shape(x)[0], "int32"),
    "running_mean": lambda: Tracker(lambda mean, x: 0.8 * mean + 0.2 * ops.mean(x)),
    "running_max": lambda: Tracker(lambda peak, x: ops.maximum(peak, ops.max(x))),
    "adds_mean": lambda: Penalty(ops.mean),
    "adds_sum": lambda: Penalty(ops.sum),
    "adds_deviation": lambda: Penalty(ops.std),
    "batch_norm": lambda: layers.BatchNormalization(epsilon=0.1),
    "mixes_rows": lambda: layers.Lambda(lambda x: x + ops.roll(x, 1, 0) / 2, lambda shape: shape),
}
# Keras draws other numbers, so these are held to one replica and one micro-batch.
RANDOM = {
    "dropout": lambda: layers.Dropout(0.3),
    "spatial_dropout": lambda: layers.SpatialDropout1D(0.3),
    "noise": lambda: layers.GaussianNoise(0.3),
    "recurrent_dropout": lambda: layers.GRU(_WIDTH, return_sequences=True, recurrent_dropout=0.3),
}
USES = ("once", "shared", "nested", "frozen", "residual")

# A large epsilon: these optimizers would otherwise blow up the rounding of a gradient of zero.
OPTIMIZERS = {
    "sgd": keras.optimizers.SGD,
    "nesterov": functools.partial(keras.optimizers.SGD, momentum=0.8, nesterov=True),
    "adam": functools.partial(keras.optimizers.Adam, epsilon=1e-2, amsgrad=True),
    "rmsprop": functools.partial(keras.optimizers.RMSprop, epsilon=1e-2, momentum=0.5),
    "adagrad": keras.optimizers.Adagrad,
    "nadam": functools.partial(keras.optimizers.Nadam, epsilon=1e-2),
}
CHOICES = {
    "inputs": ("floats", "masked_floats", "ids", "masked_ids", "large_table"),
    "pooled": (True, False),
    "loss": ("MeanSquaredError", "SparseCategoricalCrossentropy", "Contrastive"),
    "reduction": ("sum_over_batch_size", "mean_with_sample_weight", "sum"),
    "weighted": (False, True),
    "optimizer": tuple(OPTIMIZERS),
    "clipping": (None, "clipnorm", "global_clipnorm", "clipvalue"),
    "weight_decay": (None, 0.1),
    "ema": (None, "at_the_end", "every_2_steps"),
    "scheduled": (False, True),
    "loss_scale": (None, "fixed", "dynamic"),
    "batch": (6, 12),
    "cut": (
        ("update_cycle", None),
        ("update_cycle", 2),
        ("update_cycle", 3),
        *(("micro_batch_size", n) for n in (1, 3)),
    ),
    "exact": (False, True),
    "seed": tuple(range(50)),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`blocks` holds pairs of a layer's name and one of `USES`. For the rest, see `CHOICES`."""

    blocks: tuple = ()
    inputs: str = "floats"
    pooled: bool = True
    loss: str = "MeanSquaredError"
    reduction: str = "sum_over_batch_size"
    weighted: bool = False
    optimizer: str = "sgd"
    clipping: str | None = None
    weight_decay: float | None = None
    ema: str | None = None
    scheduled: bool = False
    loss_scale: str | None = None
    batch: int = 6
    cut: tuple = ("update_cycle", 2)
    exact: bool = False
    seed: int = 0

    def by_fit(self, backend=None):
        """The weights and the loss after an epoch, whose last batch is short."""
        with (backend or Alone()).scope():
            model = GradAccumModel(self._model(), backend, **self._step_options())
            model.compile(self._optimizer(), self._loss(self.reduction), jit_compile=False)
        return self._fitted(model, self._data())

    def by_trainer(self, backend=None):
        task = SupervisedTask(self._model, self._loss(self.reduction), self._data())
        settings = {"global_batch_size": self.batch, "train_steps": _STEPS, "jit_compile": False}
        trainer = Trainer(task, optimizer=self._optimizer(), **settings, **self._step_options())
        return trainer.train(None, backend, _observer=Observer())

    def by_keras(self, as_task=False):
        """What stock `fit` gives on whole batches: those of `by_fit`, or those of `by_trainer`."""
        data, reduction = self._data(), self.reduction
        if as_task:
            rows = stream_indices(0, _STEPS * self.batch, _ROWS, self.seed)
            data = [array[rows] for array in data]
            reduction = "sum" if reduction == "sum" else "mean_with_sample_weight"
        model, optimizer = self._model(), self._optimizer()
        # We add up the gradients of a repeated id first. Keras clips and squares each by itself.
        apply = optimizer.apply
        optimizer.apply = lambda gradients, weights: apply(
            [g if g is None else tf.convert_to_tensor(g) for g in gradients], weights
        )
        model.compile(optimizer, self._loss(reduction), run_eagerly=True)
        return self._fitted(model, data)

    def _fitted(self, model, data):
        x, y, weight = keras.utils.unpack_x_y_sample_weight(tuple(data))
        history = model.fit(x, y, self.batch, sample_weight=weight, shuffle=False, verbose=0)
        return model.get_weights(), history.history["loss"][0]

    def _step_options(self):
        if self.cut[1] is None:  # The default: a micro-batch for each replica.
            return {"seed": self.seed}
        options = {"batch_norm_size": self.batch, "exact": self.exact, "seed": self.seed}
        return {self.cut[0]: self.cut[1], **options}

    def _model(self):
        keras.utils.set_random_seed(self.seed)
        if "floats" in self.inputs:
            x = inputs = keras.Input((_LENGTH, _WIDTH))
            x = layers.Masking()(x) if "masked" in self.inputs else x
        else:
            inputs = keras.Input((_LENGTH,), dtype="int32")
            rows = 20_000 if self.inputs == "large_table" else 6  # The large one is sent as rows.
            start = keras.initializers.RandomNormal(stddev=0.5)
            x = layers.Embedding(rows, _WIDTH, start, mask_zero="masked" in self.inputs)(inputs)
        for name, use in self.blocks:
            layer = (BLOCKS | RANDOM)[name]()
            if use == "nested":
                inner = keras.Input(x.shape[1:])
                layer = keras.Model(inner, layer(inner))
            y = layer(layer(x)) if use == "shared" else layer(x)
            x = layers.Add()([x, y]) if use == "residual" else y
            if use == "frozen":
                layer.trainable = False
        x = layers.GlobalAveragePooling1D()(x) if self.pooled else x
        return keras.Model(inputs, layers.Dense(3)(x))

    def _data(self):
        draw = np.random.default_rng(self.seed)
        real = np.arange(_LENGTH) < draw.integers(1, _LENGTH + 1, (_ROWS, 1))
        x = draw.integers(1, 6, real.shape, np.int32) * real
        if "floats" in self.inputs:
            x = np.float32(draw.normal(size=(*real.shape, _WIDTH)) * real[..., None])
        shape = real.shape[: 1 if self.pooled else 2]
        y = draw.integers(0, 3, shape, np.int32)
        if self.loss != "SparseCategoricalCrossentropy":
            y = np.float32(draw.normal(size=(*shape, 3)))
        weight = np.float32(draw.choice([0, 0.5, 1, 2], shape))
        return (x, y, weight) if self.weighted else (x, y)

    def _loss(self, reduction):
        if self.loss == "Contrastive":
            return Contrastive(reduction=reduction)
        options = {} if self.loss == "MeanSquaredError" else {"from_logits": True}
        return getattr(keras.losses, self.loss)(reduction=reduction, **options)

    def _optimizer(self):
        rate = 0.01 if self.reduction == "sum" else 0.05
        if self.scheduled:
            rate = keras.optimizers.schedules.ExponentialDecay(rate, 1, 0.7)
        options = {"weight_decay": self.weight_decay}
        if self.clipping:
            options[self.clipping] = 0.1
        if self.ema:
            every = 2 if self.ema == "every_2_steps" else None
            options |= {"use_ema": True, "ema_momentum": 0.6, "ema_overwrite_frequency": every}
        if self.loss_scale == "fixed":
            options["loss_scale_factor"] = 8.0
        optimizer = OPTIMIZERS[self.optimizer](rate, **options)
        if self.loss_scale == "dynamic":
            return keras.optimizers.LossScaleOptimizer(optimizer, 16.0, dynamic_growth_steps=2)
        return optimizer


def recipes(blocks=BLOCKS):
    """Hypothesis's strategy for recipes. By default, for those that plain Keras can judge."""
    block = st.tuples(st.sampled_from(list(blocks)), st.sampled_from(USES))
    choices = {name: st.sampled_from(values) for name, values in CHOICES.items()}
    return st.builds(Recipe, blocks=st.lists(block, min_size=1, max_size=3).map(tuple), **choices)


def drawn_recipe(number, also=(), **fixed):
    """A recipe that follows from `number` alone, so every process draws it alike."""
    draw = random.Random(number)
    names = [*draw.sample(list(BLOCKS), draw.randint(1, 2)), *(draw.choice(each) for each in also)]
    choices = {name: draw.choice(values) for name, values in CHOICES.items()}
    return Recipe(tuple((name, draw.choice(USES)) for name in names), **choices | fixed)


def exact_recipe(number):
    """It has randomness and batch norm, and a fixed micro-batch."""
    cut = CHOICES["cut"][1 + number % 4]
    return drawn_recipe(number, [list(RANDOM), ["batch_norm"]], exact=True, cut=cut)


def default_recipe(number):
    """It has batch norm and default settings. With an odd number it has randomness too."""
    also = [["batch_norm"], *[list(RANDOM)] * (number % 2)]
    return drawn_recipe(number, also, cut=CHOICES["cut"][0])
