"""Takes pieces out of a traced function, to compute them elsewhere."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.data.subgraphs import copy_ops, needed_ops
from neurst_like.step.graphs import kernels, xla

PRODUCTS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv")
"""How the types of the ops that do most of a model's arithmetic begin."""


class Traced:
    """The graph of a concrete function. Its tensors go by their names."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.graph = function.graph
        self._library = self.graph.as_graph_def().library
        self._captured = {inner.name: outer for outer, inner in self.graph.captures}

    def leaves(self, targets: Iterable[Any], given: Container[str]) -> list[tf.Tensor]:
        """Those of the tensors named in `given` that are needed to compute `targets`."""
        found, seen = {}, set()
        waiting = list(targets)[::-1]
        while waiting:
            item = waiting.pop()
            if item.name in given:
                found[item.name] = item
            elif (op := getattr(item, "op", item)) not in seen:
                seen.add(op)
                waiting += reversed(op.inputs)
        return [tensor for name, tensor in found.items() if name not in self._captured]

    def needed(self, targets: Iterable[Any], given: Container[str]) -> list[tf.Operation]:
        """The ops that make `targets` from the tensors named in `given`, in the graph's order."""
        return needed_ops(targets, given)

    def is_captured(self, tensor: tf.Tensor) -> bool:
        """Whether it is an input that the function brings along, such as a look-up table."""
        return tensor.name in self._captured

    def suits_xla(self, targets: Iterable[Any], given: Container[str]) -> bool:
        """Whether `targets` need only plain ops, on tensors of fixed shapes."""
        tensors = [t for op in needed_ops(targets, given) for t in [*op.inputs, *op.outputs]]
        return not any(
            t.dtype == tf.string
            or (t.name not in given and t.op.op_def.is_stateful)
            or (t.name in given and not t.shape.is_fully_defined())
            or "PyFunc" in t.op.type
            for t in tensors
        )

    def compute(self, targets: Sequence[Any], given: Mapping[str, Any]) -> list[tf.Tensor]:
        """In another graph: the tensors among `targets`, from the values in `given`."""
        given = {**self._captured, **given}
        wanted = [target.name for target in targets if isinstance(target, tf.Tensor)]
        return self.copy(needed_ops(targets, given), given, wanted)

    def copy(
        self, ops: Sequence[tf.Operation], given: Mapping[str, Any], wanted: Sequence[str]
    ) -> list[tf.Tensor]:
        """In another graph: adds `ops`, fed by `given`, and returns the tensors `wanted`."""
        return copy_ops(ops, self._library, {**self._captured, **given}, wanted, kernels.faster)

    def arguments(self, values: Any) -> dict[str, Any]:
        """The graph's inputs, in a call of the function on `values`."""
        names = [tensor.name for tensor in self.graph.inputs]
        return dict(zip(names, [*tf.nest.flatten(values), *self._captured.values()], strict=True))


def has_custom_gradients(ignored: str) -> bool:
    """Whether the graph that is being traced has any outside the name scope `ignored`.

    Eagerly, there may be some.
    """
    if tf.executing_eagerly():
        return True
    nodes = xla.nodes(tf.compat.v1.get_default_graph())
    return any(private.has_custom_gradient(n) and ignored not in n.name for n in nodes)


def backward_ops(
    ops: Iterable[tf.Operation], sources: Mapping[tf.Operation, tf.Operation] | None = None
) -> set[tf.Operation]:
    """Those of `ops`, given in the graph's order, that a gradient tape made or that follow them.

    `sources` has, for some placeholders, the op that they follow.
    """
    found: set[tf.Operation] = set()
    for op in ops:
        before = [(sources or {}).get(op), *(tensor.op for tensor in op.inputs)]
        if "gradient_tape/" in op.name or not found.isdisjoint(before):
            found.add(op)
    return found
