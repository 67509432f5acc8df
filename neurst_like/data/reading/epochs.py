"""Reads an epoch at a time, and finds its place again in another process."""

import enum
import functools
import itertools
import warnings
from collections.abc import Callable, Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import keras
import numpy as np

from neurst_like.api.source import Batch, digest
from neurst_like.data.reading.content import Content, PassRecord
from neurst_like.data.reading.keras_reader import reader_for_fit
from neurst_like.data.reading.reader import Reader
from neurst_like.errors import ConfigError, require_positive

Count = TypeVar("Count", int, int | None)


class Found(enum.Enum):
    """How the data compares with what the run that is being resumed read."""

    SAME = enum.auto()
    OTHER_ORDER = enum.auto()  # Or other draws: the data is random, and has no seed.
    OTHER_DATA = enum.auto()


def within(count: Count, limit: int | None, name: str) -> Count | int:
    """Applies a limit for debugging, such as KERAS_MAX_EPOCHS. A `count` of None is all."""
    if not limit or (count is not None and count <= limit):
        return count
    warnings.warn(f"Limiting {name} to {limit}, as keras.config says.", stacklevel=3)
    return limit


class Epochs:
    """One process's batches.

    An epoch is one pass over the data. But with `steps`, as in Keras, an epoch has that many
    batches, and the next goes on with the same pass.

    Args:
        reader: The data.
        steps: Keras's `steps_per_epoch`.
        resumable: Whether to hash the first pass, so that a resume can refuse other data.

    Attributes:
        length: The batches in an epoch, if that is known.
        taken: The batches that have been read of the current pass.
        content: The hashes of what has been read, if it is `resumable`.
        tick: Is called for each batch that is only read to be skipped.
    """

    def __init__(self, reader: Reader, steps: int | None = None, resumable: bool = False) -> None:
        self.reader = reader
        self.length = steps or reader.batches
        self.taken = 0
        self.tick: Callable[[], None] = lambda: None
        self._steps = steps
        self._pass: Iterator[Batch] | None = None
        self._epoch: Generator[Batch, None, None] | None = None
        self._peeked: list[Batch] | None = None
        self._seeds: list[int] = []  # The seed of each epoch that has begun.
        # For each epoch that began a new pass, the digest of its first batch.
        self._passes: dict[int, str] = {}
        self.content = Content() if resumable else None

    @classmethod
    def of(
        cls,
        model: keras.Model,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        steps: int | None = None,
        resumable: bool = False,
        **arguments: Any,
    ) -> Self:
        """Takes the arguments of Keras's `fit` or `evaluate`."""
        require_positive(True, steps=steps, batch_size=batch_size)
        steps = within(steps, keras.config.max_steps_per_epoch(), "steps_per_epoch")
        arguments |= {"batch_size": batch_size, "steps_per_epoch": steps}
        reader = reader_for_fit(model, x, y, sample_weight, **arguments)
        if reader.is_endless and not steps and not reader.follows_seed:
            raise ConfigError("The dataset never ends. Say how many steps to take from it.")
        return cls(reader, steps, resumable)

    def first(self, seed: int) -> Batch | None:
        """Begins the next epoch, to see its first batch, which `read` will still give."""
        batches = self.read(seed)
        self._peeked = list(itertools.islice(batches, 1))
        return self._peeked[0] if self._peeked else None

    def read(self, seed: int) -> Iterator[Batch]:
        """The next epoch. Arrays, and the batches of a `PyDataset`, are shuffled by `seed`."""
        peeked, self._peeked = self._peeked, None
        if peeked is not None and self._epoch:
            if seed == self._seeds[-1] or not self.reader.follows_seed:
                self._seeds[-1] = seed
                return itertools.chain(peeked, self._epoch)
            self._seeds.pop()
            self._pass = None
        if self._epoch:
            self._epoch.close()
        self._epoch = self._read(len(self._seeds), seed)
        self._seeds.append(seed)
        return self._epoch

    def stop_deferring(self) -> None:
        """Gives decoded batches from now on. Call it before more than `first` has been read."""
        self._peeked = self._peeked and self.reader.decoded(self._peeked)
        self.reader.defers = False
        if self.content and self._peeked:
            self.content.first.start_again(*self._peeked)

    def rewind(self) -> None:
        """Makes the next epoch begin a new pass, unless it has begun or the data is a generator."""
        if not self.reader.is_one_shot and self._peeked is None:
            self._pass = None

    def example_numbers(self, batch: int) -> np.ndarray | None:
        """For arrays: the rows that make up a batch of the current epoch."""
        began = max(self._passes)
        batch += (len(self._seeds) - 1 - began) * (self._steps or 0)
        return self.reader.rows_in(self._seeds[began], batch)

    def state(self, epochs: int, batches: int) -> dict[str, Any]:
        """The place that is `batches` into the epoch after `epochs` whole ones."""
        begun = epochs + bool(batches)
        passes = [epoch for epoch in list(self._passes) if epoch < begun]
        in_first_pass = len(passes) < 2 and (self._steps or not epochs)
        seen = epochs * (self._steps or 0) + batches if in_first_pass else None
        place = {"seeds": self._seeds[:begun], "batches": batches, "passes": passes}
        return place | self.evidence(passes[-1] if passes else None, seen)

    def restore(self, state: Mapping[str, Any]) -> Found:
        """Goes to that place."""
        seeds, passes = state["seeds"], state["passes"]
        go = functools.partial(self.replay, seeds, passes, state["batches"])
        return self.find_place(go, state, passes[-1] if passes else None)

    def evidence(self, epoch: int | None, seen: int | None) -> dict[str, Any]:
        """What `find_place` compares.

        Args:
            epoch: The one that began the pass that training is in, if any has.
            seen: The batches that training has had of the first pass, or None if all.
        """
        content = self.content and self.content.state(seen)
        return {"digest": None if epoch is None else self._passes.get(epoch), "content": content}

    def find_place(
        self, go: Callable[[], None], evidence: Mapping[str, Any], epoch: int | None
    ) -> Found:
        """Calls `go`, which reads up to a saved place, and compares the data with `evidence`."""
        with self.reader.alone():
            return self._compared(go, evidence, epoch)

    def _compared(
        self, go: Callable[[], None], evidence: Mapping[str, Any], epoch: int | None
    ) -> Found:
        go()
        same_start = epoch is None or self._passes.get(epoch) == evidence.get("digest")
        if not (self.content and (saved := evidence.get("content"))):
            return Found.SAME if same_start else Found.OTHER_ORDER
        if self.content.decodes_otherwise(saved):
            return Found.OTHER_DATA
        if not (suspects := self.content.suspects(saved)):
            return Found.SAME if same_start else Found.OTHER_ORDER
        if self.reader.is_one_shot:  # If it starts as it did before, it is not random.
            return Found.OTHER_DATA if same_start else Found.OTHER_ORDER
        # What differs from the earlier run, and is the same when it is read again, has changed.
        once = self.content.first.columns(saved["batches"])
        again = self._first_pass_again(saved["batches"])
        if any(once[column : column + 1] == again[column : column + 1] for column in suspects):
            return Found.OTHER_DATA
        del self._seeds[max(self._passes) :]
        go()
        return Found.OTHER_ORDER

    def replay(self, seeds: Sequence[int], passes: Container[int], batches: int = 0) -> None:
        """Goes through an epoch for each of `seeds`, but only `batches` into the last, if not 0.

        `passes` has the epochs that began a pass. The first pass is read again for its hashes, and
        so is one that is under way. Any other is as a rule only started, which is enough to move a
        dataset's shuffles on and to call a loader's hooks. No deferred map is run.
        """
        starts = [epoch for epoch in range(len(seeds)) if epoch in passes]
        second_pass = starts[1] if len(starts) > 1 else len(seeds)
        are_passes = not self.reader.is_one_shot and self.length == self.reader.batches
        for epoch in range(len(self._seeds) - (self._peeked is not None), len(seeds)):
            if epoch in passes:
                self.rewind()
            read = self.read(seeds[epoch])
            is_hashed = self.content and epoch < second_pass
            if batches and epoch == len(seeds) - 1:
                self._skip(itertools.islice(read, batches))
                self._peeked = []
            elif is_hashed or self.reader.carries_state or (epoch >= starts[-1] and not are_passes):
                self._skip(read)
            else:
                next(read, None)
        if are_passes:
            self.rewind()

    def _first_pass_again(self, batches: int | None) -> list[int]:
        """The hashes of one more pass, as far as `batches`. The pass under way is given up."""
        if self._epoch:
            self._epoch.close()
        self._pass = self._peeked = None
        record, seed = PassRecord(), self._seeds[0]
        self.reader.begin_epoch(seed)
        self._skip(map(record.add, itertools.islice(self.reader.start(seed), batches)))
        self.reader.end_epoch()
        return record.columns()

    def _skip(self, batches: Iterable[Batch]) -> None:
        for _ in batches:
            self.tick()

    def _read(self, epoch: int, seed: int) -> Generator[Batch, None, None]:
        reader = self.reader
        is_compared = self.content or not reader.are_arrays  # The order of arrays is our own.
        reader.begin_epoch(seed)
        try:
            ahead = list(itertools.islice(self._pass or (), 1))
            if self._pass is None or (not ahead and not reader.is_one_shot):
                self._pass, self.taken = reader.start(seed), 0
                if self.content:
                    self._pass = self.content.recorded(self._pass, not epoch, reader.batches)
            for batch in itertools.islice(itertools.chain(ahead, self._pass), self._steps):
                if not self.taken:
                    self._passes[epoch] = digest(batch) if is_compared else ""
                self.taken += 1
                yield batch
            if not reader.is_one_shot and self.taken == reader.batches:
                self._pass = None
        finally:
            reader.end_epoch()
