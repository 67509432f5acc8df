"""The `Parameters` of `sparse_updates` and `shard_embeddings`: tables, which go by rows."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step.core.clipping import Clipped
from neurst_like.step.core.layout import AppliedBy, Segment
from neurst_like.step.core.parameters import Compute, Parameters, Reader
from neurst_like.step.core.phase import Carried, Finish, PartialGradient, Phase, Update
from neurst_like.step.core.reducer import Reducer, all_finite
from neurst_like.step.core.replicas import on_each
from neurst_like.step.hooks import StepHook
from neurst_like.step.options import StepOptions
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.optimizer import sharding_of
from neurst_like.step.tables import layers, reducer, routing, row_update, slots, storage
from neurst_like.step.tables.reader import TableReader
from neurst_like.step.tables.server import RowServer
from neurst_like.step.transforms.patterns import base_of

# TensorFlow computes a root or a power by vectors, and whatever is left over one by one, which
# may round differently. With rows in multiples of this none is left over, so a row's bits don't
# follow which other rows its replica has.
_ROWS_AT_ONCE = 16
_ROW_UPDATES = ("row updates",)


class TableParameters(Parameters, StepHook):
    """Finds the model's tables as it is built, and splits them if it is to."""

    options: StepOptions

    # The chief may save a model after another rank's script has let go of it. So the newest
    # model's rows stay until the next is built.
    _kept: ClassVar[list[Any]] = []

    def __init__(self, model: keras.Model, backend: Backend, options: StepOptions) -> None:
        super().__init__(model, backend, options)
        layers.install()
        self._table_ids: set[int] = set()
        self._server: RowServer | None = None  # Reads all split tables at once, outside the step.
        self._splits = options.shard_embeddings and backend.size > 1
        # Whether only a row's owner has its slots, and so updates it.
        self._by_owners = self._splits or (options.shard_optimizer and backend.size > 1)
        self._slots: dict[tuple[int, int], list[keras.Variable]] = {}  # By updater and table.
        # Each rank loads and hashes LoRA's frozen base by itself, so none of that stays split.
        base = base_of(model.weights) if options.shard_embeddings else []
        self._whole = set(map(id, base))
        for weight in base:
            storage.join(weight, backend)

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        self._find_tables()
        with layers.sharded_embeddings(self.backend) if self._splits else contextlib.nullcontext():
            yield
        self._find_tables()

    def build(self, optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> None:
        pairs = [(private.optimizer_for(optimizer, w), w) for w in weights if self.is_table(w)]
        with contextlib.ExitStack() as stack:
            for updater in {id(updater): updater for updater, _ in pairs}.values():
                if updater.use_ema:
                    raise ConfigError(
                        "The optimizer's use_ema moves the average of every row at every step, so "
                        "it can't go with sparse_updates or shard_embeddings. Turn one of them off."
                    )
                if self._by_owners and not optimizer.built:
                    own = [table for each, table in pairs if each is updater]
                    stack.enter_context(slots.splitting(updater, own, self.backend))
            super().build(optimizer, weights)
        for updater, table in pairs:
            if (key := (id(updater), id(table))) not in self._slots:
                self._slots[key] = row_update.slots_of(updater, table)
            for slot in self._slots[key] if self._by_owners else ():
                storage.split(slot, self.backend)  # The optimizer had been built before.
        if self._keep(optimizer.variables):
            self._by_owners = True
            inner = getattr(optimizer, "inner_optimizer", optimizer)
            # Under shard_optimizer, files leave all slots out.
            for part in (
                () if sharding_of(optimizer) else (optimizer, inner, *private.held_by(inner))
            ):
                slots.save_by_blocks(part)

    def is_table(self, variable: keras.Variable | None) -> bool:
        return id(variable) in self._table_ids or storage.of(variable) is not None

    def rows(self, table: keras.Variable, ids: tf.Tensor, local: int = 0) -> tf.Tensor:
        ids = layers.checked(table, ids)
        if split := storage.of(table):
            return split.rows(ids)
        return tf.gather(self.backend.copies(table)[local].read_value_no_copy(), ids)

    def value(self, variable: keras.Variable, local: int = 0) -> tf.Tensor:
        if self.is_table(variable):
            return tf.zeros(self.spec(variable).shape, variable.dtype)
        return super().value(variable, local)

    def spec(self, variable: keras.Variable) -> tf.TensorSpec:
        if self.is_table(variable):  # A stand-in: see `tracing/lookups.py`.
            return tf.TensorSpec([1, variable.shape[1]], variable.dtype)
        return super().spec(variable)

    def reader(self, phase: Phase, spec: BatchSpec) -> Reader:
        if not self.tables or tf.config.functions_run_eagerly():  # Rows are then read on the spot.
            return super().reader(phase, spec)
        return TableReader(phase, spec, self, self._server)

    def reducers(self, gradients: list[Segment], dtype: tf.DType, use_xla: bool) -> list[Reducer]:
        ours = [segment for segment in gradients if self.is_table(segment.variable)]
        found = super().reducers([s for s in gradients if s not in ours], dtype, use_xla)
        if applied := [segment for segment in ours if segment.applied_by]:
            found.append(reducer.TableSum(applied, self.options, self._by_owners))
        if read := [segment for segment in ours if not segment.applied_by]:
            found.append(reducer.TableSum(read, self.options, by_owners=False))
        return found

    def hooks(self) -> list[StepHook]:
        return [self, *super().hooks()] if self.tables else super().hooks()

    def barrier(self) -> None:
        """A callback may still be reading rows, and the step's own collectives can't answer it."""
        if self._server:
            self.backend.peers.barrier(CollectiveKind.FIT)

    def settle(self) -> None:
        self.barrier()
        for variable in [*self.tables, *(slot for own in self._slots.values() for slot in own)]:
            for held in routing.held(variable, self.backend):
                routing.share_reads_again(held)

    def apply(self, finish: Finish, compute: Compute, use_xla: bool) -> list[Carried]:
        """The rows come after the other weights, and outside XLA, since their number varies."""

        def measured(local: int) -> tuple[Update, Carried]:
            update, carried = compute(local)
            gradients = [
                (w, self._measured(local, g, finish) if self.is_table(w) else g)
                for w, g in update.gradients
            ]
            return update._replace(gradients=gradients), carried

        carried = super().apply(finish, measured, use_xla)
        waiting = [own.pop(_ROW_UPDATES, ()) for own in carried]
        if tables := [each.weight for each, *_ in waiting[0]]:
            new: routing.Each = on_each(self.backend, self._new_rows, waiting)
            if self._by_owners and not shards.of(tables[0]):  # Every replica has every row.
                new = routing.gathered(self.backend, new)
            on_each(self.backend, lambda local, own: self._write_all(local, tables, own), new)
        return carried

    def _optimize(
        self, local: int, finish: Finish, gradients: Sequence[Clipped], *rest: Any
    ) -> Carried:
        waiting = [(each, *rest) for each in gradients if self.is_table(each.weight)]
        return super()._optimize(local, finish, gradients, *rest) | {_ROW_UPDATES: waiting}

    def _replicated(self) -> list[keras.Variable]:
        by_rows = {id(slot) for own in self._slots.values() for slot in own}
        return [v for v in super()._replicated() if not (self.is_table(v) or id(v) in by_rows)]

    def _find_tables(self) -> None:
        tables = layers.tables_of(self.model, self._whole)
        if set(map(id, tables)) == self._table_ids:
            return
        self.tables, self._table_ids = tables, set(map(id, tables))
        for table in tables:
            shards.keep_out(table)
            if self._splits:
                storage.split(table, self.backend)
        if storages := list(filter(None, map(storage.of, tables))):
            self._server = RowServer([each.shards for each in storages])
            for place, each in enumerate(storages):
                each.read_through(self._server, place)
            self._kept.clear()
            self._keep(tables)

    def _keep(self, variables: Sequence[keras.Variable]) -> bool:
        """Keeps those of `variables` that are split, and says whether any is."""
        storages = list(filter(None, map(storage.of, variables)))
        self._kept.extend(each for each in storages if each not in self._kept)
        return bool(storages)

    def _measured(self, local: int, gradient: Any, finish: Finish) -> PartialGradient:
        """Does for rows that a model's own step has worked on what `TableSum` does for others."""
        if gradient.is_finite is not None:
            return gradient
        ids, rows = reducer.summed_by_id(tf.cast(gradient.ids, tf.int64), gradient.values)
        is_finite = all_finite(rows)
        rows = reducer.by_value(rows, self.options, AppliedBy(finish.optimizer, finish.scaled))
        squares = reducer.sum_in_order(reducer.row_squares(rows))
        if self._by_owners:
            own = ids % self.backend.size == self.backend.local_replicas[local]
            rows, ids = tf.boolean_mask(rows, own), tf.boolean_mask(ids, own)
        return PartialGradient(rows, ids, squares, is_finite)

    def _new_rows(self, local: int, waiting: Sequence[Any]) -> list[tf.Tensor]:
        """Updates the slots, and returns for each table in turn its ids and their new rows."""
        updaters = {id(each.updater): each.updater for each, *_ in waiting}
        with self._on_replica(local):
            clocks = {key: row_update.Clock.of(updater) for key, updater in updaters.items()}
        found = []
        for each, scale, is_finite in waiting:
            ids, count = each.gradient.ids, tf.size(each.gradient.ids)
            spare = -count % _ROWS_AT_ONCE
            padded = tf.concat([ids, tf.zeros([spare], ids.dtype)], 0)
            rows = tf.pad(each.gradient.values, [[0, spare], [0, 0]])
            gradient = each._replace(gradient=PartialGradient(rows)).values(scale)
            variables = [each.weight, *self._slots[id(each.updater), id(each.weight)]]
            old = [self._read(local, variable, padded) for variable in variables]
            with self._on_replica(local):
                clock = clocks[id(each.updater)]
                new: list[Any] = row_update.updated(each.updater, clock, variables, old, gradient)
            if is_finite is not None:  # After an overflow, no row is written.
                count = tf.where(is_finite, count, 0)
                ids = ids[:count]
            for slot, rows in zip(variables[1:], new[1:], strict=True):
                self._write(local, slot, ids, rows[:count])
            found += [ids, new[0][:count]]
        return found

    def _write_all(self, local: int, tables: list[Any], new: Sequence[tf.Tensor]) -> None:
        for table, ids, rows in zip(tables, new[::2], new[1::2], strict=True):
            self._write(local, table, ids, rows)

    def _read(self, local: int, variable: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
        return routing.held(variable, self.backend)[local].sparse_read(self._places(variable, ids))

    def _write(self, local: int, variable: keras.Variable, ids: tf.Tensor, rows: tf.Tensor) -> None:
        slices = tf.IndexedSlices(rows, self._places(variable, ids))
        routing.held(variable, self.backend)[local].scatter_update(slices)

    def _places(self, variable: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
        return ids // self.backend.size if shards.of(variable) else ids
