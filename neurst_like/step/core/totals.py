"""The loss and the metrics' state, added up over any number of steps or batches."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.step.core.layout import COUNT, LOSS, WEIGHT, Layout, Segment, examples_in
from neurst_like.step.core.merge import Across

Logs = dict[str, Any]
Reader = Callable[[Mapping[Segment, np.ndarray]], Logs]
MetricValues = Callable[[Mapping[Segment, np.ndarray]], Iterable[tuple[Any, tf.Tensor]]]


class TotalsFormat:
    """Lays the loss, its weight, the counts and `segments` out in one float64 vector.

    Args:
        across: How each of `segments` merges from one step to the next.
        starts: The value of each of the first `segments` before any step.
        read: Turns the segments' values into logs.
        metric_values: Turns the segments' values into those of the metrics' variables.
        has_loss: Whether `LOSS` is the loss to show. A model's own step reports its own.
    """

    def __init__(
        self,
        segments: Sequence[Segment],
        across: Sequence[Across],
        starts: Sequence[np.ndarray],
        read: Reader,
        metric_values: MetricValues = lambda values: (),
        has_loss: bool = True,
    ) -> None:
        self.has_loss = has_loss
        self.layout = Layout((LOSS, WEIGHT, COUNT, *segments), tf.float64)
        self.read = read
        self.metric_values = metric_values
        rules = [Across.SUM] * 3 + list(across)
        self._rules = np.repeat([str(rule) for rule in rules], np.diff(self.layout.starts))
        self.is_sum = self._rules == Across.SUM
        # To merge what is not a sum, `merged` needs each batch's values and its count.
        self.is_needed_by_batch = ~self.is_sum
        self.layout.value(self.is_needed_by_batch, COUNT)[:] = not self.is_sum.all()
        self.is_carried = self._rules == Across.CARRIED
        self._empty = np.zeros(self.layout.size)
        for segment, rule, start in zip(segments, across, starts, strict=False):
            if rule is Across.CARRIED:
                self.layout.value(self._empty, segment)[...] = start

    def empty(self) -> "Totals":
        return Totals(self, self._empty.copy())

    def merged(self, earlier: Any, later: Any) -> Any:
        """The vector of two vectors' steps together. It takes tensors or arrays."""
        if self.is_sum.all():
            return earlier + later
        first, second = (examples_in(self.layout.value(each, COUNT)) for each in (earlier, later))
        options = {
            Across.MAX: tf.maximum(earlier, later),
            Across.MIN: tf.minimum(earlier, later),
            Across.CARRIED: later,
            Across.LAST: later,
        }
        result = earlier + later
        for rule, value in options.items():
            result = tf.where(self._rules == rule, value, result)
        return tf.where(first == 0, later, tf.where(second == 0, earlier, result))


@dataclasses.dataclass(frozen=True)
class Totals:
    """True if it holds a step. `a + b` holds the steps of `a`, and then those of `b`."""

    format: TotalsFormat
    array: np.ndarray

    def __add__(self, later: Self) -> Self:
        return self.like(np.asarray(self.format.merged(self.array, later.array)))

    def __bool__(self) -> bool:
        return bool(self.micro_batches)

    def like(self, array: np.ndarray) -> Self:
        """The totals whose `array` was saved, or empty ones if the metrics have since changed."""
        fits = array.shape == self.array.shape
        return dataclasses.replace(self, array=array) if fits else self.format.empty()  # type: ignore[return-value]

    def following(self) -> Self:
        """Totals of no steps, which go on from these: they keep any state that is carried."""
        return self.like(np.where(self.format.is_carried, self.array, 0.0))

    @property
    def micro_batches(self) -> int:
        return int(self.format.layout.value(self.array, COUNT)[0])

    @property
    def loss(self) -> float:
        """The mean loss, for a progress bar. If the logs have only named losses, their sum."""
        if not self.format.has_loss:
            logs = self.logs() if self else {}
            named = [value for name, value in logs.items() if name.endswith("loss")]
            return float(np.sum(logs.get("loss", [np.sum(value) for value in named])))
        loss, weight = (float(self.format.layout.value(self.array, s)) for s in (LOSS, WEIGHT))
        return loss / weight if weight else 0.0

    def logs(self) -> Logs:
        return _flat(self.format.read(self._values()))

    def leave_in_metrics(self) -> None:
        """Makes each metric's own `result()` that of these steps, as Keras leaves it."""
        for variable, value in self.format.metric_values(self._values()):
            private.assign(variable, value)

    def _values(self) -> dict[Segment, np.ndarray]:
        pairs = zip(self.format.layout.segments, self.format.layout.starts, strict=False)
        return {s: self.array[start : start + s.size].reshape(s.shape) for s, start in pairs}


def _flat(logs: Logs) -> Logs:
    """A metric whose result is a dict is logged under that dict's names, as in Keras."""
    flat: Logs = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            flat |= _flat({key: np.asarray(part).tolist() for key, part in value.items()})
        else:
            flat[name] = value
    return flat
