"""Settings that can't be meant get one clear error, before any work is done."""

import keras
import numpy as np
import pytest
from keras import optimizers

from neurst_like import ConfigError, GradAccumModel, LoRA
from neurst_like.step.options import StepOptions


def network():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="head")])


def test_a_lora_rank_that_no_layer_can_use_is_refused():
    with pytest.raises(ConfigError, match=r"rank = 100,000,000 is more .* a rank of 2\."):
        LoRA(100_000_000, layers="head").apply(network())


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(-1.0),
        lambda: optimizers.LossScaleOptimizer(optimizers.SGD(float("nan"))),
        lambda: optimizers.SGD(optimizers.schedules.CosineDecay(float("inf"), 5)),
    ],
)
def test_a_negative_or_non_finite_learning_rate_is_refused(make):
    model = GradAccumModel(network())
    model.compile(make(), "mse")
    with pytest.raises(ConfigError, match="learning rate must be finite and not negative"):
        model.train_on_batch(np.ones((2, 3)), np.ones((2, 2)))


def test_an_absurd_number_of_micro_batches_is_refused():
    with pytest.raises(ConfigError, match="makes 16,777,216 micro-batches a step"):
        StepOptions(update_cycle=2**24)
    with pytest.raises(ConfigError, match="makes 16,777,216 micro-batches a step"):
        StepOptions(micro_batch_size=1).check_batch_size(2**24)
    StepOptions(micro_batch_size=256).check_batch_size(2**24)
