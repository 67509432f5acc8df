"""A process that puts one request to Open MPI's PMIx server, and prints the answer.

Its arguments are the path of libpmix and the request: `first_host`, `look_up NAME`, or
`publish NAME` with the value on stdin.
"""

import ctypes
import sys

_BOOL, _STRING = 1, 3
_NO_OPTIONS = (None, ctypes.c_size_t(0))
_ONE = ctypes.c_size_t(1)


class _Process(ctypes.Structure):  # pmix_proc_t
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Data(ctypes.Union):
    _fields_ = (("flag", ctypes.c_bool), ("string", ctypes.c_char_p), ("all", ctypes.c_char * 24))


class _Value(ctypes.Structure):  # pmix_value_t
    _fields_ = (("type", ctypes.c_uint16), ("data", _Data))


class _Info(ctypes.Structure):  # pmix_info_t
    _fields_ = (("key", ctypes.c_char * 512), ("directives", ctypes.c_uint32), ("value", _Value))


class _Published(ctypes.Structure):  # pmix_pdata_t
    _fields_ = (("publisher", _Process), ("key", ctypes.c_char * 512), ("value", _Value))


def _first_host(pmix: ctypes.CDLL, process: _Process) -> str:
    process.rank, value, names = 0, ctypes.POINTER(_Value)(), []
    # Open MPI 4 has no aliases, and would wait for rank 0 to publish a key that is not optional.
    optional = ctypes.byref(_Info(b"pmix.optional", 0, _Value(_BOOL, _Data(flag=True)))), _ONE
    for key, options in (b"pmix.hname", _NO_OPTIONS), (b"pmix.alias", optional):
        if status := pmix.PMIx_Get(ctypes.byref(process), key, *options, ctypes.byref(value)):
            break
        names.append(value.contents.data.string.decode())
    return ",".join(names) or sys.exit(f"PMIx_Get gave {status}")


def _look_up(pmix: ctypes.CDLL, name: str) -> str:
    entry = _Published(key=name.encode())
    failed = pmix.PMIx_Lookup(ctypes.byref(entry), _ONE, *_NO_OPTIONS)
    return "" if failed or entry.value.type != _STRING else entry.value.data.string.decode()


def _publish(pmix: ctypes.CDLL, name: str, text: bytes) -> None:
    entry = _Info(name.encode(), 0, _Value(_STRING, _Data(string=text)))
    if status := pmix.PMIx_Publish(ctypes.byref(entry), _ONE):
        sys.exit(f"PMIx_Publish gave {status}")


def _main(library: str, request: str, name: str = "") -> None:
    pmix, process = ctypes.CDLL(library), _Process()
    if status := pmix.PMIx_Init(ctypes.byref(process), *_NO_OPTIONS):
        sys.exit(f"PMIx_Init gave {status}")
    try:
        if request == "publish":
            _publish(pmix, name, sys.stdin.buffer.read())
        else:
            print(_look_up(pmix, name) if request == "look_up" else _first_host(pmix, process))
    finally:
        pmix.PMIx_Finalize(*_NO_OPTIONS)


if __name__ == "__main__":
    _main(*sys.argv[1:])
