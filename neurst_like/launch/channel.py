"""The link between the chief's launcher and another host's: lines of JSON, never waited for."""

import json
import math
import select
import socket
import time
from collections.abc import Iterable
from typing import Any

from neurst_like.launch.watchdog import LONGEST_TICK

PROTOCOL = "neurst-like/1"
POLL_SECONDS = 0.1

Message = dict[str, Any]

_BEAT_SECONDS = 0.5
_CHUNK = 1 << 18
_LONGEST_LINE = 1 << 24


class Channel:
    """Both ends must call `receive` often, which is also what keeps them hearing each other.

    Attributes:
        closed: Whether the other end has gone, or has sent what is not a message.
        silence: Seconds since anything came, leaving out any for which this process was paused.
    """

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(False)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = link.getsockname()[0]
        self.closed = False
        self.silence = 0.0
        self._link = link
        self._unread = b""
        self._unsent = bytearray()
        self._looked = time.monotonic()
        self._spoke = math.inf  # Nothing goes to a stranger, not even a beat.

    def fileno(self) -> int:
        return self._link.fileno()

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, event: str, **fields: Any) -> None:
        self._unsent += json.dumps({"event": event, **fields}).encode() + b"\n"
        self._spoke = time.monotonic()
        self._flush()

    def receive(self) -> list[Message]:
        now = time.monotonic()
        self.silence += min(now - self._looked, LONGEST_TICK)
        self._looked = now
        messages = self._read()
        if now - self._spoke > _BEAT_SECONDS and not self._unsent:
            self.send("beat")
        self._flush()
        return [message for message in messages if message["event"] != "beat"]

    def close(self) -> None:
        self.closed = True
        self._link.close()

    def _read(self) -> list[Message]:
        messages: list[Message] = []
        try:
            data = self._link.recv(_CHUNK)
            self.silence = 0.0
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                message = json.loads(line)
                messages.append({**message, "event": message["event"]})
            self.closed |= not data or len(self._unread) > _LONGEST_LINE
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            self.closed = True
        return messages

    def _flush(self) -> None:
        try:
            if self._unsent:
                del self._unsent[: self._link.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # Reading finds the end too, but only after the other side's last words.
            self._unsent.clear()


def wait_for_any(sources: Iterable[Any]) -> None:
    """Waits a moment for something to read. `select` can't take descriptors above 1023."""
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    poller.poll(POLL_SECONDS * 1000)
