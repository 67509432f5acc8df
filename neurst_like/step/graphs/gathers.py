"""Finds where a graph gathers rows from its inputs, so that they can be fed in from outside."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import tensorflow as tf

from neurst_like import private

_READ_ONLY_A_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


class Gather(NamedTuple):
    """One gather. `source` is the index of what it reads, among the tensors that were searched."""

    source: int
    ids: tf.Tensor
    rows: tf.Tensor


def gathers_from(sources: Sequence[tf.Tensor]) -> list[Gather]:
    """In the graph that is being traced, and in its order: the gathers from any of `sources`."""
    aliases = {tensor.op: index for index, tensor in enumerate(sources)}
    found = []
    for op in tf.compat.v1.get_default_graph().get_operations():
        if op.type in ("Identity", "GatherV2") and op.inputs[0].op in aliases:
            source = aliases[op.inputs[0].op]
            if op.type == "Identity":
                aliases[op] = source
            else:
                found.append(Gather(source, op.inputs[1], op.outputs[0]))
    return found


def redirect(old: tf.Tensor, new: tf.Tensor) -> None:
    """Makes every op that reads `old` read `new`."""
    for op in old.consumers():
        for index, tensor in enumerate(op.inputs):
            if tensor is old:
                private.replace_input(op, index, new)


def computed_from(
    tensor: tf.Tensor, ops: Container[tf.Operation], cleared: set[tf.Operation]
) -> tf.Operation | None:
    """One of `ops` on whose values `tensor` depends. `cleared` remembers ops that have none."""
    waiting = [tensor.op]
    while waiting:
        if (op := waiting.pop()) in ops:
            return op
        if op not in cleared and op.type not in _READ_ONLY_A_SHAPE:
            cleared.add(op)
            waiting += [each.op for each in op.inputs]
    return None
