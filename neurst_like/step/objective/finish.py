"""From the whole batch's gradients to an update, with the weight regularisers counted once."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from neurst_like.step.core.layout import LOSS, WEIGHT
from neurst_like.step.core.phase import Carried, PartialGradient, Update, Values


def finish(
    model: keras.Model, trained: Sequence[keras.Variable], values: Values, carried: Carried
) -> tuple[Update, Carried]:
    """Also gives the loss to report, if there is a penalty to add to it."""
    assigned, gradients, reported = {}, {}, {}
    for segment, value in values.items():
        weight: keras.Variable = segment.variable
        if segment.kind == "state":
            assigned[id(weight)] = weight, segment.merge.assigned(weight, value)
        elif isinstance(value, PartialGradient):
            gradients[id(weight)] = value
        elif segment.kind == "gradient":
            gradients[id(weight)] = tf.cast(value, weight.dtype)

    if regularised := [w for w in model.trainable_weights if w.regularizer is not None]:
        current = [tf.convert_to_tensor(assigned.get(id(w), (w, w))[1]) for w in regularised]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(current)
            cost = penalty(regularised, current)
        for weight, gradient in zip(regularised, tape.gradient(cost, current), strict=True):
            if gradient is not None:
                gradients[id(weight)] = gradients.get(id(weight), 0.0) + gradient
        loss, total_weight = (tf.cast(values[segment], tf.float64) for segment in (LOSS, WEIGHT))
        reported[LOSS] = loss + cost * total_weight

    # As in Keras, a weight with no gradient at all is left alone, even by weight decay.
    pairs = [(weight, gradients[id(weight)]) for weight in trained if id(weight) in gradients]
    return Update(list(assigned.values()), pairs), reported


def penalty(variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of the weight regularisers, which a step counts once, not once a micro-batch."""
    terms = [
        tf.cast(variable.regularizer(value), tf.float64)
        for variable, value in zip(variables, values, strict=True)
        if variable.regularizer is not None
    ]
    return sum(terms, tf.zeros((), tf.float64))
