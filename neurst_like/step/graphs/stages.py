"""Cuts a traced gradient into stages for XLA, so that each bucket can leave as its stage ends.

One XLA program gives all its results at once, which leaves nothing for a sum to overlap.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.step.graphs.traced import Traced, backward_ops
from neurst_like.step.graphs.xla import Function, compiled


@dataclasses.dataclass(frozen=True)
class _Stage:
    """Some of a graph's ops. Tensors go by their names in that graph."""

    ops: list[tf.Operation]
    takes: list[str]
    gives: list[str]

    def copy(self, traced: Traced, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """In a graph: adds these ops, on `values`."""
        return traced.copy(self.ops, dict(zip(self.takes, values, strict=True)), self.gives)


def staged(function: Any, sample: Sequence[Any]) -> Function | None:
    """The traced `function` as a chain of XLA programs, or None if it can't be cut.

    Args:
        function: Gives lists of parts, in the order in which they are wanted. Each part, a tensor
            or a nest of them, ends a stage.
        sample: Arguments that it takes.
    """
    graph = function.graph
    # Only data holds the stages in order. XLA leaves assertions out in any case.
    has_effects = any(op.type != "Assert" for op in graph.control_outputs)
    if has_effects or any(tensor.dtype == tf.resource for tensor in graph.inputs):
        return None
    traced, outputs = Traced(function), [tensor.name for tensor in graph.outputs]
    results = tf.nest.pack_sequence_as(function.structured_outputs, outputs)
    (whole,) = _cut(graph, [outputs])
    if not _has_steady_shapes(whole, traced, traced.arguments(sample)):
        return None
    stages = _cut(graph, [tf.nest.flatten(part) for parts in results for part in parts])
    programs = [_program(stage, traced) for stage in stages]

    def call(*arguments: Any) -> list[Any]:
        values = traced.arguments(arguments)
        for stage, program in zip(stages, programs, strict=True):
            given = program(*(values[name] for name in stage.takes))
            values.update(zip(stage.gives, given, strict=True))
        return tf.nest.map_structure(values.get, results)

    return call


def _cut(graph: tf.Graph, groups: Sequence[Sequence[str]]) -> list[_Stage]:
    """A stage for each group of tensors, with the ops that they need and no earlier group did."""
    arguments = {tensor.op for tensor in graph.inputs}
    constant: set[tf.Operation] = set()  # Each stage has its own copy, for XLA to fold.
    for op in graph.get_operations():
        pure = op not in arguments and not op.op_def.is_stateful
        if pure and all(tensor.op in constant for tensor in op.inputs):
            constant.add(op)

    done, members = set(arguments), []
    for group in groups:
        mine, waiting = set(), [graph.get_tensor_by_name(name).op for name in group]
        while waiting:
            if (op := waiting.pop()) not in done and op not in mine:
                mine.add(op)
                waiting += [tensor.op for tensor in op.inputs]
        done |= mine - constant
        members.append(mine)

    takes = [{t.name for op in ops for t in op.inputs if t.op not in ops} for ops in members]
    needed = set().union(*takes)
    stages = []
    for mine, taken, group in zip(members, takes, groups, strict=True):
        ops = [op for op in graph.get_operations() if op in mine]
        passed = {tensor.name for op in ops for tensor in op.outputs} & needed
        stages.append(_Stage(ops, sorted(taken), sorted({*group, *passed})))
    return stages


def _has_steady_shapes(whole: _Stage, traced: Traced, sample: Mapping[str, Any]) -> bool:
    """Whether all shapes follow from those of the arguments, and there are no loops' lists.

    XLA would compile a stage again for each new shape that the data gave, and can't hand a list
    on. The backward pass takes its shapes from the forward pass, though TensorFlow can't tell.
    """
    backward = backward_ops(whole.ops)
    names = [tensor.name for op in whole.ops if op not in backward for tensor in op.outputs]
    with tf.Graph().as_default():
        values = [tf.compat.v1.placeholder(sample[n].dtype, sample[n].shape) for n in whole.takes]
        copies = dataclasses.replace(whole, gives=names).copy(traced, values)
    return all(copy.shape.is_fully_defined() and copy.dtype != tf.variant for copy in copies)


def _program(stage: _Stage, traced: Traced) -> Function:
    tensors = map(traced.graph.get_tensor_by_name, stage.takes)
    signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]
    return compiled(lambda *values: stage.copy(traced, values), True, signature)
