"""Groups of ranks that have collectives of their own."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from neurst_like.api.backend import Backend
from neurst_like.collectives.replicated import watch
from neurst_like.compat.horovod import session
from neurst_like.compat.horovod.communicator import Communicator
from neurst_like.compat.horovod.errors import NotOfferedError
from neurst_like.errors import ConfigError


class ProcessSet:
    """Some of the job's ranks. It has an id, and can be used, once every rank has added it."""

    mpi_comm = None

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        if not isinstance(ranks_or_comm, Iterable):
            raise NotOfferedError("process sets from an MPI communicator", "List the ranks.")
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ConfigError(f"A ProcessSet takes ranks, not {ranks_or_comm!r}.") from None
        self.process_set_id: int | None = None

    def size(self) -> int | None:
        """The number of ranks in the set, or None if it has not been added."""
        return None if self.process_set_id is None else len(self._checked_ranks())

    def rank(self) -> int | None:
        """This process's index in the set, or None if the set has not been added."""
        return None if self.process_set_id is None else self.index_of(session.rank())

    def included(self) -> bool:
        """Whether this process is in the set."""
        return session.rank() in self.ranks

    def index_of(self, rank: int) -> int:
        if rank not in self._checked_ranks():
            raise ConfigError(f"Rank {rank} is not among the process set's ranks, {self.ranks}.")
        return self.ranks.index(rank)

    def _checked_ranks(self) -> list[int]:
        session.backend()  # The global set has no ranks before `init`.
        return self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, mpi_comm=None)"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_sets: dict[int, ProcessSet] = {}
_communicators: dict[int, Communicator] = {}  # Only of the sets that hold this process.


def begin(backend: Backend) -> None:
    """Forgets all sets but the global one."""
    for added in list(_sets.values()):
        remove_process_set(added)
    global_process_set.ranks = list(range(backend.size))
    _sets[0], _communicators[0] = global_process_set, Communicator(backend)


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Makes a set usable. Every rank of the job calls it, those outside the set too."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    backend, ranks = session.backend(), added.ranks
    if any(asked != ranks for asked in backend.peers.all_gather_object(ranks)):
        raise ConfigError("Every rank must add the same process sets, in the same order.")
    if not ranks or len(set(ranks) & set(range(backend.size))) != len(ranks):
        raise ConfigError(f"A process set takes distinct ranks below {backend.size}, not {ranks}.")
    if find(ranks):
        raise ConfigError(f"Attempted to add a duplicate process set: {added}")
    try:
        members = backend._subgroup(ranks)
    except NotImplementedError:
        advice = "Use --backend=horovod or multi_worker_mirrored, whose engines have them."
        raise NotOfferedError(f"process sets on {backend.name}", advice) from None
    added.process_set_id = number = next(n for n in itertools.count(1) if n not in _sets)
    _sets[number] = added
    if members:
        _communicators[number] = Communicator(members)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Undoes `add_process_set`. Returns False for the global set, and for one not added."""
    if not process_set.process_set_id:
        return False
    del _sets[process_set.process_set_id]
    _communicators.pop(process_set.process_set_id, None)
    process_set.process_set_id = None
    return True


def find(ranks: list[int]) -> ProcessSet | None:
    return next((known for known in _sets.values() if known.ranks == ranks), None)


def with_id(process_set_id: int) -> ProcessSet | None:
    return _sets.get(process_set_id)


def communicator(process_set: Any) -> Communicator:
    rank = session.rank()
    if not isinstance(process_set, ProcessSet) or process_set.process_set_id is None:
        raise ConfigError(
            f"process_set must be a ProcessSet that has been through init or add_process_set, not "
            f"{process_set}."
        )
    if process_set.process_set_id not in _communicators:
        raise ConfigError(f"Rank {rank} is not in {process_set}. Ask its included() first.")
    return _communicators[process_set.process_set_id]


def group_of(process_set: ProcessSet) -> watch.Group | None:
    """None unless this rank is in the set, with others."""
    if not process_set.included() or (members := communicator(process_set)).size == 1:
        return None
    total = functools.partial(members.reduce, op="sum", before=1, after=1, name="weights")
    return watch.Group(tuple(process_set.ranks), members.backend.peers, total)
