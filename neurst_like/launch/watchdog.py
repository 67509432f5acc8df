"""Tells a stalled job from a slow one, and says which ranks hold it up."""

import dataclasses
import math

LONGEST_TICK = 2.0


@dataclasses.dataclass
class _Heartbeat:
    received: float = -math.inf
    ticks: int = 0
    collective_counter: int = 0


class Watchdog:
    """A job has stalled when a rank is silent for the timeout, or nothing has moved for as long.

    A rank's heartbeat has two counts: `ticks` grows as it works, and `collective_counter` is odd
    while it waits for its peers. Before the first step, time counts only while some rank waits for
    another, since all of them may rightly spend long on the data.
    """

    def __init__(self, ranks: int, timeout: float) -> None:
        self.training = False
        self._timeout = timeout
        self._heartbeats = {rank: _Heartbeat() for rank in range(ranks)}
        self._clock = self._started = self._last_progress = 0.0

    def advance(self, seconds: float, starting: bool = False) -> None:
        """`starting` says that some host has yet to start its workers, which is no stall."""
        # A long gap means that the launcher was suspended too, which is no rank's fault.
        self._clock += min(seconds, LONGEST_TICK)
        if starting:
            self._started = self._clock
        if starting or not (self.training or self._waiting()):
            self._last_progress = self._clock

    def record(self, rank: int, ticks: int, collective_counter: int) -> None:
        beat = self._heartbeats[rank]
        if (ticks, collective_counter) != (beat.ticks, beat.collective_counter):
            self._last_progress = self._clock
        self._heartbeats[rank] = _Heartbeat(self._clock, ticks, collective_counter)

    def silent(self, seconds: float) -> list[int]:
        """The ranks that have sent no heartbeat for that long, or none at all."""
        return [r for r, beat in self._heartbeats.items() if self._clock - beat.received > seconds]

    def stalled(self) -> bool:
        if self._clock - self._started <= self._timeout:
            return False
        return bool(self.silent(self._timeout)) or self._clock - self._last_progress > self._timeout

    def stalled_ranks(self) -> list[int]:
        """The silent ranks; else those that the others wait for; else none, if all are waiting."""
        awaited = [rank for rank in self._heartbeats if rank not in self._waiting()]
        return self.silent(self._timeout / 2) or awaited

    def _waiting(self) -> list[int]:
        return [rank for rank, beat in self._heartbeats.items() if beat.collective_counter % 2]
