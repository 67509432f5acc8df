"""Makes calls in order on a thread, and tries each again until it works."""

import collections
import threading
from collections.abc import Callable

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_LAST_TRIES = 3

Call = Callable[[], None]


class RetryQueue:
    """A call that still fails as the queue closes is skipped, unless it is the `first`.

    Attributes:
        fault: What a call last raised, until that call works.
    """

    def __init__(self, first: Call) -> None:
        self.fault: Exception | None = None
        self._first = first
        self._calls = collections.deque([first])
        self._changed = threading.Condition()
        self._failures = 0
        self._closing = self._closed = self._gave_up = False
        threading.Thread(target=self._work, name="tracker", daemon=True).start()

    def send(self, call: Call) -> None:
        with self._changed:
            if not self._calls:  # Or else each new call would cut a pause short.
                self._changed.notify_all()
            # A repeat of the last call is dropped, unless that one may be running already.
            if len(self._calls) < 2 or self._calls[-1] != call:
                self._calls.append(call)

    def close(self, seconds: float) -> bool:
        """Waits for the calls that are left. True if all were made."""
        with self._changed:
            self._failures, self._closing = 0, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._calls, seconds)
            self._closed = True
            self._changed.notify_all()
            return not (self._calls or self._gave_up)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed)
                if self._closed:
                    return
                call = self._calls[0]
            try:
                call()
                fault = None
            except Exception as error:
                fault = error
            with self._changed:
                self._settle(call, fault)

    def _settle(self, call: Call, fault: Exception | None) -> None:
        """Moves on to the next call, or pauses before another try."""
        self._changed.notify_all()
        if fault is None:
            self._calls.popleft()
            self._failures = 0
            self.fault = self.fault if self._gave_up else None
            return
        self.fault = fault
        self._failures += 1
        if self._closing and self._failures >= _LAST_TRIES:
            self._gave_up = True
            self._calls.popleft()
            if call is self._first:  # The others need it.
                self._calls.clear()
        elif not self._closed:
            doubled = _FIRST_PAUSE * 2 ** min(self._failures - 1, 10)
            self._changed.wait(min(doubled, _LONGEST_PAUSE))
