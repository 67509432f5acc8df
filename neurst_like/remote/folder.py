"""A folder in a store: the few operations that we need, and what their failures mean."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neurst_like.errors import ConfigError, TrainingError
from neurst_like.extras import require

# These have no folders to make, and asking them to make one can create a mistyped bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}
_CREDENTIAL_ERRORS = {"NoCredentialsError", "PartialCredentialsError", "ProfileNotFound"}


class StoreError(TrainingError):
    """A request failed, and may succeed later."""


class RefusedError(StoreError, ConfigError):
    """The store said no."""


class MissingError(RefusedError):
    """There is no such file or bucket."""


def is_url(path: str) -> bool:
    """Whether `path` needs fsspec. A `file://` URL does not."""
    return bool(re.match(r"[A-Za-z][\w+.:-]*://", path)) and not path.startswith("file://")


def local_path(path: str) -> Path:
    return Path(path.removeprefix("file://"))


class RemoteFolder:
    """Names are paths below the URL, with forward slashes. The empty name is the URL itself."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        scheme, _, place = url.partition("://")
        if not place.strip("/"):
            raise ConfigError(f"{url} names no place. Give a URL such as s3://bucket/folder.")
        fsspec = require("fsspec", "remote")
        is_s3 = scheme in ("s3", "s3a")
        if is_s3:
            require("s3fs", "remote")
        try:
            self._store, root = fsspec.core.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise ConfigError(f"Can't open {url}: {error}") from error
        if is_s3:
            # Each of s3fs's five tries is five of botocore's: minutes before we hear of an outage.
            self._store.retries = 2
        self._root: str = root.rstrip("/")
        self._has_folders = scheme not in _OBJECT_STORES

    @property
    def name(self) -> str:
        name = self.url.partition("?")[0].rpartition("/")[2]
        return name if name.strip(".") else "folder"

    def is_file(self) -> bool:
        with contextlib.suppress(MissingError), self._request("read", ""):
            return self._store.info(self._root)["type"] == "file"
        return False

    def names(self, below: str = "") -> set[str]:
        """Every file, at any depth."""
        with self._request("list", below):
            found: dict[str, Any] = self._store.find(self._path(below), detail=True)
        prefix = f"{self._root}/"
        names = {
            key.removeprefix(prefix)
            for key, info in found.items()
            if key.startswith(prefix) and info["type"] == "file" and not key.endswith("/")
        }
        for name in names:
            if {"", ".", ".."} & set(name.split("/")):
                raise ConfigError(f"{self.url}/{name} can't be the name of a file. Remove it.")
        # Some tools mark a folder with an empty object of the same name.
        return names - {name.rpartition("/")[0] for name in names}

    def read(self, name: str) -> bytes:
        with self._request("read", name):
            return self._store.cat_file(self._path(name))

    def write(self, name: str, content: bytes) -> None:
        with self._request("write", name):
            self._store.pipe_file(self._prepared(name), content)

    def download(self, name: str, to: Path) -> None:
        with self._request("download", name):
            to.parent.mkdir(parents=True, exist_ok=True)
            self._store.get_file(self._path(name), str(to))

    def upload(self, source: Path, name: str) -> None:
        with self._request("write", name):
            self._store.put_file(str(source), self._prepared(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(MissingError), self._request("remove", name):
            self._store.rm_file(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _prepared(self, name: str) -> str:
        path = self._path(name)
        if self._has_folders:
            self._store.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    @contextlib.contextmanager
    def _request(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store's client has exceptions of its own.
            cause = str(error).rstrip(".") or type(error).__name__
            failed = f"Can't {verb} {f'{self.url}/{name}'.rstrip('/')}: {cause}."
            if (
                isinstance(error, FileNotFoundError)
                or type(error).__name__ == "ParamValidationError"
            ):
                raise MissingError(
                    f"{failed} Check the URL, and that its bucket exists."
                ) from error
            if isinstance(error, PermissionError) or type(error).__name__ in _CREDENTIAL_ERRORS:
                raise RefusedError(f"{failed} Check the store's credentials.") from error
            raise StoreError(failed) from error
