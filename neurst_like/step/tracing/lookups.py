"""Notes the rows that a model looks up in its tables, and gives each table the gradient of those.

No table enters a graph. A stand-in of one row takes its place among the inputs, and the phase's
reader later feeds every gather from that with the real rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.step.graphs import gathers
from neurst_like.step.graphs.user_lines import users_line

_OPTIONS = "sparse_updates or shard_embeddings"


class _Lookup(NamedTuple):
    """One call of an Embedding layer. `rows` has the shape of `ids`, and one more axis."""

    table: keras.Variable
    ids: tf.Tensor
    rows: tf.Tensor


class Lookups:
    """Those of one run of a model."""

    def __init__(self) -> None:
        self._lookups: list[_Lookup] = []
        self._free_of_rows: set[tf.Operation] = set()

    def note(self, table: keras.Variable, ids: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        self._lookups.append(_Lookup(table, ids, rows))
        return rows

    def gather(self, table: keras.Variable, stand_in: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """In a graph: what will be the rows with `ids`."""
        earlier = {each.rows.op: each.table for each in self._lookups}
        if source := gathers.computed_from(ids, earlier, self._free_of_rows):
            raise ConfigError(
                f"The ids that are looked up in {table.path}{users_line()} are computed from rows "
                f"of {earlier[source].path}. With {_OPTIONS}, a step reads all its rows at once. "
                "Compute the ids from the inputs, or turn the option off."
            )
        ids = tf.identity(ids)  # The reader redirects the readers of just these two tensors.
        return self.note(table, ids, tf.identity(tf.gather(stand_in, ids)))

    def rows_of(self, table: keras.Variable) -> list[tf.Tensor]:
        return [each.rows for each in self._lookups if each.table is table]

    def gradient(self, table: keras.Variable, of_rows: Sequence[Any]) -> tf.IndexedSlices | None:
        """The gradient of `table`, from those of `rows_of(table)`."""
        lookups = [each for each in self._lookups if each.table is table]
        parts = [
            (tf.reshape(tf.convert_to_tensor(g), [-1, table.shape[1]]), tf.reshape(each.ids, [-1]))
            for each, g in zip(lookups, of_rows, strict=True)
            if g is not None
        ]
        if not parts:
            return None
        rows, ids = (tf.concat(part, 0) for part in zip(*parts, strict=True))
        return tf.IndexedSlices(rows, ids, tf.constant(tuple(table.shape), tf.int64))


def used_whole(path: str) -> ConfigError:
    return ConfigError(
        f"The table {path} is used as a whole, as tied weights are, and not only through its "
        f"layer's lookup. With {_OPTIONS}, only the rows that are looked up are at hand. Give that "
        "other use a weight of its own, or turn the option off."
    )


def in_inner_graph(table: keras.Variable, line: str = "") -> ConfigError:
    return ConfigError(
        f"The table {table.path} is looked up{line} inside a tf.cond, a tf.while_loop or a "
        f"tf.function. With {_OPTIONS}, a step reads its rows before it runs the model. Look the "
        "rows up outside, and pass them in."
    )


def first_cause(error: ConfigError) -> ConfigError:
    """Keras raises an error anew for each layer that it passes, with the layer's arguments."""
    while isinstance(error.__context__, ConfigError):
        error = error.__context__
    return error
