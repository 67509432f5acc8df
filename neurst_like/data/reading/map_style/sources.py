"""A dataset of single examples as a `Source`, whose order is ours and whose resume seeks."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import optree

from neurst_like.api.source import Batch, Source, digest
from neurst_like.data import libraries
from neurst_like.data.arrays import ArraySource
from neurst_like.data.reading.map_style.columns import Columns
from neurst_like.data.reading.map_style.draws import SeededDraws
from neurst_like.errors import ConfigError
from neurst_like.extras import require


def is_dataset(data: Any) -> bool:
    """Whether `source_of` may make a source of it."""
    is_path = isinstance(data, str | os.PathLike)
    return is_path or libraries.is_data_frame(data) or libraries.is_map_style(data)


def source_of(data: Any, model: keras.Model, what: str) -> Source | None:
    """The examples of a dataset, of its saved folder or of a DataFrame. None for any other data."""
    if isinstance(data, str | os.PathLike):
        data = _loaded(data, what)
    if libraries.is_dataset_dict(data):
        raise ConfigError(f"{what} has the splits {', '.join(data)}. Give one of them.")
    if libraries.is_streamed(data):
        raise ConfigError(
            f"{what} is an IterableDataset, which can't be read in any order. Give a map-style "
            "dataset, or a DataLoader over this one."
        )
    if not is_dataset(data) or (libraries.is_grain(data) and _gives_batches(data, model)):
        return None
    if not len(indices := data if libraries.is_data_frame(data) else _indices(data, what)):
        raise ConfigError(f"{what} has no examples.")
    if libraries.is_data_frame(data):
        columns = Columns(list(data.columns), model, what)
        arrays = {name: _column(np.asarray(data[name]), what, name) for name in columns.names}
        return ArraySource(columns.arranged(arrays))
    if libraries.is_stored_columns(data):
        return _StoredColumns(data, model, what)
    return _Examples(data, indices, model, what)


def _indices(dataset: Any, what: str) -> Sequence[int]:
    return libraries.indices_of(dataset, what[0].lower() + what[1:])


def _loaded(path: Any, what: str) -> Any:
    folder = Path(path).expanduser()
    if not any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")):
        raise ConfigError(
            f"{what} is the path '{path}', which is no folder that Hugging Face's save_to_disk "
            "wrote. Give other files to a reader, such as read_table or read_images."
        )
    try:
        return require("datasets", "datasets").load_from_disk(str(folder))
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"{folder} is cut off or damaged ({error}). Copy it again.") from error


def _gives_batches(dataset: Any, model: keras.Model) -> bool:
    """Keras takes a Grain dataset's items for batches, and so do we unless they can't be."""
    if libraries.has_stage(dataset, "Batch") or not len(dataset):
        return True
    draws = SeededDraws(dataset)  # So that this look moves no generator on.
    items = (draws.load(dataset.__getitem__, np.array([i]))[0] for i in range(len(dataset)))
    item = next((item for item in items if item is not None), None)

    def shapes(part: Any) -> list[tuple[int, ...]]:
        return [np.shape(leaf) for leaf in optree.tree_leaves(part)]

    if item is None or () in shapes(item) or len({shape[0] for shape in shapes(item)}) > 1:
        return False
    given = shapes(item[0] if isinstance(item, tuple | list) else item)
    wanted = [each.shape[1:] for each in getattr(model, "inputs", None) or ()]
    return len(given) != len(wanted) or not all(
        len(shape) == len(own) and all(n in (None, m) for m, n in zip(shape, own, strict=True))
        for shape, own in zip(given, wanted, strict=True)
    )


class _Dataset(Source):
    """Gives every batch the structure and the dtypes of the first example."""

    def __init__(self, dataset: Any, length: int, what: str) -> None:
        self._own_fingerprint = getattr(dataset, "fingerprint", None)
        self._length, self._what = length, what
        self._first, self._structure = optree.tree_flatten(self._batch(np.zeros(1, np.int64)))

    def _batch(self, keys: np.ndarray) -> Batch:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._length

    def read(self, indices: np.ndarray) -> Batch:
        if not len(indices):
            return self._structure.unflatten([array[:0] for array in self._first])
        arrays, structure = optree.tree_flatten(self._batch(np.asarray(indices, np.int64)))
        if structure != self._structure:
            raise ConfigError(f"{self._what} has examples of {self._structure} and of {structure}.")
        return structure.unflatten(map(self._as_first, arrays, self._first))

    def fingerprint(self) -> str:
        own = self._own_fingerprint
        return str(own()) if callable(own) else super().fingerprint()

    def whole_digest(self, tick: Callable[[], None]) -> str | None:
        return None if callable(self._own_fingerprint) else self._read_digest(tick)

    def _as_first(self, array: np.ndarray, first: np.ndarray) -> np.ndarray:
        if array.shape[1:] != first.shape[1:]:
            raise ConfigError(_other_shapes(self._what, first.shape[1:], array.shape[1:]))
        if array.dtype == first.dtype:
            return array
        if object not in (array.dtype, first.dtype):
            with np.errstate(invalid="ignore"):
                cast = array.astype(first.dtype)
            if first.dtype.kind == "f" or (cast == array).all():
                return cast
            array = array[cast != array]
        raise ConfigError(
            f"{self._what} has the value {str(array.flat[0])[:60]!r} where its first example has "
            f"{first.dtype}. Fill in what is missing, and give every example the same types."
        )


class _StoredColumns(_Dataset):
    """A Hugging Face dataset, which gives many rows at once."""

    def __init__(self, dataset: Any, model: keras.Model, what: str) -> None:
        self._columns = Columns(libraries.shown_columns(dataset), model, what)
        self._dataset = dataset.with_format("numpy", self._columns.names)
        super().__init__(dataset, len(dataset), what)

    def _batch(self, keys: np.ndarray) -> Batch:
        batch = self._dataset[keys.tolist()]
        return self._columns.arranged({x: _column(batch[x], self._what, x) for x in batch})


class _Examples(_Dataset):
    """Any dataset that gives one example at a time, and may draw random numbers as it does."""

    is_redrawn = True

    def __init__(self, dataset: Any, indices: Sequence[int], model: keras.Model, what: str) -> None:
        self._example = lambda key: dataset[indices[key % len(indices)]]
        self._draws = SeededDraws(dataset)
        [first] = self._draws.load(self._example, np.zeros(1, np.int64))
        self._columns = Columns(list(first), model, what) if isinstance(first, Mapping) else None
        super().__init__(dataset, len(indices), what)
        keys = np.arange(min(len(self), 2))
        if digest(self.read(keys)) != digest(self.read(keys)):
            raise ConfigError(
                f"{what} gives another example each time that one is loaded, by draws that can't "
                "be seeded. Draw from `random`, `np.random` or PyTorch's own generator, or give a "
                "loader of batches."
            )

    def _batch(self, keys: np.ndarray) -> Batch:
        examples = self._draws.load(self._example, keys)
        if self._columns:
            return self._columns.arranged(
                {
                    name: _stacked([example.get(name) for example in examples], self._what, name)
                    for name in self._columns.names
                }
            )
        # A DataLoader takes `[x, y]` for `(x, y)`.
        is_pair = isinstance(examples[0], list) and not all(map(np.isscalar, examples[0]))
        return _stacked(list(map(tuple, examples)) if is_pair else examples, self._what)


def _column(values: Any, what: str, name: Any) -> Batch:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return values
    return _stacked(list(values), what, name)


def _stacked(values: Sequence[Any], what: str, name: Any = None) -> Batch:
    """Arrays with a row for each value. Tuples and dicts are structure, and a list is a row."""
    first, where = values[0], what if name is None else f"{what}, in '{name}',"
    if isinstance(first, tuple | Mapping):
        keys = list(first) if isinstance(first, Mapping) else range(len(first))
        if not all(isinstance(x, type(first)) and len(x) == len(first) for x in values):
            raise ConfigError(f"{where} has examples whose parts differ. Give all the same ones.")
        parts = [_stacked([value[key] for value in values], what, name) for key in keys]
        return dict(zip(keys, parts, strict=True)) if isinstance(first, Mapping) else tuple(parts)
    try:
        arrays = [np.asarray(x, object if isinstance(x, str | bytes) else None) for x in values]
    except ValueError as error:
        raise ConfigError(
            f"{where} has an example whose rows differ in length. Pad them."
        ) from error
    if arrays[0].dtype.kind in "biuf" and len({(x.dtype, x.shape) for x in arrays}) == 1:
        return np.array(arrays)
    for array in arrays:
        if array.dtype.kind not in "biuf" and not all(
            isinstance(x, str | bytes) for x in array.flat
        ):
            raise ConfigError(
                f"{where} has {repr(array.tolist())[:60]}, which is neither numbers nor text. "
                "Fill it in, convert it or leave it out."
            )
        if array.shape != arrays[0].shape:
            raise ConfigError(_other_shapes(where, arrays[0].shape, array.shape))
        if (array.dtype.kind in "biuf") != (arrays[0].dtype.kind in "biuf"):
            raise ConfigError(f"{where} has both text and numbers or gaps. Give it one type.")
    stacked = np.stack(arrays)
    return stacked if stacked.dtype.kind in "biuf" else stacked.astype(object)


def _other_shapes(where: str, shape: tuple[int, ...], other: tuple[int, ...]) -> str:
    return (
        f"{where} has examples of the shapes {shape} and {other}. Pad or resize them to one, or "
        "give a loader that makes batches of them."
    )
