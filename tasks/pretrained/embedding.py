"""A vector for each text, from a pretrained encoder that is fine-tuned with in-batch negatives."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.readers.files import Locations
from neurst_like.readers.indexed import in_order
from neurst_like.readers.tables.columns import holds_tables
from neurst_like.readers.text.columns import TextSource, read_text_columns
from neurst_like.tasks.common import split_of
from neurst_like.tasks.inference import Columns, Outputs
from neurst_like.tasks.pretrained.encoder import EncoderTask, without_empty_rows
from neurst_like.tasks.pretrained.pairs import PairColumns, partners

_VECTORS = ("embedding", "positive_embedding", "negative_embedding")
_ROWS_AT_ONCE = 256

Keys = Sequence[Any]
"""Vectors of int64, with a row for each example. The first is its label, or else a hash of its
text. Then come the hashes of its text, its positive, and any negative."""


class EmbeddingTask(EncoderTask):
    """Each text has to pick its positive from among the positives and negatives of its batch.

    The loss is InfoNCE on cosines, as sentence-transformers' `MultipleNegativesRankingLoss` is.

    Args:
        path: A table, or a folder of tables whose names give their splits.
        backbone: A KerasHub preset, an `hf://` name or a folder.
        text: The column of texts. By default `anchor`, or else `text`.
        positive: The column of the texts that go with them. By default `positive`, if it exists.
        negative: A column of texts that don't. By default `negative`, if it exists.
        label: In place of `positive`: each text is paired with another of its label. By default,
            a column with a usual name, such as `label` or `category`.
        temperature: What the cosines are divided by.
        max_length: In tokens. Longer texts are cut and marked.
        validation_fraction: The share to hold out, if there is no validation table.
        merge_spellings: Whether labels that differ only in case or spacing are one.
        encoding: Of the files, if it can't be detected.
    """

    def __init__(
        self,
        path: Locations,
        backbone: str | os.PathLike[str],
        text: str | None = None,
        positive: str | None = None,
        negative: str | None = None,
        label: str | None = None,
        temperature: float = 0.05,
        max_length: int = 128,
        validation_fraction: float = 0.05,
        merge_spellings: bool | None = None,
        encoding: str | None = None,
    ) -> None:
        super().__init__(path, backbone, max_length, validation_fraction, encoding)
        if type(temperature) not in (int, float) or not 0 < temperature < math.inf:
            raise ConfigError(
                f"EmbeddingTask.temperature must be a number above 0, not {temperature!r}."
            )
        self._named = PairColumns(text, positive, negative, label)
        self._temperature = temperature
        self._merge_spellings = merge_spellings
        self._pairs = functools.cache(self._tokenised)

    def build_model(self) -> keras.Model:
        inputs, mean = self.mean_of_tokens()
        unit = keras.layers.UnitNormalization(dtype="float32", name="embedding")
        return keras.Model(inputs, unit(mean), name="text_embedder")

    def data(self, split: str) -> Source | None:
        return self._pairs(split)

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        inputs, keys = batch
        sides, weights = zip(*map(without_empty_rows, inputs), strict=True)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *sides), keys, weights[0]

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        anchors, *candidates = tf.split(prediction, len(y) - 1)
        cosines = [tf.reduce_sum(anchors * candidates[0], 1, keepdims=True)]
        for side, vectors in enumerate(candidates):
            is_match, is_copy = _relations(y, y, side)
            is_negative = ~is_match & ~is_copy & (weight > 0)
            cosine = tf.matmul(anchors, vectors, transpose_b=True)
            cosines.append(tf.where(is_negative, cosine, -math.inf))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
            tf.zeros_like(y[0]), tf.concat(cosines, 1) / self._temperature
        )
        return tf.reduce_sum(losses * weight), tf.reduce_sum(weight)

    def score(self, split: str, predictions: Mapping[str, Sequence[Any]]) -> Mapping[str, float]:
        """`accuracy`: how often a text's nearest candidate, in the whole split, is a match."""
        source = self.data(split)
        assert source is not None
        batches = (source.read(rows)[1] for rows in in_order(len(source), _ROWS_AT_ONCE))
        keys = theirs = [np.concatenate(column) for column in zip(*batches, strict=True)]
        anchors, *others = (np.asarray(predictions[n]) for n in _VECTORS if n in predictions)
        if self._columns.label:  # The candidates are the texts themselves.
            others, theirs = [anchors], [keys[0], keys[1], keys[1]]
        candidates, hits = np.concatenate(others), []
        for rows in in_order(len(source), _ROWS_AT_ONCE):
            own = [key[rows] for key in keys]
            sides = [_relations(own, theirs, side) for side in range(len(others))]
            is_match, is_copy = np.concatenate(sides, 2)
            nearest = np.where(is_copy, -np.inf, anchors[rows] @ candidates.T).argmax(1)
            is_match &= ~is_copy
            hits.extend(is_match[np.arange(len(rows)), nearest][is_match.any(1)])
        return {"accuracy": float(np.mean(hits))} if hits else {}

    def inputs(self, path: str) -> Source:
        column = self._named.text_in(path, self.encoding) if holds_tables(path) else ""
        return self.raw_inputs(path, column)

    def outputs(self, model: keras.Model, x: Any) -> Outputs:
        return {"embedding": model(x, training=False)}

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        if not isinstance(batch, tuple):
            return super().predict(model, batch)
        sides = zip(_VECTORS[: len(self._columns.texts)], batch[0], strict=False)
        return {name: self._on_tokens(model, x)["embedding"] for name, x in sides}

    @functools.cached_property
    def _columns(self) -> PairColumns:
        return self._named.found_in(self.path, self.encoding)

    def _table(self, split: str) -> TextSource | None:
        return read_text_columns(
            self.path,
            self._columns.texts,
            split,
            label=self._columns.label or False,
            merge_spellings=self._merge_spellings,
            encoding=self.encoding,
        )

    def _tokenised(self, split: str) -> Source | None:
        if (table := split_of(self._table, split, self.fraction)) is None:
            return None
        # A side is a column's tokens, and which of its rows each example takes.
        every_row, labels = np.arange(len(table)), None
        sides = [(self.tokenizer.encoded(table, name), every_row) for name in self._columns.texts]
        if self._columns.label:
            labels = table.read(every_row)["label"].astype(np.int64)
            if split == "train":
                self._require_pairs_and_negatives(labels)
            sides.append((sides[0][0], partners(labels)))

        def look_up(rows: np.ndarray) -> Batch:
            # Padded together, since the model takes all sides in one call.
            x = self.model_input([ids for texts, at in sides for ids in texts.read(at[rows])])
            kept = (ids[mask > 0] for ids, mask in zip(*x.values(), strict=True))
            # Unlike a string's, the hash of a tuple of integers is the same in every process.
            hashes = np.array([hash(tuple(ids.tolist())) for ids in kept], np.int64)
            places = np.arange(len(hashes)).reshape(len(sides), len(rows))
            inputs = tuple({name: x[name][side] for name in x} for side in places)
            return inputs, (hashes[places[0]] if labels is None else labels[rows], *hashes[places])

        lengths = np.array([texts.lengths[at] for texts, at in sides]) + self.marks
        key = [texts.fingerprint for texts, _ in sides]
        return self.sequences(table, split, look_up, lengths.max(0), lengths[0], *key)

    def _require_pairs_and_negatives(self, labels: np.ndarray) -> None:
        count, column = len(np.unique(labels)), self._columns.label
        if count == 1:
            raise ConfigError(
                f"The column '{column}' has only one label to train on. It needs two."
            )
        if count == len(labels):
            raise ConfigError(
                f"No two training rows have the same '{column}', so there are no pairs. If that "
                "column has the texts that go with the others, name it as EmbeddingTask.positive."
            )


def _relations(own: Keys, theirs: Keys, side: int) -> tuple[tf.Tensor, tf.Tensor]:
    """For each text of `own` and each candidate of `theirs`: is that a match, and is it a copy?

    The candidates are the positives if `side` is 0, and the negatives if it is 1. A match is the
    text's own positive, or that of an example with the same text or label.
    """
    group, text, positive = (key[:, tf.newaxis] for key in own[:3])
    candidate = theirs[2 + side]
    is_match = tf.equal(positive, candidate)
    if side == 0:
        is_match |= tf.equal(group, theirs[0])
    return is_match, tf.equal(text, candidate)
