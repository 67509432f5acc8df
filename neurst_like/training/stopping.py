"""Why a rank wants training to stop, and how all ranks come to agree on that."""

import dataclasses

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.collectives.peers import CollectiveKind
from neurst_like.step.step import Stop
from neurst_like.training.callbacks.runner import Callbacks
from neurst_like.training.progress.clock import Clock
from neurst_like.training.progress.timing import Speed


@dataclasses.dataclass(frozen=True)
class Stopping:
    """Within an epoch the step carries each rank's `request`. Between epochs, `agreed` does."""

    backend: Backend
    observer: Observer
    callbacks: Callbacks
    clock: Clock
    speed: Speed

    @property
    def is_out_of_time(self) -> bool:
        # Each start takes a step, so that starting again and again always comes to an end.
        return bool(self.speed.steps) and self.clock.is_past_deadline

    def request(self) -> Stop | None:
        """Why this rank wants to stop, if it does."""
        if self.observer.stop_requested or self.is_out_of_time:
            return Stop.SIGNAL
        return Stop.CALLBACK if self.callbacks.stop_training else None

    def agreed(self) -> Stop | None:
        """A collective: why any rank wants to stop."""
        mine = (self.request() is Stop.SIGNAL, self.callbacks.stop_training)
        everyone = self.backend.peers.all_gather_object(mine, CollectiveKind.FIT)
        signalled, self.callbacks.stop_training = map(any, zip(*everyone, strict=True))
        return Stop.SIGNAL if signalled else Stop.CALLBACK if self.callbacks.stop_training else None
