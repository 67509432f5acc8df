"""Loss scaling: a fixed `loss_scale_factor`, or the dynamic scale of a `LossScaleOptimizer`."""

import keras
import tensorflow as tf

_LEAST_SCALE = 2.0**-10


def is_dynamic(optimizer: keras.Optimizer) -> bool:
    return hasattr(optimizer, "inner_optimizer")


def current(optimizer: keras.Optimizer) -> tf.Tensor | None:
    """What a loss is multiplied by just now, if by anything."""
    if is_dynamic(optimizer):
        return tf.convert_to_tensor(optimizer.dynamic_scale)
    fixed = optimizer.loss_scale_factor
    return tf.constant(fixed, tf.float32) if fixed else None


def count_good_step(optimizer: keras.Optimizer) -> None:
    """Doubles a dynamic scale after enough steps without an overflow."""
    if not is_dynamic(optimizer):
        return
    good_steps = optimizer.step_counter + 1
    grow = good_steps >= optimizer.dynamic_growth_steps
    doubled = optimizer.dynamic_scale * 2
    optimizer.dynamic_scale.assign(
        tf.where(grow & tf.math.is_finite(doubled), doubled, optimizer.dynamic_scale)
    )
    optimizer.step_counter.assign(tf.where(grow, tf.zeros_like(good_steps), good_steps))


def halve(optimizer: keras.Optimizer) -> None:
    """Answers an overflow under a dynamic scale."""
    optimizer.dynamic_scale.assign(tf.convert_to_tensor(optimizer.dynamic_scale) / 2)
    optimizer.step_counter.assign(0)


def back_off(optimizer: keras.Optimizer) -> bool:
    """Eagerly: halves a dynamic scale after an overflow, if that can still help."""
    can_help = is_dynamic(optimizer) and float(optimizer.dynamic_scale.numpy()) > _LEAST_SCALE
    if can_help:
        halve(optimizer)
    return can_help
