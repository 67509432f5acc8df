"""Private names of the graphs that TensorFlow traces, and of the functions that they call."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import cond_v2, control_flow_util_v2, resource_variable_ops, while_v2
from tensorflow.python.util import _pywrap_utils

_CUSTOM_GRADIENT = "_gradient_op_type"


def copy_op(
    op: tf.Operation, inputs: Sequence[tf.Tensor], differentiable: bool = False
) -> tf.Operation:
    """Adds an op like `op`, and of its name, to the graph that is being traced.

    It keeps a custom gradient only if it is to be `differentiable`.
    """
    dropped = {"_class", "_output_shapes", None if differentiable else _CUSTOM_GRADIENT}
    attributes = {key: value for key, value in op.node_def.attr.items() if key not in dropped}
    graph, dtypes = tf.compat.v1.get_default_graph(), [tensor.dtype for tensor in op.outputs]
    with graph.device(op.device) if op.device else graph.as_default():
        made = graph._create_op_internal(op.type, list(inputs), dtypes, None, op.name, attributes)
    keep_branches_apart(made)
    return made


def cpu_computes_in(dtype: tf.DType) -> bool:
    """Whether oneDNN has kernels for `dtype` with this CPU's instructions."""
    return _pywrap_utils.IsDataTypeSupportedByOneDNNOnThisCPU(dtype)


def keep_branches_apart(op: tf.Operation) -> None:
    """Has a choice call its branches as functions.

    By default their ops are merged into the graph around them. The graph optimiser can then share
    a constant of the branch that is not taken with other ops, and those never run.
    """
    if op.type.endswith(("If", "Case")):
        op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))


def share_functions(graph: tf.Graph) -> None:
    """Lets the graph that is being traced call the functions that `graph` calls."""
    for function in list(graph._functions.values()):
        tf.compat.v1.get_default_graph()._add_function_recursive(function)


def inner_graphs(op: tf.Operation) -> list[tf.Graph]:
    """A loop's test and body, the branches of a choice, or the function of a call."""
    kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
    if kind == "While":
        return [while_v2._get_graph(op, name, f"_{name}_graph") for name in ("cond", "body")]
    if kind in ("If", "Case"):
        return list(cond_v2.get_func_graphs(op))
    if kind == "PartitionedCall":
        shapes = [tensor.shape for tensor in op.inputs]
        return [control_flow_util_v2.get_func_graph(op, shapes, op.get_attr("f").name)]
    return []


def note_variables_used(function: Any) -> None:
    """Tells the graph that is being traced that it reads a concrete function's variables."""
    for variable in function.graph.variables:
        resource_variable_ops.variable_accessed(variable)


def as_results_of(function: Any, outputs: Sequence[tf.Tensor]) -> Any:
    """The flat `outputs`, in the structure that a concrete function returns."""
    return function.function_type.pack_output(outputs)


def has_custom_gradient(node: tf.compat.v1.NodeDef) -> bool:
    return _CUSTOM_GRADIENT in node.attr
