"""The users or the items that a recommender knows, and their side features."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Self

import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema
from neurst_like.readers.indexed import Indexed, derived
from neurst_like.readers.store import key_of


@dataclasses.dataclass(frozen=True)
class Entities:
    """`names[id]` is what the table calls an id. Id 0 stands for any that it doesn't have.

    `features` has `numeric` and `categorical`, if there are such columns, with a row for each
    id. The categories of all columns are numbered together, so that they share one table.
    """

    names: list[str]
    features: dict[str, np.ndarray]

    @classmethod
    def of(cls, names: Iterable[str], side: Indexed | None, key: str) -> Self:
        """`side` is a table of features, whose column `key` has the names."""
        if side is None:
            return cls(["", *sorted(set(names))], {})
        columns = dict(side.read(np.arange(len(side))))
        described = filled(columns.pop(key), key, side)
        if not columns:
            raise ConfigError(f"The table of features has no column beside '{key}'.")
        distinct, counts = np.unique(described, return_counts=True)
        if counts.max() > 1:
            raise ConfigError(
                f"The table of features has {counts.max()} rows whose {key} is "
                f"'{distinct[counts.argmax()]}'. Keep one."
            )
        rest = derived(
            side,
            lambda rows: {name: values[rows] for name, values in columns.items()},
            key_of(side.fingerprint(), key),
        )
        schema = TableSchema.fit(rest)
        entities = cls.of({*names, *described}, None, key)
        rows, sizes = entities.ids(described), [len(words) + 1 for words in schema.vocabularies]
        for kind, values in schema.encode(columns).items():
            if values.shape[1]:
                entities.features[kind] = np.zeros((len(entities), values.shape[1]), values.dtype)
                entities.features[kind][rows] = values
        if sizes:
            entities.features["categorical"] += np.cumsum([0, *sizes[:-1]], dtype=np.int32)
        return entities

    def __len__(self) -> int:
        return len(self.names)

    @property
    def category_count(self) -> int:
        return int(self.features["categorical"].max()) + 1

    def ids(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self._places.get(name, 0) for name in names], np.int32)

    def inputs(self, role: str, ids: tf.Tensor) -> dict[str, tf.Tensor]:
        """What a tower takes: `ids`, and their features."""
        found = {f"{role}_{kind}": tf.gather(x, ids) for kind, x in self._tensors.items()}
        return {role: ids, **found}

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @functools.cached_property
    def _tensors(self) -> dict[str, tf.Tensor]:
        with tf.init_scope():
            return {kind: tf.constant(values) for kind, values in self.features.items()}


def filled(names: np.ndarray, column: str, table: Indexed) -> np.ndarray:
    if (empty := np.flatnonzero(names == "")).size:
        place = ", ".join(f"{what} {where[empty[0]]}" for what, where in table.places().items())
        raise ConfigError(f"The column '{column}' is empty at {place}. Fill it, or drop the row.")
    return names
