"""Drawn tf.data pipelines and Python loaders, and a model that counts the examples that it gets.

An example's input and label are the same number, so a wrong pairing shows.
"""

import collections
import dataclasses
import functools
import itertools
import os
import random

import keras
import numpy as np
import tensorflow as tf

EXAMPLES = int(os.environ.get("PROPERTY_EXAMPLES", "3"))
IDS = 24
Dataset = tf.data.Dataset
_SELECTING = ("take", "skip")


class Seen(keras.Metric):
    """How often each example has come, and how many came with another's label."""

    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_variable((IDS + 1,), "zeros")

    def update_state(self, y, prediction, sample_weight=None):
        x, y = (tf.cast(tf.reshape(part, [-1]), tf.int32) for part in (prediction, y))
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(tf.where(x == y, x, IDS), IDS + 1), 0))

    def result(self):
        return {f"id{index}": count for index, count in enumerate(tf.unstack(self.counts))}


def identity():
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    return keras.Sequential([keras.Input((1,)), dense])


def seen(logs, prefix=""):
    """The counts of `Seen` in some logs. Pairs that are wrong count as the example `IDS`."""
    return +collections.Counter({i: round(float(logs[f"{prefix}id{i}"])) for i in range(IDS + 1)})


def counted(batches):
    return collections.Counter(int(y) for _, labels in batches for y in np.ravel(labels))


def _each(function):
    return lambda *parts: tf.nest.map_structure(function, parts if len(parts) > 1 else parts[0])


def _first(*parts):
    return tf.cast(tf.nest.flatten(parts)[-1][0], tf.int32)


def _twice(*parts):
    return Dataset.from_tensors(parts if len(parts) > 1 else parts[0]).repeat(2)


def _applied(dataset, call, cache):
    name, *arguments = call
    calls = {
        "map": lambda: dataset.map(_each(lambda value: (5 * value + 1) % IDS), *arguments),
        "random map": lambda: dataset.map(_each(lambda v: v + tf.random.uniform([], 0, 0.5))).map(
            _each(tf.floor)
        ),
        "filter": lambda: dataset.filter(lambda *parts: _first(*parts) % 3 != arguments[0]),
        "interleave": lambda: dataset.interleave(_twice, *arguments),
        "file cache": lambda: dataset.cache(cache()),
    }
    return calls[name]() if name in calls else getattr(dataset, name)(*arguments)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`zipped` calls are made on the inputs and on the labels apart, and `calls` on their pairs."""

    size: int
    source: str
    zipped: tuple | None
    calls: tuple
    rows: int
    look: str | None
    sharded: bool

    @classmethod
    def drawn(cls, draw):
        def calls(count, seeded):
            for _ in range(count):
                seed = draw.choice([1, 2] if seeded else [1, None])
                shuffle = ("shuffle", draw.choice([3, 99]), seed, draw.random() < 0.8)
                yield draw.choice(
                    [
                        *[shuffle] * 3,
                        *[("map", draw.choice([None, 2]))] * 2,
                        ("random map",),
                        (draw.choice(["cache", "file cache"]),),
                        ("repeat", 2),
                        ("take", draw.randint(6, 20)),
                        ("skip", draw.randint(1, 3)),
                        ("filter", draw.randrange(3)),
                        ("interleave", draw.randint(1, 3)),
                    ]
                )

        zipped = tuple(calls(draw.randint(1, 3), True)) if draw.random() < 0.4 else None
        source = draw.choice(["arrays", "arrays", "range", "generator"])
        size, after = draw.randint(12, IDS), tuple(calls(draw.randint(0, 4), False))
        found = cls(size, source, zipped, after, draw.randint(2, 7), None, False)
        # How far a look at one batch moves a repeated shuffle on depends on tf.data's prefetching.
        is_racy = {"repeat", "cache", "file cache"} & set(found.names)
        look = draw.choice([None, "whole", "whole" if is_racy else "batch"])
        sharded = draw.random() < 0.25 and not set(_SELECTING) & set(found.names)
        return dataclasses.replace(found, look=look, sharded=sharded)

    @property
    def names(self):
        return [call[0] for call in (*(self.zipped or ()), *self.calls)]

    @property
    def is_chance(self):
        """Whether it selects examples after a shuffle that has no seed."""
        later = itertools.dropwhile(
            lambda call: call[:1] + call[2:3] != ("shuffle", None), self.calls
        )
        return any(call[0] in _SELECTING for call in later)

    def unselected(self):
        calls = tuple(call for call in self.calls if call[0] not in _SELECTING)
        zipped = self.zipped and tuple(call for call in self.zipped if call[0] not in _SELECTING)
        return dataclasses.replace(self, calls=calls, zipped=zipped)

    def made(self, folder, looks=True, shard=lambda dataset: dataset):
        """A new dataset, whose file caches are in `folder`."""
        tf.random.set_seed(None)
        folder.mkdir(parents=True, exist_ok=True)
        numbers = itertools.count()
        apply = functools.partial(_applied, cache=lambda: str(folder / f"cache{next(numbers)}"))
        if self.zipped is None:
            dataset = self._source(pairs=True)
        else:
            x = functools.reduce(apply, self.zipped, self._source().map(lambda value: value + 0.0))
            dataset = Dataset.zip(x, functools.reduce(apply, self.zipped, self._source()))
        dataset = functools.reduce(apply, self.calls, dataset)
        dataset = (shard(dataset) if self.sharded else dataset).batch(self.rows)
        if looks and self.look and not (self.sharded and "file cache" in self.names):
            list(itertools.islice(dataset, 1 if self.look == "batch" else None))
        return dataset

    def _source(self, pairs=False):
        ids = np.arange(self.size, dtype="float32")[:, None]
        if self.source == "arrays":
            return Dataset.from_tensor_slices((ids, ids) if pairs else ids)
        if self.source == "range":
            dataset = Dataset.range(self.size).map(lambda n: tf.cast([n], tf.float32))
        else:
            dataset = Dataset.from_generator(lambda: ids, output_signature=tf.TensorSpec([1]))
        return dataset.map(lambda value: (value, value)) if pairs else dataset


class Loader(keras.utils.PyDataset):
    """Shuffles its own examples after each epoch."""

    def __init__(self, size, rows, seed, workers):
        super().__init__(workers=workers)
        self.size, self.rows, self.random = size, rows, np.random.default_rng(seed)
        self.on_epoch_end()

    def on_epoch_end(self):
        self.ids = self.random.permutation(self.size).astype("float32")[:, None]

    def __len__(self):
        return -(-self.size // self.rows)

    def __getitem__(self, index):
        ids = self.ids[index * self.rows : (index + 1) * self.rows]
        return ids, ids


@dataclasses.dataclass(frozen=True)
class PythonLoader:
    """A `Loader`, or a dataset of a generator that shuffles likewise."""

    size: int
    rows: int
    seed: int | None
    workers: int
    as_dataset: bool
    sharded = is_chance = False

    @classmethod
    def drawn(cls, draw):
        sizes = draw.randint(5, IDS), draw.randint(1, 7)
        return cls(*sizes, draw.choice([1, None]), draw.choice([1, 2]), draw.random() < 0.4)

    def made(self, folder, looks=True, shard=None):
        loader = Loader(self.size, self.rows, self.seed, self.workers)
        if not self.as_dataset:
            return loader

        def batches():
            loader.on_epoch_end()
            yield from (loader[index] for index in range(len(loader)))

        return Dataset.from_generator(batches, output_signature=(tf.TensorSpec([None, 1]),) * 2)


def drawn(number):
    draw = random.Random(number)
    return (PythonLoader if number % 5 == 2 else Pipeline).drawn(draw)


def plain_passes(recipe, folder, count):
    """The examples that plain iteration gives, in each of `count` passes."""
    data = recipe.made(folder)
    if isinstance(data, Loader):
        return [counted(data[index] for index in range(len(data)))] * count
    return [counted(data) for _ in range(count)]
