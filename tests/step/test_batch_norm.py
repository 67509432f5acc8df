"""Batch norm sees the global batch, or groups of `batch_norm_size`, however the batch is cut."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import ConfigError, GradAccumModel
from support.batch_models import (
    BATCH,
    IMAGES,
    TOKENS,
    Case,
    Does,
    Notices,
    dense,
    embedded,
    flat,
    pooled,
)
from support.in_memory import InMemory
from support.problems import assert_close, integers, random


class InGroups(layers.Layer):
    """The reference: Keras's own layer, called on each group in turn."""

    def __init__(self, size, **options):
        super().__init__()
        self.size, self.norm = size, layers.BatchNormalization(**options)
        self.supports_masking = True

    def build(self, shape):
        self.norm.build(shape)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=False, mask=None):
        if not training:
            return self.norm(x, training=False)
        moving, outputs = self.norm.weights[-2:], []
        before, after = [each.numpy() for each in moving], [0, 0]
        for start in range(0, len(x), self.size):
            rows = slice(start, start + self.size)
            outputs.append(
                self.norm(x[rows], training=True, mask=mask if mask is None else mask[rows])
            )
            for index, weight in enumerate(moving):
                after[index] += weight.numpy() * len(outputs[-1]) / len(x)
                weight.assign(before[index])
        for weight, value in zip(moving, after, strict=True):
            weight.assign(value)
        return tf.concat(outputs, 0)


MODELS = {
    "points": lambda norm: Case(lambda: dense(norm(epsilon=0.1))),
    "images": lambda norm: Case(lambda: flat(layers.Conv2D(3, 3), norm(momentum=0.5)), IMAGES),
    "bare images": lambda norm: Case(lambda: flat(norm(scale=False, center=False)), IMAGES),
    "channels first": lambda norm: Case(lambda: flat(layers.Dense(2), norm(axis=1)), IMAGES),
    "masked": lambda norm: Case(lambda: pooled(*embedded(norm(epsilon=0.1))), TOKENS),
}


@pytest.mark.parametrize(
    ("model", "size", "replicas", "options"),
    [
        ("images", 3, 1, {"micro_batch_size": 3}),
        ("masked", 3, 2, {"micro_batch_size": 3}),
        ("images", 2, 1, {"micro_batch_size": 4, "batch_norm_size": 2}),
        ("channels first", 4, 3, {"batch_norm_size": 4}),
        ("masked", 4, 2, {"micro_batch_size": 1, "batch_norm_size": 4, "exact": True}),
        ("points", 3, 1, {"batch_norm_size": 3}),
        ("points", 3, 1, {"micro_batch_size": 3, "run_eagerly": True}),
        ("bare images", BATCH, 2, {}),
        ("images", BATCH, 1, {}),
    ],
    ids=str,
)
def test_groups_may_span_replicas_and_share_a_micro_batch(model, size, replicas, options):
    expected = MODELS[model](lambda **more: InGroups(size, **more)).by_keras()
    found = MODELS[model](layers.BatchNormalization).by_us(InMemory(replicas), **options)
    assert_close(found[0], expected[0])


@pytest.mark.parametrize("replicas", [1, 2])
def test_under_mixed_precision_the_statistics_are_those_of_keras(replicas):
    case = MODELS["images"](lambda **more: layers.BatchNormalization(dtype="mixed_float16", **more))
    assert_close(case.by_us(InMemory(replicas))[0], case.by_keras()[0], within=2e-4)


def test_the_rows_of_one_example_are_in_one_group_wherever_they_lie():
    def middle():
        doubled = Does(lambda x: tf.concat([x, x * x], 0))
        return dense(doubled, layers.BatchNormalization(), Does(lambda x: sum(tf.split(x, 2))))

    by_micro_batch = Case(middle).by_us(micro_batch_size=3)
    assert_close(Case(middle).by_us(batch_norm_size=3)[0], by_micro_batch[0])


def test_a_synchronized_layer_takes_the_global_batch_whatever_the_groups():
    case = Case(lambda: dense(layers.BatchNormalization(synchronized=True)))
    assert_close(case.by_us(micro_batch_size=2)[0], case.by_keras()[0])


def test_the_start_says_what_batch_norm_sees_and_what_that_costs():
    def said(**options):
        MODELS["images"](layers.BatchNormalization).by_us(
            observer=(notices := Notices()), **options
        )
        (notice,) = notices.said
        return notice

    assert "statistics over each micro-batch" in said(update_cycle=2)
    assert "3 passes over its micro-batches" in said(update_cycle=2, batch_norm_size=BATCH)


def test_a_layer_with_statistics_of_its_own_is_refused_other_groups():
    with pytest.raises(ConfigError, match="batch_norm_size must be the global batch or the micro"):
        Case(lambda: dense(layers.BatchNormalization(renorm=True))).by_us(batch_norm_size=2)


def resnet_20():
    def convolved(x, width, size=3, stride=1):
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    keras.utils.set_random_seed(0)
    x = layers.ReLU()(convolved(inputs := keras.Input((16, 16, 3)), 16))
    for width in (16, 32, 64):
        for _ in range(3):
            stride = width // x.shape[-1]
            inner = convolved(layers.ReLU()(convolved(x, width, 3, stride)), width)
            x = layers.ReLU()(inner + (x if stride == 1 else convolved(x, width, 1, stride)))
    return keras.Model(inputs, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


@pytest.mark.cluster
def test_resnet_20_in_8_micro_batches_takes_the_step_of_keras():
    x, y = random(16, 16, 16, 3), integers(10, 16)
    plain, ours = resnet_20(), GradAccumModel(resnet_20(), update_cycle=8, batch_norm_size=16)
    before = plain.get_weights()
    for model in (plain, ours):
        model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
        model.train_on_batch(x, y)
    assert_close(ours.get_weights(), plain.get_weights())
    assert min(np.abs(a - b).max() for a, b in zip(before, plain.get_weights(), strict=True)) > 1e-5
