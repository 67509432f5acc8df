"""Works out the small integer tensors that a graph computes from shapes, as arrays of lengths."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from neurst_like.step.graphs.partition import lengths
from neurst_like.step.graphs.partition.lengths import Length, are_numbers, as_array

MOST_ENTRIES = 32


class BroadcastAxes(NamedTuple):
    """The axes over which an operand's gradient is summed, and those that only a run can tell."""

    certain: list[int]
    possible: list[int]


def holds_lengths(tensor: tf.Tensor) -> bool:
    """Whether it could be a shape, some axes, or a test on those."""
    size = tensor.shape.num_elements()
    return tensor.dtype in (tf.int32, tf.int64, tf.bool) and (size or 0) <= MOST_ENTRIES


def evaluate(op: tf.Operation, inputs: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The outputs of `op`, or None if it has to run."""
    if op.type not in _EVALUATORS or not all(map(holds_lengths, op.outputs)):
        return None
    try:
        found = _EVALUATORS[op.type](op, *inputs)
    except (TypeError, IndexError, ValueError):  # An index is a symbol, or the op will fail too.
        return None
    outputs = [as_array(each) for each in (found if isinstance(found, tuple) else [found])]
    return outputs if all(each.size <= MOST_ENTRIES for each in outputs) else None


def broadcast_axes(own: Sequence[Length], other: Sequence[Length]) -> BroadcastAxes:
    """What `BroadcastGradientArgs` gives for the operand of shape `own`."""
    axes = BroadcastAxes([], [])
    for axis, (mine, theirs) in enumerate(zip(*_of_one_rank(own, other), strict=True)):
        if mine == 1:
            axes.certain.append(axis)
        elif not (mine == theirs or theirs == 1 or lengths.is_never_broadcast(mine)):
            axes.possible.append(axis)
    return axes


def slice_items(op: tf.Operation, begin: Any, end: Any, strides: Any) -> list[Any]:
    """A strided slice as Python writes it: slices, indices, `None` and `...`."""
    names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
    masks = [op.get_attr(f"{name}_mask") for name in names]

    def item(index: int) -> Any:
        is_ellipsis, is_new, shrinks, from_start, to_end = (m >> index & 1 for m in masks)
        if is_ellipsis or is_new or shrinks:
            return ... if is_ellipsis else None if is_new else begin[index]
        first, last = None if from_start else begin[index], None if to_end else end[index]
        return slice(first, last, strides[index])

    return list(map(item, range(len(begin))))


def _of_one_rank(*shapes: Sequence[Length]) -> list[list[Length]]:
    rank = max(map(len, shapes))
    return [[*[1] * (rank - len(shape)), *shape] for shape in shapes]


def _numbers(array: np.ndarray) -> np.ndarray:
    """Raises a TypeError for a symbol."""
    return array.astype(np.int64)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: np.frompyfunc(function, len(arrays), 1)(*arrays)


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arrays: function(*map(_numbers, arrays)).tolist()


def _equal(first: Length, second: Length) -> bool:
    if first == second or are_numbers([first, second]):
        return first == second
    raise TypeError


def _cast(op: tf.Operation, array: np.ndarray) -> Any:
    if tf.bool not in (op.inputs[0].dtype, op.outputs[0].dtype):
        return array
    return _numbers(array).astype(op.outputs[0].dtype.as_numpy_dtype).tolist()


def _product(op: tf.Operation, array: np.ndarray, axes: np.ndarray) -> Any:
    if array.ndim != 1 or axes.size != 1:
        raise ValueError
    return np.reshape(as_array(lengths.times(*array)), [1] * op.get_attr("keep_dims"))


def _gathered(op: tf.Operation, array: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> Any:
    if op.get_attr("batch_dims"):
        raise ValueError
    return np.take(array, _numbers(indices), axis.item())


def _stitched(_: tf.Operation, *arrays: np.ndarray) -> list[Length]:
    half = len(arrays) // 2
    found: dict[int, Length] = {}
    for indices, values in zip(arrays[:half], arrays[half:], strict=True):
        found.update(zip(_numbers(indices).flat, values.flat, strict=True))
    return [found[index] for index in range(len(found))]


def _concat_offsets(_: tf.Operation, axis: np.ndarray, *shapes: np.ndarray) -> tuple[Any, ...]:
    offsets = np.zeros((len(shapes), len(shapes[0])), object)
    before: list[Length] = [0, *(shape[axis.item()] for shape in shapes[:-1])]
    offsets[:, axis.item()] = list(itertools.accumulate(before, lengths.plus))
    return tuple(offsets)


def _sliced(_: tf.Operation, array: np.ndarray, begin: np.ndarray, size: np.ndarray) -> Any:
    pairs = zip(_numbers(begin), _numbers(size), strict=True)
    return array[tuple(slice(first, None if n < 0 else first + n) for first, n in pairs)]


def _limited(function: Callable[..., Any], size: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that can make a large tensor from small ones."""

    def evaluator(_: tf.Operation, *arrays: np.ndarray) -> Any:
        if size(*arrays) > MOST_ENTRIES:
            raise ValueError
        return function(*arrays)

    return evaluator


_EVALUATORS: dict[str, Callable[..., Any]] = {
    "Cast": _cast,
    "AddV2": _elementwise(lengths.plus),
    "Sub": _elementwise(lambda one, other: lengths.plus(one, lengths.times(-1, other))),
    "Mul": _elementwise(lengths.times),
    "FloorDiv": _elementwise(lengths.floor_divided),
    "FloorMod": _elementwise(functools.partial(lengths.computed, tf.math.floormod)),
    "Maximum": _elementwise(lengths.larger),
    "Minimum": _elementwise(lambda a, b: a if a == b else lengths.computed(tf.minimum, a, b)),
    "Equal": _elementwise(_equal),
    "Less": _on_numbers(np.less),
    "GreaterEqual": _on_numbers(np.greater_equal),
    "InvertPermutation": _on_numbers(np.argsort),
    "SelectV2": lambda _, test, one, other: np.where(_numbers(test), one, other),
    "BroadcastArgs": lambda _, *shapes: list(map(lengths.broadcast, *_of_one_rank(*shapes))),
    "Prod": _product,
    "Pack": lambda op, *arrays: np.stack(arrays, op.get_attr("axis")),
    "Unpack": lambda op, array: tuple(np.moveaxis(array, op.get_attr("axis"), 0)),
    "ConcatV2": lambda _, *arrays: np.concatenate(arrays[:-1], arrays[-1].item()),
    "ConcatOffset": _concat_offsets,
    "DynamicStitch": _stitched,
    "GatherV2": _gathered,
    "Reshape": lambda _, array, shape: array.reshape(_numbers(shape)),
    "ExpandDims": lambda _, array, axis: np.expand_dims(array, axis.item()),
    "Transpose": lambda _, array, order: array.transpose(_numbers(order)),
    "Slice": _sliced,
    "StridedSlice": lambda op, array, *bounds: array[tuple(slice_items(op, *bounds))],
    "Range": _limited(
        lambda *bounds: list(range(*map(_numbers, bounds))),
        lambda *bounds: len(range(*map(_numbers, bounds))),
    ),
    "Fill": _limited(
        lambda shape, value: np.broadcast_to(value, _numbers(shape)),
        lambda shape, _: _numbers(shape).prod(),
    ),
}
