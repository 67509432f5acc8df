"""Runs maps such as `cast(image, float32) / 255` on many examples at once.

tf.data spends far longer on calling such a map than on its arithmetic. Only ops whose result is
exactly defined are taken, so each example gets the bits that the map would give it alone.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private

_ARITHMETIC = ("AddV2", "Sub", "Mul", "RealDiv", "Neg", "Identity")


def is_elementwise(function: Any) -> bool:
    """Whether a traced map gives a stack of results when it is given a stack of examples."""
    stacked = {tensor.name for tensor in function.inputs}
    if function.captured_inputs or not all(t.shape.is_fully_defined() for t in function.inputs):
        return False
    for op in function.graph.get_operations():
        if op.type in ("Placeholder", "Const"):
            continue
        varying = [tensor for tensor in op.inputs if tensor.name in stacked]
        if not _keeps_examples_apart(op, varying):
            return False
        stacked.update(tensor.name for tensor in op.outputs if varying)
    return all(tensor.name in stacked for tensor in function.outputs)


def on_stacks(function: Any, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Eagerly, since the graph optimiser would turn a division into a product."""
    values = {given.name: tensor for given, tensor in zip(function.inputs, tensors, strict=True)}
    for op in function.graph.get_operations():
        if op.type == "Const":
            values[op.outputs[0].name] = tf.constant(tf.get_static_value(op.outputs[0]))
        elif op.type != "Placeholder":
            values[op.outputs[0].name] = private.run_op(op, [values[t.name] for t in op.inputs])
    return [values[tensor.name] for tensor in function.outputs]


def _keeps_examples_apart(op: tf.Operation, varying: Sequence[tf.Tensor]) -> bool:
    if op.type == "Cast":  # A float that an integer can't hold has no defined result.
        return bool(op.outputs[0].dtype.is_floating or op.inputs[0].dtype.is_integer)
    if op.type == "OneHot":
        return op.get_attr("axis") == -1 and all(tensor is op.inputs[0] for tensor in varying)
    if op.type not in _ARITHMETIC or op.outputs[0].dtype.is_complex:
        return False
    # Broadcasting lines the last axes up, so the stack's axis must come before all the others.
    return all(tensor.shape.rank == op.outputs[0].shape.rank for tensor in varying)
