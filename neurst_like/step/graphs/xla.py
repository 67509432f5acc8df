"""Traces functions, and decides whether XLA compiles them.

The choice is read off the graph, never timed: XLA rounds differently, so a choice that followed
the clock would let a busy machine change the result.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.graphs.kernels import CONVOLUTIONS

Function = Callable[..., Any]

_LEAST_VALUES = 50_000
_MOST_WEIGHTS = 64
# Draws with a seed of the model's own. XLA would give them other values than evaluation does.
_FIXED_DRAWS = ("StatelessRandomGetKeyCounter", "StatelessMultinomial")
_GATHERS = ("GatherV2", "GatherNd")


def compiled(function: Function, use_xla: bool, signature: Any = None) -> Function:
    return tf.function(function, signature, autograph=False, jit_compile=use_xla or None)


def trace(function: Function, signature: Sequence[Any]) -> Any:
    """Traces a function that calls the user's model, unless functions are to run eagerly.

    AutoGraph takes seconds to rewrite the code that it meets, so it is brought in only for a
    model that needs it: one that branches or loops on a tensor in plain Python.
    """
    if tf.config.functions_run_eagerly():
        return function
    with private.outside_strategy():
        try:
            return tf.function(function, autograph=False).get_concrete_function(*signature)
        except tf.errors.OperatorNotAllowedInGraphError:
            return tf.function(function).get_concrete_function(*signature)


@contextlib.contextmanager
def running_eagerly(wanted: bool) -> Iterator[None]:
    """If `wanted`, every `tf.function` that the block calls runs as plain Python."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(wanted or before)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


@contextlib.contextmanager
def inlining_functions() -> Iterator[None]:
    """Every `tf.function` that the block calls puts its ops into the caller's graph."""
    inlined = tf.autograph.experimental.do_not_convert(private.call_inlined)
    with running_eagerly(True), patches.FUNCTION_CALL.during(lambda _: inlined):
        yield


def without_breakpoints() -> contextlib.AbstractContextManager[None]:
    """For our own eager calls of a model, so that its `breakpoint()` stops in real steps alone."""
    return patches.BREAKPOINT.during(lambda _: lambda *_, **__: None)


def nodes(graph: tf.Graph) -> list[tf.compat.v1.NodeDef]:
    """The ops of a graph, those of its loops, branches and calls included."""
    whole = graph.as_graph_def()
    uncalled = {inner.signature.name: inner.node_def for inner in whole.library.function}
    found = list(whole.node)
    for node in found:  # It grows by the body of each function that an op names.
        for value in node.attr.values() if uncalled else ():
            for named in (value.func, *value.list.func):
                found += uncalled.pop(named.name, ())
    return found


def op_types(function: Any) -> set[str]:
    return {node.op for node in nodes(function.graph)}


def should_help(model: keras.Model, function: Any) -> bool:
    if not all(getattr(layer, "supports_jit", True) for layer in private.all_layers(model)):
        return False
    if not helps_update(model.trainable_weights):  # It would take longer to compile than it saves.
        return False
    kinds = op_types(function)
    if not kinds.isdisjoint(_FIXED_DRAWS) or _checks_values(function.graph):
        return False
    # On CPUs, XLA's convolution gradients are several times slower than TensorFlow's own kernels.
    return on_gpu() or not any(name.startswith(CONVOLUTIONS) for name in kinds)


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _checks_values(graph: tf.Graph) -> bool:
    """Whether TensorFlow's kernels would check more than shapes. XLA drops all checks."""
    ops = graph.get_operations()
    checked = {tensor.op for op in ops for tensor in _checked_by(op)}
    for op in reversed(ops):
        if op in checked and op.type not in ("Shape", "ShapeN", "Size", "Rank"):
            checked.update(tensor.op for tensor in op.inputs)
    inputs = [op.outputs[0] for op in checked if op.type == "Placeholder"]
    return any(each.shape.rank != 0 or each.dtype != tf.int32 for each in inputs)  # Not a count.


def _checked_by(op: tf.Operation) -> Sequence[tf.Tensor]:
    """The input for whose values the op may raise, if it has one."""
    # An assertion in a graph is as a rule within a branch of its own.
    if op.type in ("Assert", "CheckNumerics") or "AssertGuard" in op.name:
        return op.inputs[:1]
    # A gather of floats brings a check of its own: see `tracing/indices.py`.
    gathers = op.type in _GATHERS and not op.outputs[0].dtype.is_floating
    has_indices = gathers or op.type.startswith(("ScatterNd", "TensorScatter"))
    # A gradient repeats the forward pass's indices, and a GPU checks none.
    if not has_indices or "gradient_tape/" in op.name or on_gpu():
        return ()
    return [op.inputs[0 if op.type == "ScatterNd" else 1]]


def helps_update(trained: Sequence[keras.Variable]) -> bool:
    """XLA fuses an optimizer's many passes over memory, which matters only for enough values."""
    return sum(weight.shape.num_elements() for weight in trained) >= _LEAST_VALUES


def helps_update_alone(trained: Sequence[keras.Variable]) -> bool:
    """Whether the update is still worth compiling when the gradient is not.

    On a CPU the update is a small part of a deep network's step, and each weight adds to the time
    and the memory of compiling: EfficientNetB0's take seconds and a gigabyte.
    """
    return len(trained) <= _MOST_WEIGHTS or on_gpu()


def try_compiled(function: Function, arguments: Sequence[Any], required: bool) -> bool:
    """Calls an XLA function once, which also fills the cache, and says whether it compiled."""
    try:
        function(*arguments)
    except (
        tf.errors.InvalidArgumentError,
        tf.errors.UnimplementedError,
        tf.errors.NotFoundError,
    ) as error:
        if required:
            cause = error.message.strip().splitlines()[-1]
            raise ConfigError(
                f"jit_compile = True, but XLA can't compile this model: {cause} "
                "Set jit_compile to 'auto' or False."
            ) from error
        return False
    return True


def call_once(function: Function, use_xla: bool, *arguments: Any) -> Any:
    """In a graph: calls `function` as one compiled function. It may return any nest of objects.

    A tensor that it merely passes on doesn't enter it, and so may have a shape that varies.
    """
    if tf.config.functions_run_eagerly():
        return function(*arguments)
    returned: list[Any] = []

    def made_tensors() -> dict[int, tf.Tensor]:
        returned[:] = optree.tree_flatten(function(*arguments))
        graph, leaves = tf.compat.v1.get_default_graph(), enumerate(returned[0])
        return {i: x for i, x in leaves if tf.is_symbolic_tensor(x) and x.graph is graph}

    made = compiled(made_tensors, use_xla)()
    leaves, structure = returned
    return structure.unflatten(made.get(index, leaf) for index, leaf in enumerate(leaves))
