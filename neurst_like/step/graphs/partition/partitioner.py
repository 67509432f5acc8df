"""Decides for each op of the whole batch's graph how a micro-batch runs it, and adds that."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Mapping, MutableMapping, Sequence

import tensorflow as tf

from neurst_like import private
from neurst_like.data.subgraphs import needed_ops
from neurst_like.step.graphs.partition import control_flow, lengths, shapes, special, ties
from neurst_like.step.graphs.partition.lengths import Length, as_array, tensor_of
from neurst_like.step.graphs.partition.micro_batch import MicroBatch, with_dims
from neurst_like.step.graphs.partition.rules import LINEAR, RULES, SUMS, Axes, Labels
from neurst_like.step.graphs.partition.values import (
    Fold,
    Maker,
    Own,
    Rows,
    Split,
    Unsplittable,
    Value,
    dims_of,
    fully_known,
)
from neurst_like.step.graphs.traced import PRODUCTS

Hooks = Mapping[tf.Operation, Callable[[], None]]

_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_IDENTITIES += ("EnsureShape", "PlaceholderWithDefault")  # type: ignore[assignment]
_REPORTS = ("Assert", "PrintV2", "StringFormat")
_SOURCES = ("Fill", "BroadcastTo", "Tile")


class NeedsFixedSize(Exception):
    """The graph combines the batch with a tensor of a fixed number of rows."""


class Partitioner:
    """Adds the ops of one micro-batch to the graph that is being built.

    Args:
        splits: If False, every op runs on the whole batch.
        recomputes: Whether each pass computes its activations again.

    Attributes:
        effects: The prints and assertions among them, which nothing needs but which must run.
    """

    def __init__(self, batch: MicroBatch, splits: bool, recomputes: bool) -> None:
        self.batch, self._splits, self._recomputes = batch, splits, recomputes
        self.effects: list[tf.Operation] = []
        self._graph = tf.compat.v1.get_default_graph()

    def run(
        self,
        graph: tf.Graph,
        values: MutableMapping[str, Value],
        targets: Sequence[tf.Tensor],
        hooks: Hooks | None = None,
    ) -> None:
        """Adds to `values`, by name, all that `targets` need.

        In place of each op in `hooks`, its function is called, and gives the op's values.
        """
        hooks = hooks or {}
        private.share_functions(graph)
        given = {*values, *(tensor.name for op in hooks for tensor in op.outputs)}
        needed = set(needed_ops(targets, given))
        effects = {op for op in graph.control_outputs if op.type != "ReadVariableOp"} - needed
        needed.update(needed_ops(effects, given))
        for op in _in_order(graph):
            if op in hooks:
                self.batch.current = None
                hooks[op]()
            elif op in needed:
                self.batch.current = op
                inputs = [values[tensor.name] for tensor in op.inputs]
                outputs = self._effect(op, inputs) if op in effects else self._add(op, inputs)
                values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
        self.batch.current = None

    def _add(self, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        if not self._splits:
            return inputs if op.type in ("Identity", "IdentityN") else self._whole(op, inputs, None)
        if self._recomputes:
            inputs = ties.as_first_computed(self.batch, op, inputs)
        axes = None
        with contextlib.suppress(Unsplittable):
            axes = RULES[op.type](op, *inputs) if op.type in RULES else None
        ways = (special.marked, _unchanged, _own, _evaluated, special.reshaped, special.other)
        for way in (*ways, self._control_flow):
            with contextlib.suppress(Unsplittable):
                if (outputs := way(self.batch, op, inputs)) is not None:
                    return self._made(op, inputs, outputs)
        with contextlib.suppress(Unsplittable):
            if axes and (choice := self._label_to_split(op, inputs, axes)):
                return self._made(op, inputs, self._on_rows(op, inputs, axes, *choice))
        with contextlib.suppress(Unsplittable):
            if outputs := self._on_partial_sums(op, inputs, axes):
                return self._made(op, inputs, outputs)
        return self._made(op, inputs, self._whole(op, inputs, axes))

    def _control_flow(
        self, batch: MicroBatch, op: tf.Operation, inputs: list[Value]
    ) -> special.Outputs:
        def run(graph: tf.Graph, given: Sequence[Value]) -> list[Value]:
            values = dict(zip((tensor.name for tensor in graph.inputs), given, strict=True))
            self.run(graph, values, graph.outputs)
            batch.current = op
            return [values[tensor.name] for tensor in graph.outputs]

        return control_flow.partitioned(batch, op, inputs, run)

    def _made(self, op: tf.Operation, inputs: list[Value], outputs: list[Value]) -> list[Value]:
        """Notes how the wholes of `outputs` could be computed, and where that beats a meeting."""
        is_cheap = op.type in RULES and not op.type.startswith(PRODUCTS) and op.type != "GatherV2"
        is_cheap = is_cheap or op.type in ("Reshape", "Range")
        for tensor, output in zip(op.outputs, outputs, strict=True):
            if output.maker or output.split is None or any(output is each for each in inputs):
                continue
            output.maker = Maker(op, inputs, outputs)
            if isinstance(output.split, Rows) and not output.is_list:
                output.is_remade = is_cheap and all(each.is_at_hand for each in inputs)
                is_fixed = tensor.shape.rank and tensor.shape[output.split.axis] is not None
                if is_fixed and not isinstance(self.batch.total, int):
                    raise NeedsFixedSize
        special.follow_items(op, inputs, outputs)
        return outputs

    def _label_to_split(
        self, op: tf.Operation, inputs: list[Value], axes: Axes
    ) -> tuple[Hashable, Length] | None:
        """The label along which the fewest inputs have to be gathered, and its `outer`."""
        split = [(v, labels) for v, labels in _labelled(inputs, axes) if isinstance(v.split, Rows)]
        if op.type in ("Sum", "Mean") and inputs[0].is_at_hand and inputs[0].rank == 1:
            return None  # Such as a count of the examples, which each micro-batch can do alone.
        options = [(_label_of(value, labels), value.rows.outer) for value, labels in split]
        options += self._new_splits(op, inputs, axes)

        def gathers(option: tuple[Hashable, Length]) -> int:
            return sum(not (_has(v, labels, *option) or v.is_at_hand) for v, labels in split)

        possible = [(label, outer) for label, outer in options if label not in (None, *axes.mixed)]
        if not possible:
            return None
        best = min(possible, key=gathers)
        if self._recomputes and ties.takes_whole(op, inputs[0]) and best[0] not in axes.outputs[0]:
            return None
        # Then later passes can cut their rows from what is gathered, and need not run the model.
        for value, _ in split if gathers(best) else ():
            if not value.is_at_hand and not value.is_list:
                self.batch.whole(value)
                value.is_cached = True
        return best

    def _new_splits(
        self, op: tf.Operation, inputs: list[Value], axes: Axes
    ) -> list[tuple[Hashable, Length]]:
        """The labels of the batch's length in shapes and in whole inputs, that all outputs have."""
        total, found = self.batch.total, []
        known: list[tuple[Sequence[Length], Labels]] = [
            (inputs[index].lengths, labels) for index, labels in axes.shapes.items()
        ]
        if isinstance(total, int):  # Any length may then be the batch's, so only a guess is left.
            known = [(dims[:1], labels[:1]) for dims, labels in known if dims[:1] == [total]]
            known = known if op.type in _SOURCES else []
        else:
            known += [
                (v.dims or (), labels) for v, labels in _labelled(inputs, axes) if not v.split
            ]
        for dims, labels in known:
            for length, label in zip(dims, labels, strict=False):
                if all(label in each for each in axes.outputs) and lengths.quotient(length, total):
                    found.append((label, lengths.before(length, total)))
        return found

    def _on_rows(
        self, op: tf.Operation, inputs: list[Value], axes: Axes, label: Hashable, outer: Length
    ) -> list[Value]:
        batch, known = self.batch, _lengths_of(inputs, axes)
        own = [v for v, labels in _labelled(inputs, axes) if _has(v, labels, label, outer)]
        length = own[0].shape[own[0].rows.axis] if own else known[label]
        known[label] = length
        others = [batch.whole(v) for v in inputs if v.entries is None and v not in own and v.split]
        depth = batch.origins.of(*others, *(value.local for value in own)).depth
        given = []
        for index, (value, labels) in enumerate(_labelled(inputs, axes)):
            if label in axes.shapes.get(index, ()):
                entries = value.lengths
                place = list(axes.shapes[index]).index(label)
                entries[place] = batch.local_length(length)
                given.append(tensor_of(entries, value.dtype))
            elif label in labels:
                given.append(batch.rows(value, Rows(labels.index(label), outer), length, depth))
            else:
                given.append(batch.whole(value))
        is_vague = op.type == "Sum" and inputs[1].summed_axes and inputs[1].summed_axes.possible
        made = (
            [tf.reduce_sum(*given, keepdims=True)]
            if is_vague
            else private.copy_op(op, given).outputs
        )
        outputs: list[Value] = []
        for tensor, result in zip(made, axes.outputs, strict=True):
            split: Split = Rows(result.index(label), outer) if label in result else axes.fold
            if op.type == "Mean" and split is Fold.SUM:
                tensor = batch.share_of(tensor)
            outputs.append(self._split_value(op, len(outputs), tensor, split, known, result))
        return outputs

    def _on_partial_sums(
        self, op: tf.Operation, inputs: list[Value], axes: Axes | None
    ) -> list[Value] | None:
        """A linear op can come before the sum, so that a gradient is added up only at its end."""
        batch, dtype = self.batch, op.outputs[0].dtype if op.outputs else tf.bool
        partial = [index for index, value in enumerate(inputs) if value.split is Fold.SUM]
        if op.type == "Mul" and len(partial) == 2 and inputs[1].rank == 0:
            first, second = (batch.origins.of(value.local).depth for value in inputs)
            if second < first:  # The factor's sum is known by then, as a batch's weight is.
                partial = [0]
        if op.type == "SelectV2" and partial and 0 not in partial:
            added: Collection[int] = (1, 2)
        elif op.type in (*SUMS, "Pack", "ConcatV2"):
            added = range(len(inputs) - (op.type == "ConcatV2"))
        else:
            added = partial if len(partial) == 1 and partial[0] in LINEAR.get(op.type, ()) else ()
        if not partial or not dtype.is_floating or not set(partial) <= set(added):
            return None
        given = [batch.part(v) if i in added else batch.whole(v) for i, v in enumerate(inputs)]
        # If the op waits for a meeting, its whole is had sooner by summing its inputs in that one.
        depth = batch.origins.of(*(inputs[index].local for index in partial)).depth
        waits = batch.origins.of(*given).depth > depth
        known = _lengths_of(inputs, axes) if axes else {}
        outputs = []
        for index, tensor in enumerate(private.copy_op(op, given).outputs):
            labels = axes.outputs[index] if axes else None
            outputs.append(self._split_value(op, index, tensor, Fold.SUM, known, labels))
            outputs[-1].is_remade = waits or any(inputs[each].is_remade for each in partial)
        if op.type == "Reshape":
            outputs[0].dims = special.reshaped_dims(*inputs) or outputs[0].dims
        return outputs

    def _whole(self, op: tf.Operation, inputs: list[Value], axes: Axes | None) -> list[Value]:
        batch = self.batch
        made = private.copy_op(op, list(map(batch.whole, inputs)))
        tensors = list(map(_shaped_like, made.outputs, op.outputs))
        if batch.is_whole:
            return [Value(tensor.dtype, None, whole=tensor) for tensor in tensors]
        known = _lengths_of(inputs, axes) if axes else {}
        dims: list[Sequence[Length | None] | None] = [None] * len(tensors)
        if axes:
            dims = [list(map(known.get, each)) for each in axes.outputs]
        if op.type == "Reshape":
            dims = [special.reshaped_dims(*inputs)]
        outputs = list(map(batch.of_whole, tensors, dims))
        for output, each in zip(outputs, dims, strict=True):
            if output.is_list:
                lists = [value for value in inputs if value.is_list]
                output.is_blank = op.type in ("ZerosLike", "AddN") and all(
                    v.is_blank for v in lists
                )
                output.dims = None if output.is_blank else fully_known(each)
        return outputs

    def _effect(self, op: tf.Operation, inputs: list[Value]) -> list[Value]:
        """An op that nothing needs. What holds for all rows is asserted of each micro-batch's."""
        is_guard = op.type in ("If", "StatelessIf") and inputs[0].split is Fold.ALL
        if op.type in _REPORTS or is_guard:
            made = private.copy_op(op, [_local_view(self.batch, value) for value in inputs])
            ops, outputs = [made], [Value(t.dtype, None, Own(), t) for t in made.outputs]
        elif not op.outputs:
            ops, outputs = [private.copy_op(op, list(map(self.batch.whole, inputs)))], []
        else:
            outputs = self._add(op, inputs)
            ops = [_local_view(self.batch, value).op for value in outputs if value not in inputs]
        self.effects += [each for each in ops if each.graph is self._graph]
        return outputs

    def _split_value(
        self,
        op: tf.Operation,
        index: int,
        tensor: tf.Tensor,
        split: Split,
        known: Mapping[Hashable, Length],
        labels: Labels | None,
    ) -> Value:
        given = None if labels is None else list(map(known.get, labels))
        static = op.outputs[index].shape
        if (
            given is not None
            and tensor.dtype != tf.variant
            and tensor.shape.rank not in (None, len(given))
        ):
            raise Unsplittable
        if given is not None and static.rank == len(given) and tensor.dtype != tf.variant:
            axis = split.axis if isinstance(split, Rows) else None
            pairs = enumerate(zip(given, static, strict=True))
            given = [own if n is None or i == axis else n for i, (own, n) in pairs]
        elif given is None:
            tensor = _shaped_like(tensor, op.outputs[index])
        if tensor.dtype == tf.variant and None in (given or ()):
            raise Unsplittable
        dims = dims_of(tensor, given)
        if dims is not None:
            with_dims(tensor, self.batch.local_shape(dims, split))
        return Value(tensor.dtype, dims, split, tensor)


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """As they were made, but each after its inputs: a gradient gives a loop further ones."""
    found: dict[tf.Operation, None] = {}
    waiting = graph.get_operations()[::-1]
    while waiting:
        if missing := [each.op for each in waiting[-1].inputs if each.op not in found]:
            waiting += missing
        else:
            found[waiting.pop()] = None
    return list(found)


def _unchanged(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Identities, and the sums and reshapes that a gradient has only in case of broadcasting."""
    if op.type in _IDENTITIES:
        return inputs
    if op.type == "Sum" and (axes := inputs[1].summed_axes) and not axes.possible:
        return inputs[:1] if all(inputs[0].shape[axis] == 1 for axis in axes.certain) else None
    if op.type == "Transpose" and inputs[1].numbers == list(range(inputs[0].rank)):
        return inputs[:1]
    if op.type in ("Reshape", "BroadcastTo") and inputs[1].entries is not None:
        return inputs[:1] if inputs[0].dims == tuple(inputs[1].lengths) else None
    return None


def _own(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    if op.type != "StringFormat" and not any(isinstance(value.split, Own) for value in inputs):
        return None
    made = private.copy_op(op, [_local_view(batch, value) for value in inputs])
    return [Value(tensor.dtype, None, Own(), tensor) for tensor in made.outputs]


def _evaluated(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> list[Value] | None:
    """Shapes, and what follows from them. They are those of the whole batch."""
    found: Sequence[object] | None = None
    if op.type == "Const" and shapes.holds_lengths(op.outputs[0]):
        found = [tf.get_static_value(op.outputs[0]).tolist()]
    elif op.type in ("Shape", "ShapeN", "TensorListElementShape"):
        found = [list(value.shape) for value in inputs]
    elif op.type in ("Size", "Rank"):
        found = [lengths.times(*inputs[0].shape) if op.type == "Size" else inputs[0].rank]
    elif op.type == "BroadcastGradientArgs":
        return _broadcast_axes(batch, op, inputs)
    elif op.type == "Range" and (outputs := special.counted_rows(batch, op, inputs)):
        return outputs
    elif inputs and all(value.entries is not None for value in inputs):
        found = shapes.evaluate(op, [value.entries for value in inputs])  # type: ignore[misc]
    if found is None:
        return None
    pairs = zip(op.outputs, map(as_array, found), strict=True)
    return [Value(tensor.dtype, entries.shape, entries=entries) for tensor, entries in pairs]


def _broadcast_axes(batch: MicroBatch, op: tf.Operation, inputs: list[Value]) -> list[Value]:
    first, second = (value.lengths for value in inputs)
    outputs = []
    for index, axes in enumerate(map(shapes.broadcast_axes, (first, second), (second, first))):
        value = Value(op.outputs[0].dtype, None, summed_axes=axes)
        if axes.possible:
            value.whole = private.copy_op(op, list(map(batch.whole, inputs))).outputs[index]
        else:
            value.entries, value.dims = as_array(axes.certain), (len(axes.certain),)
        outputs.append(value)
    return outputs


def _local_view(batch: MicroBatch, value: Value) -> tf.Tensor:
    is_local = isinstance(value.split, Rows | Own) or value.split is Fold.ALL
    return value.local if is_local else batch.whole(value)


def _labelled(inputs: Sequence[Value], axes: Axes) -> list[tuple[Value, list[Hashable]]]:
    labels = [*map(list, axes.inputs), *[[]] * (len(inputs) - len(axes.inputs))]
    return list(zip(inputs, labels, strict=True))


def _label_of(value: Value, labels: Labels) -> Hashable:
    return labels[value.split.axis] if labels and isinstance(value.split, Rows) else None


def _has(value: Value, labels: Labels, label: Hashable, outer: Length) -> bool:
    """Whether `value` is split along `label` already."""
    return _label_of(value, labels) == label and value.rows.outer == outer


def _lengths_of(inputs: Sequence[Value], axes: Axes) -> dict[Hashable, Length]:
    """The length of each label. A shape's entries come first, since they are never broadcast."""
    found: dict[Hashable, Length] = {}
    for value, labels in _labelled(inputs, axes):
        for label, length in zip(labels, value.dims or (), strict=False):
            found[label] = lengths.broadcast(found.get(label, 1), length)
    for index, entries in axes.shapes.items():
        if inputs[index].entries is not None:
            pairs = zip(entries, inputs[index].lengths, strict=True)
            found |= {label: length for label, length in pairs if length != -1}
    found.pop(None, None)
    return found


def _shaped_like(tensor: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """Gives a whole tensor all that was known of its shape, by `set_shape` too."""
    if not tensor.shape.is_fully_defined():
        tensor.set_shape(original.shape)
    return tensor
