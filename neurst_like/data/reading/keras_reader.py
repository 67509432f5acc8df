"""Passes over the rest of what Keras's `fit` takes, through Keras's own adapters."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.data import libraries, ragged
from neurst_like.data.batches import regrouped
from neurst_like.data.reading.content import unordered_digest
from neurst_like.data.reading.dataset_reader import DatasetReader
from neurst_like.data.reading.dense import (
    as_arrays,
    has_ragged,
    require_densifiable,
    with_ragged_pairs,
)
from neurst_like.data.reading.loaders import indexed
from neurst_like.data.reading.map_style.sources import source_of
from neurst_like.data.reading.reader import BatchReader, Reader, SourceReader
from neurst_like.data.reading.sharing import SharedLoading
from neurst_like.errors import ConfigError

_KERAS_BATCH_SIZE = 32


class KerasReader(Reader):
    """Reads arrays, a `PyDataset`, a generator, or PyTorch's or Grain's loader, as Keras does.

    Args:
        model, wraps: As for `Reader`.
        x, y, sample_weight, **arguments: As for Keras's `fit`.
        rows: The size of the batches to give, or None to give the data's own.
    """

    def __init__(
        self,
        model: keras.Model,
        wraps: bool,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        rows: int | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(model, wraps)
        require_densifiable((x, y, sample_weight), model)
        x, y, sample_weight = with_ragged_pairs(x, y, sample_weight, arguments.get("class_weight"))
        x, y, sample_weight = self._preprocessing.of_arrays(x, y, sample_weight)
        self._loader = indexed(x, self._converted, arguments.get("class_weight"))
        if self._loader and arguments.get("steps_per_epoch") not in (None, _length(x)):
            self._loader = None  # Its hooks come in the middle of a pass.
        self._sharing: SharedLoading | None = None
        with warnings.catch_warnings():
            # Keras warns that it can't shuffle a dataset, even if the user left `shuffle` alone.
            warnings.filterwarnings("ignore", "`shuffle=True` was passed")
            seen = self._loader.for_adapter if self._loader else x
            self._adapter = private.data_adapter(
                seen, y=y, sample_weight=sample_weight, **arguments
            )
        # A PyDataset's adapter would start workers for a pass of its own.
        self._hooks = x if self._loader and isinstance(x, keras.utils.PyDataset) else self._adapter
        self._model, self._rows, self._arguments = model, rows, arguments
        self.are_arrays = not private.yields_batches(x)
        self._arrays = (x, y, sample_weight) if self.are_arrays else None
        self._own_batches = private.batch_count(self._adapter, x)
        self.batches = None if rows else self._own_batches
        self.is_one_shot = inspect.isgenerator(x)
        self.follows_seed = self.are_arrays or isinstance(x, keras.utils.PyDataset)
        is_indexed = isinstance(x, keras.utils.PyDataset) or hasattr(x, "__getitem__")
        self.is_endless = is_indexed and self._own_batches is None

    @property
    def is_collective(self) -> bool:
        return bool(self._sharing and self._sharing.is_active)

    def join(self, backend: Backend, kind: CollectiveKind) -> None:
        if not self.are_arrays:
            are_indexed = backend.peers.all_gather_object(self._loader is not None, kind)
            if self._loader and all(are_indexed):
                self._sharing = SharedLoading(self._loader, backend, kind)

    def alone(self) -> contextlib.AbstractContextManager[None]:
        if self._sharing is None:
            return super().alone()
        return private.replaced(self._sharing, "is_paused", True)

    def description(self, first: Batch) -> str:
        kinds = [(str(array.dtype), array.shape[2:]) for array in optree.tree_leaves(first)]
        return f"{kinds} x {self._adapter.num_batches} batches"

    def content_digest(self) -> str | None:
        if self._arrays is None:
            return None
        leaves = [leaf for leaf in keras.tree.flatten(self._arrays) if leaf is not None]
        # Others, such as sparse arrays, are compared by the batches that they give.
        return unordered_digest([[a for a in leaves if isinstance(a, np.ndarray | tf.Tensor)]])

    def begin_epoch(self, seed: int) -> None:
        private.seed_next_pass(self._adapter, seed)
        self._hooks.on_epoch_begin()

    def end_epoch(self) -> None:
        if self._loader:
            self._loader.stop()
        self._hooks.on_epoch_end()

    def rows_in(self, seed: int, batch: int) -> np.ndarray | None:
        if self._arrays is None:
            return None
        numbers = np.arange(keras.tree.flatten(self._arrays)[0].shape[0])
        adapter = private.data_adapter(numbers, **self._arguments | {"class_weight": None})
        private.seed_next_pass(adapter, seed)
        return next(itertools.islice(adapter.get_numpy_iterator(), batch, None))

    def _read(self, seed: int) -> Iterator[Batch]:
        order = seed if self._arguments.get("shuffle") else None
        if self._sharing:
            batches = self._sharing.read(order)
        elif self._loader:
            batches = self._loader.start(order).batches
        elif self.are_arrays:
            batches = map(as_arrays, private.given_batches(self._adapter))
        else:
            batches = self._converted(private.given_batches(self._adapter))
        return regrouped(batches, self._rows) if self._rows else batches

    def _converted(self, batches: Iterable[Any]) -> Iterator[Batch]:
        """Copies, since batches are read ahead, and a loader may reuse one buffer."""

        def checked(batch: Any) -> Any:
            require_densifiable(batch, self._model)
            return ragged.with_lengths(batch) if has_ragged(batch) else batch

        for batch in private.as_numpy(map(checked, batches)):
            yield optree.tree_map(np.copy, as_arrays(batch))


def _length(loader: Any) -> int:
    return loader.num_batches if isinstance(loader, keras.utils.PyDataset) else len(loader)


def gets_tuples(model: keras.Model) -> bool:
    """A task is always given a tuple. A model's own step gets a lone `x` bare, as from Keras."""
    steps = ("train_step", "test_step")
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in steps)


def _are_plain_arrays(x: Any, y: Any, sample_weight: Any) -> bool:
    """Whether Keras's adapter, which takes longer than a small step, would change nothing."""
    if sample_weight is not None and not hasattr(y, "shape"):
        return False
    parts: Batch = tuple(part for part in (x, y, sample_weight) if part is not None)
    leaves = optree.tree_leaves(parts, none_is_leaf=True)
    if x is None or not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves):
        return False
    arrays = list(map(np.asarray, leaves))
    floats = np.dtype(keras.config.floatx())
    are_kept = all(a.ndim and (a.dtype.kind in "biu" or a.dtype == floats) for a in arrays)
    return are_kept and len(set(map(len, arrays))) == 1 and len(arrays[0]) > 0


def reader_for_fit(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None, **arguments: Any
) -> Reader:
    """Reads what Keras's `fit` and `evaluate` take, in the batches that they would make."""
    wraps = gets_tuples(model)
    is_one_batch = arguments.get("steps_per_epoch") == 1 and not arguments.get("batch_size")
    is_as_given = not arguments.get("shuffle") and arguments.get("class_weight") is None
    if is_one_batch and is_as_given and _are_plain_arrays(x, y, sample_weight):
        batch = keras.utils.pack_x_y_sample_weight(x, y, sample_weight)
        return BatchReader(as_arrays(batch), model, wraps)
    # A DataFrame stays what it is to Keras: `x` alone.
    source = None if libraries.is_data_frame(x) else source_of(x, model, "The data")
    if source is None and not isinstance(x, tf.data.Dataset):
        return KerasReader(model, wraps, x, y, sample_weight, **arguments)
    if y is not None or sample_weight is not None:
        raise ConfigError("A dataset holds its own labels and weights. Leave `y` and those out.")
    class_weight, shuffle = arguments.get("class_weight"), arguments.get("shuffle")
    if source is None:
        return DatasetReader(x, model, wraps, class_weight=class_weight)
    training = "shuffle" in arguments  # Only `fit` has that argument.
    rows = arguments.get("batch_size") or _KERAS_BATCH_SIZE
    return SourceReader(
        source,
        rows,
        model,
        bool(shuffle),
        training=training,
        wraps=wraps,
        class_weight=class_weight,
    )
