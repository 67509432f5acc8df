"""Magnitude pruning: the smallest weights of each tensor are set to zero, and held there."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from neurst_like.errors import ConfigError, require_positive
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.hooks import StepHook, load, per_device
from neurst_like.step.transforms.patterns import selected


@dataclasses.dataclass(frozen=True)
class Pruning:
    """The schedule of Zhu and Gupta, "To prune, or not to prune", 2017.

    Args:
        sparsity: The share of each tensor that ends as zero.
        begin_step: The first step after which weights are pruned.
        end_step: When `sparsity` is reached, along a polynomial. None holds it from the beginning.
        initial_sparsity: Where the polynomial starts.
        power: The polynomial's degree.
        frequency: The steps between two prunings.
        include: A regular expression, which picks among trained variables of two or more axes.
        exclude: One that leaves some out again.
    """

    sparsity: float = 0.5
    begin_step: int = 0
    end_step: int | None = None
    initial_sparsity: float = 0.0
    power: float = 3.0
    frequency: int = 100
    include: str | None = "kernel"
    exclude: str | None = None

    def __post_init__(self) -> None:
        require_positive(True, frequency=self.frequency or 0, end_step=self.end_step)
        require_positive(False, sparsity=self.sparsity or 0, power=self.power or 0)
        if not 0 <= self.initial_sparsity <= self.sparsity < 1:
            raise ConfigError("Pruning needs 0 <= initial_sparsity <= sparsity < 1.")
        if not 0 <= self.begin_step < (self.end_step or self.begin_step + 1):
            raise ConfigError("Pruning needs 0 <= begin_step < end_step.")

    def sparsity_at(self, step: int) -> float:
        if self.end_step is None:
            return self.sparsity
        left = (self.end_step - step) / (self.end_step - self.begin_step)
        return self.sparsity + (self.initial_sparsity - self.sparsity) * max(0, left) ** self.power

    def next_pruning(self, step: int) -> int:
        if step < self.begin_step:
            return self.begin_step
        regular = step - (step - self.begin_step) % self.frequency + self.frequency
        return min(regular, self.end_step) if self.end_step and step < self.end_step else regular


class Pruner(StepHook):
    def __init__(
        self, schedule: Pruning, trained: Sequence[keras.Variable], parameters: Parameters
    ) -> None:
        matrices = [weight for weight in trained if weight.ndim > 1]
        chosen = selected([w.path for w in matrices], schedule.include, schedule.exclude, "Pruning")
        self._schedule = schedule
        self._weights = [matrices[index] for index in sorted(chosen)]
        for table in filter(parameters.is_table, self._weights):
            raise ConfigError(
                f"Pruning would rewrite all of {table.path} at each step, so it can't go with "
                "sparse_updates or shard_embeddings. Name that table in Pruning.exclude."
            )
        backend = parameters.backend
        self._copies = [backend.copies(weight) for weight in self._weights]
        self._masks = [per_device(backend.devices, np.ones(w.shape, bool)) for w in self._weights]

    def next_pause(self, step: int) -> int:
        return self._schedule.next_pruning(step)

    def before(self, step: int) -> None:
        if step == self._schedule.begin_step == 0:
            self.after(step)

    def updated(self, local: int) -> None:
        for copies, masks in zip(self._copies, self._masks, strict=True):
            copies[local].assign(keras.ops.where(masks[local], copies[local], 0))

    def after(self, step: int) -> None:
        if self._schedule.next_pruning(step - 1) != step:
            return
        for weight, masks in zip(self._weights, self._masks, strict=True):
            values = weight.numpy()
            count = round(self._schedule.sparsity_at(step) * values.size)
            kept = np.ones(values.shape, bool)
            kept.flat[np.argsort(np.abs(values), axis=None, kind="stable")[:count]] = False
            load(masks, kept)
            weight.assign(np.where(kept, values, 0))

    def state(self) -> dict[str, np.ndarray]:
        return {f"pruning/{index}": masks[0].numpy() for index, masks in enumerate(self._masks)}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for index, masks in enumerate(self._masks):
            load(masks, state.get(f"pruning/{index}"))
