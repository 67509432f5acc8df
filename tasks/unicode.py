"""Python's handling of Unicode in plain TensorFlow ops, so that exports tidy text as readers do.

Each function takes a vector of UTF-8 strings. The tables are constants made from `unicodedata`, so
an export keeps the Unicode version of the Python that wrote it.
"""

import functools
import sys
import unicodedata
from collections.abc import Mapping
from typing import Literal

import numpy as np
import tensorflow as tf

_CODE_POINTS = sys.maxunicode + 1
_COMBINING_CLASSES = 256


def as_read(strings: tf.Tensor) -> tf.Tensor:
    """As the readers of text give a line or a cell: in form NFC, and with no spaces round it."""
    return normalized(tf.strings.regex_replace(stripped(valid(strings)), "\r\n", "\n"), "NFC")


def valid(strings: tf.Tensor) -> tf.Tensor:
    """`strings`, or an error when the graph runs if one is not UTF-8."""
    wrong = tf.not_equal(tf.strings.unicode_transcode(strings, "UTF-8", "UTF-8"), strings)
    message = "An export takes text as UTF-8. Encode these rows so:"
    with tf.control_dependencies(
        [tf.debugging.Assert(~tf.reduce_any(wrong), [message, tf.where(wrong)[:, 0]])]
    ):
        return tf.identity(strings)


def stripped(strings: tf.Tensor) -> tf.Tensor:
    """As `str.strip`. TensorFlow's own knows only the spaces of ASCII."""
    space = r"[\t-\r\x1c-\x1f\x85\pZ]+"
    return tf.strings.regex_replace(strings, f"^{space}|{space}$", "")


def replaced(strings: tf.Tensor, replacements: Mapping[str, str]) -> tf.Tensor:
    """As `str.translate`: each character that is a key becomes its text."""
    return _encoded(_replaced(strings, replacements))


def normalized(strings: tf.Tensor, form: Literal["NFC", "NFKC"]) -> tf.Tensor:
    """As `unicodedata.normalize`: decomposes, sorts each letter's accents, and composes."""
    text = _replaced(strings, _decompositions("NFD" if form == "NFC" else "NFKD"))
    codes, rows = text.values, text.value_rowids()
    classes = _look_up(_combining_classes(), codes)
    starts = tf.equal(classes, 0) | _differs_from_last(rows)
    keys = tf.cumsum(tf.cast(starts, tf.int64)) * _COMBINING_CLASSES + classes
    order = tf.argsort(keys, stable=True)
    codes, rows = _composed(tf.gather(codes, order), tf.gather(classes, order), rows)
    return _encoded(tf.RaggedTensor.from_value_rowids(codes, rows, text.nrows(), validate=False))


def _composed(codes: tf.Tensor, classes: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    """Joins each base character with the first that it can take, until no pair is left.

    This is the canonical composition of Unicode's annex 15, for all bases at once.
    """

    def compose(_: tf.Tensor, codes: tf.Tensor, classes: tf.Tensor, rows: tf.Tensor) -> list:
        places, first = tf.range(tf.size(codes)), _differs_from_last(rows)
        starts = tf.equal(classes, 0) | first
        groups = tf.cumsum(tf.cast(starts, tf.int32), exclusive=True)
        # The place of the last base before each character.
        bases = tf.gather(tf.concat([[0], places[starts]], 0), groups)
        before = tf.roll(classes, 1, 0)
        reaches = ~first & (tf.equal(before, 0) | (before < classes))
        joined = _look_up(_compositions(), tf.gather(codes, bases) * _CODE_POINTS + codes)
        able = tf.where(reaches & (joined > 0), places, tf.size(codes))
        chosen = tf.equal(places, tf.gather(tf.math.segment_min(able, groups), groups))
        chosen &= ~tf.gather(chosen, bases)  # A base that is itself being joined must wait.
        codes = tf.tensor_scatter_nd_update(codes, bases[chosen][:, tf.newaxis], joined[chosen])
        return [tf.reduce_any(chosen), codes[~chosen], classes[~chosen], rows[~chosen]]

    shapes = [tf.TensorShape([]), *[tf.TensorShape([None])] * 3]
    start = [tf.reduce_any(codes > 0x7F), codes, classes, rows]
    _, codes, _, rows = tf.while_loop(lambda changed, *_: changed, compose, start, shapes)
    return [codes, rows]


def _replaced(strings: tf.Tensor, replacements: Mapping[str, str]) -> tf.RaggedTensor:
    """The code points of each string, after the replacements."""
    characters = tf.strings.unicode_split(strings, "UTF-8")
    codes = tf.cast(tf.strings.unicode_decode(strings, "UTF-8").values, tf.int64)
    places = _look_up({ord(key): place for place, key in enumerate(replacements, 1)}, codes)
    texts = tf.gather(tf.constant(["", *replacements.values()]), places)
    characters = characters.with_values(tf.where(places > 0, texts, characters.values))
    decoded = tf.strings.unicode_decode(tf.strings.reduce_join(characters, 1), "UTF-8")
    return tf.cast(decoded, tf.int64)


def _encoded(codes: tf.RaggedTensor) -> tf.Tensor:
    return tf.strings.unicode_encode(tf.cast(codes, tf.int32), "UTF-8")


def _differs_from_last(rows: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(rows, tf.pad(rows, [(1, 0)], constant_values=-1)[:-1])


def _look_up(table: Mapping[int, int], wanted: tf.Tensor) -> tf.Tensor:
    """The table's value for each of `wanted`, or 0."""
    # The last entry keeps a search past the largest key in range.
    keys, values = np.array([*sorted(table.items()), (tf.int64.max, 0)], np.int64).T
    keys, values = tf.constant(keys), tf.constant(values)
    nearest = tf.searchsorted(keys, wanted)
    return tf.where(tf.equal(tf.gather(keys, nearest), wanted), tf.gather(values, nearest), 0)


@functools.cache
def _decompositions(form: Literal["NFD", "NFKD"]) -> dict[str, str]:
    """Hangul's syllables are not listed, and stay whole: they would only be composed again."""
    listed = filter(unicodedata.decomposition, map(chr, range(_CODE_POINTS)))
    return {character: unicodedata.normalize(form, character) for character in listed}


@functools.cache
def _combining_classes() -> dict[int, int]:
    marks = filter(unicodedata.combining, map(chr, range(_CODE_POINTS)))
    return {ord(mark): unicodedata.combining(mark) for mark in marks}


@functools.cache
def _compositions() -> dict[int, int]:
    """The character that each pair makes. A pair's key is `first * _CODE_POINTS + second`."""
    pairs = {}
    for character in [*_decompositions("NFD"), *map(chr, range(ord("가"), ord("힣") + 1))]:
        parts = unicodedata.normalize("NFD", character)
        if len(parts) > 1 and unicodedata.normalize("NFC", parts) == character:
            first = unicodedata.normalize("NFC", parts[:-1])
            pairs[ord(first) * _CODE_POINTS + ord(parts[-1])] = ord(character)
    return pairs
