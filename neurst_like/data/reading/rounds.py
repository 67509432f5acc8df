"""Keeps the ranks agreed on the batches that they read, and deals those out."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import optree

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch, digest
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import REHEARSED_ROWS, rows_of, shapes_of, take
from neurst_like.data.cut import Cut, Cutting, share
from neurst_like.data.feed import BatchSpec, InputChunk, Placed
from neurst_like.data.prefetch import mapped_ahead, prefetched
from neurst_like.data.reading.epochs import Epochs, Found
from neurst_like.errors import ConfigError

_ROUND_SECONDS = 0.25
_ROUND_BYTES = 16 << 20
_ROUND_STEPS = 128
_WAIT_SECONDS = 0.01  # Nothing is computed while a round's batches are awaited.
# Scoring keeps no activations, so by default its micro-batches are this many times training's.
_SCORING_GAIN = 2
_SHARD_HINT = "To give each rank data of its own, give `fit` a dataset from backend.shard_dataset."

T = TypeVar("T")
Pieces = list[Batch]
"""One batch, in as many pieces as its examples have shapes. A shard that has run out has none."""


class _Step(NamedTuple):
    """What this process has of a global batch of `total` examples, of which `start` precede it."""

    pieces: Pieces
    start: int
    total: int


class Dealt(NamedTuple):
    """A whole batch that this process is to score or to predict on."""

    number: int  # Its place in the pass, from which any randomness follows.
    micro_batches: list[Batch]
    spec: BatchSpec
    cutting: Cutting


class Rounds:
    """Hands out batches a few at a time. Before each round, the ranks compare what they hold.

    So every example is used once even if the ranks' loaders shuffle differently, and no rank
    enters a step alone. Making one is a collective, and so is taking the next round.

    Args:
        epochs: This process's data.
        backend: The job.
        kind: What the ranks are doing, for the error that a rank which is elsewhere causes.
        seed: That of the first epoch.
        size, count: The size or the number of a global batch's micro-batches, if either is set.

    Attributes:
        sharded: Whether each process holds only its own part of each global batch.
        length: The batches in an epoch, if that is known.
        first_examples: The first few. A rank that has none borrows them.
        spec: What every micro-batch so far has fitted, on any rank, once it is decoded.
    """

    def __init__(
        self,
        epochs: Epochs,
        backend: Backend,
        kind: CollectiveKind,
        seed: int,
        size: int | None,
        count: int | None,
    ) -> None:
        self.epochs, self._reader = epochs, epochs.reader
        self._backend, self._kind = backend, kind
        self._size, self._count = size, count
        self._warned = False
        self._preferred_length = 1
        self._several = backend.topology.processes > 1
        if self._several:
            self._reader.join(backend, kind)
        self._reader.uses_all = not (self._several or epochs.content)
        self.sharded = self._reader.sharded
        self._first = self._first_batch(seed)
        rows = take(self._first, slice(REHEARSED_ROWS))
        (self.first_examples,) = self._reader.decoded([rows])
        if self._several and self._reader.defers and not self.sharded:
            mine = (self._reader.decoder_digest(), digest(self.first_examples))
            if len(set(self._gather(mine))) > 1:  # A row means another example on each rank.
                self.stop_deferring(seed)
        if epochs.content:
            epochs.content.form = f"{self._reader.defers} {self.sharded and backend.size}"
            if self._reader.defers:
                epochs.content.note_head(rows, self.first_examples)
        self._most_rows = sum(self._gather(self.first_rows)) if self.sharded else self.first_rows
        self._example_bytes = _bytes_in(self.first_examples) // rows_of(self.first_examples)
        self.use_spec(BatchSpec(self.first_examples, self._reader.varying_axes))

    def stop_deferring(self, seed: int) -> None:
        """A collective, before the first round: every process decodes all that it reads."""
        self.epochs.stop_deferring()
        self._first = self._first_batch(seed)
        self.first_examples = take(self._first, slice(REHEARSED_ROWS))
        if self.epochs.content:
            self.epochs.content.form = "decoded"

    def use_spec(self, spec: BatchSpec) -> None:
        """A collective: all ranks keep one spec, because tracing a step for a new one is too."""
        self.spec = spec
        for shapes in self._gather(spec.shapes) if self.sharded else ():
            self.spec = self.spec.widened(shapes)

    @property
    def first_rows(self) -> int:
        return rows_of(self._first)

    @property
    def cutting(self) -> Cutting:
        """How training cuts the batches so far, of which each is in one piece."""
        size, count, replicas = self._size, self._count, self._backend.size
        if self.sharded:  # Each process cuts a part whose size the others don't know.
            return Cutting(
                self._most_rows, None, None, False, bool(size or (count or 0) > replicas)
            )
        most = -(-self._most_rows // size) if size else count or replicas
        return Cutting(self._most_rows, None, size, most == 1 and not size, most > replicas)

    @property
    def scoring_cutting(self) -> Cutting:
        """How evaluation cuts the first batch."""
        return self._whole_batch(0, [self._first], self.spec).cutting

    def first_micro_batch(self) -> Batch:
        _, first = self._cut([self._first])[0]
        if rows_of(first) <= rows_of(self.first_examples):
            return take(self.first_examples, slice(rows_of(first)))
        return self._reader.decoded([first])[0]

    def encoded_bytes(self) -> int:
        """The size of an example as it is read."""
        leaves = [leaf for leaf in optree.tree_leaves(self._first) if leaf.dtype == object]
        text = sum(len(item) for leaf in leaves for item in leaf.flat)
        return (text + _bytes_in(self._first)) // rows_of(self._first)

    def check_resume(self, found: Found, observer: Observer, folder_setting: str) -> None:
        """A collective: acts on how the chief's data compares with what the saved run read."""
        found = self._backend.peers.broadcast_object(found, 0, self._kind)
        if found is Found.OTHER_DATA:
            raise ConfigError(
                "This run can't resume: the training data does not give the examples that it gave "
                "before. Restore the data, or seed whatever chooses its examples. To start a new "
                f"run, use another {folder_setting}."
            )
        if found is Found.OTHER_ORDER and self._backend.is_chief:
            observer.warn(
                "The result will differ from an unbroken run's: the training data does not give "
                "the batches that it gave before. If it has not changed, seed its randomness."
            )

    def whole_batches(
        self, fixed: int | None, least: int = 1, all_of_them: bool = False
    ) -> Generator[tuple[int, list[Dealt]], None, None]:
        """One pass, in rounds: how many batches each has, and this process's among them."""
        rounds = self._dealt_rounds(fixed, least, all_of_them)
        yield from mapped_ahead(self._decoded, rounds) if self._reader.defers else rounds

    def chunks(
        self, steps: Iterable[Pieces], first: int, seed: int, fixed: int | None = None
    ) -> Generator[tuple[InputChunk, list[int]], None, None]:
        """This process's input for `steps`, numbered from `first`, with the rows of each step.

        A chunk has `fixed` steps, or else a fraction of a second's. Its spec fits all of them.
        """

        def groups() -> Iterator[tuple[int, BatchSpec, Cutting, list[_Step]]]:
            step = first
            for batches in self._rounds(steps, fixed, 1):
                pairs = zip(self._specs(batches), self._placed(batches), strict=True)
                for spec, group in itertools.groupby(pairs, lambda pair: pair[0]):
                    alike = [each for _, each in group]
                    yield step, spec, self.cutting, alike
                    step += len(alike)

        def packed(
            group: tuple[int, BatchSpec, Cutting, list[_Step]],
        ) -> tuple[InputChunk, list[int]]:
            step, spec, cutting, batches = group
            totals = [each.total for each in batches]
            chunk = InputChunk.packed(step, self._own_part(batches), totals, spec, cutting, seed)
            return chunk, [sum(map(rows_of, each.pieces)) for each in batches]

        each: Callable[..., Any] = map if fixed and not self._reader.defers else mapped_ahead
        yield from each(packed, groups())

    def _dealt_rounds(
        self, fixed: int | None, least: int, all_of_them: bool
    ) -> Iterator[tuple[int, list[Dealt]]]:
        self.epochs.rewind()
        topology, done = self._backend.topology, 0
        for batches in self._rounds(([b] for b in self.epochs.read(0)), fixed, least):
            numbered = list(enumerate(zip(batches, self._specs(batches), strict=True), done))
            if self.sharded:  # Each process's batch counts as a whole one.
                numbered = [(n * topology.processes + topology.rank, b) for n, b in numbered]
            own = [
                self._whole_batch(number, pieces, spec)
                for number, (pieces, spec) in numbered
                if pieces and (all_of_them or number % topology.processes == topology.rank)
            ]
            yield len(batches), own
            done += len(batches)

    def _gather(self, value: Any) -> list[Any]:
        return self._backend.peers.all_gather_object(value, self._kind)

    def _first_batch(self, seed: int) -> Batch:
        """A collective, which also finds the epoch's length. All but shards get the same batch."""
        first = self.epochs.first(seed)
        mark = digest(first) if self._several and not self.sharded else ""
        mine = (self.epochs.length, first is not None, mark)
        lengths, has_data, marks = zip(*self._gather(mine), strict=True)
        if not any(has_data):
            raise ConfigError(f"The {self._reader.name} has no examples.")
        self.length = None if None in lengths else max(lengths)
        if self.sharded:
            self._reader.check_shards(self._backend, self._kind)
        if not all(has_data) or len(set(marks)) > 1:
            return self._backend.peers.broadcast_object(first, has_data.index(True), self._kind)
        return first

    def _rounds(
        self, batches: Iterable[Pieces], fixed: int | None, least: int
    ) -> Generator[list[Pieces], None, None]:
        """Rounds of `fixed` batches, or else of a fraction of a second's, `least` or more."""
        compares = self._several and not self.sharded
        marked = ((pieces, digest(pieces) if compares else "") for pieces in batches)
        length = fixed or least
        with self._read_ahead(marked, fixed) as ready:
            while True:
                started = time.perf_counter()
                read = list(itertools.islice(ready, length))
                waited = time.perf_counter() - started
                own = [pieces for pieces, _ in read]
                # One digest for the round, which is then small enough to go with the roll call.
                mark = digest("".join(each for _, each in read)) if compares else ""
                mine = (len(read), mark, self._preferred_length)
                counts, digests, lengths = zip(*self._gather(mine), strict=True)
                if compares and len(set(digests)) > 1:
                    own = self._of_chief(own, counts)
                if not (steps := max(counts) if self.sharded else len(own)):
                    return
                yield own + [[]] * (steps - len(own))
                if steps < length:
                    return
                seconds = time.perf_counter() - started
                self._preferred_length = _round_length(self._bytes(own), steps, seconds, waited)
                length = fixed or max(least, min(lengths))

    def _read_ahead(
        self, batches: Iterator[T], fixed: int | None
    ) -> contextlib.AbstractContextManager[Iterator[T]]:
        """Reads the next round while one is used, unless callbacks may act between batches."""
        is_at_hand = self.length == 1 and self._reader.are_arrays
        if is_at_hand or self._reader.is_collective:  # The second has a thread of its own.
            return contextlib.nullcontext(batches)
        batch_bytes = self.encoded_bytes() * rows_of(self._first)
        ahead = 2 if fixed else min(_ROUND_STEPS, 2 + _ROUND_BYTES // max(batch_bytes, 1))
        return prefetched(batches, ahead)

    def _of_chief(self, batches: list[Pieces], counts: tuple[int, ...]) -> list[Pieces]:
        """The ranks' batches differ. That is no error if a pipeline shuffles without a seed."""
        uneven = len(set(counts)) > 1 and not self._reader.has_random_length
        if self._reader.are_arrays or uneven:
            raise ConfigError(
                "The ranks were given different data. Give each the whole of it: every batch is "
                f"shared out among the replicas. {_SHARD_HINT}"
            )
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The ranks read different batches, so rank 0's are sent to all and the others' "
                f"are not used. Seed the pipeline to save that traffic. {_SHARD_HINT}",
                stacklevel=2,
            )
        return self._backend.peers.broadcast_object(batches, 0, self._kind)

    def _specs(self, batches: list[Pieces]) -> list[BatchSpec]:
        """A collective: for each batch of a round, the spec that fits it and all before it."""
        specs = []
        for pieces in batches:
            for piece in () if self._reader.defers else pieces:  # A decoder keeps to its spec.
                self.spec = self.spec.widened(shapes_of(piece))
            specs.append(self.spec)
        if not self.sharded:
            return specs
        self.use_spec(self.spec)
        return [self.spec] * len(batches)

    def _placed(self, batches: list[Pieces]) -> list[_Step]:
        """A collective. Of shards, the global batch is the ranks' batches in order of rank."""
        own = [sum(map(rows_of, pieces)) for pieces in batches]
        everyone, rank = self._gather(own) if self.sharded else [own], self._backend.topology.rank
        steps = [
            _Step(pieces, sum(rows[:rank]) if self.sharded else 0, sum(rows))
            for pieces, *rows in zip(batches, *everyone, strict=True)
        ]
        self._most_rows = max(self._most_rows, *(step.total for step in steps))
        return steps

    def _whole_batch(self, number: int, pieces: Pieces, spec: BatchSpec) -> Dealt:
        parts = [part for _, part in self._cut(pieces, _SCORING_GAIN)]
        rows = sum(map(rows_of, pieces))
        # A short last batch goes through the function that the others have needed.
        is_whole = len(parts) == len(self._starts(self.first_rows, _SCORING_GAIN)) - 1 == 1
        size = self._size if len(pieces) == 1 else None
        return Dealt(number, parts, spec, Cutting(rows, None, size, is_whole, True))

    def _cut(self, pieces: Pieces, gain: int = 1) -> Placed:
        """A batch's micro-batches. One that spans two pieces is given as two."""
        ends = list(itertools.accumulate(map(rows_of, pieces), initial=0))
        if (starts := self._starts(ends[-1], gain)) == ends:
            return list(zip(starts, pieces, strict=False))
        return [
            (max(start, begin), take(piece, slice(max(start - begin, 0), stop - begin)))
            for start, stop in itertools.pairwise(starts)
            for piece, (begin, end) in zip(pieces, itertools.pairwise(ends), strict=True)
            if begin < stop and end > start
        ]

    def _starts(self, rows: int, gain: int) -> list[int]:
        size, count, replicas = self._size, self._count, self._backend.size
        if size and count and rows > size * count:
            raise ConfigError(
                f"update_cycle = {count} micro-batches of micro_batch_size = {size} can't hold "
                f"a batch of {rows}. Set one of the two to None."
            )
        if self.sharded:  # The batch is one process's part, so it gets that part of the count.
            count = count and -(-count // self._backend.topology.processes)
            replicas = len(self._backend.devices)
        return Cut.of(rows, size, count, -(-replicas // gain)).starts

    def _own_part(self, batches: list[_Step]) -> list[list[Placed]]:
        """For each batch, the decoded micro-batches of each replica in this process."""
        dealt = list(map(self._dealt, batches))
        own = [batch for step in dealt for replica in step for _, batch in replica]
        decoded = iter(self._reader.decoded(own))
        return [[[(n, next(decoded)) for n, _ in replica] for replica in step] for step in dealt]

    def _dealt(self, step: _Step) -> list[Placed]:
        parts = [(step.start + start, part) for start, part in self._cut(step.pieces)]
        local = range(len(self._backend.devices))
        own, replicas = (
            (local, len(local))
            if self.sharded
            else (self._backend.local_replicas, self._backend.size)
        )
        return [[parts[index] for index in share(len(parts), replicas, replica)] for replica in own]

    def _decoded(self, dealt: tuple[int, list[Dealt]]) -> tuple[int, list[Dealt]]:
        count, own = dealt
        parts = iter(self._reader.decoded([part for each in own for part in each.micro_batches]))
        return count, [
            each._replace(micro_batches=[next(parts) for _ in each.micro_batches]) for each in own
        ]

    def _bytes(self, batches: list[Pieces]) -> int:
        size = _bytes_in(batches)
        if self._reader.defers:  # A process decodes only its own share.
            shares = 1 if self.sharded else self._backend.topology.processes
            rows = sum(rows_of(piece) for pieces in batches for piece in pieces)
            size += self._example_bytes * rows // shares
        return size


def _bytes_in(arrays: Any) -> int:
    return sum(leaf.nbytes for leaf in optree.tree_leaves(arrays))


def _round_length(size: int, steps: int, seconds: float, waited: float) -> int:
    fits = steps / max(seconds / _ROUND_SECONDS, waited / _WAIT_SECONDS, size / _ROUND_BYTES)
    return max(1, min(_ROUND_STEPS, int(fits)))
