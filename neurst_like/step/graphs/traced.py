"""Takes pieces out of a traced function, to compute them elsewhere."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.data.subgraphs import copy_ops, needed_ops


class Traced:
    """The graph of a concrete function. Its tensors go by their names."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.graph = function.graph
        self._library = self.graph.as_graph_def().library
        self._captured = {inner.name: outer for outer, inner in self.graph.captures}

    def leaves(self, targets: Iterable[Any], given: Container[str]) -> list[tf.Tensor]:
        """Those of the tensors named in `given` that are needed to compute `targets`."""
        targets = list(targets)
        used = [*targets, *(tensor for op in needed_ops(targets, given) for tensor in op.inputs)]
        found = {t.name: t for t in used if t.name in given and t.name not in self._captured}
        return list(found.values())

    def compute(self, targets: Sequence[Any], given: Mapping[str, Any]) -> list[tf.Tensor]:
        """In another graph: the tensors among `targets`, from the values in `given`."""
        given = {**self._captured, **given}
        wanted = [target.name for target in targets if isinstance(target, tf.Tensor)]
        return self.copy(needed_ops(targets, given), given, wanted)

    def copy(
        self, ops: Sequence[tf.Operation], given: Mapping[str, Any], wanted: Sequence[str]
    ) -> list[tf.Tensor]:
        """In another graph: adds `ops`, fed by `given`, and returns the tensors `wanted`."""
        return copy_ops(ops, self._library, given, wanted)

    def arguments(self, values: Any) -> dict[str, Any]:
        """The graph's inputs, in a call of the function on `values`."""
        names = [tensor.name for tensor in self.graph.inputs]
        return dict(zip(names, [*tf.nest.flatten(values), *self._captured.values()], strict=True))


def backward_ops(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Those of `ops`, given in the graph's order, that a gradient tape made or that follow them."""
    found: set[tf.Operation] = set()
    for op in ops:
        if "gradient_tape/" in op.name or any(tensor.op in found for tensor in op.inputs):
            found.add(op)
    return found
