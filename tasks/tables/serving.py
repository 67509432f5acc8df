"""Turns raw columns into a table model's input inside an export, as the readers do for training.

The patterns, the ids and the arithmetic are the readers' own. Only the ops differ.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import tensorflow as tf

from neurst_like.readers import TableSchema
from neurst_like.readers.tables import cells, times
from neurst_like.readers.tables.schema import SIGMAS
from neurst_like.tasks import unicode
from neurst_like.tasks.inference import Vocabulary


def column_specs(schema: TableSchema) -> dict[str, tf.TensorSpec]:
    kinds = {name: tf.float64 if name in schema.origins else tf.float32 for name in schema.numeric}
    kinds |= dict.fromkeys([*schema.categorical, *(schema.dates.keys() & kinds.keys())], tf.string)
    return {name: tf.TensorSpec([None], kind, name) for name, kind in kinds.items()}


def encoded(schema: TableSchema, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """What `schema.encode(..., standardise=False)` gives, less an input with no columns."""
    dated = [name for name in schema.numeric if name in schema.dates]
    numbers = {
        name: _seconds(texts, name, schema.dates[name])
        for name, texts in zip(dated, _together(_folded, columns, dated), strict=True)
    }
    numbers |= {name: _finite(columns[name], name) for name in schema.numeric if name not in dated}
    tidy = category_keys if schema.merge_spellings else spellings
    keys = _together(tidy, columns, schema.categorical)
    groups = {
        "numeric": [tf.cast(x, tf.float32) for x in schema.features(numbers, tf)],
        "categorical": [
            tf.gather([0, *ids.values()], Vocabulary(list(ids)).find(texts) + 1)
            for texts, ids in zip(keys, schema.ids, strict=True)
        ],
    }
    return {name: tf.stack(group, 1) for name, group in groups.items() if group}


def spellings(texts: tf.Tensor) -> tf.Tensor:
    """As `cells.spelling`."""
    return unicode.normalized(unicode.stripped(unicode.valid(texts)), "NFC")


def checked(values: tf.Tensor, wrong: tf.Tensor, message: str) -> tf.Tensor:
    """`values`, or an error that names the `wrong` rows when the graph runs."""
    rows = [f"{message} See these rows:", tf.where(wrong)[:, 0]]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(wrong), rows)]):
        return tf.identity(values)


def _together(
    tidy: Callable[[tf.Tensor], tf.Tensor], columns: Mapping[str, tf.Tensor], names: list[str]
) -> list[tf.Tensor]:
    """Tidies several columns at once, so that the graph holds Unicode's tables only once."""
    if not names:
        return []
    return tf.split(tidy(tf.reshape(tf.stack([columns[name] for name in names]), [-1])), len(names))


def _folded(texts: tf.Tensor) -> tf.Tensor:
    """As `cells.fold`, with one form of sigma."""
    texts = unicode.replaced(unicode.normalized(unicode.valid(texts), "NFKC"), _folding())
    return _rewritten(texts, [(" +", " "), ("^ | $", "")])


@functools.cache
def _folding() -> dict[str, str]:
    changed = (x for x in map(chr, range(sys.maxunicode + 1)) if x.isspace() or x != x.lower())
    sigmas = {chr(final): chr(usual) for final, usual in SIGMAS.items()}
    return {x: " " if x.isspace() else x.lower() for x in changed} | cells.REPLACED | sigmas


def category_keys(texts: tf.Tensor) -> tf.Tensor:
    """As `TableSchema.key`."""
    texts = _folded(texts)
    is_thousands = tf.strings.regex_full_match(texts, cells.THOUSANDS)
    return tf.where(is_thousands, texts, _rewritten(texts, cells.ZEROS))


def _rewritten(texts: tf.Tensor, rules: Iterable[tuple[str, str]]) -> tf.Tensor:
    for pattern, replacement in rules:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return texts


def _finite(values: tf.Tensor, name: str) -> tf.Tensor:
    wrong = tf.math.is_inf(tf.cast(values, tf.float32))
    return tf.cast(checked(values, wrong, f"The column {name} is not finite."), tf.float64)


def _seconds(texts: tf.Tensor, name: str, form: str) -> tf.Tensor:
    """As `Column.seconds`, for folded `texts`."""

    def numbers(rewrite: times.Rewrite) -> list[tf.Tensor]:
        done = _rewritten(texts, rewrite.rules)
        done = tf.where(tf.strings.regex_full_match(done, rewrite.result), done, rewrite.otherwise)
        words = tf.strings.split(tf.strings.substr(done, 1, -1), " ").values
        shape = -1, len(rewrite.otherwise.split())
        return tf.unstack(tf.reshape(tf.strings.to_number(words, tf.float64), shape), axis=1)

    values, valid = times.seconds(numbers, form, tf.where)
    missing = tf.strings.regex_full_match(texts, cells.GAP)
    message = f"The column {name} takes {times.described(form)}."
    return checked(tf.where(missing, np.float64("nan"), values), ~(valid | missing), message)
