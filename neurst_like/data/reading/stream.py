"""`Trainer`'s steps from data that can only be read from start to end, such as a dataset."""

import collections
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import FixedBatches, regrouped, rows_of, take
from neurst_like.data.cut import Cut
from neurst_like.data.feed import BatchSpec, InputChunk
from neurst_like.data.order import scramble, shuffled
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.reader import Reader
from neurst_like.data.reading.rounds import Pieces, Rounds
from neurst_like.errors import ConfigError

_WINDOW_BYTES = 64 << 20
_ENCODED_WINDOW_BYTES = 512 << 20
_WINDOW_EXAMPLES = 1 << 16
_REMEMBERED_STEPS = 512  # More than are ever read ahead of training.


def window_rows(examples: Batch) -> int:
    """How many examples like these are shuffled together."""
    example_bytes = sum(leaf[:1].nbytes for leaf in optree.tree_leaves(examples))
    return min(_WINDOW_EXAMPLES, max(1, _WINDOW_BYTES // max(1, example_bytes)))


class _Window(NamedTuple):
    """Examples of one shape that were shuffled together."""

    start: int  # The first example's position in the endless stream of epochs.
    numbers: np.ndarray  # Each example's index in its pass, before the shuffle.
    examples: Batch
    epoch: int
    epoch_start: int  # The position of that epoch's first example.
    batches_read: int  # The batches of the pass that had been read when the window was full.

    @property
    def stop(self) -> int:
        return self.start + len(self.numbers)


class StreamBatches(FixedBatches):
    """Reads a pass for each epoch, shuffles it in windows, and cuts that into global batches.

    A pass that fits in one window has the order that a `Source` would have. A micro-batch whose
    examples have two shapes is given as two, so a step may have over `count`. Making one is a
    collective.

    Args:
        reader: The data.
        cut, seed, backend: The run's.
        period: For a pass that repeats itself for ever, the examples in one repetition.
    """

    def __init__(
        self, reader: Reader, cut: Cut, seed: int, backend: Backend, period: int | None = None
    ) -> None:
        super().__init__(cut)
        self._reader, self._seed, self._backend = reader, seed, backend
        self._epochs = Epochs(reader, resumable=True)
        size = cut.sizes[0] if len(set(cut.sizes)) == 1 else None
        first_seed = self._seed_of(0)
        self._rounds = Rounds(
            self._epochs, backend, CollectiveKind.FIT, first_seed, size, self.count
        )
        if self._rounds.sharded:
            raise ConfigError(
                "Trainer shares out each batch itself, so its training data must not be sharded. "
                "Give every rank the whole dataset."
            )
        self._window_rows = min(window_rows(self.first_examples()), period or _WINDOW_EXAMPLES)
        self.note = reader.note
        is_large = self._rounds.encoded_bytes() * self._window_rows > _ENCODED_WINDOW_BYTES
        if reader.defers and is_large:
            self._rounds.stop_deferring(first_seed)
            self.note = (
                "Every process decodes all of the tf.data pipeline's examples: they are too large "
                "to be shuffled before that. Give the first map file names in place of contents."
            )
        self._counting_passes = 0
        self._place = {"epoch": 0, "epoch_start": 0}  # Where reading begins.
        self._windows: Iterator[_Window] | None = None
        self._held: list[_Window] = []
        # The latest windows with their examples dropped, to tell which ones a step had.
        self._recent: collections.deque[_Window] = collections.deque()

    def __len__(self) -> int:
        return self._length

    def sample(self) -> Batch:
        first = self.first_examples()
        return take(first, np.arange(self._starts[1]) % rows_of(first))

    def first_examples(self) -> Batch:
        return self._rounds.first_examples

    def identity(self) -> dict[str, str | int]:
        return {"training data": self._reader.description(self.first_examples())}

    def content(self, observer: Observer) -> str | None:
        return self._reader.content_digest()

    def chunks(self, spec: BatchSpec, steps: range) -> Generator[InputChunk, None, None]:
        """This process's input for `steps`. Taking the next chunk is a collective."""
        self._rounds.use_spec(spec)
        for chunk, _ in self._rounds.chunks(map(self.pieces, steps), steps.start, self._seed):
            yield chunk

    def pieces(self, step: int) -> Pieces:
        """The global batch of `step`, before it is decoded. Steps are asked for in order."""
        start, stop = step * self._rows, (step + 1) * self._rows
        parts = [
            take(window.examples, slice(max(start - window.start, 0), stop - window.start))
            for window in self._windows_of(start, stop)
        ]
        return list(regrouped(parts, self._rows)) if len(parts) > 1 else parts

    def example_numbers(self, step: int, rows: Sequence[int]) -> list[int]:
        recent = list(self._recent)
        return [
            int(window.numbers[position - window.start])
            for position in (step * self._rows + row for row in rows)
            for window in recent
            if window.start <= position < window.stop
        ]

    def state(self, step: int) -> dict[str, Any]:
        """The epoch of the last example that was trained on."""
        used = [window for window in list(self._recent) if window.start < step * self._rows]
        if not used:
            return dict(self._place)
        last = used[-1]
        number = last.epoch + self._counting_passes
        evidence = self._epochs.evidence(number, None if number else last.batches_read)
        return {"epoch": last.epoch, "epoch_start": last.epoch_start, **evidence}

    def restore(self, step: int, state: Mapping[str, Any], observer: Observer) -> None:
        self._place = dict(state)
        number, position = state["epoch"] + self._counting_passes, step * self._rows
        self._epochs.tick = observer.tick

        def go() -> None:
            self._epochs.replay([self._seed_of(n) for n in range(number)], range(number))
            self._windows, self._held = None, []
            self._recent.clear()
            if position > state["epoch_start"]:
                self._windows_of(position - 1, position)

        began = number if position > state["epoch_start"] else None
        self._rounds.check_resume(self._epochs.find_place(go, state, began), observer, "model_dir")

    def _seed_of(self, number: int) -> int:
        return int(scramble(self._seed, number)[0])

    @functools.cached_property
    def _length(self) -> int:
        """A collective. It may take a pass of its own, so it is asked for before any step."""
        if self._reader.is_endless or self._reader.is_one_shot:
            raise ConfigError(
                "The train data never ends, or has no known length, so it has no epochs. Remove "
                "its repeat(), give it a length, or set Trainer.train_steps."
            )
        if self._reader.examples is not None:
            return self._reader.examples
        self._counting_passes = 1
        count = sum(map(rows_of, self._epochs.read(self._seed_of(0))))
        return self._backend.peers.broadcast_object(count, 0, CollectiveKind.FIT)

    def _windows_of(self, start: int, stop: int) -> list[_Window]:
        self._windows = self._windows or self._read_windows()
        self._held = [window for window in self._held if window.stop > start]
        while not self._held or self._held[-1].stop < stop:
            self._epochs.tick()
            if (window := next(self._windows)).stop > start:
                self._held.append(window)
                self._recent.append(window._replace(examples=None))
        while self._recent[0].stop < start - _REMEMBERED_STEPS * self._rows:
            self._recent.popleft()
        return self._held

    def _read_windows(self) -> Iterator[_Window]:
        position = self._place["epoch_start"]
        for epoch in itertools.count(self._place["epoch"]):
            began = position
            batches = self._epochs.read(self._seed_of(epoch + self._counting_passes))
            for index, examples in enumerate(regrouped(batches, self._window_rows)):
                rows = rows_of(examples)
                order = shuffled(np.arange(rows), rows, self._seed, epoch + (index << 32))
                numbers, read = position - began + order, self._epochs.taken
                yield _Window(position, numbers, take(examples, order), epoch, began, read)
                position += rows
            if position == began:
                raise ConfigError(
                    f"The training data gave no example in epoch {epoch + 1}. It must start "
                    "again each time that it is iterated or, if it is a generator, never end."
                )
