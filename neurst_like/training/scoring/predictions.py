"""Runs a task's `predict` over all the data, shared among processes and gathered in order."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.api.task import Task
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data import ragged
from neurst_like.data.batches import rows_of
from neurst_like.data.datasets import Data, in_batches
from neurst_like.data.reading.rounds import Rounds
from neurst_like.errors import ConfigError

Columns = Mapping[str, Sequence[Any]]

_BATCHES_A_ROUND = 8


def predictions(
    task: Task,
    model: keras.Model,
    data: Data,
    rows: int,
    backend: Backend,
    observer: Observer,
) -> Iterator[Columns]:
    """A collective: yields every batch's columns, on every process."""
    rounds = Rounds(in_batches(data, rows), backend, CollectiveKind.EVALUATE, 0, rows, None)
    for _, own in rounds.whole_batches(_BATCHES_A_ROUND * backend.topology.processes):
        mine = []
        for number, (batch,), *_ in own:
            columns = task.predict(model, ragged.restored(batch))
            mine.append((number, _checked(task, columns, batch)))
            observer.tick()
        shares = itertools.chain.from_iterable(backend.peers.all_gather_object(mine))
        yield from (columns for _, columns in sorted(shares, key=lambda share: share[0]))


def with_places(batches: Iterator[Columns], places: Mapping[str, Any]) -> Iterator[Columns]:
    """Puts the columns of `places`, which have a value for every example, before each batch's."""
    end = 0
    for columns in batches:
        rows = slice(end, end := end + len(next(iter(columns.values()), ())))
        yield {**{name: _plain(column[rows]) for name, column in places.items()}, **columns}


def joined(batches: Iterator[Columns]) -> dict[str, list[Any]]:
    whole: dict[str, list[Any]] = {}
    for columns in batches:
        for name, column in columns.items():
            whole.setdefault(name, []).extend(column)
    return whole


def _checked(task: Task, columns: Columns, batch: Batch) -> Columns:
    for name, column in columns.items():
        if len(column) != rows_of(batch):
            raise ConfigError(
                f"{type(task).__name__}.predict gave {len(column)} rows of '{name}' for "
                f"{rows_of(batch)} examples."
            )
    return {name: _plain(column) for name, column in columns.items()}


def _plain(column: Sequence[Any]) -> Sequence[Any]:
    """An array of numbers as it is, and anything else as a list of Python's own values."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufV":
        return column
    return [_plain_row(row) for row in column]


def _plain_row(row: Any) -> Any:
    row = row.tolist() if isinstance(row, np.ndarray | np.generic) else row
    return row.decode(errors="replace") if isinstance(row, bytes) else row
