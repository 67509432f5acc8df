"""Opens a `Channel` over TCP between two processes that have the same key.

Each end proves that it has the key by signing a random challenge from the other, so the key never
travels. Every port of our own opens with this handshake, and acts on nothing that comes before it.
"""

import contextlib
import dataclasses
import hashlib
import hmac
import math
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

from neurst_like.cluster import network
from neurst_like.launch.channel import Channel, Message

PROTOCOL = "neurst-like/3"
HELLO_SECONDS = 30.0

_MOST_CALLERS = 256
_HANDSHAKE_BYTES = 1 << 16


class WrongKey(OSError):
    """The listener is that of a job of this name, and has another key."""


@dataclasses.dataclass
class _Caller:
    channel: Channel
    challenge: str
    deadline: float
    trusted: bool = False


class Listener:
    """The listening end. Anything may call it: a port scan, a health check, or another job.

    `admit` is given the first message of each caller that has the key, and says whether it takes
    the channel over. A caller must wait for an answer to that message before it sends another.

    Args:
        job: Lets a caller that tries several ports tell another job's listener from a wrong key.
        turned_away: Is given the address of each caller that has another key.
    """

    def __init__(
        self,
        server: socket.socket,
        key: str,
        admit: Callable[[Channel, Message], bool],
        job: str = "",
        turned_away: Callable[[str], None] = lambda address: None,
    ) -> None:
        server.setblocking(False)
        self.address: tuple[str, int] = server.getsockname()
        self._server = server
        self._key = key
        self._admit = admit
        self._job = _label(job)
        self._turned_away = turned_away
        self._callers: list[_Caller] = []

    def sockets(self) -> list[Any]:
        """What to wait on before the next `poll`."""
        return [self._server, *(caller.channel for caller in self._callers)]

    def poll(self) -> None:
        """Accepts new callers, and takes each handshake as far as it can without waiting."""
        with contextlib.suppress(OSError):
            while len(self._callers) < _MOST_CALLERS:
                channel, challenge = _channel(self._server.accept()[0]), secrets.token_hex()
                channel.send("greeting", protocol=PROTOCOL, job=self._job, challenge=challenge)
                self._callers.append(_Caller(channel, challenge, time.monotonic() + HELLO_SECONDS))
        for caller in list(self._callers):
            try:
                admitted = any(self._hear(caller, message) for message in caller.channel.receive())
            except (OSError, TypeError, KeyError, ValueError):
                admitted, caller.deadline = False, 0.0
            if admitted or caller.channel.closed or time.monotonic() > caller.deadline:
                self._callers.remove(caller)
                if not admitted:
                    caller.channel.close()

    def close(self) -> None:
        for each in self.sockets():
            each.close()

    def _hear(self, caller: _Caller, message: Message) -> bool:
        if caller.trusted:
            return self._admit(caller.channel, message)
        if not hmac.compare_digest(message["proof"], _sign(self._key, "caller", caller.challenge)):
            self._turned_away(caller.channel.peer_address)
            caller.channel.send("wrong_key")
            raise WrongKey
        caller.channel.send("proof", proof=_sign(self._key, "listener", message["challenge"]))
        caller.trusted, caller.channel.max_bytes = True, math.inf
        return False


def connect(host: str, port: int, key: str, seconds: float, job: str = "") -> Channel:
    """The calling end. Raises `OSError` unless a `Listener` with the same key answers in time."""
    with contextlib.ExitStack() as on_failure:
        channel = _channel(on_failure.enter_context(network.connect(host, port, seconds)))
        try:
            greeting, challenge = channel.wait(seconds), secrets.token_hex()
            _check(greeting["protocol"], PROTOCOL)
            _check(greeting["job"], _label(job))
            proof = _sign(key, "caller", greeting["challenge"])
            channel.send("proof", proof=proof, challenge=challenge)
            if (answer := channel.wait(seconds))["event"] == "wrong_key":
                raise WrongKey("it has another key")
            _check(answer["proof"], _sign(key, "listener", challenge))
        except (ConnectionError, TypeError, KeyError, ValueError):
            raise OSError("another job or program has the port") from None
        on_failure.pop_all()
    channel.max_bytes = math.inf
    return channel


def _channel(connected: socket.socket) -> Channel:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(connected, _HANDSHAKE_BYTES)


def _label(job: str) -> str:
    """A job's name may list its hosts, which a stranger is not told."""
    return hashlib.sha256(os.fsencode(job)).hexdigest()


def _sign(key: str, signer: str, challenge: str) -> str:
    """`signer` is signed too, so that one end's proof can't be passed off as the other's."""
    return hmac.new(os.fsencode(key), f"{signer} {challenge}".encode(), "sha256").hexdigest()


def _check(given: str, expected: str) -> None:
    if not hmac.compare_digest(given, expected):
        raise ValueError("the handshake failed")
