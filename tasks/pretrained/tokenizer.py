"""A pretrained model's tokenizer: in a run's assets, over a whole source, and in an export."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.tasks.common import json_asset, json_bytes
from neurst_like.tasks.pretrained.encoded import Encoded
from neurst_like.tasks.pretrained.presets import from_preset, keras_hub, loading

_FOLDER = "tokenizer/"
_CONFIG = "tokenizer.json"


class Tokenizer:
    """A KerasHub tokenizer, made from the files that `assets` holds.

    Attributes:
        start, end: The ids that go before and after a text: one each, or none.
        stops: Every id that ends a generation.
    """

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        keras_hub()  # The import tells Keras of its classes.
        self.assets = {n: data for n, data in assets.items() if n.startswith((_FOLDER, _CONFIG))}
        self.layer = keras.saving.deserialize_keras_object(json_asset(assets, _CONFIG))
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self.assets.items():
                Path(folder, Path(name).name).write_bytes(data)
            self.layer.load_assets(folder)
        marks = (getattr(self.layer, f"{mark}_token_id", None) for mark in ("start", "end"))
        self.start, self.end = ([] if mark is None else [mark] for mark in marks)
        self.stops = self.end

    @staticmethod
    def is_in(assets: Mapping[str, bytes]) -> bool:
        return any(name.startswith((_FOLDER, _CONFIG)) for name in assets)

    @classmethod
    def of_preset(cls, preset: str) -> Self:
        layer = from_preset(keras_hub().tokenizers.Tokenizer, preset, name="tokenizer")
        with loading(preset, "Tokenizer"), tempfile.TemporaryDirectory() as folder:
            layer.save_assets(folder)
            files = {_FOLDER + path.name: path.read_bytes() for path in Path(folder).iterdir()}
            return cls(files | {_CONFIG: json_bytes(keras.saving.serialize_keras_object(layer))})

    @property
    def resources(self) -> list[Any]:
        """The look-up tables and the like that `encode` and `decode` use, for an export."""
        kinds = tf.Module | tf.saved_model.experimental.TrackableResource
        return [part for part in vars(self.layer).values() if isinstance(part, kinds)]

    def encode(self, text: tf.Tensor) -> tf.RaggedTensor:
        """In a graph: the ids of each string, with no marks around them."""
        return tf.cast(self.layer(text), tf.int32)

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        """In a graph: text. A model may stop within a character, which then becomes U+FFFD."""
        return tf.strings.unicode_transcode(self.layer.detokenize(ids), "UTF-8", "UTF-8")

    def for_export(self, most_tokens: int) -> Self:
        """What has `encode` and `decode` in ops that a SavedModel can hold."""
        return self

    def encoded(self, source: Source, column: str | None, suffix: str = "") -> Encoded:
        """Encodes `column`, or a source of plain strings, with `suffix` after each: once a host."""
        # Traced, as in an export: called eagerly, KerasHub's tokenizers run other code.
        traced = tf.function(self.encode, input_signature=[tf.TensorSpec([None], tf.string)])

        def encode(batch: Batch) -> list[np.ndarray]:
            ids = traced((batch[column] if column else batch) + suffix)
            return np.split(ids.values, ids.row_splits[1:-1])

        files = [hashlib.sha256(self.assets[name]).hexdigest() for name in sorted(self.assets)]
        return Encoded.of(source, encode, column, suffix, files)


def padded(rows: list[list[int]]) -> np.ndarray:
    return keras.utils.pad_sequences(rows, padding="post")


def between(before: list[int], ids: tf.RaggedTensor, after: list[int]) -> tf.RaggedTensor:
    """In a graph: each row of `ids`, with the same ids before and after it."""
    marks = [tf.tile(tf.constant([m], tf.int32), [ids.nrows(), 1]) for m in (before, after)]
    return tf.concat([marks[0], ids, marks[1]], 1)
