"""What the text tasks share: a vocabulary that travels with the model, and a loss over tokens."""

import abc
import functools
import logging
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.keras_terms import summed_loss
from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.errors import ConfigError
from neurst_like.readers import tokenize, train_vocabulary
from neurst_like.readers.files import Locations
from neurst_like.readers.indexed import in_order
from neurst_like.readers.tables.held import held
from neurst_like.tasks.common import asset, split_of
from neurst_like.tasks.inference import Outputs, Predictor, traced, with_cut_marks
from neurst_like.tasks.settings import require_counts, require_fractions, require_instance
from neurst_like.tasks.text.beam_search import Found
from neurst_like.tasks.text.tokenizer import Tokenizer
from neurst_like.tasks.text.transformer import Transformer

_ASSET = "sentencepiece.model"
_ROWS_AT_ONCE = 4096

_log = logging.getLogger(__name__)


class TextTask(Task):
    """A task whose model gives the logits of a token at each position."""

    def __init__(
        self,
        path: Locations,
        transformer: Transformer,
        vocabulary_size: int,
        max_length: int,
        validation_fraction: float,
        label_smoothing: float = 0.0,
    ) -> None:
        name = type(self).__name__
        require_instance(f"{name}.transformer", transformer, Transformer)
        require_counts(name, vocabulary_size=vocabulary_size, max_length=max_length)
        require_fractions(
            name, validation_fraction=validation_fraction, label_smoothing=label_smoothing
        )
        self.path = held(path)
        self.transformer = transformer
        self.max_length = max_length
        self._vocabulary_size = vocabulary_size
        self._fraction = validation_fraction
        self._loss = keras.losses.CategoricalCrossentropy(True, label_smoothing)
        self._predictor = Predictor(
            lambda model: traced(self.outputs(model), tf.TensorSpec([None, None], tf.int32))
        )

    @abc.abstractmethod
    def read(self, split: str) -> Source | None:
        """The text that the data has for `split`."""

    @abc.abstractmethod
    def outputs(self, model: keras.Model) -> Any:
        """A function from a batch of ids to what both `predict` and an export give."""

    def text(self, split: str) -> Source | None:
        return split_of(self.read, split, self._fraction)

    @functools.cached_property
    def pieces(self) -> Tokenizer:
        if (train := self.text("train")) is None:
            raise ConfigError(f"{self.path} has only validation or test text. Add a training set.")
        return Tokenizer(train_vocabulary(train, self._vocabulary_size, keep_characters=True))

    def fits(self, text: Source) -> np.ndarray:
        """Whether each example is within `max_length`."""
        return np.asarray(self.overlong(text).lengths) <= self.max_length

    def overlong(self, text: Source) -> Source:
        """`text` as ids, cut one token past `max_length`, so that a row shows if it is over."""
        return tokenize(text, self.pieces.model, max_length=self.max_length + 1, too_long="cut")

    def tokens(self, text: Source, what: str, skip: bool = False) -> Source:
        """`text` as ids. What is over `max_length` is cut, or with `skip` left out."""
        count = np.count_nonzero(~self.fits(text))
        setting = f"{type(self).__name__}.max_length = {self.max_length}"
        if skip and count == len(text):
            raise ConfigError(f"Every line of {what} has more tokens than {setting}. Raise it.")
        if count:
            fate = "left out" if skip else "cut"
            _log.warning("%d lines of %s are over %s, and are %s.", count, what, setting, fate)
        tokens = tokenize(
            text, self.pieces.model, max_length=self.max_length, too_long="skip" if skip else "cut"
        )

        def is_cut() -> np.ndarray:
            """Of a pair, only the first side counts, since the model is given only that."""
            if skip:
                return np.zeros(len(tokens), bool)
            batches = map(self.overlong(text).read, in_order(len(text), _ROWS_AT_ONCE))
            lengths = [np.count_nonzero(tf.nest.flatten(batch)[0], 1) for batch in batches]
            return np.concatenate(lengths) > self.max_length

        return with_cut_marks(tokens, is_cut)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return summed_loss(self._loss, tf.one_hot(y, prediction.shape[-1]), prediction, weight)

    def translations(self, found: Found, limits: tf.Tensor) -> Outputs:
        """`at_limit` marks a translation that the search had to end. An empty line's limit is 1."""
        lengths = tf.math.count_nonzero(found.tokens, 1, dtype=tf.int32)
        return {
            "translation": self.pieces.decode(found.tokens),
            "score": found.scores,
            "at_limit": (lengths >= limits) & (limits > 1),
        }

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: self.pieces.model}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self.pieces = Tokenizer(asset(assets, _ASSET))
