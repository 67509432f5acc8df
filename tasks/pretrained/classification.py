"""A class for each text, from a pretrained encoder."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.keras_terms import summed_loss
from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers.files import Locations
from neurst_like.readers.text.columns import TextSource, read_text_columns
from neurst_like.tasks.common import json_asset, json_bytes, split_of
from neurst_like.tasks.inference import Outputs, classified
from neurst_like.tasks.pretrained.encoder import EncoderTask, without_empty_rows

_ASSET = "classes.json"
# A rate that is safe for the backbone is far too low for a new head. Under Adam, scaling the
# head's input by this factor acts as a rate that is so many times higher.
_HEAD_SPEED = 10.0
_MOST_CLASSES_OF_ONE_ROW = 100


class TextClassificationTask(EncoderTask):
    """Cross-entropy and accuracy, from a linear head on the mean of the backbone's outputs.

    Args:
        path: A table, or a folder of tables whose names give their splits.
        backbone: A KerasHub preset, an `hf://` name or a folder.
        text: The column of text.
        label: The column of labels. By default, the only other one, or one with a usual name.
        max_length: In tokens. Longer texts are cut and marked.
        validation_fraction: The share to hold out, if there is no validation table.
        merge_spellings: Whether labels that differ only in case or spacing are one class.
        encoding: Of the files, if it can't be detected.
    """

    def __init__(
        self,
        path: Locations,
        backbone: str | os.PathLike[str],
        text: str = "text",
        label: str | None = None,
        max_length: int = 128,
        validation_fraction: float = 0.05,
        merge_spellings: bool | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, backbone, max_length, validation_fraction, encoding)
        self._text = text
        self._options: dict[str, Any] = {"label": label or True, "merge_spellings": merge_spellings}
        self._loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @functools.cached_property
    def classes(self) -> list[str]:
        if (train := self._table("train", None)) is None:
            raise ConfigError(f"{self.path} has only validation or test rows. Add a training set.")
        if len(train.classes) < 2:
            raise ConfigError(f"{self.path} has only the label '{train.classes[0]}'. It needs two.")
        if len(train.classes) == len(train) > _MOST_CLASSES_OF_ONE_ROW:
            raise ConfigError(
                f"No two rows of {self.path} have the same label, so they look like ids. Add a "
                "column of labels, or name it as TextClassificationTask.label."
            )
        return list(train.classes)

    def build_model(self) -> keras.Model:
        (inputs, x), layers = self.mean_of_tokens(), keras.layers
        x = layers.LayerNormalization(center=False, scale=False, name="standardise")(x)
        x = layers.Rescaling(_HEAD_SPEED, name="head_speed")(x)
        head = layers.Dense(
            len(self.classes), kernel_initializer="zeros", dtype="float32", name="logits"
        )
        return keras.Model(inputs, head(x), name="text_classifier")

    def data(self, split: str) -> Source | None:
        table = split_of(lambda name: self._table(name, self.classes), split, self.fraction)
        if table is None:
            return None
        texts = self.tokenizer.encoded(table, self._text)

        def look_up(rows: np.ndarray) -> Batch:
            return self.model_input(texts.read(rows)), table.read(rows)["label"]

        lengths = texts.lengths + self.marks
        return self.sequences(table, split, look_up, lengths, lengths, texts.fingerprint)

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        x, weight = without_empty_rows(batch[0])
        return x, batch[1], weight

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return summed_loss(self._loss, y, prediction, weight)

    def metrics(self) -> Sequence[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def inputs(self, path: str) -> Source:
        return self.raw_inputs(path, self._text)

    def outputs(self, model: keras.Model, x: Any) -> Outputs:
        return classified(model(x, training=False), self.classes)

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: json_bytes(self.classes), **super().assets()}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self.classes = json_asset(assets, _ASSET)
        super().use_assets(assets)

    def _table(self, split: str, classes: Sequence[str] | None) -> TextSource | None:
        return read_text_columns(
            self.path, [self._text], split, classes=classes, encoding=self.encoding, **self._options
        )
