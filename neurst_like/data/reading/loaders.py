"""Loaders whose batches can be asked for one by one: `PyDataset`, PyTorch's and Grain's."""

import abc
import copy
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.reading.loader_state import random_state

Convert = Callable[[Iterable[Any]], Iterator[Batch]]
"""Checks the batches of a loader, and gives them as arrays."""


class Pass(NamedTuple):
    """The `batches` of a pass, loaded as they are taken, and the key of each if that is known."""

    batches: Iterator[Any]
    keys: Sequence[Any] | None


class Loader(abc.ABC):
    """Reads the user's `source`.

    Attributes:
        for_adapter: What to show Keras's adapter, which checks the other arguments of `fit`.
        is_irregular: Whether a key has had no batch, or a watched worker has drawn a random number.
    """

    is_irregular = False

    def __init__(self, source: Any, convert: Convert) -> None:
        self.source = self.for_adapter = source
        self._convert = convert

    @abc.abstractmethod
    def start(self, seed: int | None) -> Pass:
        """Begins the pass that Keras would make. `seed` shuffles a `PyDataset`'s batches."""

    @abc.abstractmethod
    def load(self, keys: Sequence[Any]) -> Iterator[Any]:
        """The batches that have these keys, by the loader's own workers."""

    def watch_workers(self, generators: Sequence[Any]) -> None:  # noqa: B027
        """Has any worker processes that start from now on report their draws."""

    def stop(self) -> None:  # noqa: B027
        """Ends the workers of a pass that is given up."""

    def _in_order(self, keys: Sequence[int]) -> Pass:
        """Workers read ahead, so they are given the rest only once the first batch is taken."""
        return Pass(itertools.chain.from_iterable(map(self.load, (keys[:1], keys[1:]))), keys)


def indexed(x: Any, convert: Convert, class_weight: Any) -> Loader | None:
    """None if `x` can only be read from start to end, or has no end."""
    if isinstance(x, keras.utils.PyDataset):
        return None if x.num_batches is None else _PyDatasetLoader(x, convert, class_weight)
    if (grain := sys.modules.get("grain")) and isinstance(x, grain.MapDataset):
        return None if len(x) == sys.maxsize else _GrainLoader(x, convert)
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.utils.data.DataLoader):
        is_stock = type(x).__iter__ is torch.utils.data.DataLoader.__iter__
        has_keys = not isinstance(x.dataset, torch.utils.data.IterableDataset)
        is_ordered = getattr(x, "in_order", True) and not x.persistent_workers
        sampler = x.sampler if x.batch_sampler is None else x.batch_sampler
        if is_stock and has_keys and is_ordered and hasattr(sampler, "__len__"):
            return _TorchLoader(x, convert)
    return None


class _Selection(keras.utils.PyDataset):
    def __init__(self, source: keras.utils.PyDataset, keys: Sequence[int]) -> None:
        workers = (source.workers, source.use_multiprocessing, source.max_queue_size)
        super().__init__(*workers if len(keys) > 1 else ())
        self._source, self._keys = source, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: int) -> Any:
        return self._source[self._keys[index]]


class _PyDatasetLoader(Loader):
    def __init__(self, source: Any, convert: Convert, class_weight: Any) -> None:
        super().__init__(source, convert)
        self._class_weight = class_weight
        self._adapters: list[Any] = []

    def start(self, seed: int | None) -> Pass:
        keys = list(range(self.source.num_batches))
        if seed is not None:
            random.Random(seed).shuffle(keys)  # As Keras does.
        return self._in_order(keys)

    def load(self, keys: Sequence[int]) -> Iterator[Any]:
        if not keys:
            return
        adapter = private.data_adapter(
            _Selection(self.source, keys), class_weight=self._class_weight
        )
        self._adapters.append(adapter)
        yield from self._convert(private.given_batches(adapter))

    def stop(self) -> None:
        while self._adapters:
            self._adapters.pop().on_epoch_end()


class _GrainLoader(Loader):
    def __init__(self, source: Any, convert: Convert) -> None:
        super().__init__(source, convert)
        self._dataset_of = sys.modules["grain"].MapDataset.source
        # Keras's adapter would load hundreds of batches, only to see their shapes.
        self.for_adapter = self._dataset_of([np.zeros(1)])

    def start(self, seed: int | None) -> Pass:
        return self._in_order(range(len(self.source)))

    def load(self, keys: Sequence[int]) -> Iterator[Any]:
        return self._convert(self._dataset_of(keys).map(self._batch))

    def _batch(self, key: int) -> Any:
        if (batch := self.source[key]) is None:  # It is filtered out, and Grain will skip it.
            self.is_irregular = True
        return batch


class _Listed:
    """Stands for a sampler, whose keys it takes all at once when the first is asked for."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._rest: Iterator[Any] = iter(())
        self._head: list[Any] | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        yield from self.head()
        yield from self._rest

    def head(self) -> list[Any]:
        """All the keys, or one too many if the sampler goes on beyond its length."""
        if self._head is None:
            self._rest = iter(self._sampler)
            self._head = list(map(copy.copy, itertools.islice(self._rest, len(self) + 1)))
        return self._head


class _WorkerWatch:
    """A DataLoader's `collate_fn`, which also says whether its worker has drawn a random number."""

    def __init__(self, loader: Any, generators: Sequence[Any]) -> None:
        self._collate, self._initialize = loader.collate_fn, loader.worker_init_fn
        self._generators, self._before = generators, b""

    def begin(self, worker: int) -> None:
        if self._initialize:
            self._initialize(worker)
        self._before = random_state(self._generators)

    def __call__(self, examples: Any) -> tuple[Any, bool]:
        return self._collate(examples), random_state(self._generators) != self._before


class _TorchLoader(Loader):
    def __init__(self, source: Any, convert: Convert) -> None:
        super().__init__(source, convert)
        self._sampler = "sampler" if source.batch_sampler is None else "batch_sampler"
        self._watch: _WorkerWatch | None = None

    def watch_workers(self, generators: Sequence[Any]) -> None:
        self._watch = _WorkerWatch(self.source, generators) if self.source.num_workers else None

    def start(self, seed: int | None) -> Pass:
        sampler = _Listed(getattr(self.source, self._sampler))
        batches = self._batches(**{self._sampler: sampler})
        keys = sampler.head()
        return Pass(batches, keys if len(keys) == len(sampler) else None)

    def load(self, keys: Sequence[Any]) -> Iterator[Any]:
        # Workers take their seeds from this generator, so the user's is not moved on.
        generator = sys.modules["torch"].Generator()
        generator.seed()
        return self._batches(generator=generator, **{self._sampler: keys})

    def _batches(self, **attributes: Any) -> Iterator[Any]:
        """Starts a pass of the loader, as if it had these attributes."""
        if self._watch:
            attributes |= {"collate_fn": self._watch, "worker_init_fn": self._watch.begin}
        loader = copy.copy(self.source)
        vars(loader).update(attributes)  # A DataLoader refuses to have its sampler assigned.
        batches = map(self._noted, loader) if self._watch else iter(loader)
        return self._convert(map(tuple, batches))

    def _noted(self, watched: Sequence[Any]) -> Any:
        batch, has_drawn = watched
        self.is_irregular = self.is_irregular or has_drawn
        return batch
