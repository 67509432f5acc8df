"""Runs the maps that were taken out of a pipeline, on the rows that a process turns out to need."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch, digest
from neurst_like.data.batches import concatenate, rows_of, take
from neurst_like.data.feed import host_tensor
from neurst_like.data.order import scramble
from neurst_like.data.pipelines.elementwise import is_elementwise, on_stacks
from neurst_like.data.pipelines.rows import RowLookup, by_row_number
from neurst_like.data.pipelines.split import (
    MAP_AFTER_BATCH,
    Split,
    has_fixed_shapes,
    split,
    with_maps_in_place,
)


class Decoder:
    """Turns rows of the encoded dataset into the user's examples. Any thread may call it."""

    def __init__(self, found: Split, encoded: Sequence[tf.TensorSpec], decoded: Any) -> None:
        """`encoded` and `decoded` are the specs of one example."""
        specs, decode, parallel = tf.nest.flatten(decoded), found.decode or list, found.parallel
        self._functions, self._decoded = found.functions, decoded
        self._dtypes = [spec.dtype for spec in encoded]
        self._pipeline = None
        if _takes_stacks(found):
            return

        def example(*tensors: tf.Tensor) -> Any:
            shapes = (spec.shape for spec in specs)
            flat = list(map(tf.ensure_shape, decode(tensors), shapes))
            return tf.nest.pack_sequence_as(decoded, flat)

        def pipeline(*rows: tf.Tensor) -> tf.data.Dataset:
            examples = tf.data.Dataset.from_tensor_slices(rows)
            examples = examples.map(example, tf.data.AUTOTUNE if parallel else None)
            return examples.batch(tf.shape(rows[0], tf.int64)[0])

        # Traced once. The dataset is read outside the function, where it holds up no step's op.
        signature = [tf.TensorSpec([None, *spec.shape], spec.dtype) for spec in encoded]
        with tf.device("CPU:0"):
            traced = tf.function(pipeline, autograph=False)
            self._pipeline = traced.get_concrete_function(*signature)

    def __call__(self, rows: Batch) -> Batch:
        tensors = list(map(host_tensor, optree.tree_leaves(rows), self._dtypes))
        with tf.device("CPU:0"):
            if self._pipeline:
                batch = self._pipeline(*tensors).get_single_element()
            else:
                for function in self._functions:
                    tensors = on_stacks(function, tensors)
                batch = tf.nest.pack_sequence_as(self._decoded, tensors)
        return optree.tree_map(np.asarray, batch)

    def fingerprint(self) -> str:
        """A hash of the arrays that the maps hold, such as one that they look rows up in."""
        nodes = [node for function in self._functions for node in private.nodes_of(function)]
        held = [node.attr["value"].tensor.tensor_content for node in nodes if node.op == "Const"]
        captured = [tensor for function in self._functions for tensor in function.captured_inputs]
        arrays = [tensor.numpy() for tensor in captured if tensor.dtype.is_numpy_compatible]
        return digest([np.frombuffer(b"".join(sorted(held)), np.uint8), *arrays])


class Deferred(NamedTuple):
    """What to read in place of a dataset.

    Attributes:
        dataset: It gives tuples of encoded arrays if there is a decoder, and else is the user's.
        decoder: None if no work could be deferred.
        note: What to tell the user of a job in which every process still runs some map.
    """

    dataset: tf.data.Dataset
    decoder: Decoder | RowLookup | None = None
    note: str | None = None


def deferred(
    dataset: tf.data.Dataset, batched: bool, seed: int = 0, only_if_needed: bool = False
) -> Deferred:
    """Defers those of `dataset`'s maps that can wait, or else the copying of rows from arrays.

    What is read and then decoded is what `dataset` itself would give on the same pass. `seed` is
    for the shuffles that have none. With `only_if_needed`, maps stay in the pipeline, where
    tf.data runs them faster, unless they could then give something else.
    """
    seeds = (int(scramble(seed, index)[0]) >> 1 for index in itertools.count())
    if numbered := by_row_number(dataset, batched, seeds):
        return Deferred(*numbered)
    found = split(dataset, seeds)
    obstacle = found.obstacle
    if found.decode and found.batches != batched:
        obstacle = "it batches twice. Batch once" if found.batches else MAP_AFTER_BATCH
    elif found.decode and not has_fixed_shapes(dataset.element_spec, batched):
        obstacle = "the examples have no fixed shape. End the last map with tf.ensure_shape"
    elif found.decode:
        is_idle = only_if_needed and not _takes_stacks(found)
        if is_idle and (same := with_maps_in_place(dataset, found)) is not None:
            return Deferred(same)
        flat = found.encoded.map(lambda *parts: tuple(tf.nest.flatten(parts)))
        encoded, decoded = tf.nest.map_structure(
            lambda spec: tf.TensorSpec(spec.shape[batched:], spec.dtype),
            (flat.element_spec, dataset.element_spec),
        )
        decoder = Decoder(found, encoded, decoded)
        return Deferred(flat, decoder, _note(obstacle))
    return Deferred(dataset, None, _note(obstacle))


def decode_each(decode: Callable[[Batch], Batch], batches: Sequence[Batch]) -> list[Batch]:
    """Decodes several batches in one call, since each call has a cost of its own."""
    if not batches:
        return []
    whole = decode(concatenate(batches))
    edges = itertools.pairwise([0, *itertools.accumulate(map(rows_of, batches))])
    return [take(whole, slice(start, stop)) for start, stop in edges]


def _takes_stacks(found: Split) -> bool:
    return found.is_pure and all(map(is_elementwise, found.functions))


def _note(obstacle: str | None) -> str | None:
    return obstacle and f"Every process repeats some of the tf.data pipeline's work: {obstacle}."
