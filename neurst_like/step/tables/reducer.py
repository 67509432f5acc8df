"""Adds up the gradients of tables by id, on the replicas that update those rows."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.step.core import clipping, loss_scale
from neurst_like.step.core.layout import AppliedBy, Segment
from neurst_like.step.core.phase import PartialGradient, Values
from neurst_like.step.core.reducer import Exchange, Partial, Reducer, all_finite
from neurst_like.step.core.replicas import from_all
from neurst_like.step.tables import routing

Rows = Sequence[PartialGradient]


class TableSum(Reducer):
    """A sum is the ids of each table, and then the rows of each.

    A row's gradient is summed within each micro-batch, and then over the micro-batches in their
    order. Neither follows the replica count or who owns the row, so this is exact as it is.

    Args:
        segments: Either all are `applied_by` an optimizer, or none is.
        by_owners: Whether a row goes only to its owner. If not, every replica gets all rows.
    """

    takes_rows = is_merged = follows_loss = True

    def __init__(self, segments: list[Segment], limits: clipping.Limits, by_owners: bool) -> None:
        self.segments = segments
        self.suits_xla = segments[0].applied_by is not None  # No update's function reads the rows.
        self._tables: list[keras.Variable] = [segment.variable for segment in segments]
        self._limits = limits
        self._by_owners = by_owners
        self._count = len(segments)
        with tf.device(routing.HOST):
            self._zero = tf.Variable(0, dtype=tf.int64, trainable=False)

    def pack(self, values: Values) -> list[Any]:
        slices = [values[segment] for segment in self.segments]
        rows = [tf.cast(s.values, t.dtype) for s, t in zip(slices, self._tables, strict=True)]
        return [(*(each.indices for each in slices), *rows)]

    def zero(self) -> Partial:
        # Not a constant 0: the graph optimiser has taken that for the length after the loop, too.
        length = self._zero.read_value()
        rows = [tf.zeros([length, table.shape[1]], table.dtype) for table in self._tables]
        return (*[tf.zeros([length], tf.int64)] * self._count, *rows)

    def add(self, partial: Partial | None, parts: list[Any]) -> Partial:
        found = list(map(summed_by_id, parts[0][: self._count], parts[0][self._count :]))
        new = (*(ids for ids, _ in found), *(rows for _, rows in found))
        if partial is None:
            return new
        return tuple(tf.concat(pair, 0) for pair in zip(partial, new, strict=True))

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[Rows]:
        def merged(local: int, ids: Any, rows: Any, finite: Any) -> Rows:
            found = []
            for segment, (distinct, sums), flag in zip(
                self.segments, map(summed_by_id, ids, rows), finite, strict=True
            ):
                values = exchange.merged(local, segment, sums)
                if segment.applied_by:
                    values = by_value(values, self._limits, segment.applied_by)
                found.append(PartialGradient(values, distinct, None, flag))
            return found

        totals = exchange.each(merged, *self._sent(partials, exchange))
        if not any(map(self._needs_norm, self.segments)):
            return totals
        by_row: routing.Each = [[row_squares(each.values) for each in own] for own in totals]
        by_row = routing.gathered(exchange.backend, by_row) if self._by_owners else by_row
        squares = list(map(sum_in_order, by_row[0]))
        return [
            [g._replace(squares=s) for g, s in zip(own, squares, strict=True)] for own in totals
        ]

    def is_finite(self, total: Rows) -> tf.Tensor:
        pairs = zip(self.segments, total, strict=True)
        return tf.reduce_all([True, *(each.is_finite for s, each in pairs if s.must_be_finite)])

    def values(self, total: Rows) -> list[PartialGradient]:
        return list(total)

    def _sent(self, partials: routing.Each, exchange: Exchange) -> list[routing.Each]:
        """For each local replica and table: the ids that came, their rows, and if all is finite."""
        backend, count = exchange.backend, self._count
        if not self._by_owners:
            partials = routing.gathered(backend, partials)
        ids, rows = [own[:count] for own in partials], [own[count:] for own in partials]
        finite = [list(map(all_finite, own)) for own in rows]
        if not self._by_owners:
            return [ids, rows, finite]
        route = routing.Route(backend, ids)
        came = route.to_owners(rows)
        flags = from_all(backend, [tf.cast(tf.stack(own), tf.int64) for own in finite])
        return [route.ids, came, [tf.unstack(tf.reduce_all(flags > 0, 0), count)] * len(partials)]

    def _needs_norm(self, segment: Segment) -> bool:
        if segment.applied_by is None:
            return False
        updater = private.optimizer_for(segment.applied_by.optimizer, segment.variable)
        return clipping.needs_norm(self._limits, updater)


def summed_by_id(ids: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    with tf.device(routing.HOST):
        distinct, places = tf.unique(ids)
        return distinct, tf.math.unsorted_segment_sum(rows, places, tf.size(distinct))


def by_value(rows: tf.Tensor, limits: clipping.Limits, applied_by: AppliedBy) -> tf.Tensor:
    scale = loss_scale.current(applied_by.optimizer) if applied_by.scaled else None
    return clipping.by_value(rows, limits, scale)


def row_squares(rows: tf.Tensor) -> tf.Tensor:
    """Each row's sum of squares. A cumulative sum adds them in turn, whatever rows lie beside."""
    with tf.device(routing.HOST):
        return tf.cumsum(clipping.squares_of(rows), 1)[:, -1]


def sum_in_order(values: tf.Tensor) -> tf.Tensor:
    """A sum that doesn't follow the order in which the replicas' values came."""
    with tf.device(routing.HOST):
        return tf.reduce_sum(tf.sort(values))
