"""Carries micro-batches into the compiled step, several steps' worth at a time."""

import functools
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.data import ragged
from neurst_like.data.batches import RandomAccess, Shapes, padded_together
from neurst_like.data.cut import Cutting, share
from neurst_like.data.order import step_keys
from neurst_like.errors import ConfigError

_BLOCK_BYTES = 8 << 20
_BLOCK_STEPS = 128
_BLOCK_SECONDS = 0.1
_TENSOR_ALIGNMENT = 64  # TensorFlow copies an array unless its address is a multiple of this.

START_SPEC = tf.TensorSpec([], tf.int32)
"""That of a micro-batch's start: the number of examples before it in the global batch."""

Placed = list[tuple[int, Batch]]
"""One replica's micro-batches of one step, each with its start."""


class Block(NamedTuple):
    """One replica's micro-batches for some steps, laid flat so that shapes may vary."""

    values: tuple[tf.Tensor, ...]  # For each array of a batch, every micro-batch's, end to end.
    offsets: tf.Tensor  # [micro-batches + 1, arrays]: where each starts in `values`.
    shapes: tf.Tensor  # [micro-batches, arrays, 2]: the lengths of the first two axes.
    starts: tf.Tensor  # [micro-batches]: the examples before each in its global batch.
    bounds: tf.Tensor  # [steps + 1]: the first micro-batch of each step.
    keys: tf.Tensor  # [steps, 2]: the seed of each.
    rows: tf.Tensor  # [steps]: the examples in each global batch.


class BatchSpec:
    """The structure, dtypes and shapes of a micro-batch, and how blocks of them are packed.

    Args:
        varying_axes: The axes whose length may differ from `sample`'s, in every array.
        shapes: Instead, the shape of each array, with None for a length that varies.
    """

    def __init__(
        self,
        sample: Batch,
        varying_axes: Sequence[int] = (),
        shapes: Sequence[Sequence[int | None]] | None = None,
    ) -> None:
        arrays, self._structure = optree.tree_flatten(sample)
        padded = ragged.padded_leaves(self._structure)
        self._has_ragged = any(padded)
        shapes = shapes or [
            [
                None if axis in varying_axes or (is_padded and axis == 1) else n
                for axis, n in enumerate(np.shape(array))
            ]
            for array, is_padded in zip(arrays, padded, strict=True)
        ]
        self.sample = sample
        self.shapes: Shapes = tuple(map(tuple, shapes))
        self._dtypes = tuple(_dtype(np.asarray(array).dtype) for array in arrays)
        self._key = (self._structure, self.shapes, self._dtypes)
        self._checked: set[tuple[tuple[int, ...], ...]] = set()
        self._last_layout: tuple[Any, Block] | None = None

    @functools.cached_property
    def leaves(self) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(*each) for each in zip(self.shapes, self._dtypes, strict=True)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BatchSpec) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def widened(self, found: Sequence[Sequence[int | None]]) -> Self:
        """The spec that also takes arrays of the shapes `found`, in any number of rows."""
        if [tuple(shape[1:]) for shape in found] == [shape[1:] for shape in self.shapes]:
            return self
        if [(len(s), *s[2:]) for s in found] != [(len(s), *s[2:]) for s in self.shapes]:
            raise ConfigError(
                f"A batch has arrays of shapes {list(found)}, where the first had "
                f"{list(self.shapes)}. Only the first two axes may vary: pad the others."
            )
        shapes = tuple(
            (None, *(n if n == m else None for n, m in zip(old[1:], new[1:], strict=True)))
            for old, new in zip(self.shapes, found, strict=True)
        )
        unchanged = [shape[1:] for shape in shapes] == [shape[1:] for shape in self.shapes]
        return self if unchanged else type(self)(self.sample, shapes=shapes)

    def nest(self, leaves: Sequence[Any]) -> Any:
        """The batch that has these arrays. Of tensors, it is what the model is to see."""
        batch = optree.tree_unflatten(self._structure, leaves)
        is_for_model = self._has_ragged and not isinstance(leaves[0], np.ndarray)
        return ragged.restored(batch) if is_for_model else batch

    def tensors(self, batch: Batch) -> list[tf.Tensor]:
        return list(map(host_tensor, self._arrays(batch), self._dtypes))

    @property
    def block_signature(self) -> Block:
        count = len(self.leaves)
        return Block(
            tuple(tf.TensorSpec([None], spec.dtype) for spec in self.leaves),
            tf.TensorSpec([None, count], tf.int64),
            tf.TensorSpec([None, count, 2], tf.int64),
            tf.TensorSpec([None], tf.int32),
            tf.TensorSpec([None], tf.int64),
            tf.TensorSpec([None, 2], tf.int64),
            tf.TensorSpec([None], tf.int32),
        )

    def pack(self, steps: Sequence[Placed], keys: np.ndarray, totals: Sequence[int]) -> Block:
        """Packs the micro-batches of each step, with the step's key and its number of examples."""
        rows = [self._arrays(batch) for step in steps for _, batch in step]
        values = tuple(
            _end_to_end([row[i].ravel() for row in rows], dtype)
            for i, dtype in enumerate(self._dtypes)
        )
        layout = (
            [[array.shape for array in row] for row in rows],
            [[start for start, _ in step] for step in steps],
            list(totals),
        )
        if (last := self._last_layout) is None or last[0] != layout:  # As a rule it repeats.
            last = self._last_layout = layout, _empty_block(len(self._dtypes), *layout)
        return last[1]._replace(values=values, keys=host_tensor(keys.reshape(-1, 2), tf.int64))

    def joined(self, block: Block) -> Block:
        """Eagerly: `block`, with the micro-batches of each step as one."""
        steps = []
        for first, end in itertools.pairwise(block.bounds.numpy()):
            parts = [self.unpack(block, tf.constant(index)) for index in range(first, end)]
            steps.append([(0, padded_together([self.nest([a.numpy() for a in p]) for p in parts]))])
        return self.pack(steps, block.keys.numpy(), block.rows.numpy())

    def unpack(self, block: Block, index: tf.Tensor) -> list[tf.Tensor]:
        """In a graph: the arrays of one micro-batch of `block`."""
        with tf.device("CPU:0"):  # So that a GPU is sent this micro-batch, not the whole block.
            return self._sliced(block, index)

    def _sliced(self, block: Block, index: tf.Tensor) -> list[tf.Tensor]:
        starts = tf.gather(block.offsets, index)
        sizes = tf.gather(block.offsets, index + 1) - starts
        count = len(self.leaves)
        arrays = []
        for i, (start, size) in enumerate(
            zip(tf.split(starts, count), tf.split(sizes, count), strict=True)
        ):
            shape = [
                tf.gather(block.shapes, index)[i, axis] if n is None else n
                for axis, n in enumerate(self.leaves[i].shape)
            ]
            arrays.append(tf.reshape(tf.slice(block.values[i], start, size), shape))
        return arrays

    def _arrays(self, batch: Batch) -> list[np.ndarray]:
        arrays = [np.asarray(array) for array in optree.tree_leaves(batch)]
        shapes = tuple(array.shape for array in arrays)
        if shapes not in self._checked:
            if len(shapes) != len(self.shapes) or not all(map(_fits, shapes, self.shapes)):
                raise ConfigError(
                    f"A batch has arrays of shapes {list(shapes)}, where the first had "
                    f"{list(self.shapes)}. Pad every example to one shape."
                )
            self._checked.add(shapes)
        return arrays


class InputChunk(NamedTuple):
    """The input of steps `first` to `end`: a block for each replica in this process.

    Attributes:
        spec: What its micro-batches fit.
        cutting: How its batches are cut into those.
    """

    first: int
    end: int
    blocks: list[Block]
    spec: BatchSpec
    cutting: Cutting

    @classmethod
    def packed(
        cls,
        first: int,
        steps: list[list[Placed]],
        totals: list[int],
        spec: BatchSpec,
        cutting: Cutting,
        seed: int,
    ) -> Self:
        """`steps` has, for each step, the micro-batches of each replica in this process."""
        keys = step_keys(seed, first + np.arange(len(steps)))
        blocks = [spec.pack(own, keys, totals) for own in zip(*steps, strict=True)]
        return cls(first, first + len(steps), blocks, spec, cutting)


def input_chunks(
    batches: RandomAccess, spec: BatchSpec, steps: range, seed: int, backend: Backend
) -> Iterator[InputChunk]:
    """Reads this process's share of `steps`, in chunks bounded by bytes, steps and time."""
    shares = [share(batches.count, backend.size, replica) for replica in backend.local_replicas]
    read: list[list[Placed]] = []
    cutting = batches.cutting(backend.size)
    first, most, deadline = steps.start, 0, 0.0

    def flushed() -> Iterator[InputChunk]:
        nonlocal first, read
        if read:
            totals = [batches.starts(first + index)[-1] for index in range(len(read))]
            chunk, read = InputChunk.packed(first, read, totals, spec, cutting, seed), []
            first = chunk.end
            yield chunk

    for step in steps:
        started = time.monotonic()
        try:
            starts = batches.starts(step)
            dealt = [
                list(zip(starts[own.start : own.stop], batches.read(step, own), strict=True))
                for own in shares
            ]
        except Exception:
            yield from flushed()  # The steps before a bad example are still good.
            raise
        if not read:
            size = sum(np.asarray(array).nbytes for array in keras.tree.flatten(dealt))
            most = min(_BLOCK_BYTES // max(1, size), _BLOCK_STEPS)
            deadline = started + _BLOCK_SECONDS
        read.append(dealt)
        if len(read) >= most or time.monotonic() > deadline:
            yield from flushed()
    yield from flushed()


def as_tensors(batch: Batch) -> Any:
    """`batch` as the step would see it."""
    spec = BatchSpec(batch)
    return spec.nest(spec.tensors(batch))


def _empty_block(
    count: int,
    shapes: Sequence[Sequence[tuple[int, ...]]],
    starts: Sequence[Sequence[int]],
    totals: Sequence[int],
) -> Block:
    """One with no values or keys, from the shapes of each micro-batch's `count` arrays."""
    sizes = np.array([[0] * count, *(list(map(math.prod, row)) for row in shapes)], np.int64)
    lengths = np.array([[(*shape, 0)[:2] for shape in row] for row in shapes], np.int64)
    return Block(
        (),
        host_tensor(sizes.cumsum(axis=0), tf.int64),
        host_tensor(lengths.reshape(-1, count, 2), tf.int64),
        host_tensor([*itertools.chain(*starts)], tf.int32),
        host_tensor([0, *itertools.accumulate(map(len, starts))], tf.int64),
        None,
        host_tensor(totals, tf.int32),
    )


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    lengths = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, n) for n, want in lengths)


def _end_to_end(vectors: Sequence[np.ndarray], dtype: tf.DType) -> tf.Tensor:
    """One tensor of them all, which copies each value once."""
    if len(vectors) < 2 or dtype == tf.string:
        return host_tensor(vectors[0] if len(vectors) == 1 else [*itertools.chain(*vectors)], dtype)
    size = sum(map(len, vectors)) * dtype.size
    room = np.empty(size + _TENSOR_ALIGNMENT, np.uint8)
    aligned = room[-room.ctypes.data % _TENSOR_ALIGNMENT :][:size].view(dtype.as_numpy_dtype)
    return host_tensor(np.concatenate(vectors, out=aligned, casting="unsafe"), dtype)


def _dtype(dtype: np.dtype) -> tf.DType:
    if dtype.kind in "OSU":
        return tf.string
    # As in Keras: NumPy's default float means "a float", not a wish for double precision.
    return tf.as_dtype(keras.config.floatx() if dtype == np.float64 else dtype)


def host_tensor(values: Any, dtype: tf.DType) -> tf.Tensor:
    return private.host_tensor(np.asarray(values, dtype.as_numpy_dtype), dtype)
