"""Weights that are read by a function traced before the step, such as a `TFSMLayer`'s.

The step holds each weight as a tensor, but such a function reads the TensorFlow variable itself.
So its share of the gradient goes to that variable, and it never sees a value set in the step.
"""

from collections.abc import Callable, Iterable, Sequence

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError


def copies(weight: keras.Variable) -> list[tf.Variable]:
    """The plain TensorFlow variables behind `weight`. A mirrored one has one for each device."""
    storage = private.storage(weight)
    return list(getattr(storage, "values", [storage])) if isinstance(storage, tf.Variable) else []


def other_variables(graph: tf.Graph, known: Iterable[keras.Variable]) -> list[tf.Variable]:
    """Those that `graph` reads beside the `known`, such as the annealed weight of a loss's term."""
    left_out = {id(copy) for variable in known for copy in copies(variable)}
    found = [private.with_all_copies(v) for v in graph.variables if id(v) not in left_out]
    # Reading one that each replica keeps for itself would be a collective.
    return [v for v in found if v.synchronization != tf.VariableSynchronization.ON_READ]


def reads_in(graph: tf.Graph | None) -> Callable[[tf.Variable], bool]:
    """Tells whether a variable has been read in `graph`. Eagerly, any may have been."""
    if graph is None:
        return lambda variable: True
    handles = set(map(id, graph.external_captures))
    return lambda variable: id(variable.handle) in handles


def refuse_after(changes: Sequence[tuple[keras.Variable, tf.Tensor]], graph: tf.Graph) -> None:
    """Refuses a direct read that comes after the tensor with a weight's new value."""
    readers = {id(outer): inner.consumers() for outer, inner in graph.captures}
    for weight, new in changes:
        for copy in copies(weight):
            if ops := readers.get(id(copy.handle)):
                order = graph.get_operations()
                if max(map(order.index, ops)) > order.index(new.op):
                    raise ConfigError(
                        f"The step changes {weight.path}, and then calls a SavedModel or another "
                        "traced function that would still read the old value. Make all such calls "
                        "before the update, or load the model as Keras layers."
                    )
