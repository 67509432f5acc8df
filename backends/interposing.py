"""Has a loaded native library call a Python function in place of one of the C library's.

`LD_PRELOAD` would do the same for the whole process, but needs a compiler, which users of
TensorFlow's own engines need not have. A library calls `listen`, say, through a pointer in its
global offset table, which the loader fills in. Here that pointer is replaced.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

LIBC = ctypes.CDLL(None, use_errno=True)

_RTLD_DI_LINKMAP = 2
_PT_LOAD, _PT_GNU_RELRO = 1, 0x6474E552
_PF_W = 2
_POINTER = struct.Struct("P")
_ELF_HEADER = struct.Struct("=32xQ14xHH")  # The offset, size and number of the program headers.
_PROGRAM_HEADER = struct.Struct("=II8xQ8xQQ")  # A segment's type, flags, address and sizes.


class _Segment(NamedTuple):
    kind: int
    flags: int
    start: int
    size_in_file: int
    size: int


@contextlib.contextmanager
def interposed(library: Path, name: str, replacement: Any) -> Iterator[bool]:
    """During the block, `library` calls `replacement`, a ctypes callback, for the function `name`.

    Yields whether the library calls that function at all.
    """
    original, segments = _address(LIBC[name]), _segments(library)
    slots = list(_slots_that_hold(original, segments))
    for slot in slots:
        _write(slot, _address(replacement), segments)
    try:
        yield bool(slots)
    finally:
        for slot in slots:
            _write(slot, original, segments)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _segments(library: Path) -> list[_Segment]:
    """Where the parts of a 64-bit ELF library are in memory. It is loaded, if it has not been."""
    handle = ctypes.c_void_p(ctypes.CDLL(str(library))._handle)
    link_map = ctypes.POINTER(ctypes.c_size_t)()  # Its first field is the load address.
    LIBC.dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    with library.open("rb") as file:
        offset, size, count = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
        file.seek(offset)
        headers = [_PROGRAM_HEADER.unpack_from(file.read(size)) for _ in range(count)]
    return [_Segment(kind, flags, link_map[0] + at, *sizes) for kind, flags, at, *sizes in headers]


def _slots_that_hold(address: int, segments: list[_Segment]) -> Iterator[int]:
    """Python loads libraries with RTLD_NOW, so every pointer has been filled in."""
    wanted = _POINTER.pack(address)
    for segment in segments:
        if segment.kind == _PT_LOAD and segment.flags & _PF_W:
            # The rest is .bss, which has none of the loader's pointers. Horovod's is 150 MB.
            data, at = ctypes.string_at(segment.start, segment.size_in_file), -1
            while (at := data.find(wanted, at + 1)) >= 0:
                if (segment.start + at) % _POINTER.size == 0:
                    yield segment.start + at


def _write(slot: int, address: int, segments: list[_Segment]) -> None:
    # The loader has made the RELRO segment read-only, but for a last page that it partly fills.
    page = slot - slot % mmap.PAGESIZE
    read_only = any(
        each.kind == _PT_GNU_RELRO
        and each.start <= slot
        and page + mmap.PAGESIZE <= each.start + each.size
        for each in segments
    )
    if read_only:
        _protect(page, mmap.PROT_READ | mmap.PROT_WRITE)
    ctypes.c_void_p.from_address(slot).value = address
    if read_only:
        _protect(page, mmap.PROT_READ)


def _protect(page: int, protection: int) -> None:
    if LIBC.mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), protection):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
