"""A folder in a store: the few operations that we need, and what their failures mean."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from neurst_like.errors import ConfigError, TrainingError
from neurst_like.readers import urls
from neurst_like.redaction import redact_urls

# These have no folders to make, and asking them to make one can create a mistyped bucket.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az"}


class StoreError(TrainingError):
    """A request failed, and may succeed later."""


class RefusedError(StoreError, ConfigError):
    """The store refused the request, and will again."""


class MissingError(RefusedError):
    """There is no such file or bucket."""


def is_url(path: str) -> bool:
    """Whether `path` needs fsspec. A `file://` URL does not."""
    return bool(re.match(r"[A-Za-z][\w+.:-]*://", path)) and not path.startswith("file://")


def local_path(path: str) -> Path:
    return Path(path.removeprefix("file://"))


class RemoteFolder:
    """Names are paths below the URL, with forward slashes. The empty name is the URL itself.

    Any number of threads may use one. `url` is for messages, and `full_url` has any password.
    """

    def __init__(self, url: str) -> None:
        self.full_url = url.rstrip("/")
        self.url = redact_urls(self.full_url)
        scheme, _, place = url.partition("://")
        if not place.strip("/"):
            raise ConfigError(f"{url} names no place. Give a URL such as s3://bucket/folder.")
        self._is_s3 = scheme in ("s3", "s3a")
        self._has_folders = scheme not in _OBJECT_STORES
        client, self._root = self._connect()
        # fsspec's asynchronous clients serve many threads, and reconnect by themselves. Others,
        # such as SFTP's and FTP's, are one connection that does neither, so we keep a pool.
        self._shared_client = client if client.async_impl else None
        self._idle_clients = [client]

    @property
    def name(self) -> str:
        name = self.url.partition("?")[0].rpartition("/")[2]
        return name if name.strip(".") else "folder"

    def is_file(self) -> bool:
        with contextlib.suppress(MissingError), self._request("read", "") as client:
            return client.info(self._root)["type"] == "file"
        return False

    def names(self, below: str = "") -> set[str]:
        """Every file, at any depth."""
        with self._request("list", below) as client:
            path = self._path(below)
            found = urls.find(client, path) if client.async_impl else _walk(client, path)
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
        with self._request("read", name) as client:
            return client.cat_file(self._path(name))

    def write(self, name: str, content: bytes) -> None:
        with self._request("write", name) as client:
            client.pipe_file(self._with_parent(client, name), content)

    def download(self, name: str, to: Path) -> None:
        with self._request("download", name) as client:
            to.parent.mkdir(parents=True, exist_ok=True)
            client.get_file(self._path(name), str(to))

    def upload(self, source: Path, name: str) -> None:
        with self._request("write", name) as client:
            client.put_file(str(source), self._with_parent(client, name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(MissingError), self._request("remove", name) as client:
            client.rm_file(self._path(name))

    def remove_empty_folder(self, name: str) -> None:
        if self._has_folders:
            with contextlib.suppress(StoreError), self._request("remove", name) as client:
                client.rmdir(self._path(name))

    def abort_multipart_uploads(self, only: Collection[str] | None = None) -> None:
        """Ends the unfinished uploads of every file in the folder, or of `only` these.

        S3 keeps the parts of an upload that was cut off, and bills them, but lists no file.
        """
        if not self._is_s3:
            return
        bucket, _, prefix = self._root.partition("/")
        wanted = {self._path(name) for name in only or ()}
        page: dict[str, str] = {}
        with self._request("clean up", "") as client:
            while True:
                found = client.call_s3(
                    "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **page
                )
                for upload in found.get("Uploads", []):
                    path = f"{bucket}/{upload['Key']}"
                    if path in wanted or (only is None and path.startswith(f"{self._root}/")):
                        which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                        client.call_s3("abort_multipart_upload", Bucket=bucket, **which)
                if not found.get("IsTruncated"):
                    return
                page = {key: found[f"Next{key}"] for key in ("KeyMarker", "UploadIdMarker")}

    def _connect(self) -> tuple[Any, str]:
        client, root = urls.connect(self.full_url, skip_instance_cache=True)
        # Not as an argument: some clients pass all of theirs on to a library that refuses it.
        client.dircache.use_listings_cache = False
        if self._is_s3:
            # Each of s3fs's five tries is five of botocore's: minutes before we hear of an outage.
            client.retries = 2
        return client, root.rstrip("/")

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _with_parent(self, client: Any, name: str) -> str:
        """The path of a file, whose folder exists on return."""
        path = self._path(name)
        if self._has_folders:
            client.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        if self._shared_client:
            yield self._shared_client
            return
        try:
            client = self._idle_clients.pop()
        except IndexError:
            client, _ = self._connect()
        try:
            yield client
        except (FileNotFoundError, PermissionError):
            self._idle_clients.append(client)
            raise
        # Not reached after any other error, which may have left the connection dead.
        self._idle_clients.append(client)

    @contextlib.contextmanager
    def _request(self, verb: str, name: str) -> Iterator[Any]:
        """Yields a client, and turns its exceptions into ours."""
        try:
            with self._client() as client:
                yield client
        except Exception as error:
            cause = str(error).rstrip(".") or type(error).__name__
            failed = f"Can't {verb} {f'{self.url}/{name}'.rstrip('/')}: {cause}."
            # Without the client's own error, whose traceback may show the URL's password.
            if urls.is_missing(error):
                raise MissingError(f"{failed} Check the URL, and that its bucket exists.") from None
            if urls.is_refusal(error):
                raise RefusedError(f"{failed} Check the store's credentials.") from None
            raise StoreError(failed) from None


def _walk(client: Any, path: str) -> dict[str, Any]:
    """As `client.find`, which would take a broken connection for an empty folder."""
    try:
        found = {entry["name"]: entry for entry in client.ls(path, detail=True)}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    for name, entry in list(found.items()):
        if entry["type"] == "directory" and name.rstrip("/") != path:
            found |= _walk(client, name.rstrip("/"))
    return found
