"""The state of a model's metrics, which each micro-batch fills from its starting values."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.merging.probe import Finding, Probe

_WITHIN = (Merge.SUM, Merge.MEAN, Merge.SCALED_SUM, Merge.MAX, Merge.MIN)


class MetricState:
    """The variables of metrics that have just been reset, and the rules by which they merge.

    Attributes:
        starts: The value of each variable after a reset, by its key in a `Probe`.
        segments: Each variable's place in a step's sums, with its rule within a step.
        across: Each variable's rule from one step to the next.
    """

    def __init__(self, metrics: Sequence[keras.Metric]) -> None:
        unique = {id(variable): variable for metric in metrics for variable in metric.variables}
        self.variables = list(unique.values())
        self.starts: dict[Hashable, np.ndarray] = {
            ("metric", index): np.asarray(variable.numpy())
            for index, variable in enumerate(self.variables)
        }
        self._use([Merge.SUM] * len(self.variables), [Merge.SUM] * len(self.variables))

    def learn(self, probe: Probe) -> None:
        """A collective: finds the rules. A variable that `probe` has not seen is a sum."""
        within, across = [], []
        owners = [variable.path.rpartition("/")[0] or variable.path for variable in self.variables]
        findings = {key: _finding(probe, key) for key in self.starts if key in probe.whole}
        for key, owner in zip(self.starts, owners, strict=True):
            finding, later = findings.get(key, (Finding(Merge.SUM, True), Merge.SUM))
            if later is None:
                raise ConfigError(
                    f"The state of the metric {owner} is not a sum, a mean, a maximum or a minimum "
                    "over batches, so replicas can't combine it. Keep only such state in a metric, "
                    "or compute it from the predictions, in a task's `score` or in a callback."
                )
            if later is Merge.SUM and key in findings and probe.is_blank(key):
                # A total of zero follows its count, which is 1 for a metric of the whole batch.
                siblings = [k for k, o in zip(self.starts, owners, strict=True) if o == owner]
                if any(findings[k][0].merge is Merge.MEAN for k in siblings if k in findings):
                    finding = Finding(Merge.MEAN, True)
            within.append(probe.chooser.accept(finding, f"The metric {owner}"))
            across.append(later)
        self._use(probe.chooser.agreed(within), probe.chooser.agreed(across))

    def mapping(self, starts: Mapping[Hashable, Any]) -> list[tuple[keras.Variable, tf.Tensor]]:
        """For a scope: each variable at its value in `starts`, or else as it is after a reset."""
        return [
            (variable, tf.cast(starts.get(key, start), variable.dtype))
            for variable, (key, start) in zip(self.variables, self.starts.items(), strict=True)
        ]

    def contributed(self, values: Sequence[tf.Tensor]) -> dict[Segment, tf.Tensor]:
        """What a micro-batch that left the variables at `values` gives to its step."""
        pairs = zip(self.segments, values, strict=True)
        return {segment: self.without_start(segment, value) for segment, value in pairs}

    def without_start(self, segment: Segment, value: tf.Tensor) -> tf.Tensor:
        offset = self._offsets.get(segment, np.zeros(()))
        return tf.cast(value, tf.float64) - offset if offset.any() else value

    def restored(self, merged: Mapping[Segment, np.ndarray]) -> list[tf.Tensor]:
        """The variables' values, from the contributions of any number of steps."""
        return [
            tf.cast(merged[segment] + self._offsets[segment], variable.dtype)
            for variable, segment in zip(self.variables, self.segments, strict=True)
        ]

    def paired(self, merged: Mapping[Segment, np.ndarray]) -> list[tuple[Any, tf.Tensor]]:
        """Each variable, with its `restored` value."""
        return list(zip(self.variables, self.restored(merged), strict=True))

    def _use(self, within: Sequence[Merge], across: Sequence[Merge]) -> None:
        self.across = list(across)
        self.segments = [
            Segment("metric", f"the metric state {v.path}", tuple(v.shape), index, merge)
            for index, (v, merge) in enumerate(zip(self.variables, within, strict=True))
        ]
        # A sum that starts above zero must count its start once, not once a micro-batch.
        self._offsets = {
            segment: np.asarray(start if later is Merge.SUM else 0, np.float64)
            for segment, start, later in zip(
                self.segments, self.starts.values(), across, strict=True
            )
        }


def _finding(probe: Probe, key: Hashable) -> tuple[Finding, Merge | None]:
    """A variable's rule within a step, and its rule across steps if it has one."""
    across = probe.across_batches(key)
    if across in (Merge.MAX, Merge.MIN):
        return Finding(across, True), across
    finding = probe.within_batch(key, _WITHIN)
    if across is None:
        is_mean = finding == (Merge.MEAN, True) and probe.is_running_mean(key)
        return finding, Merge.MEAN if is_mean else None
    if across is Merge.SUM and (probe.whole[key] % 1 == 0).all():
        # Rounding can move an example from one counter to the next, and no rule then holds.
        finding = probe.within_batch(key, _WITHIN[:3])
        return finding if finding.holds else Finding(Merge.SUM, True), across
    return finding, across
