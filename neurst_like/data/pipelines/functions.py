"""Splits a map's function into its random draws, and the work that follows from them.

What a random op gives depends on how often it has been called, so every process must call it for
every example. That is cheap. The rest of the function then gives the same result on whichever
process runs it, in whatever order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from neurst_like import private
from neurst_like.data.subgraphs import copy_ops, needed_ops

Transform = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]

# TensorFlow calls these stateful, but they change nothing that a later example could see.
_WITHOUT_MEMORY = {
    "Assert",
    "CheckNumerics",
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "PrintV2",
    "ReadFile",
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
}
# These are as stateful as the functions that they call.
_CALLS = {"Case", "If", "StatefulPartitionedCall", "While"}


class SplitMap(NamedTuple):
    """Both parts take and give flat lists of tensors.

    Attributes:
        draw: Takes nothing, and gives one example's draws. None if there are none.
        finish: Takes the function's arguments and then those draws, and gives its results.
    """

    draw: Callable[[], list[tf.Tensor]] | None
    finish: Transform


def split_draws(function: Any) -> SplitMap | str:
    """Parts a traced function, or names a stateful op that can't do without the example."""
    graph, count = function.graph, len(function.inputs) - len(function.captured_inputs)
    arguments = [tensor.name for tensor in function.inputs[:count]]
    handles = [tensor.name for tensor in function.inputs[count:]]
    captured = dict(zip(handles, function.captured_inputs, strict=True))
    library = graph.as_graph_def().library
    stateful = _stateful_ops(graph.get_operations(), library)

    # A variable that is only added to, such as a counter, does not reach the results.
    written = {name for op in stateful for name in _resources(op)}
    used = needed_ops(function.outputs, ())
    changing = [op for op in used if op in stateful or written & _resources(op)]
    if not changing:
        return SplitMap(None, lambda tensors: list(function(*tensors)))
    state = {name for op in changing for name in _resources(op)}
    early = [op for op in graph.get_operations() if op in changing or state & _resources(op)]
    for op in early:
        reads_example = any(f"{each.name}:0" in arguments for each in needed_ops([op], captured))
        if reads_example or not all(draw.shape.is_fully_defined() for draw in op.outputs):
            return stateful.get(op, op.type)

    draws = [tensor for op in early for tensor in op.outputs]
    names, results = [draw.name for draw in draws], [tensor.name for tensor in function.outputs]
    effects = [op for op in graph.get_operations() if op.op_def.is_stateful and op not in early]
    late = needed_ops([*function.outputs, *effects], {*arguments, *names, *captured})

    def draw() -> list[tf.Tensor]:
        values = copy_ops(needed_ops(early, captured), library, captured, names)
        return [tf.ensure_shape(v, like.shape) for v, like in zip(values, draws, strict=True)]

    def finish(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip([*arguments, *names], tensors, strict=True))
        return copy_ops(late, library, captured | given, results)

    return SplitMap(draw, finish)


def _resources(op: tf.Operation) -> set[str]:
    return {tensor.name for tensor in op.inputs if tensor.dtype == tf.resource}


def _stateful_ops(ops: Sequence[tf.Operation], library: Any) -> dict[tf.Operation, str]:
    """Those that keep state from one example to the next, each with the type of op that does."""
    bodies = {function.signature.name: function.node_def for function in library.function}

    def types_in(node: Any) -> Iterator[str]:
        yield node.op
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *called):
            for inner in bodies.get(name, ()):
                yield from types_in(inner)

    found = {}
    for op in ops:
        for name in types_in(op.node_def) if op.op_def.is_stateful else ():
            known = name in bodies or name in _CALLS or name in _WITHOUT_MEMORY
            if not known and private.is_stateful(name):
                found[op] = name
    return found
