"""Scores batches, with a result that no replica count changes."""

import concurrent.futures
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.batches import padded_together, rows_of
from neurst_like.data.feed import BatchSpec, host_tensor
from neurst_like.data.order import step_keys
from neurst_like.step.core.layout import COUNT, EXAMPLE, Segment
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import (
    KEY,
    KEY_SPEC,
    REPORT,
    TOTAL,
    TOTAL_SPEC,
    Carried,
    StepPlan,
    report_spec,
)
from neurst_like.step.core.totals import Totals, TotalsFormat
from neurst_like.step.graphs import xla
from neurst_like.step.local_pass import LocalPass
from neurst_like.step.reducers.gathered import refusing_uneven_lengths

_FRACTION_BITS = 1126  # Enough to hold any float64 as an integer.

T = TypeVar("T")
NumberedBatches = Sequence[tuple[int, Sequence[Batch]]]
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
        """Without each integer's low zero bits, which are most of them."""
        zeros = [max((value & -value).bit_length() - 1, 0) for value in self._integers]
        digits = [hex(value >> count) for value, count in zip(self._integers, zeros, strict=True)]
        return [" ".join(digits), np.array(zeros, np.int16), self._not_finite]

    def merge(self, dumped: list[Any]) -> None:
        digits, zeros, not_finite = dumped
        values = np.array([int(value, 16) for value in digits.split()], object)
        self._integers += values << zeros.astype(object)
        self._add_not_finite(not_finite)

    def value(self) -> np.ndarray:
        return (self._integers / (1 << _FRACTION_BITS)).astype(np.float64) + self._not_finite

    def _add_not_finite(self, values: np.ndarray) -> None:
        with np.errstate(invalid="ignore"):
            self._not_finite += values


class Score(NamedTuple):
    """One batch's place in the pass, its totals as a vector, and the weights that it assigns."""

    number: int
    vector: np.ndarray
    assigned: Sequence[tuple[keras.Variable, tf.Tensor]] = ()


class Scores:
    """One process's scores so far. State that is not a sum is kept batch by batch.

    Attributes:
        is_sequential: Whether a batch starts from a metric's state or a weight that the last one
            left, so that each process scores every batch.
        count: The batches so far.
        latest: The last batch's totals.
    """

    def __init__(self, format: TotalsFormat, assigns: bool) -> None:
        self.count = 0
        self.others: list[tuple[int, list[float]]] = []
        self.is_sequential = assigns or bool(format.is_carried.any())
        self.latest = format.empty().array
        self._kept = format.is_needed_by_batch
        self._earlier = UnroundedSum(format.layout.size)  # Of all batches but the latest.
        self._overwritten: dict[int, tuple[keras.Variable, np.ndarray]] = {}

    def dumped_sums(self) -> list[Any]:
        sums = copy.deepcopy(self._earlier)
        if self.count:
            sums.add(self.latest)
        return sums.dump()

    def add(self, score: Score) -> None:
        if self.count:
            self._earlier.add(self.latest)
        self.latest, self.count = score.vector, self.count + 1
        if self._kept.any():
            self.others.append((score.number, score.vector[self._kept].tolist()))
        for weight, value in score.assigned:
            if id(weight) not in self._overwritten:
                self._overwritten[id(weight)] = weight, weight.numpy()
            weight.assign(value)

    def undo_assignments(self) -> None:
        """Gives the weights that the batches have assigned their earlier values again."""
        for weight, value in self._overwritten.values():
            weight.assign(value)


class Evaluator:
    """Each replica scores whole batches by itself, and one exchange at the end combines them.

    So replicas may have unequal numbers of batches, and a short batch needs no padding.
    """

    def __init__(self, plan: StepPlan, spec: BatchSpec, parameters: Parameters, seed: int) -> None:
        (phase,) = plan.phases
        self._passes = [
            LocalPass(parameters.reader(each, spec), in_order=False) for each in phase.passes
        ]
        self._reader = parameters.reader(phase, spec)
        self._format = plan.totals
        self._assigned: list[Segment] = []  # The weights that a batch changes. Tracing finds them.
        self.fixed_size = plan.fixed_size
        self._spec = spec
        self._backend = parameters.backend
        self._seed = seed
        self._eager = tf.config.functions_run_eagerly()
        # A usual batch takes one call, in which the weights are read too.
        self._is_one_call = not (self._eager or self._passes or parameters.tables)
        self._report = self._joined
        if not self._is_one_call or len(self._backend.devices) > 1:
            self._report = xla.trace(self._joined, self._reader.signature)
        signature = spec.leaves, KEY_SPEC, TOTAL_SPEC, report_spec(self._format)
        self._calls = [
            xla.trace(functools.partial(self._in_one_call, local), signature)
            for local in range(len(self._backend.devices) if self._is_one_call else 0)
        ]

    def new_total(self) -> Scores:
        return Scores(self._format, bool(self._assigned))

    def add(self, batches: NumberedBatches, total: Scores, tick: Callable[[], None]) -> None:
        """Scores `batches` into `total`. It is no collective."""

        keys = step_keys(self._seed, np.array([number for number, _ in batches]), training=False)

        def score(local: int, index: int) -> Score:
            number, micro_batches = batches[index]
            vector, values = self._scored(local, micro_batches, keys[index], total.latest)
            weights = (segment.variable for segment in self._assigned)
            return Score(number, vector, list(zip(weights, values, strict=True)))

        devices = 1 if total.is_sequential else len(self._backend.devices)
        for each in _over_devices(devices, score, len(batches)):
            total.add(each)
            tick()

    def finish(self, mine: Scores) -> Totals:
        """A collective: combines this process's scores with every other's."""
        if mine.count == self._backend.topology.processes == 1:
            return Totals(self._format, mine.latest)
        format, sums, others = self._format, UnroundedSum(self._format.layout.size), []
        everyone = self._backend.peers.all_gather_object([mine.dumped_sums(), mine.others])
        for dumped, theirs in everyone[:1] if mine.is_sequential else everyone:
            sums.merge(dumped)
            others += theirs
        in_order = format.empty()
        for _, kept in sorted(others, key=lambda entry: entry[0]):
            vector = np.zeros(format.layout.size)
            vector[format.is_needed_by_batch] = kept
            in_order += in_order.like(vector)
        return in_order.like(np.where(format.is_sum, sums.value(), in_order.array))

    def _scored(
        self, local: int, micro_batches: Sequence[Batch], key: np.ndarray, latest: np.ndarray
    ) -> tuple[np.ndarray, list[tf.Tensor]]:
        micro_batches = [padded_together(micro_batches)] if self._eager else micro_batches
        *starts, total = itertools.accumulate(map(rows_of, micro_batches), initial=0)
        shared = list(map(host_tensor, (key, total, latest), (tf.int64, tf.int32, tf.float64)))
        arrays = list(map(self._spec.tensors, micro_batches))
        with tf.device(self._backend.devices[local]):
            if self._is_one_call:
                totals, *assigned = private.call_flat(self._calls[local], [*arrays[0], *shared])
            else:
                parts = [(a, host_tensor(n, tf.int32)) for a, n in zip(arrays, starts, strict=True)]
                with xla.running_eagerly(self._eager), refusing_uneven_lengths():
                    totals, *assigned = self._in_passes(local, parts, *shared)
        vector = totals.numpy()
        self._format.layout.value(vector, COUNT)[:] = len(arrays), total * EXAMPLE
        return vector, assigned

    def _in_one_call(
        self, local: int, arrays: list[tf.Tensor], *shared: tf.Tensor
    ) -> list[tf.Tensor]:
        with tf.device(self._backend.devices[local]):
            return self._in_passes(local, [(arrays, tf.constant(0))], *shared)

    def _in_passes(
        self, local: int, parts: Sequence[tuple[list[tf.Tensor], tf.Tensor]], *shared: tf.Tensor
    ) -> list[tf.Tensor]:
        """A batch's totals and then what it assigns, from each micro-batch's arrays and start."""
        carried: Carried = dict(zip((KEY, TOTAL, REPORT), shared, strict=True))
        for each in self._passes:
            carried = each(local, carried, parts)
        inputs = self._reader.inputs(local, self._reader.prepared(local, carried))
        return self._report(self._reader.outside_step(local, inputs, *parts[0]), *parts[0])

    def _joined(self, inputs: Sequence[Any], arrays: Sequence[Any], start: tf.Tensor) -> Any:
        values, layout = self._reader.contribute(inputs, arrays, start), self._format.layout
        self._assigned = [segment for segment in values if segment.kind == "state"]
        totals = layout.join([values.get(s, np.zeros(s.shape)) for s in layout.segments])
        return [totals, *(values[segment] for segment in self._assigned)]


def _over_devices(devices: int, function: Callable[[int, int], T], count: int) -> Iterator[T]:
    """Yields `function(local replica, index)` in order of index, using all devices at once."""
    if devices == 1:
        yield from (function(0, index) for index in range(count))
        return
    with concurrent.futures.ThreadPoolExecutor(devices) as pool:
        for start in range(0, count, devices):
            yield from pool.map(function, range(devices), range(start, count)[:devices])
