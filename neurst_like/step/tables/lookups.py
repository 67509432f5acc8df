"""Looks a micro-batch's rows up before the model runs, and passes them in as inputs.

The phase is traced once with zeros for rows, to learn which ids it asks for. The ops that make
those ids become a small function of their own. So the model's code stays a pure function of
tensors whose shapes follow the batch, which XLA can compile, and no table ever enters it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.feed import BatchSpec, Block
from neurst_like.data.subgraphs import copy_ops, needed_ops
from neurst_like.errors import ConfigError
from neurst_like.step import xla
from neurst_like.step.hooks import StepHook
from neurst_like.step.layout import LOSS, Segment
from neurst_like.step.phase import Phase, Values
from neurst_like.step.reducers.base import Reducer
from neurst_like.step.sharding import shards
from neurst_like.step.tables import layers, routing
from neurst_like.step.tables.forward import Lookup, TableForward, in_inner_graph
from neurst_like.step.tracing.scope import users_line

_ROWS = Segment("rows", "the gradients of the tables")
_READ_ONLY_A_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")

Tensors = Sequence[tf.Tensor]


class _Fetched(NamedTuple):
    """The rows of one table that one replica needs for a step, in order of id."""

    ids: tf.Tensor
    rows: tf.Tensor


class Lookups(StepHook):
    """The lookups of one phase.

    Args:
        make_reducer: Takes the tables that get a gradient, if this phase has any.

    Attributes:
        phase: The phase, which now takes the ids and the rows of each lookup after its inputs.
        specs: Those further inputs. An eager step has none: it reads rows as it comes to them.
    """

    def __init__(
        self,
        phase: Phase,
        forward: TableForward,
        spec: BatchSpec,
        backend: Backend,
        make_reducer: Callable[[list[keras.Variable]], Reducer] | None = None,
    ) -> None:
        self._inner = phase
        self._forward = forward
        self._spec = spec
        self._backend = backend
        self._make_reducer = make_reducer
        self._updated: list[keras.Variable] = []
        self._calls: list[keras.Variable] = []  # The table of each lookup, in order.
        self.specs: list[tf.TensorSpec] = []
        self._ids_of: xla.Function = lambda *_: []
        if not tf.config.functions_run_eagerly():
            self._trace_ids()
        self._used = [t for t in forward.tables if any(t is table for table in self._calls)]
        self._fetches = bool(forward.server and self._used)
        self.phase = dataclasses.replace(phase, contribute=self._contribute, lookups=self)

    def reducer(self) -> Reducer:
        """For the gradients of the tables, once `phase` has been traced."""
        assert self._make_reducer
        return self._make_reducer(self._updated)

    def barrier(self) -> None:
        self._answer_slower_ranks()

    def settle(self) -> None:
        self._answer_slower_ranks()
        for table in self._forward.tables:
            split = shards.of(table)
            for variable in split.local if split else self._backend.copies(table):
                routing.share_reads_again(variable)

    def read(self, local: int, inputs: Tensors, arrays: Tensors, key: tf.Tensor) -> list[tf.Tensor]:
        """Eagerly, and on any one rank: the further inputs for one micro-batch."""
        ids, forward = self._ids_of(inputs, arrays, key), self._forward
        if not (forward.server and ids):
            pairs = zip(self._calls, ids, strict=True)
            return [*ids, *(forward.read(table, own, local).rows for table, own in pairs)]
        for table, own in zip(self._calls, ids, strict=True):
            layers.checked(table, own)
        place = {id(table): index for index, table in enumerate(forward.tables)}
        asked = zip(self._used, self._by_table(ids), strict=True)
        found = forward.server.rows({place[id(table)]: own for table, own in asked})
        rows = []
        for table, own in zip(self._calls, ids, strict=True):
            index, count = place[id(table)], own.shape.num_elements()
            rows.append(tf.reshape(found[index][:count], [*own.shape, table.shape[1]]))
            found[index] = found[index][count:]
        return [*ids, *rows]

    def fetch(self, inputs: Sequence[Tensors], blocks: list[Block], step: tf.Tensor) -> list[Any]:
        """In the step, a collective: each local replica's inputs, for what `around` returns."""
        backend = self._backend
        fetched: list[dict[int, _Fetched]] = [{}] * len(inputs)
        if self._fetches:
            ids = routing.on_each(
                backend, lambda _, own, block: self._ids_of_step(own, block, step), inputs, blocks
            )
            arrays = [split for split in map(shards.of, self._used) if split]
            fetched = [
                dict(zip(map(id, self._used), map(_Fetched, own, rows), strict=True))
                for own, rows in zip(ids, routing.fetched(arrays, ids), strict=True)
            ]
        return [(own, local, fetched[local]) for local, own in enumerate(inputs)]

    def around(self, contribute: xla.Function) -> xla.Function:
        """`contribute`, which may have been compiled, with its rows looked up first."""

        def call(given: Any, arrays: Tensors, key: tf.Tensor) -> Any:
            inputs, local, fetched = given
            ids, rows = self._ids_of(inputs, arrays, key), []
            for table, own in zip(self._calls, ids, strict=True):
                own = _clipped(table, own)
                if near := fetched.get(id(table)):
                    places = tf.searchsorted(near.ids, tf.reshape(own, [-1]))
                    rows.append(tf.gather(near.rows, tf.reshape(places, tf.shape(own))))
                else:
                    rows.append(self._backend.copies(table)[local].sparse_read(own))
            shapes = [spec.shape for spec in self.specs[len(ids) :]]
            return contribute([*inputs, *ids, *map(tf.ensure_shape, rows, shapes)], arrays, key)

        return call

    def require_ids_in_range(self, blocks: list[Block], index: int, step: int) -> None:
        """A collective, after a step that was not finite: raises if an id was the cause."""
        faults: list[Any] = []
        needs = {key: tf.ones(s.shape, s.dtype) for key, s in self._inner.needs.items()}
        inputs = self._inner.inputs(self._backend, 0, needs)
        for block in blocks:
            for number in range(*block.bounds[index : index + 2].numpy()):
                arrays = self._spec.unpack(block, tf.constant(number))
                ids = self._ids_of(inputs, arrays, block.keys[number])
                faults += map(layers.out_of_range, self._calls, [own.numpy() for own in ids])
        for found in self._backend.peers.all_gather_object([f for f in faults if f][:1]):
            if found:
                raise ConfigError(f"Step {step} was not taken. {found[0]}")

    def _answer_slower_ranks(self) -> None:
        """A callback may still be reading rows, and the step's own collectives can't answer it."""
        if self._forward.server:
            self._backend.peers.barrier(CollectiveKind.FIT)

    def _contribute(self, inputs: Tensors, arrays: Tensors, key: tf.Tensor) -> Values:
        own, count = len(inputs) - len(self.specs), len(self._calls)
        ids, rows = inputs[own : own + count], inputs[own + count :]
        given = map(Lookup, self._calls, ids, rows)
        source = self._forward.read if tf.executing_eagerly() else lambda *_: next(given)
        with self._forward.taking_rows_from(source):
            values = self._inner.contribute(inputs[:own], arrays, key)
        # A wrong id makes the step not finite, which all ranks learn of, and none applies.
        if ids:
            checks = [tf.reduce_all(each) for each in map(layers.in_range, self._calls, ids)]
            loss = values[LOSS]
            values[LOSS] = tf.where(tf.reduce_all(checks), loss, tf.constant(np.nan, loss.dtype))
        dense = len(self._forward.weights)
        if sparse := [s for s in values if s.kind == "gradient" and s.index >= dense]:
            self._updated = [self._forward.tables[segment.index - dense] for segment in sparse]
            slices = [values.pop(segment) for segment in sparse]
            values[_ROWS] = (*(s.indices for s in slices), *(s.values for s in slices))
        return values

    def _trace_ids(self) -> None:
        seen: list[Lookup] = []
        lines: list[str] = []

        def zeros(table: keras.Variable, ids: tf.Tensor) -> Lookup:
            rows = tf.zeros(tf.concat([tf.shape(ids), table.shape[1:]], 0), table.dtype)
            seen.append(Lookup(table, ids, tf.ensure_shape(rows, [*ids.shape, table.shape[1]])))
            lines.append(users_line())
            return seen[-1]

        def ids_of(*arguments: Any) -> list[tf.Tensor]:
            del seen[:], lines[:]
            with self._forward.taking_rows_from(zeros):
                self._inner.contribute(*arguments)
            return [each.ids for each in seen]

        signature = self._inner.signature(self._spec)
        whole = xla.trace(ids_of, signature)
        self._refuse_hidden_lookups(whole)
        _refuse_chained_lookups(seen, lines)
        graph, wanted = whole.graph, [each.ids.name for each in seen]
        names = [tensor.name for tensor in graph.inputs]
        ops, library = needed_ops([each.ids for each in seen], names), graph.as_graph_def().library

        def only_ids(*arguments: Any) -> list[tf.Tensor]:
            given = [*tf.nest.flatten(arguments), *whole.captured_inputs]
            ids = copy_ops(ops, library, dict(zip(names, given, strict=True)), wanted)
            return [
                tf.ensure_shape(own, each.ids.shape) for own, each in zip(ids, seen, strict=True)
            ]

        self._ids_of = xla.trace(only_ids, signature)
        self._calls = [each.table for each in seen]
        self.specs = [tf.TensorSpec(each.ids.shape, tf.int64) for each in seen]
        self.specs += [tf.TensorSpec(each.rows.shape, each.rows.dtype) for each in seen]

    def _refuse_hidden_lookups(self, function: Any) -> None:
        """A tf.function of the model's that was traced earlier reads the table behind our back."""
        captured = set(map(id, function.captured_inputs))
        for table in self._forward.tables:
            split = shards.of(table)
            for variable in split.local if split else self._backend.copies(table):
                if id(variable.handle) in captured:
                    raise in_inner_graph(table)

    def _by_table(self, ids: Tensors) -> list[tf.Tensor]:
        """For each table that is used, a vector of the ids of all its lookups."""
        pairs = list(zip(self._calls, ids, strict=True))
        return [
            tf.concat([tf.reshape(own, [-1]) for table, own in pairs if table is used], 0)
            for used in self._used
        ]

    def _ids_of_step(self, inputs: Tensors, block: Block, step: tf.Tensor) -> list[tf.Tensor]:
        """For each table that is used, the distinct ids of one replica's micro-batches, sorted."""

        def more(index: tf.Tensor, found: Tensors) -> tuple[tf.Tensor, list[tf.Tensor]]:
            arrays, key = self._spec.unpack(block, index), tf.gather(block.keys, index)
            new = self._by_table(self._ids_of(inputs, arrays, key))
            return index + 1, [tf.concat(pair, 0) for pair in zip(found, new, strict=True)]

        count, end = len(self._used), tf.gather(block.bounds, step + 1)
        none = tf.zeros([tf.minimum(end, 0)], tf.int64)  # Its length is hidden, as in `TableSum`.
        _, found = tf.while_loop(
            lambda index, _: index < end,
            more,
            (tf.gather(block.bounds, step), [none] * count),
            shape_invariants=(tf.TensorShape([]), [tf.TensorShape([None])] * count),
        )
        with tf.device(routing.HOST):
            return [tf.sort(tf.unique(ids).y) for ids in map(_clipped, self._used, found)]


def _clipped(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(ids, 0, table.shape[0] - 1)


def _refuse_chained_lookups(lookups: Sequence[Lookup], lines: Sequence[str]) -> None:
    rows = {each.rows.op: each.table for each in lookups}
    visited = set()
    for lookup, line in zip(lookups, lines, strict=True):
        waiting = [lookup.ids.op]
        while waiting:
            if (op := waiting.pop()) in rows:
                raise ConfigError(
                    f"The ids that are looked up in {lookup.table.path}{line} are computed from "
                    f"rows of {rows[op].path}. With sparse_updates or shard_embeddings, a step "
                    "reads all its rows at once. Compute the ids from the inputs, or turn the "
                    "option off."
                )
            if op not in visited and op.type not in _READ_ONLY_A_SHAPE:
                visited.add(op)
                waiting += [tensor.op for tensor in op.inputs]
