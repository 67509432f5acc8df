"""Replaces ops whose CPU kernels are slow with others that compute the same."""

from typing import TypeAlias

import tensorflow as tf

from neurst_like import private

CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv")
"""How the types of the convolutions, and of their gradients, begin."""

NodeDef: TypeAlias = tf.compat.v1.NodeDef


def faster(op: tf.Operation, node: NodeDef) -> list[NodeDef]:
    """The nodes to put in the place of `node`, which is a copy of `op`.

    Without instructions for 16-bit floats, a convolution of them is over ten times as slow as one
    of float32. So it is done in float32, as those instructions' own sums are, and then rounded.
    """
    if not (op.type.startswith(CONVOLUTIONS) and _is_emulated(op.outputs[0].dtype)):
        return [node]
    dtype, name, casts = op.outputs[0].dtype, node.name, []
    for index, tensor in enumerate(op.inputs):
        if tensor.dtype == dtype:
            casts.append(_cast(f"{name}/input_{index}", node.input[index], dtype, tf.float32))
            node.input[index] = casts[-1].name
    node.name = f"{name}/float32"
    node.attr["T"].type = tf.float32.as_datatype_enum
    return [*casts, node, _cast(name, node.name, tf.float32, dtype)]


def _is_emulated(dtype: tf.DType) -> bool:
    on_cpu = not tf.config.get_visible_devices("GPU")
    return dtype.size == 2 and on_cpu and not private.cpu_computes_in(dtype)


def _cast(name: str, source: str, old: tf.DType, new: tf.DType) -> NodeDef:
    node = NodeDef(name=name, op="Cast", input=[source])
    node.attr["SrcT"].type, node.attr["DstT"].type = old.as_datatype_enum, new.as_datatype_enum
    return node
