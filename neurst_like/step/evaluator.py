"""Scores batches, with a result that no replica count changes."""

import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of
from neurst_like.data.feed import BatchSpec
from neurst_like.data.order import micro_batch_keys
from neurst_like.data.prefetch import prefetched
from neurst_like.step.core.layout import COUNT, Layout, count_of
from neurst_like.step.core.parameters import Parameters, Reader
from neurst_like.step.core.phase import Carried, StepPlan
from neurst_like.step.core.totals import Logs, Totals, TotalsFormat
from neurst_like.step.graphs import xla

_FRACTION_BITS = 1126  # Enough to hold any float64 as an integer.

T = TypeVar("T")
NumberedBatches = Iterable[tuple[int, Sequence[Batch]]]
"""Batches, each with its place in the pass, and each as the list of its micro-batches."""


class UnroundedSum:
    """A sum of float vectors that is never rounded, so its order and grouping don't matter."""

    def __init__(self, size: int) -> None:
        self._integers = np.zeros(size, object)
        self._not_finite = np.zeros(size)

    def add(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        self._add_not_finite(np.where(finite, 0, values))
        (places,) = np.nonzero(finite & (values != 0))
        fractions, exponents = np.frexp(values[places])
        digits = np.ldexp(fractions, 53).astype(np.int64).astype(object)
        self._integers[places] += digits << (exponents + _FRACTION_BITS - 53).astype(object)

    def dump(self) -> list[Any]:
        return [[hex(value) for value in self._integers], self._not_finite.tolist()]

    def merge(self, dumped: list[Any]) -> None:
        self._integers += np.array([int(value, 16) for value in dumped[0]], object)
        self._add_not_finite(np.array(dumped[1]))

    def value(self) -> np.ndarray:
        return (self._integers / (1 << _FRACTION_BITS)).astype(np.float64) + self._not_finite

    def _add_not_finite(self, values: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            self._not_finite += values


class Score(NamedTuple):
    """One batch's place in the pass, and its totals as a vector."""

    number: int
    vector: np.ndarray


class Scores:
    """One process's scores so far. State that is not a sum is kept batch by batch."""

    def __init__(self, format: TotalsFormat) -> None:
        self.sums = UnroundedSum(format.layout.size)
        self.others: list[tuple[int, list[float]]] = []
        self._kept = format.is_needed_by_batch

    def add(self, score: Score) -> None:
        self.sums.add(score.vector)
        if self._kept.any():
            self.others.append((score.number, score.vector[self._kept].tolist()))


class Evaluator:
    """Each replica scores whole batches by itself, and one exchange at the end combines them.

    So replicas may have unequal numbers of batches, and a short batch needs no padding.
    """

    def __init__(self, plan: StepPlan, spec: BatchSpec, parameters: Parameters, seed: int) -> None:
        self._phases = [_LocalPhase(parameters.reader(phase, spec)) for phase in plan.phases]
        self._plan = plan
        self._format = plan.totals
        self._spec = spec
        self._backend = parameters.backend
        self._seed = seed
        self._eager = tf.config.functions_run_eagerly()

    def __call__(self, batches: NumberedBatches, tick: Callable[[], None]) -> Logs:
        """A collective: scores this process's batches, and returns the whole job's result."""
        total = self.new_total()
        for score in over_devices(self._backend, self.score, batches):
            total.add(score)
            tick()
        return self.finish(total).logs()

    def new_total(self) -> Scores:
        return Scores(self._format)

    def score(self, local: int, number: int, micro_batches: Sequence[Batch]) -> Score:
        """Scores one batch on one local replica. It is no collective."""
        places = number + (np.arange(len(micro_batches)) << 32)
        keys = micro_batch_keys(self._seed, np.array([-1]), places)
        sizes = [rows_of(batch) for batch in micro_batches]
        self._plan.check_sizes(sizes)
        arrays = [self._spec.tensors(batch) for batch in micro_batches]
        carried: Carried = {}
        with tf.device(self._backend.devices[local]), xla.running_eagerly(self._eager):
            for each in self._phases:
                inputs = each.reader.inputs(local, carried)
                parts = [each(local, inputs, *pair) for pair in zip(arrays, keys, strict=True)]
                values = {s: s.merge.combine([part[s] for part in parts], sizes) for s in parts[0]}
                carried |= values
                for finish in each.reader.phase.finishes:
                    carried |= finish.compute(values, carried)[1]
        layout = self._format.layout
        vector = np.zeros(layout.size)
        for segment, start in zip(layout.segments, layout.starts, strict=False):
            vector[start : start + segment.size] = np.ravel(carried[segment])
        return Score(number, vector)

    def finish(self, mine: Scores) -> Totals:
        """A collective: combines this process's scores with every other's."""
        format, sums, others = self._format, UnroundedSum(self._format.layout.size), []
        for dumped, theirs in self._backend.peers.all_gather_object(
            [mine.sums.dump(), mine.others]
        ):
            sums.merge(dumped)
            others += theirs
        in_order = format.empty()
        for _, kept in sorted(others, key=lambda entry: entry[0]):
            vector = np.zeros(format.layout.size)
            vector[format.is_needed_by_batch] = kept
            in_order += in_order.like(vector)
        return in_order.like(np.where(format.is_sum, sums.value(), in_order.array))


class _LocalPhase:
    """A phase's traced `contribute`, which gives its values as NumPy arrays."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._function = xla.trace(self._joined, reader.signature)

    def __call__(
        self, local: int, inputs: list[tf.Tensor], arrays: list[tf.Tensor], key: np.ndarray
    ) -> dict:
        key = tf.constant(key)
        given = self.reader.outside_step(local, inputs, arrays, key)
        flat = self._function(given, arrays, key).numpy()
        return {segment: self._layout.value(flat, segment) for segment in self._layout.segments}

    def _joined(self, inputs: list[tf.Tensor], arrays: list[tf.Tensor], key: tf.Tensor) -> Any:
        values = self.reader.contribute(inputs, arrays, key)
        values[COUNT] = count_of(tf.shape(arrays[0])[0])
        self._layout = Layout(tuple(values), tf.float64)
        return self._layout.join(list(values.values()))


def over_devices(
    backend: Backend, function: Callable[[int, int, Any], T], batches: Iterable[tuple[int, Any]]
) -> Iterator[T]:
    """Yields `function(local replica, number, batch)` in order, using all local devices at once."""
    count = len(backend.devices)
    with prefetched(batches, ahead=count) as ready:
        if count == 1:
            yield from (function(0, *numbered) for numbered in ready)
            return
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            while group := list(itertools.islice(ready, count)):
                yield from pool.map(function, range(count), *zip(*group, strict=True))
