"""Finds and opens files, local or remote."""

import contextlib
import dataclasses
import datetime
import glob
import gzip
import hashlib
import os
import re
import time
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from neurst_like.data import libraries
from neurst_like.errors import ConfigError
from neurst_like.readers import urls

GZIP_MAGIC = b"\x1f\x8b\x08"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_IGNORED = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini", "_temporary"}
_IGNORED |= {"_success", "_metadata", "_common_metadata"}
# What stores call a tag that changes with a file's bytes.
_TAG_KEYS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "blob_id")
_SETTLED_SECONDS = 60
_SHEET = re.compile(r"(?i)(.*\.xls[xm])#([^/]+)")
_RANGE = re.compile(r"\{([0-9]{1,6})\.\.([0-9]{1,6})\}")


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """One file. Its repr changes whenever its content may have, so it serves as a cache key."""

    path: str
    name: str
    """The path below the folder that was searched, with forward slashes."""
    size: int
    version: int | str

    @property
    def suffix(self) -> str:
        """The lower-case extension, ignoring `.gz`."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The bytes as stored."""
        if is_remote(self.path):
            with _reaching(self.path) as (filesystem, path), filesystem.open(path, "rb") as stream:
                yield stream
            return
        with contextlib.ExitStack() as stack:
            try:
                stream = stack.enter_context(open(self.path, "rb"))
            except OSError as error:
                raise _unreadable(self.path, error) from error
            yield stream

    @contextlib.contextmanager
    def open_unpacked(self) -> Iterator[Any]:
        """The bytes, after gunzip if they need it. Browsers unpack files and keep the name."""
        with self.open() as stream:
            packed = stream.read(len(GZIP_MAGIC)) == GZIP_MAGIC
            stream.seek(0)
            try:
                yield gzip.GzipFile(fileobj=stream) if packed else stream
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise ConfigError(
                    f"{self.path} is cut off or damaged ({error}). Copy it again."
                ) from error

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()


@dataclasses.dataclass(frozen=True, slots=True)
class Sheet(File):
    """The sheet of a workbook that a path such as `sales.xlsx#2024` names."""

    book: File
    title: str

    @property
    def suffix(self) -> str:
        return self.book.suffix

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with self.book.open() as stream:
            yield stream


Location = str | os.PathLike[str] | File
"""A file, a folder, a glob or an fsspec URL."""
Locations = Location | Sequence[Location]


def is_remote(path: str) -> bool:
    return "://" in path


def find(locations: Locations) -> list[File]:
    """The files at the locations, in the same order on every system, less hidden and OS files."""
    # A DataFrame's or a dataset's items are no paths, but a Series's or an array's may be.
    is_dataset = libraries.is_data_frame(locations) or libraries.is_map_style(locations)
    is_one = isinstance(locations, str | Mapping) or not isinstance(locations, Iterable)
    listed: Any = [locations] if is_dataset or is_one else locations
    found = [file for location in listed for file in _found(location)]
    if not found:
        raise ConfigError("The list of data paths is empty. Name at least one.")
    return found


def _found(location: Any) -> list[File]:
    if isinstance(location, File):
        return [location]
    if not isinstance(location, str | os.PathLike):
        raise ConfigError(f"The data must be a path here, not a {type(location).__name__}.")
    if not (path := os.fspath(location).removeprefix("file://")):
        raise ConfigError("The data's path is empty. Name a file, a folder, a glob or a URL.")
    if not os.path.exists(path):
        if sheet := _SHEET.fullmatch(path):
            title = sheet[2]
            return [
                Sheet(f"{f.path}#{title}", f"{f.name}#{title}", f.size, f.version, f, title)
                for f in _found(sheet[1])
            ]
        if shards := _RANGE.search(path):  # As WebDataset names them: `train-{000..127}.tar`.
            before, after, width = path[: shards.start()], path[shards.end() :], len(shards[1])
            numbers = range(int(shards[1]), int(shards[2]) + 1)
            return [file for n in numbers for file in _found(f"{before}{n:0{width}}{after}")]
    listing = _list_remote(path) if is_remote(path) else _list_local(path)
    if not (files := sorted(listing, key=lambda file: (natural_order(file.name), file.name))):
        raise ConfigError(f"There is no file at {path}. Check the path.")
    return files


def natural_order(name: str) -> str:
    """A sort key that puts `part-2` before `part-10`, whatever the case and Unicode form."""
    folded = unicodedata.normalize("NFC", name).lower()
    return re.sub(r"[0-9]+", lambda digits: f"{len(digits[0]):03}{digits[0]}", folded)


def is_ignored(name: str) -> bool:
    return any(
        part.startswith((".", "~$", "_committed_", "_started_")) or part.lower() in _IGNORED
        for part in name.split("/")
    )


def _list_local(path: str) -> Iterator[File]:
    path = os.path.abspath(os.path.expanduser(path))
    try:
        if os.path.isfile(path):
            yield _local_file(path, os.path.basename(path))
        elif os.path.isdir(path):
            yield from _walk(path, "", frozenset())
        else:
            root = _before_glob(path)
            # `**` matches a folder and what is in it, so a file can be met twice.
            files: set[File] = set()
            for match in glob.iglob(path, recursive=True):
                name = os.path.relpath(match, root)
                if os.path.isdir(match):
                    files.update(_walk(match, "" if name == "." else f"{name}/", frozenset()))
                else:
                    files.add(_local_file(match, name))
            yield from (file for file in files if not is_ignored(file.name))
    except OSError as error:
        raise _unreadable(error.filename or path, error) from error


def _walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[File]:
    real = os.path.realpath(folder)
    if real in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_ignored(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/", ancestors | {real})
            else:
                yield _local_file(entry.path, prefix + entry.name)


def _local_file(path: str, name: str) -> File:
    status = os.stat(path)
    # `cp -p` and `rsync` restore the modification time, but nothing can restore ctime.
    return File(path, name, status.st_size, status.st_mtime_ns + status.st_ctime_ns)


def _list_remote(url: str) -> Iterator[File]:
    with _reaching(url) as (filesystem, path):
        filesystem.invalidate_cache()
        if re.match(r"https?://.*\?.*=", path):  # A signed URL names one file, and is no glob.
            root, entries = path, {path: filesystem.info(path)}
        elif glob.has_magic(path):
            root, entries = _before_glob(path), filesystem.glob(path, detail=True)
            for folder in [key for key, info in entries.items() if info["type"] == "directory"]:
                entries.update(urls.find(filesystem, folder))
        else:
            root, entries = path.rstrip("/"), urls.find(filesystem, path)
        for key, listed in entries.items():
            info = listed or filesystem.info(key)
            name = key.removeprefix(root).lstrip("/") or key.partition("?")[0].rpartition("/")[2]
            if info["type"] == "file" and not key.endswith("/") and not is_ignored(name):
                size, version = info["size"], _stated_version(info)
                if size is None or not version:
                    size, version = _size_and_hash(filesystem, key)
                yield File(urls.url_of(filesystem, key, url, path), name, size, version)


def _stated_version(info: dict[str, Any]) -> str | None:
    """What the store says of a file, if that is sure to change when the file does.

    HTTP's weak ETag (`W/"..."`) and Last-Modified are not. A file system's time of modification
    may be in whole seconds, so it counts only once no further write can share it.
    """
    for tag in (str(info[key]) for key in _TAG_KEYS if info.get(key)):
        if not tag.startswith("W/"):
            return tag
    modified = info.get("mtime")
    seconds = modified.timestamp() if isinstance(modified, datetime.datetime) else modified
    if isinstance(seconds, int | float) and 0 < seconds < time.time() - _SETTLED_SECONDS:
        return str(modified)
    return None


def _size_and_hash(filesystem: Any, key: str) -> tuple[int, str]:
    size, sha = 0, hashlib.sha256()
    # With no blocks, HTTP streams the file in one request. Not every server can send a range.
    options = {"block_size": 0} if "http" in filesystem.protocol else {}
    with filesystem.open(key, "rb", **options) as stream:
        while block := stream.read(1 << 20):
            size += len(block)
            sha.update(block)
    return size, sha.hexdigest()


def _before_glob(path: str) -> str:
    return re.split(r"[*?\[]", path)[0].rpartition("/")[0] or "/"


@contextlib.contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    resolved = urls.connect(url)
    try:
        yield resolved
    except (FileNotFoundError, PermissionError) as error:
        raise _unreadable(url, error) from None  # The client's traceback may show a password.
    except Exception as error:
        # Refused credentials are bad input. Other errors pass, since a restart may cure an outage.
        if urls.is_refusal(error):
            raise ConfigError(f"Can't read {url}: {error}. Set the store's credentials.") from None
        raise


def _unreadable(path: str, error: OSError) -> ConfigError:
    failed = f"Can't read {path}: {error.strerror or error}."
    return ConfigError(f"{failed} Check the path and your access to it.")
