"""A tf.data pipeline as a graph, for changes that its Python objects don't allow."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops import dataset_ops

# The graph holds the pipeline's arrays, and protobuf can't hold 2 GB.
MAX_GRAPH_BYTES = 1 << 30
_IGNORE_EXTERNAL_STATE = 1
# In these ops, a function's captured tensors come right after the input dataset.
_CAPTURING_OPS = ("MapDataset", "FilterDataset", "InterleaveDataset")


def pipeline_of(dataset: Any) -> Iterator[Any]:
    """`dataset`, and every dataset that went into it."""
    yield dataset
    for source in dataset._inputs():
        yield from pipeline_of(source)


def functions_of(dataset: tf.data.Dataset) -> list[Any]:
    """The traced functions that the pipeline calls, such as those of its maps."""
    found = [wrapper.function for part in pipeline_of(dataset) for wrapper in part._functions()]
    return [function for function in found if hasattr(function, "graph")]


def nodes_of(function: Any) -> list[Any]:
    """The `NodeDef`s of a traced function, and of every function that it calls."""
    graph = function.graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def ops_in(dataset: tf.data.Dataset) -> set[str]:
    """The types of the ops in the pipeline's functions."""
    return {node.op for function in functions_of(dataset) for node in nodes_of(function)}


def source_tensors(dataset: tf.data.Dataset) -> list[list[tf.Tensor]]:
    """The tensors that each `from_tensor_slices` or `from_tensors` of the pipeline was given."""
    parts = [each for part in pipeline_of(dataset) for each in _file_sources(part)]
    found = [getattr(part, "_tensors", None) for part in parts]
    return [tensors for tensors in found if tensors]


def _file_sources(part: Any) -> list[Any]:
    """`TextLineDataset` and its like keep their dataset of file names out of `_inputs`."""
    names = getattr(part, "_filenames", None)
    is_hidden = isinstance(names, tf.data.Dataset) and not part._inputs()
    return list(pipeline_of(names)) if is_hidden else [part]


def graph_of(dataset: tf.data.Dataset) -> Any | None:
    """The pipeline's `GraphDef`, or None if its arrays are too large for one.

    Shuffles and caches in it share their state with those of `dataset`, and so do variables.
    """
    functions = functions_of(dataset)
    tensors = [tensor for source in source_tensors(dataset) for tensor in source]
    tensors += [tensor for function in functions for tensor in function.captured_inputs]
    if sum(map(_bytes_in, tensors)) > MAX_GRAPH_BYTES:
        return None
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=dataset._variant_tensor, external_state_policy=_IGNORE_EXTERNAL_STATE
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    if not graph.node:  # It passed protobuf's limit by what isn't counted above, such as variables.
        return None
    # TensorFlow has written a copy of each captured variable, which later updates wouldn't reach.
    captured = {function.name.decode(): function for function in functions}
    for node in [node for node in graph.node if any(op in node.op for op in _CAPTURING_OPS)]:
        name = node.attr["predicate" if "predicate" in node.attr else "f"].func.name
        for place, tensor in enumerate(getattr(captured.get(name), "captured_inputs", ()), 1):
            if tensor.dtype == tf.resource:
                node.input[place] = add_constant(graph.node, tensor)
    return graph


def dataset_from(graph: Any, original: tf.data.Dataset) -> tf.data.Dataset:
    """The dataset of an edited `graph_of(original)`."""
    with tf.device("CPU:0"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return dataset_ops.UnaryUnchangedStructureDataset(original, variant)


def add_constant(nodes: Any, value: tf.Tensor) -> str:
    """Adds a `Const` to the nodes of a graph or a function, and returns its name."""
    node = nodes.add(name=f"added_{len(nodes)}", op="Const")
    node.attr["dtype"].type = value.dtype.as_datatype_enum
    node.attr["value"].tensor.ParseFromString(tf.io.serialize_tensor(value).numpy())
    return str(node.name)


def constant_input(graph: Any, node: Any, place: int) -> tf.Tensor:
    """The value of an input of `node` that is a `Const`."""
    value = next(each for each in graph.node if each.name == node.input[place]).attr["value"].tensor
    return tf.io.parse_tensor(value.SerializeToString(), value.dtype)


def run_loops_in_order(graph: Any) -> None:
    """Makes each loop of a graph that is being traced finish an iteration before the next."""
    for op in graph.get_operations():
        if op.type == "While":
            op._set_attr("parallel_iterations", tf.compat.v1.AttrValue(i=1))


def _bytes_in(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
    return int(tensor.shape.num_elements() * (tensor.dtype.size or 1))
