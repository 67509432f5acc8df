"""Splits a pipeline into its order, which every process reads, and its maps, which are deferred.

`files.map(decode).shuffle(n).batch(b)` gives what `files.shuffle(n).batch(b)` gives once `decode`
is applied to each row, because neither the shuffle nor the batch looks at an example.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.data.pipelines.functions import Transform, split_draws

MAP_AFTER_BATCH = "a map works on whole batches. Put it before batch(), if it can go there"

_PYTHON_OPS = ("PyFunc", "EagerPyFunc")
_MAP_FIRST = {
    "cache": "a map comes before cache(). Each process fills a cache of its own, once",
    "flat_map": "a map is inside or before flat_map() or from_generator(). Have that give file "
    "names or records, and decode those in a map after it",
    "padded_batch": "a map comes before padded_batch(). Pad to one length in the map, and use "
    "batch()",
    "shuffle": "a map comes before a shuffle() of over 1 GB of arrays. Shuffle first",
}


@dataclasses.dataclass(frozen=True)
class Split:
    """A dataset, as `decode` of each example of `encoded`.

    Attributes:
        encoded: The dataset without the maps that are deferred.
        decode: Those maps, on one example's flat tensors. None if no map is deferred.
        batches: How many times `encoded` has been batched since its source, or since `decode`.
        functions: The traced functions that `decode` calls.
        parallel: Whether the user let any of the maps run on several threads.
        obstacle: Why a map is still in `encoded`, if one is, and how to mend that.
        seeds: Those that were given to shuffles with none, from the source onwards.
        is_pure: Whether the deferred maps draw nothing, and are in one chain with no `zip`.
    """

    encoded: tf.data.Dataset
    decode: Transform | None = None
    batches: int = 0
    functions: tuple[Any, ...] = ()
    parallel: bool = False
    obstacle: str | None = None
    seeds: tuple[int, ...] = ()
    is_pure: bool = True


def split(dataset: tf.data.Dataset, seeds: Iterator[int]) -> Split:
    """`seeds` are for the shuffles that have none."""
    stage = private.stage_of(dataset)
    if stage.name == "map":
        return _after_map(dataset, stage, split(stage.inputs[0], seeds))
    if stage.name == "zip":
        return _after_zip(dataset, [split(each, seeds) for each in stage.inputs])
    if is_copyable(stage):
        inner = split(stage.inputs[0], seeds)
        is_unchanged = inner.encoded is stage.inputs[0] and not private.allows_any_order(dataset)
        seed = 0 if is_unchanged else next(seeds)
        encoded = dataset if is_unchanged else copied(dataset, inner.encoded, seed)
        if encoded is not None:
            batches = inner.batches + (stage.name == "batch")
            given = (*inner.seeds, seed) if private.allows_any_order(dataset) else inner.seeds
            return dataclasses.replace(inner, encoded=encoded, batches=batches, seeds=given)
    return Split(dataset, obstacle=_before(stage.name) if _has_map(dataset) else None)


def with_maps_in_place(dataset: tf.data.Dataset, found: Split) -> tf.data.Dataset | None:
    """A pipeline that gives what `found` does once it is decoded, or None if that isn't certain.

    Parallel calls of a map would race for its draws.
    """

    def seeded(part: tf.data.Dataset, seeds: tuple[int, ...]) -> tf.data.Dataset:
        if not seeds:
            return part
        stage = private.stage_of(part)
        inner = seeded(stage.inputs[0], seeds[:-1] if private.allows_any_order(part) else seeds)
        if stage.name == "map":
            return private.mapped_like(part, inner)
        return copied(part, inner, seeds[-1])

    is_certain = found.is_pure and not private.may_reorder(dataset)
    return seeded(dataset, found.seeds) if is_certain else None


def is_copyable(stage: private.Stage) -> bool:
    """Whether the call never looks inside an element, so that it can be made on other elements."""
    return stage.apply is not None or stage.name == "shuffle"


def copied(dataset: tf.data.Dataset, other: tf.data.Dataset, seed: int) -> tf.data.Dataset | None:
    """Makes the call that made `dataset` on `other`, or returns None if the order would differ."""
    if apply := private.stage_of(dataset).apply:
        return apply(other)
    return private.shuffled_like(dataset, other, seed)


def has_fixed_shapes(spec: Any, from_axis: int = 0) -> bool:
    """Whether any two examples of `spec` can be stacked, and kept as NumPy arrays."""
    return all(
        isinstance(part, tf.TensorSpec)
        and part.dtype.is_numpy_compatible
        and part.shape[from_axis:].is_fully_defined()
        for part in tf.nest.flatten(spec)
    )


def _after_map(dataset: tf.data.Dataset, stage: private.Stage, inner: Split) -> Split:
    def kept(obstacle: str) -> Split:
        return Split(dataset, batches=inner.batches, obstacle=inner.obstacle or obstacle)

    is_fixed = has_fixed_shapes(inner.encoded.element_spec)
    if inner.batches and (inner.decode or not is_fixed):
        return kept(MAP_AFTER_BATCH)
    if not is_fixed:
        return kept("a map's input has no fixed shape. Give it file names or encoded records")
    if isinstance(parts := split_draws(stage.function), str):
        return kept(_stateful(parts))
    encoded, width = inner.encoded, _width(inner)
    if draw := parts.draw:
        encoded = encoded.map(lambda *example: (*tf.nest.flatten(example), *draw()))
    else:
        # This stage does nothing but stand where the map stood. Without it a shuffle might come
        # right before a repeat, and tf.data would fuse the two, which changes the order.
        encoded = tf.data.Dataset.zip((encoded,))

    def decode(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return parts.finish([*(inner.decode or list)(tensors[:width]), *tensors[width:]])

    functions, parallel = (*inner.functions, stage.function), inner.parallel or stage.parallel
    is_pure = inner.is_pure and not draw
    return Split(encoded, decode, 0, functions, parallel, inner.obstacle, inner.seeds, is_pure)


def _after_zip(dataset: tf.data.Dataset, parts: list[Split]) -> Split:
    obstacle = next((part.obstacle for part in parts if part.obstacle), None)
    batches = max(part.batches for part in parts)
    if not any(part.decode for part in parts):
        return Split(dataset, batches=batches, obstacle=obstacle)
    if any((p.decode and p.batches) or not has_fixed_shapes(p.encoded.element_spec) for p in parts):
        return Split(dataset, batches=batches, obstacle=_before("zip"))
    edges = list(itertools.pairwise([0, *itertools.accumulate(map(_width, parts))]))

    def decode(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [
            tensor
            for part, (start, stop) in zip(parts, edges, strict=True)
            for tensor in (part.decode or list)(tensors[start:stop])
        ]

    encoded = tf.data.Dataset.zip(tuple(part.encoded for part in parts))
    functions = tuple(function for part in parts for function in part.functions)
    parallel = any(part.parallel for part in parts)
    return Split(encoded, decode, 0, functions, parallel, obstacle, is_pure=False)


def _width(part: Split) -> int:
    return len(tf.nest.flatten(part.encoded.element_spec))


def _has_map(dataset: tf.data.Dataset) -> bool:
    """Whether the pipeline has a map, even inside the function of an `interleave`."""
    stage = private.stage_of(dataset)
    ops = stage.function.graph.get_operations() if stage.function else ()
    own = stage.name == "map" or any("MapDataset" in op.type for op in ops)
    return own or any(map(_has_map, stage.inputs))


def _before(name: str) -> str:
    general = f"a map is inside or before {name}(). Move the costly work to a map after that"
    return _MAP_FIRST.get(name, general)


def _stateful(op: str) -> str:
    if op in _PYTHON_OPS:
        return (
            "a map calls Python, which might draw random numbers. If it draws none, call it with "
            "tf.numpy_function(..., stateful=False)"
        )
    return (
        f"a map has a stateful op, {op}, that needs the example or is inside a tf.function, a "
        "branch or a loop. Use its stateless form, with a seed that the map draws first"
    )
