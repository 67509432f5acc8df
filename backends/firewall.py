"""Keeps an engine's ports to the job's hosts, from the moment that each opens, without root.

No engine authenticates its peers, and TensorFlow's server listens on every interface and runs any
graph that it is sent. So we step into the engine's calls of `bind` and `listen`:

- A socket that would be on every interface is bound to the job's address. On loopback that is all.
- Any other port is shared, by SO_REUSEPORT, with a *sink*: a listener whose queue is full, so that
  the kernel drops each attempt to connect to it. A BPF program hands the engine the attempts that
  come from the job's hosts, and the sink all others. It never sees an open connection's packets.

A socket filter would be simpler, but newer kernels let only root attach one to a TCP socket.
"""

import contextlib
import ctypes
import errno
import ipaddress
import itertools
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from neurst_like.backends.interposing import LIBC, interposed
from neurst_like.cluster.network import is_loopback
from neurst_like.errors import ConfigError

VARIABLE = "NEURST_LIKE_FIREWALL"

_SO_ATTACH_REUSEPORT_CBPF = 51
# Classic BPF, as in linux/filter.h. An instruction is (code, jump if true, jump if false, operand).
_INSTRUCTION = struct.Struct("HBBi")
_LOAD_WORD, _LOAD_BYTE, _JUMP, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x05, 0x15, 0x06
_SOURCE = -0x100000 + 12  # SKF_NET_OFF, and the place of the sender's address in an IPv4 header.
# The program returns the index of a listener, in the order in which they began to listen.
_TO_SINK, _TO_ENGINE = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 1)
_LONGEST_JUMP = 255
_SINK_BACKLOG = 1  # The kernel queues one more than this.
_TRIALS = 16
_CONNECT_SECONDS = 2.0

_BIND = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_uint, use_errno=True)
_LISTEN = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, use_errno=True)

_until_exit = contextlib.ExitStack()
_sinks: dict[tuple[int, int], socket.socket] = {}  # By their engine socket's descriptor and inode.


@contextlib.contextmanager
def guarded(libraries: Iterable[Path], host: str, admitted: Sequence[str]) -> Iterator[None]:
    """Ports that `libraries` open in the block are at `host`, and only ever admit `admitted`."""
    if _is_off():
        yield
        return
    address = socket.gethostbyname(host)
    if not is_loopback(address):
        _require_kernel_support(address, admitted)
    bind, listen = _BIND(_binding_to(address)), _LISTEN(_listening_for(admitted))
    with contextlib.ExitStack() as stack:
        listens = False
        for library in libraries:
            stack.enter_context(interposed(library, "bind", bind))
            listens |= stack.enter_context(interposed(library, "listen", listen))
        if not listens:
            raise _cannot_guard("this build of the engine opens them in an unknown way")
        yield


def guard(libraries: Iterable[Path], host: str, admitted: Sequence[str]) -> None:
    """`guarded`, for the rest of this process's life."""
    _until_exit.enter_context(guarded(libraries, host, admitted))


def admit_only(descriptor: int, admitted: Sequence[str]) -> None:
    """Call it between `bind` and `listen`. Loopback is always admitted."""
    with socket.socket(fileno=os.dup(descriptor)) as server:
        if _is_off() or server.family == socket.AF_UNIX or is_loopback(server.getsockname()[0]):
            return
        if server.family != socket.AF_INET:
            raise OSError(errno.EAFNOSUPPORT, "a job's ports are for IPv4 only")
        close_spare_sinks()
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        _sinks[descriptor, os.fstat(descriptor).st_ino] = _sink(server.getsockname(), admitted)


def close_spare_sinks() -> None:
    """Closes those of the ports that the engine has closed."""
    for descriptor, inode in list(_sinks):
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                continue
        _sinks.pop((descriptor, inode)).close()


def _is_off() -> bool:
    if (value := os.environ.get(VARIABLE) or "on") not in ("on", "off"):
        raise ConfigError(f"{VARIABLE} must be on or off, not '{value}'.")
    return value == "off"


def _cannot_guard(cause: str) -> ConfigError:
    return ConfigError(
        f"The engine's ports can't be kept to the job's hosts: {cause}. If nobody else can reach "
        f"these hosts, set {VARIABLE}=off on each."
    )


def _require_kernel_support(host: str, admitted: Sequence[str]) -> None:
    """Tries a port out. A sandbox may ignore the program, and deal callers out at random."""
    try:
        with socket.socket() as server:
            server.bind((host, 0))
            admit_only(server.fileno(), admitted)
            server.listen()
            for _ in range(_TRIALS):
                socket.create_connection(server.getsockname(), _CONNECT_SECONDS).close()
    except OSError as error:
        raise _cannot_guard(
            f"SO_ATTACH_REUSEPORT_CBPF failed for {len(admitted)} address(es) ({error})"
        ) from None
    finally:
        close_spare_sinks()


def _binding_to(host: str) -> Callable[[int, int, int], int]:
    """A `bind` that takes `host` for "every interface"."""

    def bind(descriptor: int, pointer: int, length: int) -> int:
        address = ctypes.string_at(pointer, length)
        (family,) = struct.unpack_from("H", address)
        if family == socket.AF_INET6 and not any(address[8:24]):
            return _fail(errno.EAFNOSUPPORT)  # gRPC then tries IPv4.
        if family == socket.AF_INET and not any(address[4:8]):
            address = address[:4] + socket.inet_aton(host) + address[8:]
        return int(LIBC.bind(descriptor, address, length))

    return bind


def _listening_for(admitted: Sequence[str]) -> Callable[[int, int], int]:
    def listen(descriptor: int, backlog: int) -> int:
        try:
            admit_only(descriptor, admitted)
        except OSError as error:
            return _fail(error.errno or errno.EINVAL)
        return int(LIBC.listen(descriptor, backlog))

    return listen


def _fail(number: int) -> int:
    ctypes.set_errno(number)
    return -1


def _sink(address: tuple[str, int], admitted: Sequence[str]) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        sink = socket.create_server(address, backlog=_SINK_BACKLOG, reuse_port=True)
        on_failure.enter_context(sink)
        with contextlib.suppress(TimeoutError):  # Some other caller has helped to fill it.
            for _ in range(_SINK_BACKLOG + 1):
                socket.create_connection(address, _CONNECT_SECONDS).close()
        program = _program(admitted)
        code = ctypes.create_string_buffer(b"".join(_INSTRUCTION.pack(*each) for each in program))
        sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
        sink.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, sock_fprog)
        on_failure.pop_all()
    return sink


def _program(admitted: Sequence[str]) -> list[tuple[int, int, int, int]]:
    program = [(_LOAD_BYTE, 0, 0, _SOURCE), (_JUMP_IF_EQUAL, 0, 1, 127), _TO_ENGINE]  # Loopback.
    program.append((_LOAD_WORD, 0, 0, _SOURCE))
    words = (int.from_bytes(ipaddress.IPv4Address(host).packed, signed=True) for host in admitted)
    while some := list(itertools.islice(words, _LONGEST_JUMP)):
        program += [(_JUMP_IF_EQUAL, len(some) - n, 0, word) for n, word in enumerate(some)]
        program += [(_JUMP, 0, 0, 1), _TO_ENGINE]
    return [*program, _TO_SINK]
