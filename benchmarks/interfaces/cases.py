"""The models, the kinds of data and the calls that are compared with plain Keras."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import GradAccumModel, SupervisedTask, Trainer
from neurst_like.data import libraries

_LOSS = "sparse_categorical_crossentropy"


@dataclasses.dataclass(frozen=True)
class Size:
    """An MLP with two hidden layers, and `batches` of `rows` examples for it."""

    inputs: int
    width: int
    rows: int
    batches: int

    def network(self) -> keras.Model:
        hidden = [keras.layers.Dense(self.width, "relu") for _ in range(2)]
        return keras.Sequential(
            [keras.Input((self.inputs,)), *hidden, keras.layers.Dense(10, "softmax")]
        )

    def model(self, ours: bool) -> keras.Model:
        model = GradAccumModel(self.network()) if ours else self.network()
        model.compile("adam", _LOSS, metrics=["accuracy"])
        return model

    @functools.cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        random, count = np.random.default_rng(0), self.rows * self.batches
        return random.random((count, self.inputs), np.float32), random.integers(0, 10, count)

    def batch(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(array[index * self.rows : (index + 1) * self.rows] for array in self.arrays)


SIZES = {"small": Size(32, 64, 32, 192), "large": Size(784, 512, 256, 16)}


class _Batches(keras.utils.PyDataset):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self._size = size

    def __len__(self) -> int:
        return self._size.batches

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return self._size.batch(index)


def _generator(size: Size) -> Iterator[tuple[np.ndarray, ...]]:
    yield from map(size.batch, itertools.cycle(range(size.batches)))


def _slices(size: Size) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(size.arrays)


def _torch_dataset(size: Size) -> Any:
    import torch

    return torch.utils.data.TensorDataset(*map(torch.from_numpy, size.arrays))


def _data_loader(size: Size) -> Any:
    import torch

    return torch.utils.data.DataLoader(_torch_dataset(size), size.rows)


def _grain_examples(size: Size) -> Any:
    import grain

    return grain.MapDataset.source(list(zip(*size.arrays, strict=True)))


def _grain(size: Size) -> Any:
    return _grain_examples(size).batch(size.rows)


def _hugging_face(size: Size) -> Any:
    import datasets

    return datasets.Dataset.from_dict(dict(zip(("x", "label"), size.arrays, strict=True)))


class _HuggingFaceBatches(_Batches):
    """Shuffled rows in NumPy's format. The library's `to_tf_dataset` reads them in this way too."""

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self._dataset = _hugging_face(size).with_format("numpy")
        self._rows = np.random.default_rng(0).permutation(len(self._dataset))

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        rows = self._rows[index * self._size.rows : (index + 1) * self._size.rows]
        return tuple(self._dataset[rows.tolist()].values())


def _frame(size: Size) -> Any:
    import pandas

    return pandas.DataFrame(size.arrays[0]).assign(label=size.arrays[1])


def _frame_and_labels(size: Size) -> tuple[Any, Any]:
    """Keras gives a Series a second axis, and fails if the same model has had labels without."""
    return (frame := _frame(size)).drop(columns="label"), frame["label"].to_numpy()


DATA: dict[str, Callable[[Size], Any]] = {
    "arrays": lambda size: size.arrays,
    "batch": lambda size: _slices(size).batch(size.rows),
    "map": lambda size: _slices(size).map(lambda x, y: (2 * x - 1, y)).batch(size.rows),
    "generator": _generator,
    "PyDataset": _Batches,
    "DataLoader": _data_loader,
    "Grain": _grain,
    "TorchDataset": _torch_dataset,
    "GrainExamples": _grain_examples,
    "HuggingFace": _hugging_face,
    "DataFrame": _frame,
}
# Keras takes none of these as they are. It is given what its users would make of them.
_FOR_KERAS = {
    "TorchDataset": _data_loader,
    "GrainExamples": _grain,
    "HuggingFace": _HuggingFaceBatches,
    "DataFrame": _frame_and_labels,
}


def data_for(kind: str, size: Size, call: str, ours: bool) -> Any:
    as_it_is = ours and (kind != "DataFrame" or call == "Trainer")
    return (DATA if as_it_is else DATA | _FOR_KERAS)[kind](size)


def one_pass(call: str, model: keras.Model, data: Any, size: Size) -> None:
    """Makes one pass over the data, in one call or in one for each batch."""
    method = getattr(model, call)
    if call.endswith("_on_batch"):
        for index in range(size.batches):
            method(*size.batch(index)[: 1 if call == "predict_on_batch" else 2])
    elif isinstance(data, tuple):
        method(*data[: 1 if call == "predict" else 2], batch_size=size.rows, verbose=0)
    elif isinstance(data, Iterator):
        method(data, verbose=0, **{"steps_per_epoch" if call == "fit" else "steps": size.batches})
    elif libraries.is_map_style(data) and not _is_grain_batches(data):
        method(data, batch_size=size.rows, verbose=0)
    else:
        method(data, verbose=0)


def _is_grain_batches(data: Any) -> bool:
    return libraries.is_grain(data) and libraries.has_stage(data, "Batch")


def train(size: Size, data: Any, epochs: int) -> list[float]:
    """Runs a `Trainer`, and gives the time at which each epoch ended."""
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    Trainer(
        SupervisedTask(size.network, _LOSS, data, metrics=["accuracy"]),
        optimizer=keras.optimizers.Adam(),
        global_batch_size=size.rows,
        train_steps=epochs * size.batches,
        eval_steps=size.batches,
        callbacks=[clock],
    ).train()
    return ends
