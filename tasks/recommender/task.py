"""Learns from ratings or clicks, and recommends each user's best items."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from neurst_like.api.keras_terms import get_loss, summed_loss
from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.errors import ConfigError
from neurst_like.readers import read_table
from neurst_like.readers.indexed import Indexed, summaries_of
from neurst_like.readers.store import key_of
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import TableFile, table_files
from neurst_like.readers.tables.held import Tables, held
from neurst_like.readers.tables.source import column_names, has_split
from neurst_like.tasks.common import asset, json_asset, json_bytes, mapped
from neurst_like.tasks.inference import Columns, Outputs, Predictor, Vocabulary, traced
from neurst_like.tasks.recommender.entities import Entities, filled
from neurst_like.tasks.recommender.model import factorisation
from neurst_like.tasks.recommender.ranking import best_items
from neurst_like.tasks.settings import require_counts, require_fractions
from neurst_like.tasks.tables.serving import checked, spellings
from neurst_like.tasks.tables.splitting import table_split

_NAMES, _ARRAYS = "recommender.json", "recommender.safetensors"
_VERSION = 2


@dataclasses.dataclass(frozen=True)
class _Known:
    """What the model is no use without. `seen` has the table's (user, item) pairs, sorted."""

    users: Entities
    items: Entities
    seen: np.ndarray
    offset: float
    clicks: bool


class RecommenderTask(Task):
    """Ratings are scored by RMSE and MAE, and clicks by AUC.

    Args:
        path: A table with a row for each rating or click.
        user: The column of users.
        item: The column of items.
        rating: The column of ratings. One of only 0 and 1 is read as clicks. With None, every
            row is a click, and is told apart from `negatives` items drawn at random.
        user_features: A table with the column `user`. Its other columns are side features.
        item_features: The same for items.
        width: The number of factors.
        l2: The penalty on the squares of the vectors that an example looks up.
        negatives: See `rating`.
        top_k: How many items `predict` gives each user.
        validation_fraction: The share of the rows to hold out, if none are marked as validation.
        categorical: Columns of the tables of features that are categories, whatever they hold.
        exclude: Columns of those tables to leave out.

    The other arguments are those of `read_table`, which docs/data.md describes.
    """

    def __init__(
        self,
        path: Tables,
        user: str = "user",
        item: str = "item",
        rating: str | None = "rating",
        user_features: Tables = None,
        item_features: Tables = None,
        width: int = 32,
        l2: float = 0.1,
        negatives: int = 4,
        top_k: int = 10,
        validation_fraction: float = 0.2,
        categorical: Sequence[str] = (),
        exclude: Sequence[str] = (),
        decimal: str | None = None,
        encoding: str | None = None,
        date_order: str | None = None,
    ) -> None:
        require_counts("RecommenderTask", width=width, negatives=negatives, top_k=top_k)
        require_fractions("RecommenderTask", l2=l2, validation_fraction=validation_fraction)
        self._path, self._rating = held(path), rating
        self._user, self._item = column_name(user), column_name(item)
        self._side_paths = {self._user: held(user_features), self._item: held(item_features)}
        self._width, self._l2, self._top_k = width, l2, top_k
        self._negatives = 0 if rating else negatives
        self._fraction = validation_fraction
        self._categorical, self._exclude = {*column_names(categorical)}, {*column_names(exclude)}
        self._encoding, self._version = encoding, _VERSION
        options: dict[str, Any] = {
            "decimal": decimal,
            "encoding": encoding,
            "date_order": date_order,
        }
        # Ids are names, so `007` is not `7`, nor `a` `A`.
        self._read: Callable[..., Indexed] = functools.partial(
            read_table, merge_spellings=False, **options
        )
        self._rows = functools.cache(self._encoded)
        self._predictor = Predictor(
            lambda model: traced(
                functools.partial(self._best, model), tf.TensorSpec([None], tf.int32)
            )
        )

    def build_model(self) -> keras.Model:
        known = self._known
        l2 = self._l2 / (1 + self._negatives)  # The loss is a mean over an example's items.
        return factorisation(known.users, known.items, self._width, l2, known.offset)

    def data(self, split: str) -> Source | None:
        return table_split(self._rows, self._has, split, self._fraction)

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, None]:
        known, (x, y) = self._known, batch
        user, item, y = x["user"][:, None], x["item"][:, None], y[:, None]
        if self._negatives:
            shape = (tf.shape(item)[0], self._negatives)
            drawn = keras.random.randint(shape, 1, len(known.items), seed=seed)
            item, y = tf.concat([item, drawn], 1), tf.pad(y, [(0, 0), (0, self._negatives)])
        return known.users.inputs("user", user) | known.items.inputs("item", item), y, None

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        logistic = keras.losses.BinaryCrossentropy(from_logits=True)
        return summed_loss(
            logistic if self._known.clicks else get_loss("mse"), y, prediction, weight
        )

    def metrics(self) -> Sequence[keras.Metric]:
        if self._known.clicks:
            return [keras.metrics.AUC(from_logits=True, name="auc")]
        return [keras.metrics.RootMeanSquaredError("rmse"), keras.metrics.MeanAbsoluteError("mae")]

    def inputs(self, path: str) -> Source:
        table = self._read(path, categorical=[self._user], numeric=[])
        names = filled(table.read(np.arange(len(table)))[self._user], self._user, table)
        columns = {"name": names, "user": self._known.users.ids(names)}
        return mapped(table, lambda _, rows: {key: x[rows] for key, x in columns.items()})

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        x = batch if isinstance(batch, Mapping) else batch[0]
        names = x["name"] if "name" in x else [self._known.users.names[i] for i in x["user"]]
        return {"user": list(names)} | self._predictor(model, x["user"])

    def serving(self, model: keras.Model) -> Any:
        users = Vocabulary(self._known.users.names)

        def serve(names: tf.Tensor) -> Outputs:
            names = spellings(names)
            names = checked(names, tf.equal(names, ""), "The name of a user is empty.")
            return {"user": names} | self._best(model, tf.maximum(users.find(names), 0))

        return traced(serve, tf.TensorSpec([None], tf.string, "user"))

    def assets(self) -> Mapping[str, bytes]:
        known, arrays = self._known, {"seen": self._known.seen}
        facts: dict[str, Any] = {"offset": known.offset, "clicks": known.clicks}
        facts["version"] = self._version
        for role, entities in (("users", known.users), ("items", known.items)):
            facts[role] = entities.names
            arrays |= {f"{role}/{kind}": values for kind, values in entities.features.items()}
        return {_NAMES: json_bytes(facts), _ARRAYS: safetensors.numpy.save(arrays)}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        facts = json_asset(assets, _NAMES)
        self._version = facts.get("version", 1)
        try:
            arrays = safetensors.numpy.load(asset(assets, _ARRAYS))
        except safetensors.SafetensorError as error:
            raise ConfigError(f"assets/{_ARRAYS} is damaged ({error}). Restore it.") from error

        def entities(role: str) -> Entities:
            kinds = [kind for kind in ("numeric", "categorical") if f"{role}/{kind}" in arrays]
            return Entities(facts[role], {kind: arrays[f"{role}/{kind}"] for kind in kinds})

        self._known = _Known(
            entities("users"), entities("items"), arrays["seen"], facts["offset"], facts["clicks"]
        )

    def _best(self, model: keras.Model, ids: tf.Tensor) -> Outputs:
        known = self._known
        return best_items(
            model, known.users, known.items, known.seen, known.offset, ids, self._top_k
        )

    def _has(self, split: str) -> bool:
        names = [self._user, self._item]
        return self._version > 1 and has_split(self._path, split, names, self._encoding)

    def _table(self, split: str) -> Indexed:
        # The runs of version 1 trained on all files, whatever their names.
        options = {"classify": False, "numeric": [], "split": split if self._version > 1 else "all"}
        return self._read(self._path, self._rating, categorical=[self._user, self._item], **options)

    def _columns(self, table: Indexed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each row's user and item, by name, and its rating."""
        batch = table.read(np.arange(len(table)))
        x, y = batch if self._rating else (batch, np.ones(len(table)))
        user, item = (filled(x[name], name, table) for name in (self._user, self._item))
        return user, item, y.astype(np.float32)

    @functools.cached_property
    def _sides(self) -> dict[str, Indexed]:
        paths = {key: path for key, path in self._side_paths.items() if path}
        headers = {
            key: set(TableFile(table_files(path)[0], [key], self._encoding).names)
            for key, path in paths.items()
        }
        for name in sorted((self._categorical | self._exclude).difference(*headers.values())):
            raise ConfigError(f"No table of features has the column '{name}'. Check its name.")
        return {
            key: self._read(
                path,
                categorical=sorted({key, *self._categorical & headers[key]}),
                exclude=sorted(self._exclude & headers[key]),
            )
            for key, path in paths.items()
        }

    @functools.cached_property
    def _known(self) -> _Known:
        user, item, y = self._columns(table := self._table("train"))
        users = Entities.of(user, self._sides.get(self._user), self._user)
        items = Entities.of(item, self._sides.get(self._item), self._item)
        seen = np.unique(np.stack([users.ids(user), items.ids(item)], 1), axis=0)
        if self._rating and y.min() == y.max():
            raise ConfigError(
                f"Every value in the column '{self._rating}' is {y[0]:g}. For a table of clicks "
                "alone, set RecommenderTask.rating = None."
            )
        if np.isin(y, (0, 1)).all():
            return _Known(users, items, seen, 0.0, clicks=True)
        trained_on = table_split(lambda _: table, self._has, "train", self._fraction)
        assert trained_on is not None
        mean = trained_on.read(np.arange(len(trained_on)))[1].mean(dtype=float)
        return _Known(users, items, seen, float(mean), clicks=False)

    def _encoded(self, split: str) -> Source:
        user, item, y = self._columns(table := self._table(split))
        if self._known.clicks and not np.isin(y, (0, 1)).all():
            raise ConfigError(
                f"The column '{self._rating}' has only 0 and 1 in training, and other values in "
                f"the {split} rows. Write all splits alike."
            )
        users, items = self._known.users.ids(user), self._known.items.ids(item)
        tables = table, *self._sides.values()
        return Indexed(
            len(y),
            lambda rows: ({"user": users[rows], "item": items[rows]}, y[rows]),
            key_of(*(table.fingerprint() for table in tables)),
            summaries=summaries_of(*tables),
        )
