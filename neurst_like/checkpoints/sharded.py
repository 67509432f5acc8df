"""Saves and loads arrays that are split over the replicas. Every function is a collective.

A process reads and writes its own rows in the chief's folder. If it can't see that folder, they go
through the chief, a piece at a time.
"""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from neurst_like import files
from neurst_like.api.backend import Backend
from neurst_like.checkpoints import format
from neurst_like.checkpoints.arrays import StoredArray
from neurst_like.checkpoints.store import Store
from neurst_like.errors import TrainingError, error_of
from neurst_like.files import UNFINISHED
from neurst_like.step.sharding.shards import Shards

_PIECE_BYTES = 8 << 20
_NOTHING = np.zeros(0, np.int8)

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray | format.Part]


def save(
    store: Store | None,
    step: int,
    facts: dict[str, Any],
    own_arrays: Callable[[], Arrays],
    backend: Backend,
) -> None:
    """Writes a file for each process, and commits them together. The chief gives the `store`."""
    rank = backend.topology.rank
    with contextlib.ExitStack() as stack:
        aside = stack.enter_context(store.committing(step)) if store else None
        aside, blind = _shared(aside, backend)
        folder = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())) if rank in blind else aside
        )

        def write() -> dict[str, Any]:
            with files.writing(folder):
                entry = format.write_part(folder, rank, own_arrays())
                if rank not in blind:
                    files.sync(folder / entry["name"])
                return entry

        entries = _on_every_rank(write, backend)
        for sender in blind:
            _send_to_chief(folder / entries[sender]["name"], sender, backend)
        if store:
            format.write_manifest(aside, step, facts, entries)


def load(
    stored: Mapping[str, StoredArray] | None,
    folder: Path | None,
    sharded: Mapping[str, Shards],
    backend: Backend,
) -> None:
    """Gives each replica its rows. The chief gives the arrays, and the `folder` above them."""
    arrays = backend.peers.broadcast_object(
        stored and {n: stored[n] for n in sharded if n in stored}
    )
    if arrays is None:
        return
    sharded = {name: sharded[name] for name in arrays}  # A new slot keeps its first values.
    rank, (_, blind) = backend.topology.rank, _shared(folder, backend)
    if rank not in blind:
        for name, shards in sharded.items():
            shards.fill(arrays[name].rows)
    for receiver in blind:
        for name, shards in sharded.items():
            _fill_from_chief(shards, arrays[name], receiver, backend)


def _fill_from_chief(shards: Shards, array: StoredArray, receiver: int, backend: Backend) -> None:
    def relay(rows: range) -> np.ndarray:
        data = array.rows(rows).reshape(-1).view(np.int8) if backend.is_chief else _NOTHING
        return _sent(data, receiver, backend).view(array.dtype)

    if backend.topology.rank == receiver:
        shards.fill(relay)
    else:
        for piece in shards.in_pieces(shards.rows[receiver]):
            relay(piece)


def _send_to_chief(path: Path, sender: int, backend: Backend) -> None:
    """Copies the file that is at `path` for the sender to what is at `path` for the chief."""
    sends = backend.topology.rank == sender
    size = backend.peers.broadcast_object(path.stat().st_size if sends else None, sender)
    for offset in range(0, size, _PIECE_BYTES):
        piece = np.fromfile(path, np.int8, _PIECE_BYTES, offset=offset) if sends else _NOTHING
        piece = _sent(piece, 0, backend)
        if backend.is_chief:
            with path.open("ab") as file:
                file.write(piece.data)


def _sent(data: np.ndarray, receiver: int, backend: Backend) -> np.ndarray:
    """The bytes that reach this process, when each gives `data` for `receiver`."""
    splits = [len(data) * (rank == receiver) for rank in range(backend.size)]
    return np.asarray(backend.all_to_all(data, splits)[0])


def _shared(folder: Path | None, backend: Backend) -> tuple[Path, list[int]]:
    """The chief's `folder`, and the ranks that can't use it.

    Another host may have a folder of its own at that path, so each looks for a new name in it.
    """
    probe = None
    if folder:
        probe = folder.absolute() / f"{UNFINISHED}{uuid.uuid4().hex}"
        with files.writing(folder):
            probe.mkdir()
    probe = backend.peers.broadcast_object(probe)
    sees = backend.peers.all_gather_object(backend.is_chief or can_use(probe))
    if folder:
        probe.rmdir()
    return probe.parent, [rank for rank, does in enumerate(sees) if not does]


def can_use(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.W_OK)


def _on_every_rank(action: Callable[[], T], backend: Backend) -> list[T]:
    """Each process's result. If one fails, all raise its error, so that none is left waiting."""
    result, failure = None, None
    try:
        result = action()
    except TrainingError as error:
        failure = (error.exit_status, str(error))
    results, failures = zip(*backend.peers.all_gather_object((result, failure)), strict=True)
    if failure := next(filter(None, failures), None):
        raise error_of(*failure)
    return list(results)
