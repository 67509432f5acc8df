"""Adds up the gradients of all tables by id, on the replicas that update those rows."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.step.layout import Segment
from neurst_like.step.reducers.base import Exchange, Partial, Reading, Reducer, all_finite
from neurst_like.step.sharding import shards
from neurst_like.step.tables import routing, rules
from neurst_like.step.tables.update import TableUpdate


class RowTotal(NamedTuple):
    """What one replica needs to update its rows. All but `step` has an entry for each table.

    Attributes:
        ids, gradients: Its distinct rows.
        finite: Whether the gradient is, on all replicas.
        squares: The square of the gradient's norm over all replicas, if clipping needs it.
    """

    ids: Sequence[tf.Tensor]
    gradients: Sequence[tf.Tensor]
    finite: tf.Tensor
    squares: Sequence[tf.Tensor] = ()
    step: Sequence[tf.Tensor] = ()


class TableSum(Reducer):
    """A part is the ids of each table, and then the rows of each.

    A row's gradient is summed within each micro-batch, and then over the micro-batches in their
    order. Neither follows the replica count or who owns the row, so this is exact as it is.
    """

    def __init__(
        self, update: TableUpdate, backend: Backend, tables: Sequence[keras.Variable]
    ) -> None:
        self.segments = [
            Segment("rows", f"the gradient of {table.path}", index=index)
            for index, table in enumerate(tables)
        ]
        self._update = update
        self._backend = backend
        self._tables = tables
        self._count = len(tables)
        with private.outside_strategy(), tf.device(routing.HOST):
            self._zero = tf.Variable(0, dtype=tf.int64, trainable=False)

    def nothing(self) -> Partial:
        # Not a constant 0: the graph optimiser has taken that for the length after the loop, too.
        length = self._zero.read_value()
        rows = [tf.zeros([length, table.shape[1]], table.dtype) for table in self._tables]
        return (*[tf.zeros([length], tf.int64)] * self._count, *rows)

    def shapes(self) -> tuple[tf.TensorShape, ...]:
        return tuple(tf.TensorShape([None, *part.shape[1:]]) for part in self.nothing())

    def encode(self, part: Partial, exponents: tf.Tensor) -> Partial:
        ids, rows = _summed_by_id(part[: self._count], part[self._count :])
        return (*ids, *rows)

    def add(self, left: Partial, right: Partial) -> Partial:
        return tuple(tf.concat(pair, 0) for pair in zip(left, right, strict=True))

    def reduce(self, partials: Sequence[Partial], exchange: Exchange) -> Sequence[RowTotal]:
        backend, count = self._backend, self._count
        if not self._update.by_owners:
            return [
                RowTotal(*_summed_by_id(own[:count], own[count:]), _finite(own[count:]))
                for own in routing.gathered(backend, partials)
            ]
        route = routing.Route(backend, [own[:count] for own in partials])
        rows = route.to_owners([own[count:] for own in partials])
        flags = [tf.cast(_finite(own[count:]), tf.int64) for own in partials]
        finite = tf.reduce_all(routing.from_all(backend, flags) > 0, 0)
        return [RowTotal(*_summed_by_id(*own), finite) for own in zip(route.ids, rows, strict=True)]

    def completed(
        self, totals: Sequence[RowTotal], weight: Callable[[int], tf.Tensor]
    ) -> Sequence[RowTotal]:
        update = self._update

        def mean(local: int, total: RowTotal) -> RowTotal:
            share = tf.math.reciprocal_no_nan(weight(local))
            means = [update.bounded(g * tf.cast(share, g.dtype)) for g in total.gradients]
            zeros = [tf.zeros([], tf.float64)] * self._count
            return total._replace(gradients=means, squares=zeros, step=update.step_of(local))

        totals = routing.on_each(self._backend, mean, totals)
        if not update.needs_norm:
            return totals
        # No sum here may follow how the rows are shared out. A cumulative sum adds each row's
        # squares in turn, and all the rows' sums are then sorted.
        with tf.device(routing.HOST):
            by_row: routing.Each = [
                [tf.cumsum(tf.square(tf.cast(g, tf.float64)), 1)[:, -1] for g in total.gradients]
                for total in totals
            ]
            by_row = routing.gathered(self._backend, by_row) if update.by_owners else by_row
            squares = [tf.reduce_sum(tf.sort(rows)) for rows in by_row[0]]
        return [total._replace(squares=squares) for total in totals]

    def read(self, total: RowTotal) -> Reading:
        return Reading(tf.reduce_all(total.finite))

    def not_finite(self, total: RowTotal) -> tf.Tensor:
        return ~total.finite

    def fixed(self, total: RowTotal) -> Sequence[tf.Tensor]:
        """The update of the other weights needs only the norms."""
        return total.squares

    def values(self, total: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return list(total)

    def applied(self, totals: Sequence[RowTotal]) -> None:
        update, tables, count = self._update, self._tables, self._count

        def new_rows(local: int, total: RowTotal) -> list[tf.Tensor]:
            each = zip(tables, total.ids, total.gradients, total.squares, strict=True)
            step = rules.Step(*total.step)
            return [*total.ids, *(update.update_rows(local, *own, step) for own in each)]

        def write(local: int, new: Sequence[tf.Tensor]) -> None:
            for table, ids, rows in zip(tables, new[:count], new[count:], strict=True):
                update.write(local, table, ids, rows)

        new: routing.Each = routing.on_each(self._backend, new_rows, totals)
        if update.by_owners and not shards.of(tables[0]):  # Every replica has every row.
            new = routing.gathered(self._backend, new)
        routing.on_each(self._backend, write, new)

    def settle(self) -> None:
        self._update.settle()


def _summed_by_id(
    ids: Sequence[tf.Tensor], rows: Sequence[tf.Tensor]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    with tf.device(routing.HOST):
        found = [tf.unique(own) for own in ids]
        return [each.y for each in found], [
            tf.math.unsorted_segment_sum(own, each.idx, tf.size(each.y))
            for own, each in zip(rows, found, strict=True)
        ]


def _finite(rows: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.stack([all_finite(own) for own in rows])
