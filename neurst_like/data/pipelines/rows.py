"""Reads a pipeline over arrays as row numbers, so that a process copies only its own rows.

`from_tensor_slices(x).shuffle(n).batch(b)` gives the rows of `x` whose numbers
`range(len(x)).shuffle(n).batch(b)` gives.
"""

from collections.abc import Iterator

import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch, digest
from neurst_like.data.batches import rows_of, take
from neurst_like.data.pipelines.split import copied, has_fixed_shapes, is_copyable


class RowLookup:
    """Turns a batch of row numbers into those rows of `arrays`, as a `Decoder` would."""

    def __init__(self, arrays: Batch) -> None:
        self._arrays = arrays

    def __call__(self, numbers: Batch) -> Batch:
        return take(self._arrays, *optree.tree_leaves(numbers))

    def fingerprint(self) -> str:
        return digest(self._arrays)


def by_row_number(
    dataset: tf.data.Dataset, batched: bool, seeds: Iterator[int]
) -> tuple[tf.data.Dataset, RowLookup] | None:
    """The row numbers of what `dataset` gives, if it only reorders and batches arrays."""
    source, calls = dataset, list[tf.data.Dataset]()
    while is_copyable(stage := private.stage_of(source)):
        # A final prefetch is dropped: row numbers are too cheap to need a thread.
        if calls or stage.name != "prefetch":
            calls.append(source)
        source = stage.inputs[0]
    are_arrays = stage.name == "tensor_slice" and has_fixed_shapes(source.element_spec)
    if not are_arrays or [private.stage_of(call).name for call in calls].count("batch") != batched:
        return None
    arrays = private.arrays_behind(source)
    numbers = tf.data.Dataset.range(rows_of(arrays))
    for call in reversed(calls):
        if (numbers := copied(call, numbers, next(seeds))) is None:
            return None
    options = tf.data.Options()
    options.autotune.enabled = False  # It only adds overhead to so cheap a pipeline.
    return numbers.with_options(options), RowLookup(arrays)
