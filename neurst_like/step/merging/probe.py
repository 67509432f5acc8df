"""Finds out how a value merges, by computing it on some examples and on their two halves.

Nothing in a Keras model says whether a metric's state, an added loss or an assigned weight is a
sum, a mean or a maximum over its batch. A wrong guess would make the result follow the replica
count, so we measure it before the first step.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of, take
from neurst_like.errors import ConfigError
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.options import StepOptions

MOST_EXAMPLES = 8

Arrays = Mapping[Hashable, np.ndarray]
Run = Callable[[Batch, Arrays], Mapping[Any, Any]]
"""Computes named values from a batch. Variables named in the mapping start from its values."""

_FAR = 1024.0


class Finding(NamedTuple):
    """The nearest rule, and whether the value really obeys it."""

    merge: Merge
    holds: bool


class Probe:
    """Calls `run` eagerly a few times, and answers questions about the values that it gave.

    Args:
        starts: For each value that is a variable's, what the variable held before `run`.
    """

    def __init__(
        self, run: Run, examples: Batch, starts: Arrays, model: keras.Model, chooser: "RuleChooser"
    ) -> None:
        self._run = run
        self._examples = examples
        self._starts = starts
        self.chooser = chooser
        layers = private.all_layers(model)
        self._has_batch_norm = bool(batch_norm_ids(model))
        is_half = any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers)
        # A GPU multiplies float32 in TensorFloat-32, which has the precision of a float16.
        self._tolerance = (
            3e-2 if is_half else 3e-3 if tf.config.get_visible_devices("GPU") else 1e-4
        )

        rows = np.arange(min(rows_of(examples), MOST_EXAMPLES))
        # Unequal halves tell a mean that is weighted by size from one that is not.
        parts = [part for part in np.split(rows, [max(1, (len(rows) - 1) // 2)]) if part.size]
        self._rows, self._sizes = rows, [len(part) for part in parts]
        self.whole = self._values(rows, {})
        self._halves = [self._values(part, {}) for part in parts]
        self._first_twice = self._values(np.tile(parts[0], 2), {})

    def within_batch(self, key: Hashable, candidates: Sequence[Merge]) -> Finding:
        """The first of `candidates` that gives the whole from the halves, or else the nearest."""
        whole, twice = self._change(self.whole, key), self._change(self._first_twice, key)
        halves = [self._change(half, key) for half in self._halves]
        for merge in candidates:
            doubled = merge.combine([halves[0]] * 2, [1, 1])
            if self._close(merge.combine(halves, self._sizes), whole, halves) and self._close(
                doubled, twice, halves
            ):
                return Finding(merge, True)
        growth = np.abs(twice).sum() / max(np.abs(halves[0]).sum(), 1e-30)
        nearest = Merge.SUM if growth > 1.5 else Merge.MEAN
        if growth > 3 and Merge.SCALED_SUM in candidates:
            nearest = Merge.SCALED_SUM
        # Batch norm ties each example to its neighbours, as its users know, so halves never match.
        is_clean = self._close(nearest.combine([halves[0]] * 2, [1, 1]), twice, halves)
        return Finding(nearest, self._has_batch_norm and is_clean)

    def across_batches(self, key: Hashable) -> Merge | None:
        """How a variable takes in a batch: by adding, by keeping an extreme, or by forgetting."""
        if key not in self._far_starts[0] or np.isnan(self.whole[key]).any():
            return Merge.SUM
        (high, low), (from_high, from_low) = (
            [values[key] for values in pair] for pair in (self._far_starts, self._far_ends)
        )
        change = self._change(self.whole, key)

        def same(first: np.ndarray, second: np.ndarray) -> bool:
            return bool((np.abs(first - second) <= 1e-6 * high + 1e-3 * np.abs(change)).all())

        if same(from_high - high, change) and same(from_low - low, change):
            return Merge.SUM
        if same(from_high, from_low):
            return Merge.LAST
        if same(from_high, high) and same(np.maximum(from_low, self._starts[key]), self.whole[key]):
            return Merge.MAX
        if same(from_low, low) and same(np.minimum(from_high, self._starts[key]), self.whole[key]):
            return Merge.MIN
        return None

    def is_running_mean(self, key: Hashable) -> bool:
        """Whether one half after the other leaves a variable as the whole batch does."""
        return self._close(self._in_turn[key], self.whole[key], [self.whole[key]])

    def ignores_repeats(self, key: Hashable) -> bool:
        """Whether it is the same for a batch and for that batch twice, as a statistic is."""
        once = self._change(self._halves[0], key)
        return self._close(self._change(self._first_twice, key), once, [once])

    def is_blank(self, key: Hashable) -> bool:
        """Whether these examples gave it nothing but zeros, which obey every rule."""
        return not any(self._change(values, key).any() for values in (self.whole, *self._halves))

    @functools.cached_property
    def _far_starts(self) -> list[Arrays]:
        """Starting values far above, and far below, anything that the examples give."""
        far = {
            key: _FAR * np.ceil(np.abs(np.nan_to_num(self.whole[key], posinf=0, neginf=0)) + 1)
            for key in self._starts
        }
        return [far, {key: -value for key, value in far.items()}]

    @functools.cached_property
    def _far_ends(self) -> list[Arrays]:
        return [self._values(self._rows, starts) for starts in self._far_starts]

    @functools.cached_property
    def _in_turn(self) -> Arrays:
        if len(self._sizes) == 1:
            return self.whole
        after_first = {key: self._halves[0][key] for key in self._starts}
        return self._values(self._rows[self._sizes[0] :], after_first)

    def _values(self, rows: np.ndarray, starts: Arrays) -> Arrays:
        with private.outside_strategy():
            found = self._run(take(self._examples, rows), starts)
        return {key: np.asarray(value, np.float64) for key, value in found.items()}

    def _change(self, values: Arrays, key: Hashable) -> np.ndarray:
        return values[key] - np.nan_to_num(self._starts.get(key, 0.0), posinf=0, neginf=0)

    def _close(self, first: np.ndarray, second: np.ndarray, scale: Sequence[np.ndarray]) -> bool:
        largest = np.nan_to_num(np.abs(scale), posinf=0).max(initial=0)
        unknown = ~(np.isfinite(first) & np.isfinite(second))
        with np.errstate(invalid="ignore"):
            return bool((unknown | (np.abs(first - second) <= self._tolerance * largest)).all())


class RuleChooser:
    """Turns findings into the rules that every rank uses, and tells the user what has no rule."""

    def __init__(self, backend: Backend, options: StepOptions, observer: Observer) -> None:
        self._backend = backend
        self._observer = observer
        parts = options.update_cycle or (2 if options.micro_batch_size else backend.size)
        self.splits_batches = parts > 1

    def agreed(self, rules: Sequence[Merge]) -> list[Merge]:
        """A collective: the chief's rules, since each rank may have other examples or weights."""
        return [
            Merge(name)
            for name in self._backend.peers.all_gather_object([str(rule) for rule in rules])[0]
        ]

    def accept(self, finding: Finding, subject: str) -> Merge:
        if not finding.holds and self.splits_batches:
            self._observer.warn(
                f"{subject} is not a sum, a mean, a maximum or a minimum over the examples of a "
                "batch. It is computed on each micro-batch, and the results are "
                f"{'averaged' if finding.merge is Merge.MEAN else 'added'}, so it follows the "
                "size of a micro-batch. Set micro_batch_size, or else the replica count sets that."
            )
        return finding.merge

    def of_loss(self, probe: Probe, key: Hashable, subject: str, extremes: bool) -> Merge:
        candidates = [Merge.MEAN, Merge.SUM, *([Merge.MAX, Merge.MIN] if extremes else [])]
        return self.accept(probe.within_batch(key, candidates), subject)

    def of_state(self, probe: Probe, key: Hashable, subject: str) -> Merge:
        """The rule for a weight that is assigned a value which follows the batch."""
        across = probe.across_batches(key)
        if across in (Merge.MAX, Merge.MIN):
            return across
        candidates = [Merge.MEAN, *([Merge.SUM] if across is Merge.SUM else [])]
        candidates += [Merge.SUM, Merge.MAX, Merge.MIN] if across is Merge.LAST else []
        finding = probe.within_batch(key, candidates)
        if finding.holds and finding.merge in candidates:
            return finding.merge
        is_statistic = probe.ignores_repeats(key) or probe.within_batch(key, [Merge.SUM]).holds
        if not is_statistic and self.splits_batches:
            raise ConfigError(
                f"{subject} is given a value that can't be put together from micro-batches, as a "
                "queue of examples can't. Assign a mean, a sum, a maximum or a minimum over the "
                "examples, or keep each batch whole with update_cycle = 1."
            )
        return self.accept(Finding(Merge.MEAN, False), subject)


def batch_norm_ids(model: keras.Model) -> set[int]:
    """The ids of batch norm's weights, which are means, and too common to spend a probe on."""
    layers = [
        x for x in private.all_layers(model) if isinstance(x, keras.layers.BatchNormalization)
    ]
    return {id(weight) for layer in layers for weight in layer.weights}


def perturbed(variables: Sequence[keras.Variable], parameters: Parameters) -> list[tf.Tensor]:
    """The values of `variables`, with noise on each weight that starts as a constant.

    A kernel of zeros would make a loss zero, and a zero is both a sum and a mean.
    """
    values = list(map(parameters.value, variables))
    for index, (variable, value) in enumerate(zip(variables, values, strict=True)):
        is_float = variable.trainable and value.dtype.is_floating
        if is_float and tf.reduce_min(value) == tf.reduce_max(value):
            noise = tf.random.stateless_normal(value.shape, [index, 0], stddev=0.1)
            values[index] = value + tf.cast(noise, value.dtype)
    return values
