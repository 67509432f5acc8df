"""Partitions loops, branches and calls, by partitioning the graphs that they hold.

Micro-batches can't meet within a loop or a branch. One that needs that runs on the whole batch.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.step.graphs.partition import lengths
from neurst_like.step.graphs.partition.lengths import Length
from neurst_like.step.graphs.partition.micro_batch import MicroBatch, with_dims
from neurst_like.step.graphs.partition.values import (
    Fold,
    Rows,
    Split,
    Unsplittable,
    Value,
    dims_of,
    fully_known,
)

Run = Callable[[tf.Graph, Sequence[Value]], list[Value]]
"""Partitions an inner graph for the values of its inputs, and gives those of its outputs."""

_MOST_TRIES = 6


@dataclasses.dataclass(frozen=True)
class _Form:
    """What holds for a tensor in every round of a loop, or from every branch.

    In `dims` and `item_entries`, None is a length that differs or that only the inner graph knows.
    """

    split: Split
    dims: tuple[Length | None, ...] | None
    item_entries: tuple[Length | None, ...] | None
    is_blank: bool


class _Widened(Exception):
    """The inner graph has given a form that was not expected of it, so it is tried again."""


def partitioned(
    batch: MicroBatch, op: tf.Operation, inputs: list[Value], run: Run
) -> list[Value] | None:
    """The outputs of `op`, if it holds graphs."""
    graphs = private.inner_graphs(op)
    if not graphs:
        return None
    if len(graphs) == 1 and op.type.endswith("Call"):
        return run(graphs[0], inputs)
    forms: list[_Form | None] = [None] * len(op.outputs)
    build = _loop if op.type.endswith("While") else _branches
    for _ in range(_MOST_TRIES):
        try:
            return build(batch, op, graphs, inputs, run, forms)
        except _Widened:
            continue
    raise Unsplittable


def _loop(
    batch: MicroBatch,
    op: tf.Operation,
    graphs: Sequence[tf.Graph],
    inputs: list[Value],
    run: Run,
    forms: list[Any],
) -> list[Value]:
    test, body = graphs
    carried = [i for i, tensor in enumerate(body.outputs) if _source(tensor) is not body.inputs[i]]
    outer = tf.compat.v1.get_default_graph()
    for index in carried:
        forms[index] = forms[index] or _form_of(inputs[index], outer)

    def values(tensors: Sequence[tf.Tensor]) -> list[Value]:
        found = dict(zip(carried, tensors, strict=True))
        return [
            _value(batch, found[i], forms[i]) if i in found else v for i, v in enumerate(inputs)
        ]

    def once(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return _conformed(batch, run(body, values(tensors)), carried, forms, outer)

    starts = [_in_form(batch, inputs[index], forms[index]) for index in carried]
    # The loosest shapes, since `_value` says in each round what is known of them.
    shapes = [t.shape if t.dtype == tf.variant else tf.TensorShape(None) for t in starts]
    ends = tf.while_loop(
        lambda *tensors: batch.whole(run(test, values(tensors))[0]),
        once,
        starts,
        shapes,
        op.get_attr("parallel_iterations"),
        name=op.name,
    )
    return values(ends)


def _branches(
    batch: MicroBatch,
    op: tf.Operation,
    graphs: Sequence[tf.Graph],
    inputs: list[Value],
    run: Run,
    forms: list[Any],
) -> list[Value]:
    outer, every = tf.compat.v1.get_default_graph(), range(len(forms))
    choice = batch.whole(inputs[0])
    functions = [
        lambda graph=graph: _conformed(batch, run(graph, inputs[1:]), every, forms, outer)
        for graph in graphs
    ]
    if op.type.endswith("Case"):
        tensors = tf.switch_case(choice, functions, name=op.name)
    else:
        tensors = tf.compat.v1.cond(choice, *functions, strict=True, name=op.name)
    for tensor in tensors[:1]:
        private.keep_branches_apart(_source(tensor).op)
    return [_value(batch, tensor, form) for tensor, form in zip(tensors, forms, strict=True)]


def _conformed(
    batch: MicroBatch,
    outputs: list[Value],
    indices: Sequence[int],
    forms: list[Any],
    outer: tf.Graph,
) -> list[tf.Tensor]:
    """Those `outputs` in their forms. If they don't fit, `forms` is widened for another try."""
    before = list(forms)
    for index in indices:
        forms[index] = _either(forms[index], _form_of(outputs[index], outer))
    if any(old not in (None, new) for old, new in zip(before, forms, strict=True)):
        raise _Widened
    return [_in_form(batch, outputs[index], forms[index]) for index in indices]


def _form_of(value: Value, outer: tf.Graph) -> _Form:
    inner = tf.compat.v1.get_default_graph()

    def outside(known: Any) -> tuple[Length | None, ...] | None:
        def holds(length: Length | None) -> bool:
            symbols = lengths.symbols_in(length) if length is not None else []
            return inner is outer or all(symbol.graph is not inner for symbol in symbols)

        return None if known is None else tuple(n if holds(n) else None for n in known)

    items = value.item_entries
    is_vector = items is not None and items.ndim == 1
    return _Form(
        value.split, outside(value.dims), outside(items if is_vector else None), value.is_blank
    )


def _either(old: _Form | None, new: _Form) -> _Form:
    """The form that takes both. A whole tensor can become rows, or a part of a sum."""
    if old is None or old.is_blank or new.is_blank:
        return new if old is None or not new.is_blank else old
    if old.split and new.split and old.split != new.split:
        raise Unsplittable

    def common(first: Any, second: Any) -> Any:
        if first is None or second is None or len(first) != len(second):
            return None
        return tuple(a if a == b else None for a, b in zip(first, second, strict=True))

    split, dims = old.split or new.split, common(old.dims, new.dims)
    if isinstance(split, Rows) and dims is not None:
        length = (old if old.split else new).dims[split.axis]  # type: ignore[index]
        dims = (*dims[: split.axis], length, *dims[split.axis + 1 :])
    return _Form(split, dims, common(old.item_entries, new.item_entries), False)


def _in_form(batch: MicroBatch, value: Value, form: _Form) -> tf.Tensor:
    if form.split is None or value.is_blank:
        return batch.whole(value)
    if form.split is Fold.SUM and value.dtype.is_floating:
        return batch.part(value)
    if not (isinstance(form.split, Rows) and form.dims and (length := form.dims[form.split.axis])):
        raise Unsplittable
    if not value.is_list and value.shape[form.split.axis] == 1 and length != 1:
        raise Unsplittable
    rows = batch.rows(value, form.split, length)
    return rows if value.is_list else with_dims(rows, batch.local_shape(value.shape, form.split))


def _value(batch: MicroBatch, tensor: tf.Tensor, form: _Form) -> Value:
    if tensor.dtype == tf.variant:
        dims = fully_known(form.dims)
        if form.split and dims is None:
            raise Unsplittable
        items = None if form.item_entries is None else np.array(form.item_entries, object)
        own, whole = (tensor, None) if form.split else (None, tensor)
        return Value(tf.variant, dims, form.split, own, whole, None, None, items, form.is_blank)
    dims = dims_of(tensor, form.dims)
    if dims is not None:
        tensor = with_dims(tf.identity(tensor), batch.local_shape(dims, form.split))
    return (
        Value(tensor.dtype, dims, form.split, tensor)
        if form.split
        else batch.of_whole(tensor, dims)
    )


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor
