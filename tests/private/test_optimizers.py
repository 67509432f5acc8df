"""The private names of Keras's optimizers still do what we use them for."""

import keras

from neurst_like import private


def test_optimized_variables():
    variable, optimizer = keras.Variable(0.0), keras.optimizers.SGD()
    optimizer.build([variable])
    assert private.optimized_variables(optimizer)[0] is variable


def test_configured_rate():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert private.configured_rate(keras.optimizers.SGD(schedule)) is schedule


def test_weight_decay_pattern():
    optimizer = keras.optimizers.AdamW()
    assert private.weight_decay_pattern(optimizer) == []
    optimizer.exclude_from_weight_decay(var_names=["gamma", "bias"])
    assert private.weight_decay_pattern(optimizer) == ["bias", "gamma"]


def test_gradients_applied():
    inner = keras.optimizers.SGD(gradient_accumulation_steps=2)
    optimizer = keras.optimizers.LossScaleOptimizer(inner)
    optimizer.apply([keras.ops.ones(())], [keras.Variable(0.0)])
    assert (private.gradients_applied(optimizer), int(optimizer.iterations)) == (1, 0)
