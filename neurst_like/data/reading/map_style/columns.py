"""Which of a dataset's named columns are the model's input, its target and the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from neurst_like.api.source import Batch
from neurst_like.errors import ConfigError

_TARGETS = ("label", "labels", "target")
_WEIGHT = "sample_weight"
_ROW_INDEX = "__index_level_"  # What `Dataset.from_pandas` makes of an index with no name.


class Columns:
    """Arranges named columns as `(x, y[, weight])`, or as `x` if none is a target.

    Args:
        names: The columns that there are.
        what: The data, for messages.

    Attributes:
        names: The columns that are used.
    """

    def __init__(self, names: Sequence[Any], model: keras.Model, what: str) -> None:
        names = [name for name in names if not str(name).startswith(_ROW_INDEX)]
        inputs = getattr(model, "inputs", None) or []
        self._count, self._what = len(inputs), what
        self._is_dict = bool(inputs) and isinstance(getattr(model, "input", None), Mapping)
        wanted = list(model.input) if self._is_dict else [each.name for each in inputs]
        self._by_name = bool(wanted) and set(wanted) <= set(names)
        others = [name for name in names if not (self._by_name and name in wanted)]
        # Beside other columns, `y` is as likely to be a coordinate.
        is_pair = "y" in others and (self._by_name or set(names) <= {"x", "y", _WEIGHT})
        targets = [name for name in others if name in _TARGETS] or ["y"] * is_pair
        if len(targets) > 1:
            raise ConfigError(
                f"{what} has the columns {' and '.join(targets)}, and either may be the target. "
                "Rename or remove one."
            )
        self._rest = targets + [_WEIGHT] * (bool(targets) and _WEIGHT in others)
        self._inputs = wanted if self._by_name else [x for x in names if x not in self._rest]
        self.names = [*self._inputs, *self._rest]
        if not self._inputs or len(set(names)) < len(names):
            raise ConfigError(f"{what} has the columns {names}. It needs inputs, each named once.")

    def arranged(self, columns: Mapping[Any, Batch]) -> Batch:
        x = self._x({name: columns[name] for name in self._inputs})
        if self._rest:
            return x, *(columns[name] for name in self._rest)
        return (x,) if isinstance(x, tuple) else x

    def _x(self, columns: dict[Any, Batch]) -> Batch:
        arrays = tuple(columns.values())
        if self._by_name:
            return columns if self._is_dict else arrays if len(arrays) > 1 else arrays[0]
        if self._count < 2 and all(map(_is_one_number, arrays)):  # As Keras takes a DataFrame.
            return np.stack(arrays, 1)
        if len(arrays) == 1:
            return arrays[0]
        if self._count == 1:
            raise ConfigError(
                f"{self._what} has the columns {str(list(columns))[:300]}, and the model has one "
                "input. Name the model's Input after a column, or keep only that column and one "
                "called `label`. For categories and dates, use TableTask."
            )
        return columns


def _is_one_number(column: Batch) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "biuf"
