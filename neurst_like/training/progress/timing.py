"""Where a step's time goes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from neurst_like.api.backend import Backend

_STRAGGLING_SHARE = 0.1


@dataclasses.dataclass
class Speed:
    """Steady-state speed. The first call compiles, so it counts only until there is a second."""

    earlier: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    input_seconds: float = 0.0
    _calls: int = 0
    _all_steps: int = 0
    _examples: int = 0
    _step_seconds: float = float("inf")

    def add(self, steps: int, examples: int, seconds: float, input_seconds: float) -> None:
        self._calls += 1
        self._all_steps += steps
        if self._calls == 2:
            self.steps, self._examples, self.seconds, self.input_seconds = 0, 0, 0.0, 0.0
        self.steps += steps
        self._examples += examples
        self.seconds += seconds
        self.input_seconds += input_seconds
        self._step_seconds = seconds / steps

    @property
    def rate(self) -> float:
        return self._examples / self.seconds if self._calls else self.earlier

    @property
    def steady_seconds(self) -> float:
        """What all the steps so far would have taken at the steady speed."""
        return self._all_steps * self.seconds / self.steps if self.steps else 0.0

    def steps_in(self, seconds: float) -> int:
        return max(1, int(seconds / self._step_seconds))


def breakdown(speed: Speed, delays: Sequence[float], backend: Backend) -> dict[str, Any]:
    """A collective: the mean milliseconds of each part of a step, and the rank that lags."""
    if not speed.steps:
        return {}
    recent = list(delays)[-speed.steps :]
    mine = [speed.seconds / speed.steps, speed.input_seconds / speed.steps, recent]
    return split(*map(np.array, zip(*backend.peers.all_gather_object(mine), strict=True)))


def split(steps: np.ndarray, inputs: np.ndarray, delays: np.ndarray) -> dict[str, Any]:
    """Takes each rank's seconds a step, those for input, and its delay at each step.

    The rank that is ready last waits for nobody, so the least delay is that of the network.
    """
    communication = delays.min(axis=0)
    waiting = (delays - communication).mean(axis=1)
    parts = {
        "input": inputs.mean(),
        "communication": communication.mean(),
        "waiting": waiting.mean(),
    }
    compute = max(0.0, steps.mean() - sum(parts.values()))
    ordered = {"input": parts["input"], "compute": compute} | parts
    others = np.sort(waiting)[1:]
    lags = others.size and others.min() - waiting.min() > _STRAGGLING_SHARE * steps.mean()
    return {
        "milliseconds": {name: 1000 * float(seconds) for name, seconds in ordered.items()},
        "straggler": int(waiting.argmin()) if lags else None,
    }
