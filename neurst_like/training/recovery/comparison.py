"""Compares the replicas between checkpoints, since a survivor has nobody left to compare with."""

import time

import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.checkpoints.names import MODEL
from neurst_like.checkpoints.state import TrainState
from neurst_like.collectives.checksums import checksums
from neurst_like.collectives.peers import CollectiveKind

# Comparisons come this far apart, or further if they would take over a hundredth of the time.
_SECONDS_APART = 1.0
_COST_RATIO = 100


class Comparison:
    """Compares after step 1, 2, 4 and so on, until that is about once a second.

    A callback can change one rank's weights too, so it also compares after callbacks have run.

    Args:
        steps_per_call: Set if batch hooks fix how many steps each call of the compiled loop takes.
        every_call: Whether any of those hooks may change a weight.
    """

    def __init__(
        self, variables: TrainState, backend: Backend, steps_per_call: int | None, every_call: bool
    ) -> None:
        self._variables = variables
        self._backend = backend
        self._steps_per_call = steps_per_call
        self._every_call = every_call
        weights = [v for name, v in variables.named.items() if name.startswith(MODEL)]
        # Scalars count too, such as the learning rate, which shows in the weights only a step
        # later.
        scalars = [v for v in variables.named.values() if not v.shape]
        self._weight_count = len(weights)
        self._checksums = tf.function(lambda: checksums(weights + scalars), autograph=False)
        self._trusted: np.ndarray | None = None
        self._due = 0
        self._interval = 1
        self._last: tuple[int, float] | None = None  # The last comparison's step and time.

    def make_due(self) -> None:
        """Every rank calls it at the same step."""
        self._due = 0

    def is_due(self, step: int) -> bool:
        return step >= self._due

    def steps_until_due(self, step: int) -> list[int]:
        """Empty if all ranks end their calls at the same steps anyway."""
        return [] if self._steps_per_call else [self._due - step]

    def compare(self, step: int) -> None:
        """A collective, after `step` steps. It raises on every rank if their weights differ."""
        began = time.monotonic()
        mine = self._checksums().numpy()
        interval = self._next_interval(step, began, time.monotonic() - began)
        everyone = self._backend.peers.all_gather_object((mine, interval), CollectiveKind.FIT)
        self._interval = min(interval for _, interval in everyone)
        if any((theirs != mine).any() for theirs, _ in everyone):
            self._variables.snapshot(step + 1)  # It raises if a weight differs, and names that.
            self._interval = 1
        self._trusted = mine[: self._weight_count]
        self._due, self._last = step + self._interval, (step, began)

    def note_steps(self) -> None:
        """Steps that began from equal weights have ended, and no callback has run since."""
        self._trusted = self._checksums().numpy()[: self._weight_count]

    def changed_between_steps(self) -> bool:
        """Whether the weights are no longer those of the last comparison or step."""
        if self._trusted is None:
            return False
        return not np.array_equal(self._checksums()[: self._weight_count], self._trusted)

    def _next_interval(self, step: int, now: float, cost: float) -> int:
        if self._every_call or not self._last or step - self._last[0] < self._interval:
            return self._interval
        seconds_per_step = (now - self._last[1]) / (step - self._last[0])
        wanted = max(_SECONDS_APART, _COST_RATIO * cost) / seconds_per_step
        return max(1, min(2 * self._interval, round(wanted)))
