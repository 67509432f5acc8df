"""Says what a slow start is doing."""

import contextlib
import threading
from collections.abc import Iterator

from neurst_like.api.observer import Observer

_QUIET_SECONDS = 10.0


@contextlib.contextmanager
def announced(observer: Observer | None, doing: str) -> Iterator[None]:
    """Gives `observer` a notice if the block is still running after some seconds."""
    if observer is None:
        yield
        return
    timer = threading.Timer(_QUIET_SECONDS, observer.notice, [f"Still {doing}..."])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
