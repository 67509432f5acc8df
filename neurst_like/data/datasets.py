"""Turns what a task calls data into a `Source` or a `Stream`."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch, Source
from neurst_like.data.arrays import ArraySource
from neurst_like.data.batches import FixedBatches
from neurst_like.data.cut import Cut
from neurst_like.data.preprocessing import Preprocessing
from neurst_like.data.reading.dataset_reader import DatasetReader
from neurst_like.data.reading.dense import dense_dataset, is_dense, require_densifiable
from neurst_like.data.reading.epochs import Epochs
from neurst_like.data.reading.keras_reader import KerasReader, gets_tuples
from neurst_like.data.reading.map_style.sources import source_of
from neurst_like.data.reading.reader import Reader, SourceReader
from neurst_like.data.reading.stream import StreamBatches
from neurst_like.data.service import DataService, ServiceStream
from neurst_like.errors import ConfigError

_ROWS_PER_READ = 256
# These give as many examples as they are given, but for a last batch that is dropped.
_KEEP_COUNT = ("batch", "cache", "map", "options", "padded_batch", "prefetch", "shuffle")


@dataclasses.dataclass(frozen=True)
class Stream:
    """Examples that come in passes. Each pass may have its own order, and its own length.

    Attributes:
        data: Anything that Keras's `fit` takes, or a `Source` whose preprocessing is random.
        split: What the task calls it.
        model: What it is for.
    """

    data: Any
    split: str
    model: keras.Model

    def reader(self, rows: int, training_seed: int | None = None) -> Reader:
        """Gives batches of `rows`, or of fewer where the examples' shape changes."""
        data, model, shuffle = self.data, self.model, training_seed is not None
        reader: Reader
        if isinstance(data, Source):
            reader = SourceReader(data, rows, model, shuffle, training=shuffle)
        elif isinstance(data, tf.data.Dataset):
            batched = _is_batched(data, model)
            reader = DatasetReader(data, model, False, batched, rows, global_seed=training_seed)
        else:
            parts = keras.utils.unpack_x_y_sample_weight(data)
            arguments = {"rows": rows, "batch_size": rows, "shuffle": shuffle}
            reader = KerasReader(model, gets_tuples(model), *parts, **arguments)
        reader.name = f"{self.split} {reader.name}"
        if reader.is_endless and self.split != "train":
            raise ConfigError(
                f"The {reader.name} never ends. Remove its repeat(), or give a length."
            )
        return reader

    def batches(self, cut: Cut, seed: int, backend: Backend) -> FixedBatches:
        """A collective: the training steps that it gives."""
        period = _period(self.data) if isinstance(self.data, tf.data.Dataset) else None
        return StreamBatches(self.reader(_ROWS_PER_READ, seed), cut, seed, backend, period)


Data = Source | Stream


def as_data(data: Any, split: str, model: keras.Model) -> Data:
    """Takes a `Source`, a dataset of single examples, or anything that Keras's `fit` takes.

    What it gives has been through the model's preprocessor, if that is a KerasHub task with one.
    """
    if isinstance(data, DataService):
        if split != "train":
            raise ConfigError(
                f"The {split} data can't come from a DataService, which may drop examples. "
                "Give the dataset itself."
            )
        # Only to see what an example looks like. Training reads the service, through `served`.
        data = data.dataset
    if inspect.isgenerator(data) and split != "train":
        raise ConfigError(
            f"The {split} data is a generator, which can be read only once. Give a "
            "PyDataset, or tf.data.Dataset.from_generator."
        )
    if (examples := source_of(data, model, f"The {split} data")) is not None:
        data = examples
    if private.yields_batches(data) or not is_dense(data):
        require_densifiable(getattr(data, "element_spec", data), model)
        return Stream(data, split, model)
    if not isinstance(data, Source | tuple | list | dict) and not hasattr(data, "shape"):
        hint = " Call it: write @name() in gin, not @name." if callable(data) else ""
        raise ConfigError(
            f"The {split} data must be (x, y[, weight]) arrays, a Source, a tf.data.Dataset, a "
            "PyDataset, a generator, a DataFrame, or Hugging Face's, PyTorch's or Grain's dataset, "
            f"not {type(data).__name__}.{hint}"
        )
    source = data if isinstance(data, Source) else ArraySource(data)
    if not len(source):
        raise ConfigError(f"The {split} data has no examples.")
    preprocessed = Preprocessing(model).of_source(source)
    return Stream(source, split, model) if preprocessed is None else preprocessed


def served(service: DataService, model: keras.Model) -> ServiceStream:
    """The examples of a tf.data service, whose workers also run the model's preprocessor."""
    dataset = dense_dataset(Preprocessing(model).of_dataset(service.dataset), model)
    return ServiceStream(service, dataset.unbatch() if _is_batched(dataset, model) else dataset)


def in_batches(data: Data, rows: int) -> Epochs:
    """Passes over `data` in its own order, in batches of `rows`."""
    return Epochs(SourceReader(data, rows) if isinstance(data, Source) else data.reader(rows))


def one_pass(data: Data, rows: int) -> Iterator[Batch]:
    """All of one pass, in this process alone."""
    epochs = in_batches(data, rows)
    for batch in epochs.read(0):
        yield from epochs.reader.decoded([batch])


def _period(dataset: tf.data.Dataset) -> int | None:
    """The examples that an endless `repeat` repeats, if that is known.

    A window that held several repetitions would give some examples twice before others once.
    """
    stage, is_endless = private.stage_of(dataset), False
    while stage.name in _KEEP_COUNT or stage.name == "repeat":
        is_endless |= dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        stage = private.stage_of(dataset := stage.inputs[0])
    count = int(dataset.cardinality())
    return count if is_endless and count > 0 else None


def _is_batched(dataset: tf.data.Dataset, model: keras.Model) -> bool:
    """Judges by the rank of the model's input, or else by a first axis of unknown length."""
    spec = dataset.element_spec
    given = tf.nest.flatten(spec[0] if isinstance(spec, tuple) else spec)
    wanted = getattr(model, "inputs", None) if model.built else None
    ranks = [part.shape.rank for part in tf.nest.flatten(spec)]
    if 0 in ranks or None in ranks:
        return False
    if wanted and len(wanted) == len(given):
        return bool(sum(part.shape.rank for part in given) >= sum(part.ndim for part in wanted))
    return all(part.shape[0] is None for part in tf.nest.flatten(spec))
