"""Passes over the rest of what Keras's `fit` takes, through Keras's own adapters."""

import inspect
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.batches import regrouped
from neurst_like.data.reading.content import unordered_digest
from neurst_like.data.reading.dataset_reader import DatasetReader
from neurst_like.data.reading.dense import as_arrays, require_densifiable
from neurst_like.data.reading.reader import Reader
from neurst_like.errors import ConfigError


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
        x, y, sample_weight = self._preprocessing.of_arrays(x, y, sample_weight)
        with warnings.catch_warnings():
            # Keras warns that it can't shuffle a dataset, even if the user left `shuffle` alone.
            warnings.filterwarnings("ignore", "`shuffle=True` was passed")
            self._adapter = private.data_adapter(x, y=y, sample_weight=sample_weight, **arguments)
        self._model, self._rows, self._arguments = model, rows, arguments
        self.are_arrays = not private.yields_batches(x)
        self._arrays = (x, y, sample_weight) if self.are_arrays else None
        self._own_batches = private.batch_count(self._adapter, x)
        self.batches = None if rows else self._own_batches
        self.is_one_shot = inspect.isgenerator(x)
        self.follows_seed = self.are_arrays or isinstance(x, keras.utils.PyDataset)
        is_indexed = isinstance(x, keras.utils.PyDataset) or hasattr(x, "__getitem__")
        self.is_endless = is_indexed and self._own_batches is None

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
        self._adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()

    def rows_in(self, seed: int, batch: int) -> np.ndarray | None:
        if self._arrays is None:
            return None
        numbers = np.arange(keras.tree.flatten(self._arrays)[0].shape[0])
        adapter = private.data_adapter(numbers, **self._arguments | {"class_weight": None})
        private.seed_next_pass(adapter, seed)
        return next(itertools.islice(adapter.get_numpy_iterator(), batch, None))

    def _read(self, seed: int) -> Iterator[Batch]:
        given = private.numpy_batches(self._adapter, lambda b: require_densifiable(b, self._model))
        batches = map(as_arrays, given)
        return regrouped(batches, self._rows) if self._rows else batches


def gets_tuples(model: keras.Model) -> bool:
    """A task is always given a tuple. A model's own step gets a lone `x` bare, as from Keras."""
    steps = ("train_step", "test_step")
    return all(getattr(type(model), name) is getattr(keras.Model, name) for name in steps)


def reader_for_fit(
    model: keras.Model, x: Any, y: Any = None, sample_weight: Any = None, **arguments: Any
) -> Reader:
    """Reads what Keras's `fit` and `evaluate` take, in the batches that they would make."""
    wraps = gets_tuples(model)
    if not isinstance(x, tf.data.Dataset):
        return KerasReader(model, wraps, x, y, sample_weight, **arguments)
    if y is not None or sample_weight is not None:
        raise ConfigError("A dataset holds its own labels and weights. Leave `y` and those out.")
    return DatasetReader(x, model, wraps, class_weight=arguments.get("class_weight"))
