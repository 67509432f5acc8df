"""A step whose scaled gradient overflows is skipped, but its forward pass still counts."""

import keras
import numpy as np
import pytest

from neurst_like import GradAccumModel
from support.in_memory import InMemory


@pytest.mark.parametrize(
    "options", [{}, {"shard_optimizer": True, "sparse_updates": True}], ids=str
)
def test_a_batch_hook_gets_the_loss_of_a_first_step_that_overflows(options):
    table = keras.layers.Embedding(4, 2, "ones")
    head = keras.layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1)
    )
    network = keras.Sequential([keras.Input([], dtype="int32"), table, head])
    start, losses = network.get_weights(), []
    model = GradAccumModel(network, InMemory(2), **options)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**127)
    model.compile(optimizer, "mse", jit_compile=False)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: losses.append(logs["loss"])
    )
    model.fit(np.arange(4), np.full((4, 1), 12.0), callbacks=[note], verbose=0)
    assert losses == [pytest.approx((12 - 2) ** 2 + 2)]
    np.testing.assert_equal(network.get_weights(), start)


@pytest.mark.parametrize("options", [{}, {"exact": True, "micro_batch_size": 1}], ids=str)
def test_batch_norm_follows_a_batch_whose_gradient_overflows_unless_it_is_infinite(options):
    norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=True)
    model = GradAccumModel(keras.Sequential([keras.Input([1]), norm]), InMemory(2), **options)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0**127)
    model.compile(optimizer, "mse", jit_compile=False)
    x = np.float32([[-1e30], [1e30], [1], [np.inf], [1], [5]])
    model.fit(x, np.full((6, 1), 100.0), batch_size=2, shuffle=False, verbose=0)
    gamma, beta, mean, variance = (weight.item() for weight in norm.get_weights())
    assert (gamma, beta, mean, variance) == (1, 0, 3 / 2, (1 + 4) / 2)
