"""The link between any two of a job's processes: worker and launcher, or two machines.

A message is one line of JSON with an `event`. If it has a `payload`, the line gives its length
and the raw bytes follow.
"""

import collections
import json
import math
import select
import socket
import threading
import time
from collections.abc import Iterable
from typing import Any

from neurst_like.launch.watchdog import LONGEST_TICK

POLL_SECONDS = 0.1

Message = dict[str, Any]

_PING_SECONDS = 0.5
_READ_BYTES = 1 << 18
_READS_AT_ONCE = 64  # So that a long copy does not starve the caller's other links.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_USER_TIMEOUT: 60_000}


class Channel:
    """Never blocks, but in `drain` and `wait`. Any thread may send; only one may receive.

    Both ends must call `receive` often: it also sends what is queued, and a ping when idle.

    Attributes:
        closed: Whether the other end has gone, or has sent what is not a message.
        silence: Seconds since anything came, leaving out any for which this process was paused.
        max_bytes: A longer message closes the channel.
    """

    def __init__(self, connected: socket.socket, max_bytes: float = math.inf) -> None:
        connected.setblocking(False)
        self.socket = connected
        self.max_bytes = max_bytes
        self.closed = False
        self.silence = 0.0
        self._inbox: collections.deque[Message] = collections.deque()
        self._unread = bytearray()
        self._unsent = bytearray()
        self._sending = threading.Lock()
        self._broken = False
        self._last_read = time.monotonic()
        self._last_sent = math.inf  # No ping before the first message: it may be another program.

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def own_address(self) -> str:
        return self.socket.getsockname()[0]

    @property
    def peer_address(self) -> str:
        return self.socket.getpeername()[0]

    @property
    def backlog(self) -> int:
        """Bytes that are queued, and not yet sent."""
        return len(self._unsent)

    def keep_alive(self) -> None:
        """A node that loses its power or its network closes nothing. The kernel will, in 60 s."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            self.socket.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, event: str, payload: bytes | None = None, **fields: Any) -> None:
        if payload is not None:
            fields["payload"] = len(payload)
        self._last_sent = time.monotonic()
        self._flush(json.dumps({"event": event, **fields}).encode() + b"\n" + (payload or b""))

    def drain(self) -> None:
        """Blocks until all that is queued has been sent."""
        while self._unsent:
            wait_for_any([self], select.POLLOUT)
            self._flush()
        if self._broken:
            raise ConnectionError("the other end has gone")

    def receive(self) -> list[Message]:
        """All the messages that have arrived."""
        self._exchange()
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def wait(self, seconds: float = math.inf) -> Message:
        """The next message. Raises `ConnectionError` or `TimeoutError` if none comes."""
        deadline = time.monotonic() + seconds
        while not self._inbox:
            if self.closed:
                raise ConnectionError("the other end has gone")
            if time.monotonic() > deadline:
                raise TimeoutError("the other end does not answer")
            wait_for_any([self])
            self._exchange()
        return self._inbox.popleft()

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def _exchange(self) -> None:
        now = time.monotonic()
        self.silence += min(now - self._last_read, LONGEST_TICK)
        self._last_read = now
        try:
            for _ in range(_READS_AT_ONCE):
                if self.closed:
                    break
                data = self.socket.recv(_READ_BYTES)
                self.silence = 0.0
                self._unread += data
                self._parse()
                self.closed |= not data or len(self._unread) > self.max_bytes
        except BlockingIOError:
            pass
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            self.closed = True
        if now - self._last_sent > _PING_SECONDS and not self._unsent:
            self.send("ping")
        self._flush()

    def _parse(self) -> None:
        """Moves each whole message from the buffer to the inbox."""
        while start := self._unread.find(b"\n") + 1:
            message = {**json.loads(self._unread[:start])}
            end = start + max(0, message.get("payload", 0))
            if end > len(self._unread):
                return
            if "payload" in message:
                message["payload"] = bytes(self._unread[start:end])
            del self._unread[:end]
            if message["event"] != "ping":
                self._inbox.append(message)

    def _flush(self, more: bytes = b"") -> None:
        with self._sending:
            self._unsent += more
            try:
                if self._unsent:
                    del self._unsent[: self.socket.send(self._unsent)]
            except BlockingIOError:
                pass
            except OSError:  # Not `closed` yet: the other end's last messages may be unread.
                self._unsent.clear()
                self._broken = True


def wait_for_any(sources: Iterable[Any], events: int = select.POLLIN) -> None:
    """Waits a moment for a socket to be ready. `select` can't take descriptors above 1023."""
    poller = select.poll()
    for source in sources:
        poller.register(source, events)
    poller.poll(POLL_SECONDS * 1000)
