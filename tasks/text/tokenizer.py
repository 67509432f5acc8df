"""A SentencePiece BPE model in plain TensorFlow ops, so that an export takes and gives text."""

import functools
from typing import NamedTuple

import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.text.tokens import normal_forms
from neurst_like.tasks import unicode
from neurst_like.tasks.inference import Vocabulary

PADDING, UNKNOWN, START, END, MASK = range(5)

_SPACE = "\u2581"
_MASK_CHARACTER = "\U0010fffd"  # A private-use character, which text won't hold.


class Tokens(NamedTuple):
    """Each line's tokens, with no end mark: their ids, and the text that each stands for."""

    ids: tf.RaggedTensor
    texts: tf.RaggedTensor


class Tokenizer:
    """Encodes and decodes as `tokenize` and the library do, for a model from `train_vocabulary`."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        try:
            processor = require("sentencepiece", "text").SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise ConfigError("The vocabulary's file is damaged. Restore it.") from error
        self._pieces = processor.id_to_piece(list(range(processor.get_piece_size())))

    def __len__(self) -> int:
        return len(self._pieces)

    def encode(self, lines: tf.Tensor, masks: bool = False) -> Tokens:
        """`masks` makes `<mask>` one token."""
        lines = self._normalised(lines)
        if masks:
            lines = tf.strings.regex_replace(lines, f"{_SPACE}?<mask>", _MASK_CHARACTER)
        characters = tf.strings.unicode_split(lines, "UTF-8")
        vocabulary = Vocabulary([_MASK_CHARACTER, *self._pieces[MASK + 1 :]])
        pieces, rows = _merged(vocabulary, characters.values, characters.value_rowids())
        indices = vocabulary.find(pieces)
        # A run of unknown characters is one token.
        starts = ~((indices < 0) & (tf.roll(indices, 1, 0) < 0))
        ids = tf.where(indices < 0, UNKNOWN, indices + MASK)[starts]
        owners = tf.cumsum(tf.cast(starts, tf.int32)) - 1
        texts = tf.strings.unsorted_segment_join(pieces, owners, tf.size(ids))
        ids = tf.RaggedTensor.from_value_rowids(
            ids, rows[starts], characters.nrows(), validate=False
        )
        return Tokens(ids, ids.with_values(texts))

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        return joined(self.texts(ids))

    def texts(self, ids: tf.Tensor) -> tf.Tensor:
        """The text of each id's piece."""
        return tf.gather(tf.constant(["", " \u2047 ", "", "", "", *self._pieces[MASK + 1 :]]), ids)

    def _normalised(self, lines: tf.Tensor) -> tf.Tensor:
        lines = unicode.replaced(unicode.as_read(lines), self._normal_forms)
        lines = tf.strings.regex_replace(" " + unicode.normalized(lines, "NFC"), " +$", "")
        return tf.strings.regex_replace(lines, " +", _SPACE)

    @functools.cached_property
    def _normal_forms(self) -> dict[str, str]:
        return normal_forms(model_proto=self.model)


def joined(texts: tf.Tensor | tf.RaggedTensor) -> tf.Tensor:
    """Rows of pieces as lines."""
    lines = tf.strings.reduce_join(texts, axis=1)
    return tf.strings.strip(tf.strings.regex_replace(lines, _SPACE, " "))


def with_end_marks(ids: tf.Tensor) -> tf.Tensor:
    """Rows of ids that are padded with zeros, one place wider, with the end mark after each."""
    ids = tf.pad(ids, [(0, 0), (0, 1)])
    return ids + tf.one_hot(tf.math.count_nonzero(ids, 1), tf.shape(ids)[1], END, 0)


def _merged(vocabulary: Vocabulary, symbols: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    """Joins, in every word at once, the pair that BPE learned first, until no pair is a piece."""
    words = tf.cumsum(tf.cast(tf.equal(symbols, _SPACE), tf.int32))
    none = tf.constant(tf.int64.max, tf.int64)

    def merge(_: tf.Tensor, symbols: tf.Tensor, rows: tf.Tensor, words: tf.Tensor) -> list:
        count = tf.size(symbols, tf.int64)
        pairs = symbols + tf.roll(symbols, -1, 0)
        ranks, indices = tf.cast(vocabulary.find(pairs), tf.int64), tf.range(count)
        joinable = (ranks >= 0) & (indices + 1 < count) & tf.equal(words, tf.roll(words, -1, 0))
        order = tf.where(joinable, ranks * count + indices, none)
        chosen = joinable & tf.equal(order, tf.gather(tf.math.segment_min(order, words), words))
        kept = ~tf.roll(chosen, 1, 0)
        symbols = tf.where(chosen, pairs, symbols)
        return [tf.reduce_any(chosen), symbols[kept], rows[kept], words[kept]]

    shapes = [tf.TensorShape([]), *[tf.TensorShape([None])] * 3]
    start = [tf.size(symbols) > 0, symbols, rows, words]
    return tf.while_loop(lambda changed, *_: changed, merge, start, shapes)[1:3]
