"""A hash of what a traced function computes, whatever its layers and ops are called."""

import graphlib
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

_IGNORED_ATTRIBUTES = ("container", "message", "seed", "seed2", "shared_name", "token")
_MOST_FLOATS = 128


class GraphHasher:
    """Hashes a tensor by its op's type, attributes and inputs, and theirs in turn.

    So an op that the tensor doesn't depend on, such as a `tf.print`, makes no difference. Nor do
    seeds, which follow the run's own.

    Args:
        function: A traced function.
        labels: What its first arguments are known by. The others go by their positions.
        adapted: Names of layers whose constants are state that a checkpoint restores.
    """

    def __init__(
        self,
        function: tf.types.experimental.ConcreteFunction,
        labels: Sequence[str],
        adapted: Iterable[str],
    ) -> None:
        self._graph = function.graph.as_graph_def()
        self._library = {each.signature.name: each for each in self._graph.library.function}
        arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
        labels = [*labels, *map(str, range(len(labels), len(arguments)))]
        self._arguments = {x.op.name: label for x, label in zip(arguments, labels, strict=True)}
        self._adapted = set(adapted)
        self._functions: dict[str, str] = {}

    def of(self, tensors: Sequence[tf.Tensor], given: Collection[tf.Tensor] = ()) -> str:
        """The hash of `tensors`, leaving out how the `given` ones are computed."""
        leaves = {tensor.op.name: f"given {index}" for index, tensor in enumerate(given)}
        return self._hash(self._graph.node, [t.name for t in tensors], self._arguments | leaves)

    def _hash(self, nodes: Iterable[Any], outputs: Sequence[str], leaves: Mapping[str, str]) -> str:
        by_name = {node.name: node for node in nodes}
        inputs = {n.name: [x for x in n.input if not x.startswith("^")] for n in by_name.values()}
        hashes = dict(leaves)

        def of_tensor(name: str) -> str:
            node, _, output = name.partition(":")
            return hashes[node] + ("" if output == "0" else output)

        sources = {name: [x.partition(":")[0] for x in names] for name, names in inputs.items()}
        for name in graphlib.TopologicalSorter(sources).static_order():
            if name in hashes:
                continue
            node = by_name[name]
            if node.op == "Identity":
                hashes[name] = of_tensor(inputs[name][0])
            elif "Random" in node.op or node.op.endswith("TruncatedNormalV2"):
                hashes[name] = _sha256(node.op)
            else:
                hashes[name] = _sha256(
                    node.op, self._attributes(node), *map(of_tensor, inputs[name])
                )
        return _sha256(*map(of_tensor, outputs))

    def _attributes(self, node: Any) -> list[Any]:
        # TensorFlow numbers a scope that comes again.
        scopes = {form for x in node.name.split("/") for form in (x, re.sub(r"_\d+$", "", x))}
        if scopes & self._adapted:
            return []
        names = (x for x in sorted(node.attr) if x not in _IGNORED_ATTRIBUTES and x[0] != "_")
        return [(name, self._attribute(node.attr[name])) for name in names]

    def _attribute(self, value: Any) -> Any:
        if functions := [value.func] if value.HasField("func") else value.list.func:
            return [self._function(function.name) for function in functions]
        if not value.HasField("tensor"):
            return value.SerializeToString(deterministic=True)
        array = tf.make_ndarray(value.tensor)
        if not tf.as_dtype(value.tensor.dtype).is_floating:
            return _sha256(array.shape, array.tolist() if array.dtype == "O" else array.tobytes())
        # Another processor may round a computed constant differently, most of all in a big table.
        floats = array.ravel() if array.size <= _MOST_FLOATS else []
        return array.shape, [f"{float(number):.5g}" for number in floats]

    def _function(self, name: str) -> str:
        """A branch or a loop's body."""
        if name not in self._functions:
            function = self._library[name]
            signature = function.signature
            arguments = {each.name: str(index) for index, each in enumerate(signature.input_arg)}
            outputs = [function.ret[each.name] for each in signature.output_arg]
            self._functions[name] = self._hash(function.node_def, outputs, arguments)
        return self._functions[name]


def _sha256(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
