"""What each loss term of a micro-batch counts for in the loss of the whole batch.

A step divides the summed loss by the total weight W. So a mean over the batch counts for W times
the micro-batch's share of its divisor, a sum for W, and a maximum for W where it is found. Those
totals take a phase of their own, before the gradient's, in which most of the model is dead code.
"""

from collections.abc import Sequence

import tensorflow as tf

from neurst_like.step.core.layout import LOSS, WEIGHT, Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import Values
from neurst_like.step.objective.forward import Scored


class Shares:
    """Takes the rule by which each term merges."""

    def __init__(self, rules: Sequence[Merge]) -> None:
        self._rules = rules

    @property
    def spec(self) -> tf.TensorSpec:
        """That of `totals`."""
        return tf.TensorSpec([1 + len(self._rules)], tf.float64)

    def measured(self, scored: Scored, size: tf.Tensor, key: tf.Tensor) -> Values:
        """What a micro-batch of `size` examples gives to the totals."""
        values: Values = {LOSS: tf.zeros([]), WEIGHT: scored.weight}
        for index, (rule, term) in enumerate(zip(self._rules, scored.terms, strict=True)):
            if rule in (Merge.MAX, Merge.MIN):  # The key tells which micro-batch holds it.
                value = tf.cast(term.value if rule is Merge.MAX else -term.value, tf.float64)
                found = tf.stack([value, tf.cast(key[0], tf.float64)])
            else:
                found = tf.cast(size if term.divisor is None else term.divisor, tf.float64)
            values[self._segment(index)] = found
        return values

    def totals(self, values: Values) -> tf.Tensor:
        """W, and then each term's divisor, or the key of the micro-batch that has its extreme."""
        each = [tf.reshape(values[self._segment(i)], [-1])[-1] for i in range(len(self._rules))]
        return tf.stack([values[WEIGHT], *each])

    def of(
        self, scored: Scored, size: tf.Tensor, key: tf.Tensor, totals: tf.Tensor
    ) -> list[tf.Tensor]:
        """The factor for each of a micro-batch's terms."""
        mine, shares = self.measured(scored, size, key), []
        for index, rule in enumerate(self._rules):
            own, total = mine[self._segment(index)], totals[1 + index]
            if rule is Merge.MEAN:
                fraction = tf.math.divide_no_nan(own, total)
            else:
                fraction = 1.0 if rule is Merge.SUM else tf.cast(own[1] == total, tf.float64)
            shares.append(tf.stop_gradient(tf.cast(fraction * totals[0], scored.loss.dtype)))
        return shares

    def _segment(self, index: int) -> Segment:
        if self._rules[index] in (Merge.MAX, Merge.MIN):
            return Segment("divisor", "a loss term", (2,), index, Merge.ARGMAX)
        return Segment("divisor", "the divisor of a loss", (), index)
