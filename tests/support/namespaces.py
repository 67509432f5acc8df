"""Hosts on one machine: network namespaces with their own addresses, and no way out."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import uuid

import pytest


def require(available, reason):
    """Skips the test for want of something, except in CI, which must have it."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_tool(name, package):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    require(path, f"needs {name} (apt-get install {package})")
    return path


@dataclasses.dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    interface: str
    plug: tuple[str, str] | None = None  # The bridge's namespace, and this host's port on it.

    def command(self, *words):
        """The command that runs `words` on this host, in the process that it starts."""
        return [require_tool("ip", "iproute2"), "netns", "exec", self.namespace, *map(str, words)]

    def cut(self):
        """Drops its packets from now on, without a word to either side."""
        _ip(self.plug[0], f"link set {self.plug[1]} nomaster")

    def mend(self):
        _ip(self.plug[0], f"link set {self.plug[1]} master bridge0")

    def sent_bytes(self):
        path = f"/sys/class/net/{self.interface}/statistics/tx_bytes"
        return int(_run(self.command("cat", path)))


@contextlib.contextmanager
def loopback_only():
    """Yields a host that can reach nothing but itself."""
    with _namespace() as name:
        yield Host(name, "127.0.0.1", "lo")


@contextlib.contextmanager
def network(count, rate=None):
    """Yields hosts 10.77.0.1, 10.77.0.2 and so on, on one bridge.

    `rate`, such as "100mbit", limits what each host can send and what it can receive.
    """
    with contextlib.ExitStack() as stack:
        names = [stack.enter_context(_namespace()) for _ in range(count)]
        yield stack.enter_context(_bridged(names, "eth0", "10.77.0", rate))


def second_network(hosts):
    """Yields the same hosts as 10.78.0.1 and so on, on a bridge of their own, through eth1."""
    return _bridged([host.namespace for host in hosts], "eth1", "10.78.0", None)


@contextlib.contextmanager
def _bridged(names, interface, subnet, rate):
    with _namespace() as switch:
        _ip(switch, "link add bridge0 type bridge")
        _ip(switch, "link set bridge0 up")
        hosts = [
            Host(name, f"{subnet}.{n}", interface, (switch, f"port{n}"))
            for n, name in enumerate(names, 1)
        ]
        for host in hosts:
            name, (_, port) = host.namespace, host.plug
            _ip(switch, f"link add {port} type veth peer name {interface} netns {name}")
            _ip(switch, f"link set {port} master bridge0 up")
            _ip(name, f"address add {host.address}/24 dev {interface}")
            _ip(name, f"link set {interface} up")
            for where, device in [(switch, port), (name, interface)] if rate else []:
                limit = f"qdisc add dev {device} root tbf rate {rate} burst 128kb latency 100ms"
                _run([require_tool("tc", "iproute2"), "-n", where, *limit.split()])
        yield hosts


@contextlib.contextmanager
def _namespace():
    ip = require_tool("ip", "iproute2")
    name = f"neurst-{uuid.uuid4().hex[:12]}"
    made = subprocess.run([ip, "netns", "add", name], capture_output=True, text=True)
    require(made.returncode == 0, f"needs root, to make network namespaces: {made.stderr.strip()}")
    try:
        _ip(name, "link set lo up")
        yield name
    finally:
        _run([ip, "netns", "delete", name])


def _ip(namespace, words):
    _run([require_tool("ip", "iproute2"), "-n", namespace, *words.split()])


def _run(command):
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, f"{' '.join(command)}: {finished.stderr}"
    return finished.stdout
