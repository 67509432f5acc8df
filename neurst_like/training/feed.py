"""Where the loop's batches come from."""

import abc
import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, cast

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.data.batches import Batches, RandomAccess
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec, InputChunk, input_chunks
from neurst_like.data.prefetch import prefetched
from neurst_like.data.reading.stream import StreamBatches
from neurst_like.training.startup import announced


class Feed(abc.ABC):
    """The input of a run's steps, an epoch at a time, and the run's place in it.

    Attributes:
        step: The number of steps taken. The loop moves it on.
        epoch: The epoch that is under way or comes next, counted from 0.
        epoch_start: The value of `step` when that epoch began.
        epoch_length: The steps in an epoch, if that is known.
        goal: The step or the epoch at which the run is to end.
    """

    step = epoch = epoch_start = 0
    epoch_length: int | None
    goal: int

    @property
    def batch(self) -> int:
        """The steps taken in this epoch."""
        return self.step - self.epoch_start

    @property
    @abc.abstractmethod
    def finished(self) -> bool:
        """Whether the run has reached its goal."""

    @abc.abstractmethod
    def rest_of_epoch(self, steps_per_call: int | None) -> Generator[InputChunk, None, None]:
        """The input from `step` to the end of the epoch, or of the run if that comes first.

        `steps_per_call` is the number of steps between callbacks' batch hooks, if any listens.
        """

    def next_epoch(self) -> None:
        self.epoch, self.epoch_start = self.epoch + 1, self.step

    @abc.abstractmethod
    def examples(self, first_step: int, end_step: int) -> int:
        """The number of examples in those steps, which belong to the latest chunk."""

    @abc.abstractmethod
    def locate(self, step: int, rows: Sequence[int]) -> tuple[Sequence[int], str]:
        """The numbers by which the user knows those rows of a step's batch, and of what."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any]:
        """What `restore` needs, beyond the step. It must suit any replica count."""

    @abc.abstractmethod
    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        """A collective: goes to the place at which an earlier run took `state`."""


class TaskFeed(Feed):
    """`Trainer`'s feed: an endless stream of steps, in which an epoch is `epoch_length` of them.

    Attributes:
        spec: What every micro-batch so far has fitted.
    """

    epoch_length: int

    def __init__(
        self,
        batches: Batches,
        last_step: int,
        epoch_length: int,
        seed: int,
        backend: Backend,
        observer: Observer,
    ) -> None:
        self.goal = last_step
        self.epoch_length = epoch_length
        self.spec = self._first_spec = BatchSpec(batches.sample(), batches.varying_axes)
        self._batches = batches
        self._seed = seed
        self._backend = backend
        self._observer = observer
        self._reading = contextlib.ExitStack()
        self._chunks: Iterator[InputChunk] | None = None
        self._chunk: InputChunk | None = None

    @property
    def finished(self) -> bool:
        return self.step >= self.goal

    def rest_of_epoch(self, steps_per_call: int | None) -> Generator[InputChunk, None, None]:
        end = min(self.epoch_start + self.epoch_length, self.goal)
        while self.step < end:
            if self._chunk is None or self.step == self._chunk.end:
                self._chunk = self._next_chunk()
                self.spec = self._chunk.spec
            yield self._chunk._replace(end=min(self._chunk.end, end))  # A chunk may span epochs.

    def examples(self, first_step: int, end_step: int) -> int:
        return self._batches.examples(first_step, end_step)

    def locate(self, step: int, rows: Sequence[int]) -> tuple[Sequence[int], str]:
        if (numbers := self._batches.example_numbers(step, rows)) is None:
            return rows, "this step's batch"
        return sorted(set(numbers)), "the training data"

    def state(self) -> dict[str, Any]:
        widened = {} if self.spec == self._first_spec else {"shapes": self.spec.shapes}
        return self._batches.state(self.step) | widened

    def restore(self, step: int, state: Mapping[str, Any]) -> None:
        self.step, self.epoch = step, step // self.epoch_length
        self.epoch_start = self.epoch * self.epoch_length
        with announced(self._observer, "reading the training data up to where it stopped"):
            self._batches.restore(step, state, self._observer)
        self.spec = self.spec.widened(state.get("shapes", self.spec.shapes))

    def close(self) -> None:
        self._reading.close()

    def _next_chunk(self) -> InputChunk:
        self._chunks = self._chunks or self._reading.enter_context(self._read())
        chunk = next(self._chunks)
        cutting = self._batches.cutting(self._backend.size)
        if chunk.spec != self._first_spec:  # A micro-batch whose examples differ in shape is cut.
            cutting = Cutting(cutting.rows, None, None, False, True)
        return chunk._replace(cutting=cutting)

    def _read(self) -> contextlib.AbstractContextManager[Iterator[InputChunk]]:
        steps, batches = range(self.step, self.goal), self._batches
        if isinstance(batches, StreamBatches):
            return contextlib.closing(batches.chunks(self.spec, steps))
        own = cast(RandomAccess, batches)
        return prefetched(input_chunks(own, self.spec, steps, self._seed, self._backend))
