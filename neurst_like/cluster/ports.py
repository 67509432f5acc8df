"""Ports for a job's rendezvous."""

import contextlib
import socket
import time
from collections.abc import Iterator

from neurst_like.cluster.topology import split_address


@contextlib.contextmanager
def reserved_addresses(host: str, count: int) -> Iterator[list[str]]:
    """Yields free `host:port` addresses that no other job is given until the block ends.

    Each port stays bound without listening. The kernel then offers it to nobody else, while an
    engine that sets SO_REUSEADDR can still listen on it.
    """
    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((host, 0))
        yield [f"{host}:{holder.getsockname()[1]}" for holder in holders]


def wait_until_listening(address: str) -> None:
    """Returns once `address` takes connections. The launcher's stall timeout bounds the wait."""
    while True:
        try:
            socket.create_connection(split_address(address), timeout=5).close()
            return
        except OSError:
            time.sleep(0.02)
