"""Connectionist temporal classification, and error rates. The blank is the id of padding, 0."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from neurst_like.step.graphs.partition import markers


def positions_needed(labels: np.ndarray) -> np.ndarray:
    """For each row of padded ids: a position for each, and a blank between two that are equal."""
    repeats = (labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] > 0)
    return np.count_nonzero(labels, axis=1) + repeats.sum(axis=1)


def summed_loss(
    labels: tf.Tensor, logits: tf.Tensor, positions: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The loss of all rows that have labels, and the number of labels."""
    counts = tf.math.count_nonzero(labels, axis=1)
    # The graph can't show that a sparse tensor keeps its rows apart, so without the markers, the
    # step would gather all micro-batches' logits.
    given = labels, logits, tf.where(counts > 0, positions, 0)
    own = (markers.enter_rows(tensor, counts) for tensor in given)
    losses = markers.leave_rows(_losses(*own), counts)
    return tf.reduce_sum(losses), tf.cast(tf.reduce_sum(counts), tf.float32)


def _losses(labels: tf.Tensor, logits: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    # This is the native kernel: `keras.ops.ctc_loss` would run a loop of small ops. It wants the
    # blank last. It refuses a row with no labels, so such a row, which has no positions, gets one.
    sparse = tf.sparse.from_dense(tf.concat([tf.maximum(labels[:, :1], 1), labels[:, 1:]], axis=1))
    return tf.compat.v1.nn.ctc_loss(
        sparse.with_values(sparse.values - 1),
        tf.concat([logits[:, :, 1:], logits[:, :, :1]], axis=2),
        positions,
        ignore_longer_outputs_than_inputs=True,
        time_major=False,
    )


def best_path(logits: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """The likeliest id at each position, with a blank in place of each repeat and of padding."""
    ids = tf.argmax(logits, axis=2, output_type=tf.int32)
    is_new = ids != tf.pad(ids, [(0, 0), (1, 0)])[:, :-1]
    return tf.where(is_new & tf.sequence_mask(positions, tf.shape(ids)[1]), ids, 0)


def error_rates(hypotheses: Sequence[str], references: Sequence[str]) -> Mapping[str, float]:
    """All edits over all of the references' words, and likewise for characters with spaces."""
    rates = {}
    for name, units in (("wer", str.split), ("cer", list)):
        found, wanted = (
            _sparse([units(text) for text in side]) for side in (hypotheses, references)
        )
        edits = tf.edit_distance(found, wanted, normalize=False).numpy().astype(np.int64).sum()
        rates[name] = int(edits) / len(wanted.values)
    return rates


def _sparse(rows: list[list[str]]) -> tf.SparseTensor:
    units = tf.constant([unit for row in rows for unit in row], tf.string)
    return tf.RaggedTensor.from_row_lengths(units, [len(row) for row in rows]).to_sparse()
