"""The time that a run has taken, and when it must save or stop."""

import dataclasses
import time


@dataclasses.dataclass
class Clock:
    """Hosts' clocks differ, so only the chief's has limits. The loop tells the other ranks.

    Attributes:
        save_minutes: The time between checkpoints.
        deadline: When to save and stop, in seconds since the epoch.
        earlier_seconds: What earlier starts had taken, up to the checkpoint that this one resumed.
        began: When this start was called for, on the monotonic clock.
    """

    save_minutes: float | None = None
    deadline: float | None = None
    earlier_seconds: float = 0.0
    began: float = dataclasses.field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._saved_at = self.began

    @property
    def elapsed_seconds(self) -> float:
        return round(self.earlier_seconds + time.monotonic() - self.began, 3)

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    @property
    def is_save_due(self) -> bool:
        minutes = (time.monotonic() - self._saved_at) / 60
        return self.save_minutes is not None and minutes >= self.save_minutes

    def note_save(self) -> None:
        self._saved_at = time.monotonic()
