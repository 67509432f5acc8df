"""From a sentence in one language to the same in another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers import read_parallel_text, splits
from neurst_like.readers.files import Locations, find
from neurst_like.readers.tables.columns import holds_tables
from neurst_like.tasks.inference import CUT, TEXT, Columns, Outputs, traced, unmarked
from neurst_like.tasks.settings import require_counts
from neurst_like.tasks.text import corpus
from neurst_like.tasks.text.base import TextTask
from neurst_like.tasks.text.beam_search import beam_search
from neurst_like.tasks.text.bleu import bleu
from neurst_like.tasks.text.decoding import CachedDecoder
from neurst_like.tasks.text.tokenizer import END, START, with_end_marks
from neurst_like.tasks.text.transformer import Transformer, translation_model


class TranslationTask(TextTask):
    """Label-smoothed cross-entropy over the target's tokens, and sacreBLEU as `bleu`.

    Args:
        path: Files such as `train.en`, `train.de.gz` and `val.en`, or their folder; or tables.
        source_language: The extension of the files to translate, or the name of their column.
        target_language: Likewise, of their translations.
        transformer: The model's sizes.
        vocabulary_size: The most pieces in the vocabulary, which both languages share.
        max_length: In tokens. Longer training pairs are left out, and other text is cut and marked.
        label_smoothing: The share of each target that is spread over the vocabulary.
        beam_size: 1 is greedy.
        length_penalty: A translation's score is its log-probability / length ** this.
        validation_fraction: The share to hold out, if there are no validation files.
        encoding: Of the files, if it can't be detected.
    """

    def __init__(
        self,
        path: Locations,
        source_language: str,
        target_language: str,
        transformer: Transformer,
        vocabulary_size: int = 8000,
        max_length: int = 128,
        label_smoothing: float = 0.1,
        beam_size: int = 4,
        length_penalty: float = 1.0,
        validation_fraction: float = 0.03,
        encoding: str | None = None,
    ) -> None:
        super().__init__(
            path, transformer, vocabulary_size, max_length, validation_fraction, label_smoothing
        )
        require_counts("TranslationTask", beam_size=beam_size)
        if not isinstance(length_penalty, int | float) or not 0 <= length_penalty < math.inf:
            raise ConfigError(
                f"TranslationTask.length_penalty is {length_penalty!r}. Give 0 or more."
            )
        self._languages = source_language, target_language
        self._search = beam_size, length_penalty
        self._encoding = encoding

    def read(self, split: str) -> Source | None:
        files, sides = find(self.path), []
        suffixes = {f".{language}".lower() for language in self._languages}
        if suffixes.isdisjoint(file.suffix for file in files) and holds_tables(self.path):
            skip_empty = split == "train"
            return corpus.columns_of(self.path, self._languages, split, self._encoding, skip_empty)
        for language in self._languages:
            found = [file for file in files if file.suffix == f".{language}".lower()]
            if not found:
                raise ConfigError(
                    f"{self.path} has no file such as train.{language}, only such as "
                    f"{files[0].name}. Set TranslationTask.source_language and target_language "
                    "to the files' extensions."
                )
            chosen = splits.select(
                found, split, lambda f: splits.split_in(f.name), lambda f: f.path
            )
            sides.append({f.path.removesuffix(".gz").rpartition(".")[0]: f.path for f in chosen})
        sources, targets = sides
        if alone := sorted(sources.keys() ^ targets.keys()):
            raise ConfigError(
                f"{(sources | targets)[alone[0]]} has no file in the other language. "
                "Add one of the same name, or remove it."
            )
        if not sources:
            return None
        for stem in sources:  # JSON on one side only is what is to be translated, or to be written.
            if corpus.holds_records(find(targets[stem])[0]):
                corpus.require_plain_text(find(sources[stem]))
        return read_parallel_text(
            list(sources.values()),
            [targets[stem] for stem in sources],
            skip_empty=split == "train",
            encoding=self._encoding,
        )

    def build_model(self) -> keras.Model:
        return translation_model(self.transformer, len(self.pieces), self.max_length)

    def data(self, split: str) -> Source | None:
        if (text := self.text(split)) is None:
            return None
        require("sacrebleu", "text")  # Fail now, not at the first validation.
        return self.tokens(text, f"the {split} set", skip=split == "train")

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        source, target = batch
        before = tf.pad(target[:, :-1], [(0, 0), (1, 0)], constant_values=START)
        return {"source": source, "target": before}, target, tf.cast(target > 0, tf.float32)

    def outputs(self, model: keras.Model) -> Any:
        decoder = CachedDecoder(model)

        def translate(source: tf.Tensor) -> Outputs:
            cut = tf.math.count_nonzero(source, 1) > self.max_length
            source = tf.where(tf.equal(source, END), 0, source)[:, :-1]
            source = with_end_marks(source[:, : self.max_length - 1])
            lengths = tf.math.count_nonzero(source, 1, dtype=tf.int32)
            # An empty line is only its end mark, and so is its translation.
            limits = tf.where(lengths > 1, tf.minimum(2 * lengths + 10, self.max_length), 1)
            found = beam_search(decoder, source, limits, *self._search)
            return self.translations(found, limits) | {CUT: cut}

        return translate

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        if isinstance(batch, tuple):
            return unmarked(self._predictor(model, batch[0]))
        return self._predictor(model, batch)

    def score(self, split: str, predictions: Mapping[str, Sequence[Any]]) -> Mapping[str, float]:
        if (text := self.text(split)) is None:
            raise ConfigError(f"{self.path} has no {split} files to score against. Add them.")
        rows = np.flatnonzero(self.fits(text)) if split == "train" else np.arange(len(text))
        return {"bleu": bleu(predictions["translation"], text.read(rows)[1].tolist())}

    def inputs(self, path: str) -> Source:
        return self.overlong(corpus.lines_to_predict(path, self._languages[0], self._encoding))

    def serving(self, model: keras.Model) -> Any:
        translate = self.outputs(model)

        def serve(text: tf.Tensor) -> Outputs:
            ids = self.pieces.encode(text).ids[:, : self.max_length]
            return translate(with_end_marks(ids.to_tensor()))

        return traced(serve, TEXT)
