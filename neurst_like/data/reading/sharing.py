"""Has each process load some of a loader's batches, and send those to the others.

That gives the batches of one process only if a batch follows from its key alone. Python code can't
be proved to be like that, so each pass looks for every known sign that it isn't. On finding one,
each process goes on to load all of its own pass.
"""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import optree

from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch, digest
from neurst_like.collectives import plain
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.prefetch import prefetched
from neurst_like.data.reading.loader_state import LoaderState, random_state
from neurst_like.data.reading.loaders import Loader, Pass

_EXCHANGE_SECONDS = 0.05
_EXCHANGE_BYTES = 16 << 20
_EXCHANGE_BATCHES = 32


class SharedLoading:
    """Taking a batch from `read` is a collective while `is_active`.

    Attributes:
        is_active: False once the loader has shown that its batches follow more than their keys.
        is_paused: While it is set, passes go on with no word to the other processes.
    """

    def __init__(self, loader: Loader, backend: Backend, kind: CollectiveKind) -> None:
        self._loader, self._peers, self._kind = loader, backend.peers, kind
        self._rank, self._processes = backend.topology.rank, backend.topology.processes
        self.is_active, self.is_paused = True, False
        self._has_reloaded = False
        self._length = 1  # The batches that each process sends in one exchange.

    def read(self, seed: int | None) -> Iterator[Batch]:
        if not self.is_active:
            yield from self._loader.start(seed).batches
            return
        state = LoaderState(self._loader.source)
        self._loader.watch_workers(state.generators)
        own = self._loader.start(seed)
        before, started = random_state(state.generators), time.perf_counter()
        first = list(itertools.islice(own.batches, 1))
        length = _exchange_length(first, time.perf_counter() - started, self._processes)
        agreed = None
        if not self.is_paused:
            is_plain = not (self._is_irregular(state, before) or state.is_used_up_by_loading())
            agreed = self._agreed(own, first if is_plain else [], state, length)
            self.is_active = agreed is not None
        if agreed is None:
            yield from first
            yield from _read_ahead(own.batches, length)
            return
        del own  # A DataLoader's workers end with its iterator.
        batch, keys = agreed
        yield batch
        done = 1 + (yield from self._exchanged(keys[1:], state))
        yield from _read_ahead(self._loader.load(keys[done:]), length) if keys[done:] else ()

    def _agreed(
        self, own: Pass, first: list[Batch], state: LoaderState, length: int
    ) -> tuple[Batch, Sequence[Any]] | None:
        """A collective: the chief's first batch and keys, if any process can load its batches."""
        count = len(own.keys or ()) if first and _can_be_sent([first, own.keys]) else 0
        marks = digest(first), digest(np.frombuffer(plain.dumps(count and own.keys), np.uint8))
        counts, firsts, key_marks, all_orders, lengths = zip(
            *self._gather((count, *marks, state.order_digest(count), length)), strict=True
        )
        if not first or len(set(counts)) > 1 or count < 3 or len(set(all_orders)) > 1:
            return None
        self._length, keys = min(lengths), own.keys or ()
        same_keys = len(set(key_marks)) == 1
        if same_keys and len(set(firsts)) > 1:
            return None
        if same_keys and self._has_reloaded:
            return first[0], keys
        # A batch that follows what was loaded before it, or a worker's seed, now comes out changed.
        keys = keys if same_keys else self._peers.broadcast_object(keys, 0, self._kind)
        counters, again = state.counters(), []
        with contextlib.suppress(Exception):  # As from a loader that insists on its own order.
            again = list(self._loader.load(keys[:1])) if self._rank else first
        self._has_reloaded = True
        if all(self._gather(digest(again) == firsts[0])):
            return again[0], keys
        for attributes, values in counters if self._rank else ():
            attributes.update(values)  # A loader that keeps its own place has moved on too far.
        return None

    def _exchanged(self, keys: Sequence[Any], state: LoaderState) -> Generator[Batch, None, int]:
        """Yields batches for as long as all goes well, and returns how many."""
        stride, before = self._length * self._processes, random_state(state.generators)
        with prefetched(
            self._loader.load(keys[self._rank :: self._processes]), self._length
        ) as own:
            for done in range(0, len(keys), stride):
                if self.is_paused:
                    return done
                count = min(stride, len(keys) - done)
                wanted, mine = len(range(self._rank, count, self._processes)), None
                # Every process meets any error again, when it loads that batch in its turn.
                with contextlib.suppress(Exception):
                    mine = list(itertools.islice(own, wanted))
                is_good = mine is not None and len(mine) == wanted
                is_good = is_good and not self._is_irregular(state, before)
                shares = self._gather(mine if is_good else None)
                if any(share is None for share in shares):
                    return done
                yield from (shares[n % self._processes][n // self._processes] for n in range(count))
        return len(keys)

    def _is_irregular(self, state: LoaderState, before: bytes) -> bool:
        return self._loader.is_irregular or random_state(state.generators) != before

    def _gather(self, value: Any) -> list[Any]:
        return self._peers.all_gather_object(value, self._kind)


def _read_ahead(batches: Iterable[Batch], ahead: int) -> Iterator[Batch]:
    with prefetched(batches, ahead) as ready:
        yield from ready


def _exchange_length(first: Batch, seconds: float, processes: int) -> int:
    size = processes * sum(leaf.nbytes for leaf in optree.tree_leaves(first))
    fits = min(_EXCHANGE_SECONDS / seconds, _EXCHANGE_BYTES / max(size, 1), _EXCHANGE_BATCHES)
    return max(1, int(fits))


def _can_be_sent(value: Any) -> bool:
    try:
        plain.loads(plain.dumps(value))
    except (TypeError, ValueError):
        return False
    return True
