"""This host's addresses. The engines speak IPv4 only."""

import errno
import ipaddress
import socket
from collections.abc import Sequence

import psutil

from neurst_like.errors import ConfigError, suggest

EVERY_INTERFACE = "0.0.0.0"


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def interface_addresses() -> dict[str, str]:
    """The first address of each interface."""
    return {
        interface: entry.address
        for interface, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def interface_of(host: str) -> str:
    address = socket.gethostbyname(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise ConfigError(f"No network interface of this host has the address {address} ({host}).")


def interface_address(name: str) -> str:
    addresses = interface_addresses()
    if name not in addresses:
        raise ConfigError(
            f"This host has no interface '{name}' with an IPv4 address.{suggest(name, addresses)} "
            f"Set --interface to one of {', '.join(addresses)}."
        )
    return addresses[name]


def connect(host: str, port: int, timeout: float) -> socket.socket:
    link = socket.socket()
    try:
        link.settimeout(timeout)
        link.connect((host, port))
        # The kernel may pick the very port that we wait for, and join the socket to itself.
        if link.getsockname() == link.getpeername():
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
    except OSError:
        link.close()
        raise
    return link


def listen(host: str, ports: Sequence[int]) -> socket.socket:
    """Listens where others reach this machine as `host`, on the first free one of `ports`."""
    for port in ports:
        try:
            return socket.create_server((_bind_address(host), port), backlog=socket.SOMAXCONN)
        except OSError as error:
            failure = error
    cause = {
        errno.EADDRINUSE: "another program has the port. Choose a free one",
        errno.EADDRNOTAVAIL: "that is not an address of this machine. Give one that is",
        errno.EACCES: "only root may use the port. Choose one above 1023",
    }.get(failure.errno or 0, f"{failure.strerror}. Give another address")
    raise ConfigError(f"Can't listen at {host}:{ports[0]}: {cause}, with --coordinator=HOST:PORT.")


def _bind_address(host: str) -> str:
    """Where to bind. For a name it is everywhere, as our own name may resolve to loopback."""
    try:
        return str(ipaddress.IPv4Address(host))
    except ValueError:
        return host if host == "localhost" else EVERY_INTERFACE
