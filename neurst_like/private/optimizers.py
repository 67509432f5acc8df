"""Private names of Keras's optimizers."""

from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def gradients_applied(optimizer: keras.Optimizer) -> int:
    """The calls of `apply`, of which `iterations` counts one in `gradient_accumulation_steps`."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    stored = inner._iterations.value
    if type(stored) is resource_variable_ops.ResourceVariable:  # At a fraction of the cost.
        return int(resource_variable_ops.read_variable_op(stored.handle, stored.dtype).numpy())
    return int(tf.convert_to_tensor(stored))


def configured_rate(optimizer: keras.Optimizer) -> Any:
    """The variable, the schedule or the function that gives its learning rate."""
    return optimizer._learning_rate


def weight_decay_pattern(optimizer: keras.Optimizer) -> list[str]:
    """The names that were given to `exclude_from_weight_decay`."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return sorted(pattern.pattern.split("|")) if pattern else []
