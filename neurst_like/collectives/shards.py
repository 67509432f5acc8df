"""Shards a tf.data pipeline so that the ranks' shards together hold each example once.

`shard` keeps every n-th element, which is right only if all ranks put the elements in one order.
"""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives.peers import CollectiveKind, Peers
from neurst_like.errors import ConfigError

_SAMPLED_ELEMENTS = 32
# For each op that draws an order, the index of its first seed among its inputs.
_SEEDED_OPS = {"ShuffleDatasetV3": 2, "RandomDatasetV2": 0}
_SELECTING_OPS = ("TakeDataset", "SkipDataset")
_ADVICE = "Seed whatever orders them, or leave shard_dataset out: fit shares out each batch itself."


def shard(dataset: tf.data.Dataset, peers: Peers, count: int, index: int) -> tf.data.Dataset:
    """A collective: process `index`'s share of `dataset`."""
    if count == 1:
        return dataset.shard(1, 0)
    arrays = [_checksum(t) for source in private.source_tensors(dataset) for t in source]
    if any(theirs != arrays for theirs in peers.all_gather_object(arrays)):
        raise ConfigError(
            "shard_dataset was given other arrays or files on each rank, or the same ones in "
            f"another order, so the shards would overlap. {_ADVICE}"
        )
    return in_one_order(_sampling_python(dataset), peers, before_shard=False).shard(count, index)


def in_one_order(
    dataset: tf.data.Dataset,
    peers: Peers,
    kind: CollectiveKind = CollectiveKind.EXCHANGE,
    before_shard: bool = True,
) -> tf.data.Dataset:
    """A collective: a copy whose shuffles take rank 0's seeds, and count their passes from 0.

    With `before_shard`, only the part of the pipeline that goes into a `shard` call is changed.
    """
    stages = map(private.stage_of, private.pipeline_of(dataset))
    parts = [s.inputs[0] for s in stages if s.name == "shard"] if before_shard else [dataset]
    is_free = any(map(_has_free_order, parts)) or (parts and private.may_reorder(dataset))
    if not any(peers.all_gather_object(bool(is_free), kind)):
        return dataset
    if (graph := private.graph_of(dataset)) is None:
        raise ConfigError(
            "Over 1 GB of arrays can't be shuffled before they are sharded. Shard first, or leave "
            "shard_dataset out: fit shares out each batch itself."
        )
    last = ("ShardDataset",) if before_shard else ("_Retval",)
    nodes = _inputs_of(graph, [node for node in graph.node if node.op in last])
    seeded = [node for node in nodes if node.op in _SEEDED_OPS]
    mine = [_seeds_of(graph, node, index, nodes) for index, node in enumerate(seeded)]
    for node, seeds in zip(seeded, peers.broadcast_object(mine, 0, kind), strict=False):
        first = _SEEDED_OPS[node.op]
        for place, seed in enumerate(seeds, first):
            node.input[place] = private.add_constant(graph.node, tf.constant(seed, tf.int64))
        node.input[first + 2] = _add_op(graph, "DummySeedGenerator")
    for node in nodes:
        if node.op == "CacheDatasetV2" and seeded:  # It may hold an order of this rank's own.
            node.input[2] = _add_op(graph, "DummyMemoryCache")
        if "deterministic" in node.attr:
            node.attr["deterministic"].s = b"true"
    for function in graph.library.function:
        _seed_inner_shuffles(function)
    return private.dataset_from(graph, dataset)


def require_one_order(dataset: tf.data.Dataset, peers: Peers, kind: CollectiveKind) -> None:
    """A collective: compares what Python generators have so far given `shard` on each rank."""
    mine = [getattr(part, "first_elements", None) for part in private.pipeline_of(dataset)]
    for ranks in zip(*peers.all_gather_object([m for m in mine if m], kind), strict=False):
        if any(len(set(checksums)) > 1 for checksums in zip(*ranks, strict=False)):
            raise ConfigError(
                "The generator before shard_dataset gives other examples on each rank, or the "
                f"same ones in another order, so the shards would overlap. {_ADVICE}"
            )


def stage_names(dataset: tf.data.Dataset) -> set[str]:
    """The kinds of stage that went into `dataset`, such as "shuffle" and "map"."""
    return {private.stage_of(part).name for part in private.pipeline_of(dataset)}


def _has_free_order(dataset: tf.data.Dataset) -> bool:
    names = stage_names(dataset)
    is_shuffled = bool(
        names & {"shuffle", "random"} or private.ops_in(dataset) & _SEEDED_OPS.keys()
    )
    return is_shuffled or private.may_reorder(dataset)


def _inputs_of(graph: Any, last: list[Any]) -> list[Any]:
    """The nodes that go into `last`. A pipeline's graph lists a node after its inputs."""
    wanted = {name for node in last for name in node.input}
    for node in reversed(graph.node):
        if node.name in wanted:
            wanted.update(node.input)
    return [node for node in graph.node if node.name in wanted]


def _seeds_of(graph: Any, node: Any, index: int, nodes: list[Any]) -> list[int]:
    first = _SEEDED_OPS[node.op]
    seeds = [int(private.constant_input(graph, node, place)) for place in (first, first + 1)]
    if any(seeds):
        return seeds
    selected = _inputs_of(graph, [each for each in nodes if each.op in _SELECTING_OPS])
    keeps_order = node.op == "ShuffleDatasetV3" and not node.attr["reshuffle_each_iteration"].b
    if keeps_order and node in selected:
        raise ConfigError(
            "The data is split by a shuffle that has no seed, so each rank would hold out other "
            "examples. Give that shuffle a seed."
        )
    return [index + 1, 0]


def _seed_inner_shuffles(function: Any) -> None:
    """For a shuffle with no seed inside a function, such as that of an `interleave`."""
    constants = {f"{n.name}:output:0": n for n in function.node_def if n.op == "Const"}
    for node in [node for node in function.node_def if node.op == "ShuffleDatasetV3"]:
        seeds = [constants.get(name) for name in node.input[2:4]]
        if all(seed and not tf.make_ndarray(seed.attr["value"].tensor) for seed in seeds):
            name = private.add_constant(function.node_def, tf.constant(1, tf.int64))
            node.input[2] = f"{name}:output:0"


def _add_op(graph: Any, op: str) -> str:
    return str(graph.node.add(name=f"added_{len(graph.node)}", op=op).name)


def _sampling_python(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Notes the first elements of a generator as they pass, since nothing else shows its order."""
    ops = private.ops_in(dataset)
    if "GeneratorDataset" not in ops or any("Random" in op for op in ops):
        return dataset
    checksums: list[int] = []

    def note(index: np.ndarray, *arrays: np.ndarray) -> None:
        if index == len(checksums):
            checksums.append(zlib.crc32(repr([_checksum(array) for array in arrays]).encode()))

    def noted(index: tf.Tensor, element: Any) -> bool:
        if index < _SAMPLED_ELEMENTS:
            tf.numpy_function(note, [index, *tf.nest.flatten(element, True)], [])
        return True

    # A filter, since a map could be deferred until after the shard.
    sampled = dataset.enumerate().filter(noted).map(lambda _, element: element)
    if (count := dataset.cardinality()) != tf.data.UNKNOWN_CARDINALITY:
        sampled = sampled.apply(tf.data.experimental.assert_cardinality(count))
    sampled.first_elements = checksums
    return sampled


def _checksum(values: Any) -> int:
    """Of a tensor's values in their order. Each host may keep its files in another folder."""
    if (tensor := tf.convert_to_tensor(values)).dtype == tf.string:
        tensor = tf.strings.regex_replace(tensor, "(?s).*/", "")
    if tensor.dtype == tf.variant:  # As a ragged tensor is stored.
        return 0
    return int(tf.fingerprint(tf.reshape(tensor, [1, -1])).numpy().view(np.int64).item())
