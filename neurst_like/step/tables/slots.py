"""Builds and saves an optimizer whose slots for tables are split over the replicas by rows."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.step.tables import storage
from neurst_like.step.tables.row_update import HeldValue


@contextlib.contextmanager
def splitting(
    updater: keras.Optimizer, tables: Sequence[keras.Variable], backend: Backend
) -> Iterator[None]:
    """The slots that `updater` makes in the block for these tables are never whole."""
    stock = updater.add_variable_from_reference

    def add(reference_variable: Any, name: Any = None, initializer: Any = "zeros") -> Any:
        if not any((table := reference_variable) is each for each in tables):
            return stock(table, name=name, initializer=initializer)
        make = functools.partial(updater.add_variable, table.shape, dtype=table.dtype)
        name = f"{table.path.replace('/', '_')}_{name}"  # As Keras names it.
        return storage.made_split(lambda empty: make(empty, name=name), initializer, backend)

    is_split = storage.of(tables[0]) and private.is_elementwise(updater)
    with (
        private.overridden(updater, add_variable_from_reference=add),
        _on_own_rows(updater, tables) if is_split else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def _on_own_rows(updater: keras.Optimizer, tables: Sequence[keras.Variable]) -> Iterator[None]:
    """ScheduleFreeAdamW starts a slot as a copy of its weight. Each process copies its own rows."""
    stock, held = updater.assign, []
    for table, split in zip(tables, filter(None, map(storage.of, tables)), strict=True):
        read = functools.partial(tf.concat, split.shards.local, 0)
        held.append(HeldValue(read, [None, table.shape[1]], table.dtype))
        private.pass_as(held[-1], table, updater)

    def assign(variable: Any, value: tf.Tensor) -> None:
        if not (split := storage.of(variable)):
            return stock(variable, value)
        own = split.shards.local
        for part, rows in zip(own, tf.split(value, len(own)), strict=True):
            part.assign(rows)

    with private.stored_in(tables, held), private.overridden(updater, assign=assign):
        yield


def save_by_blocks(optimizer: keras.Optimizer) -> None:
    """Keras's files hold a compiled model's optimizer, and would take each slot whole."""

    def each(method: Any, store: Any) -> None:
        for index, variable in enumerate(optimizer.variables):
            method(variable, store, str(index))

    def load(store: Any) -> None:
        if len(store.keys()) == len(optimizer.variables):
            each(storage.load, store)
        else:  # Keras warns, and loads nothing.
            type(optimizer).load_own_variables(optimizer, store)

    vars(optimizer).update(
        save_own_variables=functools.partial(each, storage.save), load_own_variables=load
    )
