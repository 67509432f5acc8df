"""Indexes and unpacked copies: built once for all ranks, and read without loading them."""

import contextlib
import errno
import fcntl
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.cache import private_folder
from neurst_like.errors import ConfigError
from neurst_like.files import sync
from neurst_like.readers.files import File, is_remote

_FORMAT = 3  # Raise it whenever a builder's output changes.
_LOADED_BYTES = 48 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def key_of(*parts: object) -> str:
    """The SHA-256 of the parts' reprs."""
    sha = hashlib.sha256()
    for part in parts:
        # Item by item, since the repr of a million files is large.
        for item in part if isinstance(part, list) else ():
            sha.update(ascii(item).encode() + b"\n")
        sha.update(b"\0" if isinstance(part, list) else ascii(part).encode() + b"\0")
    return sha.hexdigest()


def cached(kind: str, key: str, build: Callable[[Path], Any]) -> tuple[Path, Any]:
    """The folder that `build` filled and the JSON value that it returned, building if need be.

    Of the processes that ask at once, one builds and the others wait for it.
    """
    folder = private_folder("data") / f"{kind}-{_FORMAT}-{key[:32]}"
    facts = folder / "facts.json"
    if not facts.exists():
        with _locked(folder.with_suffix(".lock")):
            if not facts.exists():
                _build(folder, build)
    return folder, json.loads(facts.read_text(encoding="ascii"))


def _build(folder: Path, build: Callable[[Path], Any]) -> None:
    draft = folder.with_suffix(".draft")
    for leftover in (draft, folder):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        (draft / "facts.json").write_text(json.dumps(build(draft)), encoding="ascii")
        for path in draft.iterdir():  # Or after a power cut, the renamed files might be empty.
            sync(path)
        draft.rename(folder)
    except OSError as error:
        # NumPy reports a short write in words alone.
        if error.errno not in _NO_ROOM and "requested and" not in str(error):
            raise
        raise ConfigError(
            f"There is no room in the cache at {folder.parent} ({error.strerror or error}). "
            "Free some space there, or set NEURST_LIKE_CACHE to a folder on a larger disk."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            # The kernel drops this lock if the builder is killed, so nobody waits for ever.
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
        except OSError as error:
            raise ConfigError(
                f"Can't use the cache at {path.parent}: {error.strerror}. "
                "Set NEURST_LIKE_CACHE to a local folder that you can write to."
            ) from error
        yield


def local_path(file: File) -> str:
    """A path on this machine that holds the file's bytes."""
    if not is_remote(file.path):
        return file.path

    def download(folder: Path) -> None:
        with file.open() as stream, (folder / "copy").open("wb") as copy:
            shutil.copyfileobj(stream, copy, 1 << 20)

    return str(cached("download", key_of(file), download)[0] / "copy")


def read_spans(path: str | Path, starts: Iterable[int], sizes: Iterable[int]) -> list[bytes]:
    """Pieces of a file. Not by mmap, whose touched pages count towards the process's memory."""
    spans = []
    with open(path, "rb", buffering=0) as stream:
        for start, size in zip(starts, sizes, strict=True):
            spans.append(os.pread(stream.fileno(), size, start))
            if len(spans[-1]) != size:
                raise ConfigError(f"{path} was cut short while in use. Restore it and run again.")
    return spans


class DiskArray:
    """The rows of a C-ordered array in a file. A small one is simply loaded."""

    def __init__(self, path: Path, dtype: Any, shape: Iterable[int]) -> None:
        self.dtype = np.dtype(dtype)
        self.shape = tuple(shape)
        self._path = path
        self._row_bytes = self.dtype.itemsize * math.prod(self.shape[1:])
        small = self._row_bytes * self.shape[0] <= _LOADED_BYTES
        self._loaded = np.fromfile(path, self.dtype).reshape(self.shape) if small else None

    def read(self, rows: np.ndarray) -> np.ndarray:
        if self._loaded is not None:
            values = self._loaded[rows]
        else:
            starts = (rows * self._row_bytes).tolist()
            data = bytearray().join(read_spans(self._path, starts, [self._row_bytes] * len(rows)))
            values = np.frombuffer(data, self.dtype).reshape(len(rows), *self.shape[1:])
        return values.astype(self.dtype.newbyteorder("="), copy=False)


class Blobs:
    """Byte strings of any length, stored end to end."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offsets = np.fromfile(path.with_suffix(".offsets"), np.int64)

    @staticmethod
    def write(path: Path, blobs: Iterable[bytes]) -> None:
        with path.open("wb") as data, path.with_suffix(".offsets").open("wb") as offsets:
            end = 0
            offsets.write(np.int64(end).tobytes())
            for blob in blobs:
                end += data.write(blob)
                offsets.write(np.int64(end).tobytes())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def sizes(self) -> np.ndarray:
        return np.diff(self._offsets)

    def read(self, rows: np.ndarray) -> list[bytes]:
        starts = self._offsets[rows]
        return read_spans(self._path, starts.tolist(), (self._offsets[rows + 1] - starts).tolist())
