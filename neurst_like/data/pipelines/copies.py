"""Runs a pipeline with one thing changed: a cache's file, or a pass's random draws."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError

Passes = Callable[[int], Iterable[Any]]
"""Gives the elements of the pass that has a seed."""


def with_own_cache_files(dataset: tf.data.Dataset, rank: int, sharded: bool) -> tf.data.Dataset:
    """Gives this process files of its own, since tf.data lets only one writer fill a cache.

    Where all processes read the same examples, rank 0 keeps the user's file, and once that is
    complete all read it. A shard's file is named after its shard, as it holds only that. A file
    may also be locked by the run's other split, or still be by a process that was killed.
    """

    def is_complete(name: str) -> bool:
        return bool(tf.io.gfile.exists(f"{name}.index"))

    def own(name: str) -> str:
        if sharded:
            name += "".join(f"-shard-{i}-of-{n}" for n, i in private.shards_of(dataset))
        elif rank and not is_complete(name):
            name += f"-rank-{rank}"
        while tf.io.gfile.exists(f"{name}_0.lockfile") and not is_complete(name):
            name += "-copy"
        return name

    names = {name: own(name) for name in private.cache_files(dataset)}
    if all(name == new for name, new in names.items()):
        return dataset
    if (graph := private.graph_of(dataset)) is None:
        raise ConfigError(
            "A file cache of over 1 GB of arrays can have only one writer. Call cache() with "
            "no file name, or read the examples from files."
        )
    for node in [node for node in graph.node if node.op.startswith("CacheDataset")]:
        if name := private.constant_input(graph, node, 1).numpy().decode():
            node.input[1] = private.add_constant(graph.node, tf.constant(names.get(name, name)))
    return private.dataset_from(graph, dataset)


def redrawing(dataset: tf.data.Dataset, global_seed: int) -> Passes | None:
    """Passes in which random ops draw by the pass's seed, or None if it is too large to copy.

    `Trainer` sets TensorFlow's global seed. Under one, tf.data makes the same draws in every pass,
    so every epoch would be augmented alike.
    """

    def follows_global_seed(node: Any) -> bool:
        if "seed2" not in node.attr:
            return False
        seeds = node.attr["seed"].i, node.attr["seed2"].i
        return any(seeds) and seeds[0] == global_seed % (2**31 - 1)

    nodes = [node for each in private.functions_of(dataset) for node in private.nodes_of(each)]
    if not any(map(follows_global_seed, nodes)):
        return lambda seed: dataset
    if (graph := private.graph_of(dataset)) is None:
        return None
    nodes = [node for function in graph.library.function for node in function.node_def]
    draws = list(filter(follows_global_seed, nodes))

    def of_pass(seed: int) -> tf.data.Dataset:
        for node in draws:
            node.attr["seed"].i = seed >> 1
        return private.dataset_from(graph, dataset)

    return of_pass


def continuing(dataset: tf.data.Dataset, first_seed: int) -> Passes:
    """Passes whose draws go on from those of the last, since one iterator reads them all.

    So a pass follows from its number and not from its seed. `first_seed` starts again.
    """

    def passes() -> Iterator[Iterable[Any]]:
        begun = 0

        def number_of_pass(numbered: Any) -> int:
            nonlocal begun
            begun += int(numbered[0]) == 0
            return begun

        for _, group in itertools.groupby(dataset.enumerate().repeat(), number_of_pass):
            yield (element for _, element in group)

    remaining = passes()

    def of_pass(seed: int) -> Iterable[Any]:
        nonlocal remaining
        if seed == first_seed:
            remaining = passes()
        return next(remaining, ())

    return of_pass
