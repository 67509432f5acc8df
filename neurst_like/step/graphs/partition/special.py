"""The ops whose rows can't be described by labels alone. Each function gives None for any other."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.step.graphs.partition import batch_norm, lengths, markers
from neurst_like.step.graphs.partition.lengths import Length, as_array, quotient, tensor_of, times
from neurst_like.step.graphs.partition.markers import Marker
from neurst_like.step.graphs.partition.micro_batch import MicroBatch
from neurst_like.step.graphs.partition.rules import expanded_slice
from neurst_like.step.graphs.partition.values import (
    Dims,
    Fold,
    Own,
    Rows,
    Unsplittable,
    Value,
    dims_of,
    entries_of,
)

Outputs = list[Value] | None

_READS = ("TensorListPopBack", "OptionalGetValue")


def marked(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> Outputs:
    """The markers around ops that see one micro-batch."""
    if (marker := markers.of(op)) is None:
        return None
    (value, like), rows = inputs, inputs[1].split
    if not (isinstance(rows, Rows) and rows.axis == 0):
        return inputs
    length, static = like.shape[0], op.outputs[0].shape
    if marker is Marker.EXAMPLE_NUMBERS:
        inner, total = tensor_of(batch.per_example(length, rows.outer)), tensor_of(batch.total)
        numbers = batch.indices(rows.outer, length) // inner % total
        return [batch.of_rows(numbers, rows, [length]), like]
    if marker is Marker.ENTER_ROWS:
        return [Value(value.dtype, None, Own(), batch.rows(value, rows, length)), like]
    own = value.local if isinstance(value.split, Own) else batch.whole(value)
    if marker is Marker.ENTER_WHOLE:
        return [Value(value.dtype, None, Own(), own), like]
    if marker is Marker.LEAVE_SUM:
        own.set_shape(static)
        return [Value(value.dtype, dims_of(own), Fold.SUM, own), like]
    rest = static[1:] if static.rank is not None else own.shape[1:]
    return [batch.of_rows(own, rows, [length, *rest]), like]


def counted_rows(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> Outputs:
    """`tf.range(batch size)`, from which draws and labels follow an example's place."""
    start, (end,), step = (value.lengths for value in inputs)
    is_batch = end == batch.total if isinstance(batch.total, int) else quotient(end, batch.total)
    if (start, step) != ([0], [1]) or not is_batch:
        return None
    rows = Rows(0, lengths.before(end, batch.total))
    return [batch.of_rows(tf.cast(batch.indices(rows.outer, end), inputs[0].dtype), rows, [end])]


def reshaped(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> Outputs:
    """The rows go to the axis before which there are as many entries as before them now."""
    if op.type != "Reshape":
        return None
    value, dims, rows = inputs[0], reshaped_dims(*inputs), inputs[0].split
    if dims is None or not isinstance(rows, Rows):
        return None
    preceding = times(*value.shape[: rows.axis], rows.outer)
    for axis, length in enumerate(dims):
        outer = quotient(preceding, times(*dims[:axis]))
        if outer is not None and quotient(length, times(outer, batch.total)) is not None:
            split = Rows(axis, outer)
            shape = tensor_of(batch.local_shape(dims, split), inputs[1].dtype)
            return [
                batch.of_rows(private.copy_op(op, [value.local, shape]).outputs[0], split, dims)
            ]
    return None


def reshaped_dims(value: Value, shape: Value) -> Dims | None:
    """The shape after a reshape, with any -1 worked out."""
    if shape.entries is None or (-1 in shape.lengths and value.dims is None):
        return None
    if -1 not in shape.lengths:
        return tuple(shape.lengths)
    size, rest = times(*value.shape), times(*(n for n in shape.lengths if n != -1))
    missing = quotient(size, rest)
    if missing is None and isinstance(value.split, Rows) and not isinstance(rest, int):
        # Two symbols for one length, such as that of the inputs and that of the targets.
        batch = [lengths.Product(each) for each in lengths.symbols_in(size) if each.positive][:1]
        if batch and quotient(rest, batch[0]) is None:
            missing = times(batch[0], lengths.floor_divided(quotient(size, batch[0]) or 0, rest))
    missing = lengths.floor_divided(size, rest) if missing is None else missing
    return tuple(missing if length == -1 else length for length in shape.lengths)


def other(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> Outputs:
    handler = _HANDLERS.get(op.type)
    return handler(batch, op, *inputs) if handler else None


def follow_items(op: tf.Operation, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
    """A loop or a branch hands shapes to its gradient in a list or an optional."""
    if op.type == "OptionalFromValue" and len(inputs) == 1:
        outputs[0].item_entries = inputs[0].entries
    elif op.type == "TensorListPushBack":
        earlier, new = inputs[0].item_entries, inputs[1].entries
        if new is not None and (inputs[0].is_blank or earlier is not None):
            outputs[0].item_entries = (
                new if earlier is None else np.where(earlier == new, new, as_array(None))
            )
    elif op.type in _READS and (known := inputs[0].item_entries) is not None:
        item, popped = outputs[-1], outputs[-1].whole
        outputs[0].item_entries = known
        item.entries, item.dims = entries_of(lambda: popped, known), known.shape


def _blocks(batch: MicroBatch, value: Value, axis: int) -> Length:
    """The length of one batch along `axis`, where `value` has its rows and may hold several."""
    if not isinstance(value.split, Rows) or value.split.axis != axis % value.rank:
        raise Unsplittable
    return times(batch.total, batch.per_example(value.shape[axis], value.split.outer))


def _count(length: Length, block: Length) -> int:
    """The number of whole batches in `length`."""
    count = quotient(length, block)
    if not isinstance(count, int) or count < 0:
        raise Unsplittable
    return count


def _in_blocks(
    batch: MicroBatch,
    tensor: tf.Tensor,
    dims: Sequence[Length | None],
    axis: int,
    length: Length,
    block: Length,
) -> Value:
    """A tensor that has whole batches, of `length` in all, along `axis`."""
    axis %= len(dims)
    if not (outer := quotient(length, block)):
        raise Unsplittable
    return batch.of_rows(
        tensor, Rows(axis, outer), [*dims[:axis], times(outer, block), *dims[axis + 1 :]]
    )


def _localised(batch: MicroBatch, vector: Value, place: int, block: Length) -> tf.Tensor:
    """`vector`, whose entry at `place` must fall between two batches, for a micro-batch."""
    entries = vector.lengths
    if entries[place] != 0:
        if quotient(entries[place], block) is None:
            raise Unsplittable
        entries[place] = batch.local_length(entries[place])
    return tensor_of(entries, vector.dtype)


def _joined(batch: MicroBatch, op: tf.Operation, *inputs: Value) -> Outputs:
    """Batches that are put one after another, as a GAN's real and generated images are."""
    *parts, (axis,) = *inputs[:-1], inputs[-1].numbers
    first = next((part for part in parts if isinstance(part.split, Rows)), parts[0])
    block, axis = _blocks(batch, first, axis), axis % first.rank
    outers = [_count(part.shape[axis], block) for part in parts]
    pairs = zip(parts, outers, strict=True)
    own = [batch.rows(part, Rows(axis, outer), part.shape[axis]) for part, outer in pairs]
    tensor = private.copy_op(op, [*own, batch.whole(inputs[-1])]).outputs[0]
    return [_in_blocks(batch, tensor, first.shape, axis, times(sum(outers), block), block)]


def _split(batch: MicroBatch, op: tf.Operation, axis: Value, value: Value) -> Outputs:
    (place,) = axis.numbers
    block = _blocks(batch, value, place)
    length = quotient(value.shape[place], len(op.outputs)) or 0
    made = private.copy_op(op, [batch.whole(axis), value.local])
    return [_in_blocks(batch, tensor, value.shape, place, length, block) for tensor in made.outputs]


def _sliced(
    batch: MicroBatch, op: tf.Operation, value: Value, begin: Value, size: Value
) -> Outputs:
    if not isinstance(value.split, Rows) or size.lengths[axis := value.split.axis] == -1:
        return None
    block = _blocks(batch, value, axis)
    if size.lengths[axis] == value.shape[axis] or quotient(size.lengths[axis], block) is None:
        return None
    bounds = [_localised(batch, vector, axis, block) for vector in (begin, size)]
    tensor = private.copy_op(op, [value.local, *bounds]).outputs[0]
    dims = [None if length == -1 else length for length in size.lengths]
    return [_in_blocks(batch, tensor, dims, axis, size.lengths[axis], block)]


def _strided(batch: MicroBatch, op: tf.Operation, first: Value, *rest: Value) -> Outputs:
    """`z[:n]` and `z[n:]` of batches that were joined, and the gradients of those."""
    is_gradient = op.type == "StridedSliceGrad"
    value, dims = (rest[3], first.lengths) if is_gradient else (first, list(first.shape))
    block, items = _blocks(batch, value, 0), expanded_slice(op, len(dims), *rest[:3])
    part, all_of_it = items[0], slice(None, None, 1)
    if not isinstance(part, slice) or part.step != 1 or part in (all_of_it, slice(0, None, 1)):
        return None
    if any(item != all_of_it for item in items[1:]):
        return None
    begin, end = part.start or 0, dims[0] if part.stop is None else part.stop
    counts = [_count(length, block) for length in (begin, end, dims[0])]
    if counts != sorted(counts):
        return None
    bounds = [*(_localised(batch, vector, 0, block) for vector in rest[:2]), batch.whole(rest[2])]
    if is_gradient:
        given, length = [_localised(batch, first, 0, block), *bounds, value.local], dims[0]
    else:
        given, length = [value.local, *bounds], times(counts[1] - counts[0], block)
    return [_in_blocks(batch, private.copy_op(op, given).outputs[0], dims, 0, length, block)]


def _space_and_batch(batch: MicroBatch, op: tf.Operation, value: Value, *rest: Value) -> Outputs:
    """A dilated convolution makes several batches of one, and then one of those."""
    block, count = _blocks(batch, value, 0), times(*rest[0].numbers)
    spreads = op.type == "SpaceToBatchND"
    length = times(count, value.shape[0]) if spreads else quotient(value.shape[0], count) or 0
    tensor = private.copy_op(op, [value.local, *map(batch.whole, rest)]).outputs[0]
    return [_in_blocks(batch, tensor, [None, *op.outputs[0].shape[1:]], 0, length, block)]


def _blank_list(batch: MicroBatch, op: tf.Operation, *inputs: Value) -> Outputs:
    """A list with no elements. It must not insist on the length of the batch."""
    given = list(map(batch.whole, inputs))
    if inputs and inputs[0].rank:
        entries = [-1 if quotient(n, batch.total) else n for n in inputs[0].lengths]
        given[0] = tensor_of(entries, inputs[0].dtype)
    return [Value(tf.variant, None, whole=private.copy_op(op, given).outputs[0], is_blank=True)]


def _list_length(batch: MicroBatch, op: tf.Operation, value: Value) -> Outputs:
    if not isinstance(value.split, Rows):
        return None
    return [batch.of_whole(private.copy_op(op, [value.local]).outputs[0])]


def _constant_like(batch: MicroBatch, op: tf.Operation, value: Value) -> Outputs:
    """Zeros and ones need only a shape, and so nothing of the examples."""
    if value.is_list or value.dtype == tf.string or value.split is None:
        return None
    make = tf.zeros if op.type == "ZerosLike" else tf.ones
    whole = make(tensor_of(list(value.shape)), value.dtype)
    if not isinstance(value.split, Rows):
        return [batch.of_whole(whole, value.shape)]
    own = make(tensor_of(batch.local_shape(value.shape, value.split)), value.dtype)
    result = batch.of_rows(own, value.split, value.shape)
    result.whole = whole
    return [result]


_HANDLERS: dict[str, Callable[..., Outputs]] = {
    "ConcatV2": _joined,
    "Split": _split,
    "Slice": _sliced,
    "StridedSlice": _strided,
    "StridedSliceGrad": _strided,
    "SpaceToBatchND": _space_and_batch,
    "BatchToSpaceND": _space_and_batch,
    "EmptyTensorList": _blank_list,
    "TensorListReserve": _blank_list,
    "OptionalNone": _blank_list,
    "TensorListLength": _list_length,
    "ZerosLike": _constant_like,
    "OnesLike": _constant_like,
    "FusedBatchNormV3": batch_norm.forward,
    "FusedBatchNormGradV3": batch_norm.gradient,
}
