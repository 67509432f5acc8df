"""For a task that takes any arrays: `predict`'s and an export's input, in training's form."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import optree
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.api.task import Task
from neurst_like.data.arrays import ArraySource
from neurst_like.data.datasets import as_data, one_pass
from neurst_like.data.feed import BatchSpec
from neurst_like.data.preprocessing import Preprocessing, has_text
from neurst_like.data.reading.map_style.sources import is_dataset
from neurst_like.errors import ConfigError
from neurst_like.readers.arrays import npz_keys, read_npz
from neurst_like.readers.files import File, find
from neurst_like.readers.indexed import summaries_of
from neurst_like.readers.store import local_path
from neurst_like.readers.summary import TableSummary
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import TableFile, table_files
from neurst_like.readers.tables.source import read_table
from neurst_like.tasks.common import mapped
from neurst_like.tasks.tables.serving import category_keys


def training_input(task: Task, model: keras.Model | None = None) -> Any:
    """The `x` of one training example, before any preprocessor of the model."""
    data = task.data("train")
    if model is None:  # `as_data` needs a real one to tell a batch, or which columns are inputs.
        needs_model = isinstance(data, tf.data.Dataset) or is_dataset(data)
        model = task.build_model() if needs_model else keras.Sequential()
    if Preprocessing(model).exists:
        model = keras.Sequential()
    example = next(one_pass(as_data(data, "train", model), 1))
    return keras.utils.unpack_x_y_sample_weight(example)[0]


def folds_text(task: Task) -> bool:
    """Whether the training data's text is a table's categories, folded to one spelling."""
    said = summaries_of(task.data("train"))
    return any(isinstance(summary, TableSummary) and summary.merged for summary in said)


def folding(task: Task, model: keras.Model) -> Any:
    """For an export: `model` on text that is folded first, or None if training folded none."""
    if not folds_text(task) or Preprocessing(model).exists:  # Then an export takes no text.
        return None
    if not has_text((like := training_input(task, model),)):
        return None

    def prepared(part: tf.Tensor) -> tf.Tensor:
        if part.dtype != tf.string:
            return part
        texts = tf.reshape(part, [-1])
        keys = category_keys(texts)
        # A key has one form of sigma, where a category keeps the form for the end of a word.
        is_folded = tf.equal(keys, tf.strings.regex_replace(texts, "\u03c2", "\u03c3"))
        categories = tf.strings.regex_replace(keys, "(\\pL)\u03c3(\\PL|$)", "\\1\u03c2\\2")
        folded = tf.reshape(tf.where(is_folded, texts, categories), tf.shape(part))
        return tf.ensure_shape(folded, part.shape)

    spec = BatchSpec(like, (0,))
    return tf.function(
        lambda x: model(tf.nest.map_structure(prepared, x), training=False),
        input_signature=[spec.nest(spec.leaves)],
    )


def read_inputs(path: str, like: Any, fold: bool) -> Source:
    """The examples in a `.npy` file, in `.npz` files or in a table, as `(x,)`.

    Each gets the structure, rank and dtypes of the batch `like`, unless that is None. Inputs that
    are a dict are looked up by name. One input is an npz file's `x` or only array, or all of a
    table's columns, in their order. A tuple of inputs is the arrays or columns in order.
    With `fold`, a table's text is folded as categories are.
    """
    files = find(path)
    if files[0].suffix == ".npy":
        source = _npy(path, files)
    elif files[0].suffix == ".npz":
        source = read_npz(path, _chosen(npz_keys(files[0]), like))
    else:
        source = _table(path, table_files(path)[0], like, fold)
    if like is None:
        return mapped(source, lambda batch, _: (batch,))
    wanted, structure = optree.tree_flatten(like)

    def arranged(batch: Batch, _: np.ndarray) -> Batch:
        arrays = optree.tree_leaves(batch)
        if len(arrays) != len(wanted):
            raise ConfigError(
                f"{path} gives {len(arrays)} array(s), and the model takes {len(wanted)}. In an "
                "npz file, call a model's only input 'x'."
            )
        pairs = zip(arrays, wanted, strict=True)
        return (structure.unflatten([_converted(*pair, path) for pair in pairs]),)

    return mapped(source, arranged)


def _chosen(names: list[str], like: Any) -> Any:
    if isinstance(like, Mapping):
        return {key: key for key in like}
    if isinstance(like, tuple) or ("x" not in names and len(names) != 1):
        return names
    return "x" if "x" in names else names[0]


def _npy(path: str, files: list[File]) -> Source:
    if len(files) > 1:
        raise ConfigError(f"{path} holds {len(files)} files. Name one .npy file.")
    try:
        array = np.load(local_path(files[0]), mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ConfigError(f"{path} is not a .npy file of numbers or strings: {error}") from error
    return ArraySource(array)


def _table(path: str, first: File, like: Any, fold: bool) -> Source:
    """A table's columns, nested as `like` is."""
    if isinstance(like, Mapping):
        names: Any = {key: column_name(key) for key in like}
        kinds = {names[key]: array for key, array in like.items()}
    else:
        names = tuple(TableFile(first).names)
        like = np.zeros((1, len(names))) if like is None else like
        parts = optree.tree_leaves(like)
        needed = len(parts) if len(parts) > 1 else math.prod(parts[0].shape[1:])
        if len(names) != needed:
            raise ConfigError(
                f"{path} has {len(names)} columns ({', '.join(names)[:200]}), and the model takes "
                f"{needed}. Keep only its inputs, in their order."
            )
        kinds = dict(zip(names, parts if len(parts) > 1 else parts * needed, strict=True))
    words = [name for name, array in kinds.items() if array.dtype.kind in "OSU"]
    numbers = [*kinds.keys() - words]
    table = read_table(path, numeric=numbers, categorical=words, merge_spellings=fold)

    def nested(batch: Batch, _: np.ndarray) -> Batch:
        columns: Any = optree.tree_map(batch.__getitem__, names)
        return np.stack(columns, 1) if isinstance(like, np.ndarray) else columns

    return mapped(table, nested)


def _converted(array: np.ndarray, like: np.ndarray, path: str) -> np.ndarray:
    """`array` with the dtype and rank of `like`. Only its second axis may have another length."""
    if math.prod(array.shape[1:]) == math.prod(like.shape[1:]) and array.ndim <= 2:
        array = array.reshape(-1, *like.shape[1:])
    is_text = like.dtype.kind in "OSU"
    fits = array.ndim == like.ndim and array.shape[2:] == like.shape[2:]
    if not fits or (array.dtype.kind in "OSU") != is_text:
        raise ConfigError(
            f"{path} has examples of shape {array.shape[1:]} and dtype {array.dtype}, where the "
            f"training data has {like.shape[1:]} and {like.dtype}."
        )
    if is_text:
        return array
    if like.dtype.kind in "iu" and array.dtype.kind == "f" and (abs(array) >= 2**53).any():
        raise ConfigError(
            f"{path} has whole numbers that are too large to be read exactly from a table. Save "
            "them as integers, in an npz file."
        )
    with np.errstate(invalid="ignore"):
        converted = array.astype(like.dtype)
    if like.dtype.kind != "f" and (converted != array).any():
        raise ConfigError(
            f"{path} has the value {array[converted != array][0]}, which the training data's "
            f"dtype, {like.dtype}, can't hold."
        )
    return converted
