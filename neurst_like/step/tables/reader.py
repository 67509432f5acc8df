"""Looks a micro-batch's rows up before the model runs, and passes them in as inputs.

The phase is traced once to learn which ids it asks for, and the ops that make those become a small
function of their own. So the model's code stays a pure function of tensors whose shapes follow the
batch, which XLA can compile, and no table ever enters it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like.data.feed import BatchSpec, Block
from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import LOSS
from neurst_like.step.core.parameters import Parameters, Reader, Tensors
from neurst_like.step.core.phase import Carried, MicroBatches, Phase, Values
from neurst_like.step.core.replicas import on_each
from neurst_like.step.graphs import gathers, xla
from neurst_like.step.graphs.traced import Traced
from neurst_like.step.sharding import shards
from neurst_like.step.tables import layers, routing
from neurst_like.step.tables.server import RowServer
from neurst_like.step.tracing.lookups import in_inner_graph


class _Fetched(NamedTuple):
    """The rows of one table that one replica needs for a step, in order of id."""

    ids: tf.Tensor
    rows: tf.Tensor


class TableReader(Reader):
    """After the phase's own inputs, `contribute` takes the ids of each lookup, and then its rows.

    Args:
        server: Reads the tables outside the step, if they are split.
    """

    def __init__(
        self, phase: Phase, spec: BatchSpec, parameters: Parameters, server: RowServer | None
    ) -> None:
        super().__init__(phase, spec, parameters)
        self._backend = parameters.backend
        self._server = server
        self._places = [i for i, v in enumerate(phase.variables) if parameters.is_table(v)]
        self._ids_of, found = self._trace_ids()
        # The table of each lookup, and each table that has any.
        self._calls = [phase.variables[self._places[each.source]] for each in found]
        self._used = [t for t in parameters.tables if any(t is table for table in self._calls)]
        self._row_specs = [tf.TensorSpec(each.rows.shape, each.rows.dtype) for each in found]
        id_specs = [tf.TensorSpec(each.ids.shape, tf.int64) for each in found]
        self.signature = ([*self.signature[0], *id_specs, *self._row_specs], *self.signature[1:])

    def read(self, micro_batches: MicroBatches, carried: Sequence[Carried]) -> list[Any]:
        """Fetches from their owners all the rows of split tables that the step will need."""
        inputs = super().read(micro_batches, carried)
        fetched: list[dict[int, _Fetched]] = [{}] * len(inputs)
        if self._server and self._used:
            ids = on_each(
                self._backend,
                lambda _, own, block: self._ids_of_step(own, block, micro_batches.step),
                inputs,
                micro_batches.blocks,
            )
            arrays = [split for split in map(shards.of, self._used) if split]
            fetched = [
                dict(zip(map(id, self._used), map(_Fetched, own, rows), strict=True))
                for own, rows in zip(ids, routing.fetched(arrays, ids), strict=True)
            ]
        return [(own, local, fetched[local]) for local, own in enumerate(inputs)]

    def for_micro_batch(self, read: Any, arrays: Tensors, start: tf.Tensor) -> Tensors:
        inputs, local, fetched = read
        ids, rows = self._ids_of(inputs, arrays, start), []
        for table, own in zip(self._calls, ids, strict=True):
            own = _clipped(table, own)
            if near := fetched.get(id(table)):
                places = tf.searchsorted(near.ids, tf.reshape(own, [-1]))
                rows.append(tf.gather(near.rows, tf.reshape(places, tf.shape(own))))
            else:
                rows.append(self._backend.copies(table)[local].sparse_read(own))
        shapes = [spec.shape for spec in self._row_specs]
        return [*inputs, *ids, *map(tf.ensure_shape, rows, shapes)]

    def outside_step(
        self, local: int, inputs: Tensors, arrays: Tensors, start: tf.Tensor
    ) -> Tensors:
        ids = self._ids_of(inputs, arrays, start)
        lookups = list(zip(self._calls, ids, strict=True))
        if not (self._server and ids):
            return [*inputs, *ids, *(self.parameters.rows(*each, local) for each in lookups)]
        for table, own in lookups:
            layers.checked(table, own)
        place = {id(table): index for index, table in enumerate(self.parameters.tables)}
        asked = zip(self._used, self._by_table(ids), strict=True)
        found = self._server.rows({place[id(table)]: own for table, own in asked})
        rows = []
        for table, own in lookups:
            index, count = place[id(table)], own.shape.num_elements()
            rows.append(tf.reshape(found[index][:count], [*own.shape, table.shape[1]]))
            found[index] = found[index][count:]
        return [*inputs, *ids, *rows]

    def contribute(self, inputs: Tensors, arrays: Tensors, start: tf.Tensor) -> Values:
        own, count = len(inputs) - 2 * len(self._calls), len(self._calls)
        ids, rows = inputs[own : own + count], inputs[own + count :]
        values = super().contribute(inputs[:own], arrays, start)
        found = gathers.gathers_from([inputs[place] for place in self._places])
        for each, its_ids, its_rows in zip(found, ids, rows, strict=True):
            gathers.redirect(each.ids, its_ids)
            gathers.redirect(each.rows, its_rows)
            values = {s: its_rows if value is each.rows else value for s, value in values.items()}
        # A wrong id makes the step not finite, which all ranks learn of, and none applies.
        if ids and LOSS in values:
            checks = [tf.reduce_all(each) for each in map(layers.in_range, self._calls, ids)]
            loss = values[LOSS]
            values[LOSS] = tf.where(tf.reduce_all(checks), loss, tf.constant(np.nan, loss.dtype))
        return values

    def raise_own_fault(self, blocks: list[Block], index: int, step: int) -> None:
        faults: list[Any] = []
        inputs = self.inputs(0, self.trial({}))
        for block in blocks:
            for number in range(*block.bounds[index : index + 2].numpy()):
                arrays = self.spec.unpack(block, tf.constant(number))
                ids = self._ids_of(inputs, arrays, block.starts[number])
                faults += map(layers.out_of_range, self._calls, [own.numpy() for own in ids])
        for found in self._backend.peers.all_gather_object([f for f in faults if f][:1]):
            if found:
                raise ConfigError(f"Step {step} was not taken. {found[0]}")

    def _trace_ids(self) -> tuple[xla.Function, list[gathers.Gather]]:
        """A function that gives the ids of each lookup, and the lookups as they were traced."""
        found: list[gathers.Gather] = []

        def with_zeros(inputs: Tensors, arrays: Tensors, start: tf.Tensor) -> None:
            self.phase.contribute(inputs, arrays, start)
            found[:] = gathers.gathers_from([inputs[place] for place in self._places])
            for _, ids, rows in found:  # Later ids may follow the shape of these rows.
                shape = tf.concat([tf.shape(ids), rows.shape[-1:]], 0)
                gathers.redirect(rows, tf.zeros(shape, rows.dtype))

        whole = Traced(xla.trace(with_zeros, self.signature))
        captured = set(map(id, whole.function.captured_inputs))
        for table in self.parameters.tables:  # By a tf.function that was traced earlier.
            if any(id(held.handle) in captured for held in routing.held(table, self._backend)):
                raise in_inner_graph(table)

        def only_ids(*arguments: Any) -> list[tf.Tensor]:
            ids = whole.compute([each.ids for each in found], whole.arguments(arguments))
            return list(map(tf.ensure_shape, ids, [each.ids.shape for each in found]))

        return xla.trace(only_ids, self.signature), found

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
            arrays, start = self.spec.unpack(block, index), tf.gather(block.starts, index)
            new = self._by_table(self._ids_of(inputs, arrays, start))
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
