"""Passes rank 0's address and the job's secret through an MPI launcher.

It speaks Hydra's PMI-1 and Open MPI's PMIx itself, so as not to use up a rank's one MPI_Init.
"""

import atexit
import contextlib
import functools
import os
import re
import select
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil

from neurst_like.cluster.network import is_loopback
from neurst_like.errors import ConfigError

_SERVICE = "neurst-like"
_ANSWER_SECONDS = 60
_ADVICE = "Give every rank --coordinator=HOST:PORT, with rank 0's host and a free port."


def descriptors() -> list[int]:
    """The link to Hydra, if this process has one. A worker needs it for MPI_Init."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        # Python's own sockets are not inheritable, which rules out one that reused the number.
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode) and os.get_inheritable(descriptor):
            return [descriptor]
    return []


def publish(protocol: str, name: str, value: str) -> None:
    """Uses the name service of "pmi" or "pmix". A key-value store's barrier hides who is late."""
    service = f"{_SERVICE}-{name}"
    if protocol == "pmix":
        _ask_pmix("publish", service, text=value)
        return
    if look_up(protocol, name):
        _ask(f"cmd=unpublish_name service={service}")
    if _ask(f"cmd=publish_name service={service} port={value}").get("rc", "0") != "0":
        raise ConfigError(f"mpiexec would not publish rank 0's address. {_ADVICE}")


def look_up(protocol: str, name: str) -> str:
    """Empty until `name` has been published."""
    if protocol == "pmix":
        return _ask_pmix("look_up", f"{_SERVICE}-{name}")
    answer = _ask(f"cmd=lookup_name service={_SERVICE}-{name}")
    return answer.get("port", "") if answer.get("rc", "0") == "0" else ""


def first_host() -> str:
    """A name or address of rank 0's host under Open MPI, chosen to be one that resolves here.

    Open MPI 4 calls a host what the user did. Open MPI 5 calls it by its own `hostname`, which
    other hosts may not know, and lists the user's name for it and its addresses as aliases.
    """
    name, *aliases = _names_of_first_host()
    aliases = [a for a in aliases if not (is_loopback(a) or a.startswith("localhost"))]
    for candidate in [*(a for a in aliases if a.startswith(f"{name}.")), name, *aliases]:
        with contextlib.suppress(OSError):
            socket.gethostbyname(candidate)
            return candidate
    return name


@functools.cache
def _names_of_first_host() -> list[str]:
    return _ask_pmix("first_host").split(",")


def _ask_pmix(*request: str, text: str = "") -> str:
    """Asks Open MPI's PMIx server, from a child process, since libpmix starts threads.

    `text` goes by its stdin, since other users can read a command line.
    """
    # With PMIx's shared-memory store, a rank's second client finds nothing and MPI_Init aborts.
    # This stays set for the workers, and every rank must have it.
    os.environ["PMIX_MCA_gds"] = "hash"  # noqa: SIM112
    command = [
        sys.executable,
        "-m",
        "neurst_like.cluster.launchers.pmix_client",
        _pmix_library(),
        *request,
    ]
    try:
        asked = subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"mpirun did not say where rank 0 is. {_ADVICE}") from None
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        raise ConfigError(f"Asking mpirun where rank 0 is takes libpmix ({cause}). {_ADVICE}")
    return asked.stdout.strip()


def _ask(request: str) -> dict[str, str]:
    try:
        return _exchange(_session(), request)
    except OSError as error:
        raise ConfigError(f"The link to mpiexec, PMI_FD, failed ({error}). {_ADVICE}") from None


@functools.cache
def _session() -> int:
    if not descriptors():
        raise OSError("a wrapper has closed it")
    (descriptor,) = descriptors()
    _exchange(descriptor, "cmd=init pmi_version=1 pmi_subversion=1")
    atexit.register(_finalize, descriptor)
    return descriptor


def _finalize(descriptor: int) -> None:
    """Hydra kills the job if a rank leaves without this. A worker may have sent it already."""
    with contextlib.suppress(OSError):
        _exchange(descriptor, "cmd=finalize")


def _exchange(descriptor: int, request: str) -> dict[str, str]:
    """One round of the PMI-1 wire protocol: a line of key=value words each way."""
    os.write(descriptor, f"{request}\n".encode())
    answer = b""
    while not answer.endswith(b"\n"):
        ready = select.select([descriptor], [], [], _ANSWER_SECONDS)[0]
        if not ready or not (data := os.read(descriptor, 4096)):
            raise OSError("no answer")
        answer += data
    return dict(re.findall(r"(\w+)=(\S*)", answer.decode(errors="replace")))


def _pmix_library() -> str:
    """The copy that mpirun or its daemon has loaded, or else the system's."""
    for parent in psutil.Process().parents():
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{parent.pid}/maps").read_text()
            if match := re.search(r"/\S*/libpmix[\w-]*\.so\S*", maps):
                return match[0]
    return "libpmix.so.2"
