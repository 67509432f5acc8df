"""Private ways into TensorFlow's runtime, for calls that are made once a batch."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context, execute
from tensorflow.python.eager.polymorphic_function import autograph_util
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops


def host_tensor(array: np.ndarray, dtype: tf.DType) -> tf.Tensor:
    """`tf.constant` on the CPU, at a fraction of its cost. It may share the array's memory."""
    return ops.EagerTensor(array, "/device:CPU:0", dtype.as_datatype_enum)


def assign(variable: keras.Variable, value: Any) -> None:
    """Eagerly: `variable.assign`, at a fraction of its cost where there is one copy on a CPU."""
    stored = variable._value
    if type(stored) is resource_variable_ops.ResourceVariable and "CPU" in stored.device:
        array = np.array(np.asarray(value), stored.dtype.as_numpy_dtype).reshape(variable.shape)
        resource_variable_ops.assign_variable_op(stored.handle, host_tensor(array, stored.dtype))
    else:
        variable.assign(value)


def run_op(op: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    """Runs a graph's op, which has one result, eagerly on other inputs."""
    attributes = tuple(part for each in op.op_def.attr for part in _attribute(op, each))
    return execute.execute(op.type.encode(), 1, list(inputs), attributes, context.context())[0]


def call_flat(function: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """Calls a concrete function on its flattened arguments, with no check of their specs."""
    return function._call_flat(list(tensors), function.captured_inputs)


def call_inlined(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a `tf.function`'s Python code as its tracing would, so through AutoGraph by default."""
    body, status = function.python_function, ag_ctx.Status.DISABLED
    if function._autograph:
        body = autograph_util.py_func_from_autograph(body, function._experimental_autograph_options)
        status = ag_ctx.Status.ENABLED
    with ag_ctx.ControlStatusCtx(status):
        return body(*args, **kwargs)


def _attribute(op: tf.Operation, definition: Any) -> tuple[str, Any]:
    value = op.get_attr(definition.name)
    return definition.name, value.as_datatype_enum if definition.type == "type" else value
