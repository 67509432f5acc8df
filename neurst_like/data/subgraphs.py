"""Copies some of a traced function's ops into the graph that is being built."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf


def needed_ops(targets: Iterable[tf.Tensor | tf.Operation], given: Container[str]) -> list[Any]:
    """The ops that make `targets` from the tensors named in `given`, in the graph's order."""
    targets = list(targets)
    found: set[tf.Operation] = set()
    waiting = [getattr(target, "op", target) for target in targets if target.name not in given]
    while waiting:
        if (op := waiting.pop()) not in found:
            found.add(op)
            waiting += [tensor.op for tensor in op.inputs if tensor.name not in given]
    return [op for op in targets[0].graph.get_operations() if op in found] if found else []


def copy_ops(
    ops: Sequence[tf.Operation],
    library: Any,
    given: Mapping[str, Any],
    wanted: Sequence[str],
    replace: Callable[[tf.Operation, Any], list[Any]] = lambda _, node: [node],
) -> list[tf.Tensor]:
    """Adds `ops`, fed by the values in `given`, and returns the tensors named in `wanted`.

    Tensors go by their names in the ops' own graph, and `library` holds that graph's functions.
    `replace` takes an op and the `NodeDef` of its copy, and gives the nodes to add.
    """
    if not ops:
        return [given[name] for name in wanted]
    used = {tensor.name for op in ops for tensor in op.inputs}
    fed = {name: f"given_{index}" for index, name in enumerate(given) if name in used}
    part = tf.compat.v1.GraphDef(library=library, versions=ops[0].graph.graph_def_versions)
    for name, placeholder in fed.items():
        node = part.node.add(name=placeholder, op="Placeholder")
        node.attr["dtype"].type = given[name].dtype.as_datatype_enum
    for op in ops:
        inputs = [fed.get(tensor.name, tensor.name) for tensor in op.inputs]
        attributes = {key: value for key, value in op.node_def.attr.items() if key != "_class"}
        node = tf.compat.v1.NodeDef(name=op.name, op=op.type, input=inputs, attr=attributes)
        part.node.extend(replace(op, node))
    made = [name for name in wanted if name not in given]
    # Through `identity`, which brings in a tensor of an outer graph, as the import would not.
    mapping = {f"{placeholder}:0": tf.identity(given[name]) for name, placeholder in fed.items()}
    results = dict(
        zip(made, tf.graph_util.import_graph_def(part, mapping, made) or (), strict=True)
    )
    return [given[name] if name in given else results[name] for name in wanted]
