"""A small BERT: it learns to fill in the tokens that are hidden from it."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.api.source import Source
from neurst_like.errors import ConfigError
from neurst_like.readers.files import Locations
from neurst_like.readers.tables.columns import holds_tables
from neurst_like.tasks.inference import TEXT, Columns, Outputs, Predictor, traced
from neurst_like.tasks.settings import require_fractions
from neurst_like.tasks.text import corpus
from neurst_like.tasks.text.base import TextTask
from neurst_like.tasks.text.tokenizer import END, MASK, Tokens, joined
from neurst_like.tasks.text.transformer import Transformer, encoder_model, encoder_of
from neurst_like.tasks.text.windows import states_of


class MaskedLMTask(TextTask):
    """Cross-entropy and accuracy over the hidden tokens. Each line or row is an example.

    Args:
        path: Text files or tables. Names such as `val.txt` and `test.txt` give their splits.
        transformer: The model's sizes.
        vocabulary_size: The most pieces in the vocabulary.
        max_length: In tokens. The data's longer lines are cut; new text is read in windows.
        mask_rate: The share of tokens to predict.
        validation_fraction: The share to hold out, if there are no validation files.
        encoding: Of the files, if it can't be detected.
        text: A table's column of text.
    """

    def __init__(
        self,
        path: Locations,
        transformer: Transformer,
        vocabulary_size: int = 8000,
        max_length: int = 128,
        mask_rate: float = 0.15,
        validation_fraction: float = 0.05,
        encoding: str | None = None,
        text: str = "text",
    ) -> None:
        super().__init__(path, transformer, vocabulary_size, max_length, validation_fraction)
        require_fractions("MaskedLMTask", mask_rate=mask_rate)
        if not mask_rate:
            raise ConfigError(
                "MaskedLMTask.mask_rate is 0, which leaves nothing to learn. Raise it."
            )
        self._mask_rate = mask_rate
        self._encoding = encoding
        self._column = text
        self._filler = Predictor(self.serving)

    def read(self, split: str) -> Source | None:
        if holds_tables(self.path):
            return corpus.columns_of(self.path, [self._column], split, self._encoding, True)
        return corpus.lines_of(self.path, split, self._encoding)

    def build_model(self) -> keras.Model:
        return encoder_model(self.transformer, len(self.pieces), self.max_length)

    def data(self, split: str) -> Source | None:
        text = self.text(split)
        return None if text is None else self.tokens(text, f"the {split} set")

    def prepare(self, batch: Any, seed: Any, training: bool) -> tuple[Any, Any, Any]:
        # Drawn for the longest length, so that a token's fate doesn't depend on the padding.
        shape, length = (tf.shape(batch)[0], self.max_length), tf.shape(batch)[1]
        draw = keras.random.uniform(shape, seed=seed)[:, :length] / self._mask_rate
        chosen = (draw < 1) & (batch > MASK)
        shown = MASK
        # BERT's rule: a tenth become a random token and a tenth stay. Not in evaluation, where a
        # token that stays would inflate the accuracy.
        if training:
            random = keras.random.randint(shape, MASK + 1, len(self.pieces), seed=seed)[:, :length]
            shown = tf.where(draw < 0.8, MASK, tf.where(draw < 0.9, random, batch))
        return tf.where(chosen, shown, batch), batch, tf.cast(chosen, tf.float32)

    def metrics(self) -> Sequence[keras.Metric]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: Any
    ) -> None:
        # Flat, since Keras would average each row first, and so weigh a token by its row's width.
        logits = tf.reshape(prediction, (-1, prediction.shape[-1]))
        super().update_metrics(metrics, tf.reshape(y, [-1]), logits, tf.reshape(weight, [-1]))

    def outputs(self, model: keras.Model) -> Any:
        fill = self._filling(model)

        def on_ids(padded: tf.Tensor) -> Outputs:
            ids = tf.ragged.boolean_mask(padded, (padded > 0) & tf.not_equal(padded, END))
            return fill(Tokens(ids, ids.with_values(self.pieces.texts(ids.values))))

        return on_ids

    def inputs(self, path: str) -> Source:
        return corpus.lines_to_predict(path, self._column, self._encoding)

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        # Lines from `inputs` are still text, since SentencePiece would spell `<mask>` out.
        return (self._filler if batch.dtype == object else self._predictor)(model, batch)

    def serving(self, model: keras.Model) -> Any:
        fill = self._filling(model)
        return traced(lambda text: fill(self.pieces.encode(text, masks=True)), TEXT)

    def _filling(self, model: keras.Model) -> Callable[[Tokens], Outputs]:
        encoder, embedding = encoder_of(model), model.get_layer("embedding")

        def fill(tokens: Tokens) -> Outputs:
            ids, texts = tokens
            states = states_of(lambda x: encoder(x, training=False), ids, self.max_length)
            states = tf.cast(states, tf.float32)
            masks = tf.where(tf.equal(ids.values, MASK))
            logits = embedding(tf.gather_nd(states[:, :-1].values, masks), reverse=True)
            guesses = self.pieces.texts(tf.argmax(logits[:, MASK + 1 :], -1) + MASK + 1)
            texts = texts.with_values(tf.tensor_scatter_nd_update(texts.values, masks, guesses))
            return {"text": joined(texts), "embedding": tf.reduce_mean(states, 1)}

        return fill
