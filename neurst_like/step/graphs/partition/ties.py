"""Keeps the ties between a tensor and a value that was selected from it, such as its maximum.

The gradient of a maximum goes to the entries that equal it. But an activation that a later pass
computes again may differ in its last bit, since the graph optimiser fuses each pass's ops in its
own way, and then none is equal. So such a comparison takes the values that the meeting saw.
"""

from collections.abc import Sequence

import tensorflow as tf

from neurst_like.step.graphs.partition.micro_batch import MicroBatch
from neurst_like.step.graphs.partition.values import Fold, Rows, Value

_COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")


def as_first_computed(batch: MicroBatch, op: tf.Operation, inputs: Sequence[Value]) -> list[Value]:
    """`inputs`, but rows that are compared with a selected value are cut from a gathered copy."""
    if not (op.type in _COMPARISONS and inputs[0].dtype.is_floating):
        return list(inputs)
    return [
        _from_whole(batch, value) if _may_tie(batch, value, other) else value
        for value, other in zip(inputs, reversed(inputs), strict=True)
    ]


def takes_whole(op: tf.Operation, value: Value) -> bool:
    """Whether an extreme over the batch must be of the whole, from which those rows will be cut."""
    return op.type in ("Max", "Min") and value.dtype.is_floating and value.is_at_hand


def _may_tie(batch: MicroBatch, value: Value, other: Value) -> bool:
    if not isinstance(value.split, Rows):
        return False
    if other.split is None:
        return other.whole is not None and batch.origins.of(other.whole).selects
    if isinstance(other.split, Rows):  # Such as each row's group's maximum.
        return value.whole is not None and batch.origins.of(other.local).selects
    return other.split in (Fold.MAX, Fold.MIN)


def _from_whole(batch: MicroBatch, value: Value) -> Value:
    whole = batch.of_whole(batch.whole(value), value.dims)
    rows = batch.rows(whole, value.rows, value.shape[value.rows.axis])
    return batch.of_rows(rows, value.rows, value.shape)
