"""One process's passes over some data."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch, Source
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data.batches import rows_of, take
from neurst_like.data.order import shuffled, with_draws
from neurst_like.data.pipelines.decoder import decode_each
from neurst_like.data.preprocessing import Preprocessing
from neurst_like.data.reading.content import unordered_digest
from neurst_like.errors import ConfigError


class Reader(abc.ABC):
    """Gives batches of dense NumPy arrays. A part of a batch is ready once it is `decoded`.

    Args:
        model: What the data is for. A KerasHub task's preprocessor is applied.
        wraps: Whether a batch that is a lone `x` is given as `(x,)`.

    Attributes:
        name: What an error calls the data.
        batches, examples: How many there are in a pass, if that is known.
        defers: Whether batches hold row numbers or encoded examples, so that a process decodes
            only those that it keeps. It is known once a pass has given a batch.
        uses_all: Whether this process will decode all that it reads, as it does in a job of one
            that no resume can follow. Deferring then gains nothing.
        note: What to tell the user if several processes read the whole of the data.
        sharded: Whether each process has been given only its own part of each global batch.
        is_endless: Whether a pass is known never to end.
        is_one_shot: Whether it has only one pass, as a generator has.
        are_arrays: Whether the order of the examples is ours to choose, and so equal on all ranks.
        follows_seed: Whether a pass depends on the seed that it is started with.
        carries_state: Whether a pass depends on how much of the earlier ones was read.
        has_random_length: Whether ranks with the same data may find other numbers of batches.
        varying_axes: The axes whose length is known to differ between batches.
    """

    name = "data"
    batches: int | None = None
    examples: int | None = None
    note: str | None = None
    defers = sharded = is_endless = is_one_shot = are_arrays = follows_seed = False
    carries_state = has_random_length = uses_all = False
    varying_axes: tuple[int, ...] = (0,)

    def __init__(self, model: keras.Model | None, wraps: bool) -> None:
        self._preprocessing = Preprocessing(model)
        self._wraps = wraps
        self._is_random: bool | None = None

    @property
    def is_collective(self) -> bool:
        """Whether taking a batch may be a collective, which no other thread can do."""
        return False

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """A block for all ranks, in which each may read as much as it likes."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def _read(self, seed: int) -> Iterator[Batch]:
        """Starts a pass of rows for `_decode`."""

    def _decode(self, rows: Batch) -> Batch:
        return rows

    def join(self, backend: Backend, kind: CollectiveKind) -> None:  # noqa: B027
        """A collective, before the first pass of a job that has several processes."""

    def check_shards(self, backend: Backend, kind: CollectiveKind) -> None:  # noqa: B027
        """A collective, after the first batch: raises if the processes' shards overlap."""

    def description(self, first: Batch) -> str:
        """The shapes of the examples, given the `first` few, and the data's length if known."""
        return f"{self.examples} examples"

    def decoder_digest(self) -> str | None:
        """A hash of what `decoded` adds to the rows, such as the arrays that row numbers index."""
        return None

    def content_digest(self) -> str | None:
        """A hash of the arrays and files that the data is made from, as far as they can be seen."""
        return None

    def begin_epoch(self, seed: int) -> None:  # noqa: B027
        """Calls a loader's own hook. `seed` is that of any pass that the epoch starts."""

    def end_epoch(self) -> None:  # noqa: B027
        """Calls a loader's own hook."""

    def rows_in(self, seed: int, batch: int) -> np.ndarray | None:
        """For arrays: the rows that make up a batch of the pass that had `seed`."""
        return None

    def start(self, seed: int) -> Iterator[Batch]:
        """Starts a pass. Arrays, and the batches of a `PyDataset`, may be shuffled by `seed`."""
        return self._finished(self._read(seed), seed)

    def decoded(self, parts: Sequence[Batch]) -> list[Batch]:
        """What the model takes, for each of some parts of batches. Any thread may call it."""
        return decode_each(self._examples, parts) if self.defers else list(parts)

    def _finished(self, batches: Iterator[Batch], seed: int) -> Iterator[Batch]:
        for index, rows in enumerate(batches):
            if self._is_random is None and self._preprocessing.exists:
                first = self._wrapped(self._decode(take(rows, slice(1))))
                self._is_random = self._preprocessing.is_random(first)
            if self._is_random and not index:
                # A draw depends on all earlier ones, so every process makes them all, in order.
                self.defers, self.follows_seed = False, True
                self._preprocessing.reseed(seed % 2**31)
            yield rows if self.defers else self._examples(rows)

    def _examples(self, rows: Batch) -> Batch:
        return self._preprocessing.of_batch(self._wrapped(self._decode(rows)))

    def _wrapped(self, batch: Batch) -> Batch:
        return (batch,) if self._wraps and not isinstance(batch, tuple) else batch


class BatchReader(Reader):
    """Gives one batch, as `train_on_batch` and `test_on_batch` are given it."""

    are_arrays, batches = True, 1

    def __init__(self, batch: Batch, model: keras.Model, wraps: bool) -> None:
        super().__init__(model, wraps)
        self._batch = batch
        arrays, structure = optree.tree_flatten(batch)
        self._form = structure, [(array.shape, array.dtype) for array in arrays]

    def is_like(self, other: Reader) -> bool:
        return isinstance(other, BatchReader) and other._form == self._form

    def content_digest(self) -> str | None:
        return unordered_digest([optree.tree_leaves(self._batch)])

    def rows_in(self, seed: int, batch: int) -> np.ndarray:
        return np.arange(rows_of(self._batch))

    def _read(self, seed: int) -> Iterator[Batch]:
        return iter([self._batch])


class SourceReader(Reader):
    """Gives the numbers of `rows` examples at a time, and looks up only those that are decoded.

    In `training`, a source that draws does so anew in each pass. `class_weight` is as for `fit`.
    """

    are_arrays = True

    def __init__(
        self,
        source: Source,
        rows: int,
        model: keras.Model | None = None,
        shuffle: bool = False,
        *,
        training: bool = False,
        wraps: bool = False,
        class_weight: Any = None,
    ) -> None:
        super().__init__(model, wraps)
        self.batches, self.examples = -(-len(source) // rows), len(source)
        self._redraws = training and source.is_redrawn
        self.defers, self.follows_seed = True, shuffle or self._redraws
        self.varying_axes = (0,) if source.lengths is None else (0, 1)
        self._source, self._rows, self._shuffle = source, rows, shuffle
        self._weigh = None if class_weight is None else private.class_weigher(class_weight)

    def decoder_digest(self) -> str:
        return self._source.fingerprint()

    def content_digest(self) -> str:
        return self._source.whole_digest(lambda: None) or self._source.fingerprint()

    def rows_in(self, seed: int, batch: int) -> np.ndarray:
        size = len(self._source)
        places = np.arange(batch * self._rows, min((batch + 1) * self._rows, size))
        return shuffled(places, size, seed, 0) if self._shuffle else places

    def _read(self, seed: int) -> Iterator[Batch]:
        size = len(self._source)
        for batch in range(-(-size // self._rows)):
            rows = self.rows_in(seed, batch)
            yield with_draws(rows, size, seed, 0) if self._redraws else rows

    def _decode(self, rows: Batch) -> Batch:
        batch = self._source.read(rows)
        if self._weigh is None:
            return batch
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        if y is None or weight is not None:
            raise ConfigError(
                "class_weight needs examples of (x, y), with no weights of their own."
            )
        return x, y, np.asarray(self._weigh(None, tf.constant(y))[2])
