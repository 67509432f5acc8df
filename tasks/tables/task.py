"""A number or a class for each row of a table."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.keras_terms import get_loss, summed_loss
from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema, read_table
from neurst_like.readers.tables.held import Tables, held
from neurst_like.readers.tables.source import column_names, has_split
from neurst_like.tasks.common import json_asset, json_bytes, mapped
from neurst_like.tasks.inference import Columns, Outputs, Predictor, classified, traced
from neurst_like.tasks.settings import require_counts, require_fractions
from neurst_like.tasks.tables import serving
from neurst_like.tasks.tables.model import table_model
from neurst_like.tasks.tables.splitting import table_split

_ASSET = "schema.json"


class TableTask(Task):
    """Regression, with R², MAE and RMSE; or classification, with accuracy.

    Args:
        path: The table: its path, or one in memory, such as a DataFrame.
        target: The column to predict.
        validation_fraction: The share of the rows to hold out, if none are marked as validation.
        units: Of each hidden layer.
        dropout: After each hidden layer.
        max_categories: How many of each column's commonest categories to keep. By default, all.

    The other arguments are those of `read_table`, which docs/data.md describes.
    """

    def __init__(
        self,
        path: Tables,
        target: str,
        numeric: Sequence[str] | None = None,
        categorical: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        classify: bool | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        validation_fraction: float = 0.2,
        units: Sequence[int] = (128, 128),
        dropout: float = 0.0,
        merge_spellings: bool | None = None,
        date_order: str | None = None,
        max_categories: int | None = None,
    ) -> None:
        require_fractions("TableTask", validation_fraction=validation_fraction, dropout=dropout)
        if not target or not isinstance(target, str):
            raise ConfigError(f"TableTask.target is {target!r}. Give the name of one column.")
        if not isinstance(units, list | tuple):
            raise ConfigError(f"TableTask.units is {units!r}. Give a list, such as [128, 128].")
        for count in units:
            require_counts("TableTask", units=count)
        if max_categories is not None:
            require_counts("TableTask", max_categories=max_categories)
        self._path = held(path)
        self._target = target
        self._read = functools.partial(
            read_table, decimal=decimal, encoding=encoding, date_order=date_order
        )
        self._encoding, self._max_categories = encoding, max_categories
        # The runs of version 1 trained on all files, whatever their names.
        self._is_one_table = False
        self._kinds: dict[str, Any] = {
            "numeric": numeric,
            "categorical": categorical,
            "exclude": exclude,
            "classify": classify,
            "merge_spellings": merge_spellings,
        }
        self._fraction = validation_fraction
        self._layers = units, dropout
        self._predictor = Predictor(self._on_encoded)

    def build_model(self) -> keras.Model:
        return table_model(self._schema, *self._layers)

    def data(self, split: str) -> Source | None:
        if (rows := self._rows(split)) is None:
            return None
        encoded = self._schema.encoded(rows, standardise=False)
        if origin := self._schema.target_origin:  # Now, since a step takes only float32.
            return mapped(encoded, lambda batch, _: (batch[0], np.float32(batch[1] - origin)))
        return encoded

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, None]:
        x, y = batch
        return self._used(x), y if self._schema.classes else y[:, tf.newaxis], None

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if self._schema.classes:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            return summed_loss(loss, y, prediction, weight)
        return summed_loss(get_loss("mse"), *self._standardised(y, prediction), weight)

    def metrics(self) -> Sequence[keras.Metric]:
        if self._schema.classes:
            return [keras.metrics.SparseCategoricalAccuracy("accuracy")]
        return [
            keras.metrics.R2Score(name="r2_score"),
            keras.metrics.MeanAbsoluteError("mae"),
            keras.metrics.RootMeanSquaredError("rmse"),
        ]

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: Any
    ) -> None:
        for metric in metrics:
            # R² subtracts sums of squares, which float32 can't do far from zero.
            is_r2 = isinstance(metric, keras.metrics.R2Score)
            pair = self._standardised(y, prediction) if is_r2 else (y, prediction)
            metric.update_state(*pair, sample_weight=weight)

    def inputs(self, path: str) -> Source:
        return self._schema.encoded(self._read(path, schema=self._schema), standardise=False)

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        return self._predictor(model, self._used(batch if isinstance(batch, Mapping) else batch[0]))

    def serving(self, model: keras.Model) -> Any:
        return traced(
            lambda columns: self._outputs(model, serving.encoded(self._schema, columns)),
            serving.column_specs(self._schema),
        )

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: json_bytes(dataclasses.asdict(self._schema))}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        # A schema of version 1 left this to the config.
        merged = {"merge_spellings": self._kinds["merge_spellings"] is not False}
        schema = self._schema = TableSchema(**merged | json_asset(assets, _ASSET))
        self._kinds = self._kinds | {"schema": schema}
        self._is_one_table = schema.version == 1

    @functools.cached_property
    def _schema(self) -> TableSchema:
        train = self._rows("train")
        assert train is not None
        return TableSchema.fit(train, self._max_categories)

    @functools.cached_property
    def _table(self) -> Source:
        split = "all" if self._is_one_table else "train"
        return self._read(self._path, self._target, split=split, **self._kinds)

    def _rows(self, split: str) -> Source | None:
        def read(name: str) -> Source:
            if name == "train":
                return self._table
            return self._read(self._path, self._target, split=name, schema=self._schema)

        def has(name: str) -> bool:
            listed = [self._target, *column_names(self._kinds["categorical"])]
            return not self._is_one_table and has_split(self._path, name, listed, self._encoding)

        return table_split(read, has, split, self._fraction)

    def _used(self, x: Mapping[str, Any]) -> dict[str, Any]:
        return {name: group for name, group in x.items() if group.shape[1]}

    def _standardised(self, y: tf.Tensor, prediction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        mean, deviation = self._schema.target_mean, self._schema.target_deviation
        return (y - mean) / deviation, (prediction - mean) / deviation

    def _outputs(self, model: keras.Model, x: Any) -> Outputs:
        outputs, classes = model(x, training=False), self._schema.classes
        if classes:
            return classified(outputs, classes)
        if origin := self._schema.target_origin:
            outputs = tf.cast(outputs, tf.float64) + origin
        return {"prediction": outputs[:, 0]}

    def _on_encoded(self, model: keras.Model) -> Any:
        specs = {name: tf.TensorSpec(x.shape, x.dtype) for name, x in model.input.items()}
        return traced(functools.partial(self._outputs, model), specs)
