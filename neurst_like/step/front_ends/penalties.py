"""The weight regularisers of a model that is trained on an objective, counted once a step."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from neurst_like.step.core.layout import LOSS, WEIGHT
from neurst_like.step.core.phase import KEY, Carried, Finish, Update, Values
from neurst_like.step.tracing import update_draws


def added_to(finish: Finish, model: keras.Model, trained: Sequence[keras.Variable]) -> Finish:
    """`finish`, with the penalty in the loss that it reports and in the gradients."""
    regularised = [weight for weight in model.trainable_weights if weight.regularizer is not None]

    def compute(values: Values, carried: Carried) -> tuple[Update, Carried]:
        update, found = finish.compute(values, carried)
        assigned = {id(weight): value for weight, value in update.assignments}
        gradients = {id(weight): gradient for weight, gradient in update.gradients}
        current = [tf.convert_to_tensor(assigned.get(id(w), w)) for w in regularised]
        tape = tf.GradientTape(watch_accessed_variables=False)
        with tape, update_draws.of_regularisers(carried[KEY]):
            tape.watch(current)
            cost = penalty(regularised, current)
        for weight, gradient in zip(regularised, tape.gradient(cost, current), strict=True):
            if gradient is not None:
                gradients[id(weight)] = gradients.get(id(weight), 0.0) + gradient
        loss, total_weight = (tf.cast(values[segment], tf.float64) for segment in (LOSS, WEIGHT))
        # As in Keras, a weight with no gradient at all is left alone, even by weight decay.
        pairs = [(weight, gradients[id(weight)]) for weight in trained if id(weight) in gradients]
        return update._replace(gradients=pairs), found | {LOSS: loss + cost * total_weight}

    return finish._replace(compute=compute) if regularised else finish


def penalty(variables: Sequence[keras.Variable], values: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of the weight regularisers, which a step counts once, not once a micro-batch."""
    terms = [
        tf.cast(variable.regularizer(value), tf.float64)
        for variable, value in zip(variables, values, strict=True)
        if variable.regularizer is not None
    ]
    return sum(terms, tf.zeros((), tf.float64))
