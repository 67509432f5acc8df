"""The share of a job's time that went into steps which it kept."""

import dataclasses
import time
from collections.abc import Mapping
from typing import ClassVar

from neurst_like.training.progress.timing import Speed


@dataclasses.dataclass
class Goodput:
    """Counts from the job's launch, across its restarts. Steps that a fault lost don't count.

    Attributes:
        launched_at: When the chief's launcher started, if that started this process.
        began: That time, or else the time at which training was called for.
    """

    launched_at: ClassVar[float | None] = None

    began: float = dataclasses.field(default_factory=lambda: Goodput.launched_at or time.time())
    _earlier_seconds: float = 0.0

    def state(self, speed: Speed) -> dict[str, float]:
        return {"began": self.began, "seconds": self._earlier_seconds + speed.steady_seconds}

    def restore(self, state: Mapping[str, float] | None) -> None:
        # Only a restart within this command counts. An earlier command's steps had their own time.
        if state and state["began"] == self.began:
            self._earlier_seconds = state["seconds"]

    def share(self, speed: Speed) -> float:
        return min(1.0, self.state(speed)["seconds"] / (time.time() - self.began))
