"""Makes a traced graph add floats in the same order each time that it runs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.private import patches

# Grappler puts this on the additions that it has merged, and leaves alone any that has it.
_ALREADY_MERGED = "_grappler_ArithmeticOptimizer_AddOpsRewriteStage"


def sums_in_fixed_order() -> contextlib.AbstractContextManager[None]:
    """In the functions that the block traces, floats are added two at a time, from the left.

    TensorFlow's AddN kernel starts from the first input whose buffer it can reuse. That depends on
    which of the inputs' other readers have finished, so a sum of three rounds differently from run
    to run. Gradients use AddN wherever a tensor has several readers, and Grappler makes one of
    `a + b + c`.
    """
    return patches.CREATE_OP.during(lambda create: functools.partialmethod(_create_op, create))


def _create_op(
    graph: tf.Graph,
    create: Callable[..., tf.Operation],
    op_type: str,
    inputs: Sequence[tf.Tensor],
    dtypes: Any = None,
    input_types: Any = None,
    name: str | None = None,
    attrs: Any = None,
    *others: Any,
    **options: Any,
) -> tf.Operation:
    if op_type in ("Add", "AddV2", "AddN") and _rounds(inputs[0].dtype):
        attrs = {**attrs, _ALREADY_MERGED: tf.compat.v1.AttrValue(b=True)}
        if len(inputs) > 2:
            with graph.as_default():
                head = functools.reduce(lambda a, b: tf.add_n([a, b]), inputs[:-1])
            inputs, input_types = [head, inputs[-1]], None
            attrs["N"] = tf.compat.v1.AttrValue(i=2)
    return create(graph, op_type, inputs, dtypes, input_types, name, attrs, *others, **options)


def _rounds(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)
