"""Has the backward pass compute activations again, so that the forward pass need not keep them.

It edits the traced graph. The forward pass is cut into about the square root of its depth in
segments, and only what crosses a cut is kept. The backward pass reads all else from a copy of its
segment, which runs just in time. So no Python runs twice, a dropout mask comes out the same, and
the backward pass keeps the ops that it had. `tf.recompute_grad`, which Keras's `remat` calls, would
give no gradient to the weights, since in the step they are tensors and not variables.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.data.subgraphs import copy_ops, needed_ops
from neurst_like.step.graphs.traced import PRODUCTS, backward_ops

DRAW_KEY_SCOPE = "draw_key"
"""The name scope of the ops that make the key of a draw."""

# Copying a look-up would copy its whole table. The others hold graphs of their own.
_NEVER_COPIED = ("Gather", "If", "While", "Case", "PartitionedCall", "TensorList", "Placeholder")
# Their gradients go to the inputs that equal the output, and a copy may differ in its last bit.
_EXTREMES = ("Max", "Min")


def recompute(targets: Sequence[Any], sources: Mapping[tf.Operation, tf.Operation]) -> None:
    """Edits the graph of `targets`, which are gradients, for the same results with less memory.

    Args:
        sources: For each placeholder that will be fed a sum, the op that gives its terms.
    """
    ops = needed_ops(targets, ())
    with ops[0].graph.as_default():
        _rewire(ops, backward_ops(ops, sources))


def _rewire(ops: Sequence[tf.Operation], backward: set[tf.Operation]) -> None:
    place = {op: index for index, op in enumerate(ops)}
    products = [op for op in ops if op in backward and op.type.startswith(PRODUCTS)]
    if not products:
        return
    forward = [op for op in ops if op.inputs and op not in backward]
    # The last segment's activations are wanted at once, so nothing is gained by dropping them.
    for segment in _segments(forward)[:-1]:
        dropped = _dropped(segment, set(forward))
        reads = [
            (op, index)
            for op in ops[place[products[0]] + 1 :]
            if op in backward and op.type != "Shape"
            for index, tensor in enumerate(op.inputs)
            if tensor.name in dropped
        ]
        if reads:
            gate = [op for op in products if place[op] < place[reads[0][0]]][-1]
            wanted = [op.inputs[index] for op, index in reads]
            copies = _copies(wanted, segment, dropped, gate.outputs[0])
            for (op, index), copy in zip(reads, copies, strict=True):
                private.replace_input(op, index, copy)


def _segments(forward: Sequence[tf.Operation]) -> list[Sequence[tf.Operation]]:
    """Cuts near even distances, each where the fewest activations are alive: between blocks."""
    count = round(math.sqrt(sum(op.type.startswith(PRODUCTS) for op in forward)))
    place = {op: index for index, op in enumerate(forward)}
    last_read = {t.ref(): place[op] for op in forward for t in op.inputs if _is_activation(t)}
    alive = np.zeros(len(forward))
    for tensor, last in last_read.items():
        alive[place[tensor.deref().op] + 1 : last + 1] += 1
    cuts, length = [], len(forward) / max(count, 1)
    for number in range(1, count):
        near = range(math.ceil((number - 0.5) * length), math.ceil((number + 0.5) * length))
        cuts.append(min((alive[cut], abs(cut - number * length), cut) for cut in near)[-1])
    return [forward[start:end] for start, end in itertools.pairwise([0, *cuts, len(forward)])]


def _is_activation(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating and tensor.op.inputs and tensor.shape.rank != 0)


def _dropped(segment: Sequence[tf.Operation], forward: set[tf.Operation]) -> set[str]:
    """The names of the tensors that can be made again, and that no later segment reads."""
    later = forward - set(segment)
    seeds = _seeds(segment)
    found = {
        tensor.name
        for op in segment
        if not op.op_def.is_stateful and not any(k in op.type for k in _NEVER_COPIED)
        for tensor in op.outputs
        if tensor.name not in seeds and later.isdisjoint(tensor.consumers())
    }
    kept = [op for op in segment if op.type in _EXTREMES and op.outputs[0].name not in found]
    return found - {op.inputs[0].name for op in kept}


def _seeds(segment: Sequence[tf.Operation]) -> set[str]:
    """The keys of random draws, from which a mask is drawn again."""
    keys = [op for op in segment if DRAW_KEY_SCOPE in op.name]
    return {t.name for op in keys for t in op.outputs if any(c not in keys for c in t.consumers())}


def _copies(
    wanted: Sequence[tf.Tensor], segment: Sequence[tf.Operation], dropped: set[str], gate: tf.Tensor
) -> list[tf.Tensor]:
    """`wanted` again, from ops that wait for `gate`.

    They wait because a zero that is worked out from `gate` is added to their inputs. XLA ignores
    control dependencies, and would also merge the copies back into the originals.
    """
    first = tf.reduce_sum(tf.reshape(gate, [-1])[:1])
    zero = tf.where(tf.math.is_nan(first), first, tf.zeros_like(first))
    kept = {t.name: t for op in segment for t in op.inputs if t.name not in dropped}
    ops, seeds = needed_ops(wanted, kept), _seeds(segment)
    given = {t.name: t for op in ops for t in op.inputs if t.name in kept}
    for name, tensor in given.items():
        if name in seeds or (tensor.dtype.is_floating and tensor.op.type != "Const"):
            given[name] = tensor + tf.cast(zero, tensor.dtype)
    return copy_ops(ops, None, given, [tensor.name for tensor in wanted])
