"""A byte-level BPE tokenizer.json in plain TensorFlow ops, so an export gets training's ids."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.tasks.inference import Vocabulary

Splitter = Callable[[tf.Tensor], tf.Tensor]
"""Puts `_BREAK` between the parts of each string."""

_BREAK = b"\xff"  # No UTF-8 text has this byte.
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+"
_SPACES = r"|\s+(?!\S)|\s+"  # How each model's pattern for words ends.
_UNICODE_SPACES = r"\t-\r\x85\pZ"  # TensorFlow's \s is only those of ASCII.

# A vocabulary spells a printable byte as itself, and the others as U+0100 and onwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class BytePairs:
    """Encodes text that is in form NFC. Only the first `most_tokens` ids of a text are right."""

    def __init__(self, spec: Mapping[str, Any], most_tokens: int) -> None:
        model, added = spec["model"], {t["content"]: t["id"] for t in spec["added_tokens"]}
        kinds = [(spec[part] or {}).get("type") for part in ("model", "decoder", "normalizer")]
        rules = (
            t[rule] for t in spec["added_tokens"] for rule in ("lstrip", "rstrip", "single_word")
        )
        if kinds not in (["BPE", "ByteLevel", None], ["BPE", "ByteLevel", "NFC"]) or any(rules):
            _refuse()
        steps = spec["pre_tokenizer"].get("pretokenizers", [spec["pre_tokenizer"]])
        longest_first = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        self._splitters: list[Splitter] = [functools.partial(_isolated, longest_first)] * bool(
            added
        )
        self._splitters += [_splitter(step, most_tokens) for step in steps]
        self._added = Vocabulary(list(added))

        ids = model["vocab"]
        spelt = {i: bytes(map(_BYTE_OF.__getitem__, t)) for t, i in ids.items() if t not in added}
        added_bytes = {i: text.encode() for text, i in added.items()}
        whole = (spelt if model["ignore_merges"] else {}) | added_bytes
        self._whole, self._whole_ids = Vocabulary(list(whole.values())), np.array([-1, *whole])
        spelt |= added_bytes
        # One more than the tokenizer has, for the ids that a model's output is padded with.
        self._texts = [spelt.get(i, b"") for i in range(max(spelt) + 2)]
        self._byte_ids = np.array(
            [ids.get(c, -1) for c in sorted(_BYTE_OF, key=_BYTE_OF.__getitem__)]
        )

        size = len(self._texts)
        pairs = [(ids[a] * size + ids[b], ids[a + b]) for a, b in model["merges"]]
        keys, self._merged = np.array([*pairs, (tf.int64.max, -1)]).T  # A search ends in range.
        self._ranks = np.argsort(keys)
        self._pairs = keys[self._ranks]

    def encode(self, text: tf.Tensor) -> tf.RaggedTensor:
        words, rows = text, tf.range(tf.size(text, tf.int64))
        for split in self._splitters:
            marked = tf.where(self._added.find(words) >= 0, words, split(words))
            parts = tf.strings.split(marked, _BREAK)
            words, rows = _kept(
                parts.values != "", parts.values, tf.repeat(rows, parts.row_lengths())
            )
        ids, owners = self._merge(*self._unmerged(words))
        return tf.RaggedTensor.from_value_rowids(
            tf.cast(ids, tf.int32), tf.gather(rows, owners), tf.size(text, tf.int64)
        )

    def decode(self, ids: tf.RaggedTensor) -> tf.Tensor:
        texts = tf.gather(self._texts, tf.minimum(ids, len(self._texts) - 1))
        return tf.strings.unicode_transcode(tf.strings.reduce_join(texts, 1), "UTF-8", "UTF-8")

    def _unmerged(self, words: tf.Tensor) -> list[tf.Tensor]:
        """An id for each byte, or one for a word that is kept whole; and the word of each."""
        places = tf.ragged.range(tf.strings.length(words))
        owners = places.value_rowids()
        codes = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(words), tf.uint8), tf.int32)
        whole = tf.gather(tf.gather(self._whole_ids, self._whole.find(words) + 1), owners)
        ids = tf.where(whole >= 0, whole, tf.gather(self._byte_ids, codes))
        return _kept((ids >= 0) & ((whole < 0) | tf.equal(places.values, 0)), ids, owners)

    def _merge(self, ids: tf.Tensor, owners: tf.Tensor) -> list[tf.Tensor]:
        """In every word at once, joins the pair of the lowest rank, until none has a rank."""

        def step(ids: tf.Tensor, owners: tf.Tensor, _: tf.Tensor) -> list[tf.Tensor]:
            pairs = ids * len(self._texts) + tf.roll(ids, -1, 0)
            nearest = tf.searchsorted(self._pairs, pairs)
            is_pair = tf.equal(tf.gather(self._pairs, nearest), pairs)
            is_pair &= tf.equal(owners, tf.pad(owners, [(0, 1)], constant_values=-1)[1:])
            ranks, count = tf.gather(self._ranks, nearest), tf.size(ids, tf.int64)
            order = tf.where(is_pair, ranks * count + tf.range(count), tf.int64.max)
            joins = is_pair & tf.equal(order, tf.gather(tf.math.segment_min(order, owners), owners))
            ids = tf.where(joins, tf.gather(self._merged, ranks), ids)
            return [*_kept(~tf.roll(joins, 1, 0), ids, owners), tf.reduce_any(joins)]

        shapes = [tf.TensorShape([None])] * 2 + [tf.TensorShape([])]
        state = [ids, owners, tf.size(ids) > 0]
        return tf.while_loop(lambda *state: state[2], step, state, shapes)[:2]


def _splitter(step: Mapping[str, Any], most_words: int) -> Splitter:
    if step["type"] == "Digits":
        return functools.partial(_isolated, r"\pN" if step["individual_digits"] else r"\pN+")
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return (
            functools.partial(_words, _GPT2_WORDS, most_words) if step["use_regex"] else tf.identity
        )
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        pattern = step["pattern"].get("Regex", "")
        words = pattern.removesuffix(_SPACES)
        if words != pattern and not re.search(r"\((?!\?i?:)", words):  # No other look-ahead.
            return functools.partial(_words, words, most_words)
    _refuse()


def _isolated(pattern: str, texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(texts, pattern, _BREAK + rb"\0" + _BREAK)


def _words(pattern: str, most: int, texts: tf.Tensor) -> tf.Tensor:
    """Splits by `pattern + _SPACES`. TensorFlow has no look-ahead, so this takes a word at a time.

    A run of spaces gives its last one back, for the word that follows it.
    """

    def in_unicode(match: re.Match[str]) -> str:
        return (
            f"[{_UNICODE_SPACES}]"
            if match[0] == r"\s"
            else match[0].replace(r"\s", _UNICODE_SPACES)
        )

    first = re.sub(r"\[[^]]*]|\\s", in_unicode, rf"^(?:{pattern}|\s+(\s|$)|\s+|.)")

    def step(done: tf.Tensor, left: tf.Tensor) -> list[tf.Tensor]:
        rest = tf.strings.regex_replace(left, first, r"\1", replace_global=False)
        sizes = tf.strings.length(left) - tf.strings.length(rest)
        return [done + tf.strings.substr(left, 0 * sizes, sizes) + _BREAK, rest]

    state, shapes = [tf.zeros_like(texts), texts], [tf.TensorShape([None])] * 2
    return tf.while_loop(
        lambda _, left: tf.reduce_any(left != ""), step, state, shapes, maximum_iterations=most
    )[0]


def _kept(mask: tf.Tensor, *vectors: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather(vector, tf.where(mask)[:, 0]) for vector in vectors]


def _refuse() -> NoReturn:
    raise ConfigError(
        "A SavedModel can't hold this backbone's tokenizer, which is not a byte-level BPE of the "
        "usual kind. Use `predict`, or export in another --format."
    )
