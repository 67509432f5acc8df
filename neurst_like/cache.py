"""Where files that can be made again are kept."""

import contextlib
import os
import tempfile
from pathlib import Path

from neurst_like.errors import ConfigError

_PRIVATE = 0o700
# These hold copies of the user's data and runs.
_PRIVATE_FOLDERS = ("data", "remote")


def cache_root() -> Path:
    """The folder that holds every cache. It may not exist yet."""
    if chosen := os.environ.get("NEURST_LIKE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neurst-like"


def private_folder(name: str) -> Path:
    """A folder in the cache, which exists on return, and which no other user can enter.

    Folders that are already there are closed too. A root that the user chose keeps its mode, since
    it may be /tmp or hold other things.
    """
    root = cache_root()
    try:
        root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        (root / name).mkdir(_PRIVATE, exist_ok=True)
        folders = [root / each for each in {name, *_PRIVATE_FOLDERS}]
        for folder in folders if os.environ.get("NEURST_LIKE_CACHE") else [root, *folders]:
            if folder.is_dir() and folder.stat().st_mode & 0o077 and _is_ours(folder):
                folder.chmod(_PRIVATE)
    except OSError as error:
        raise _unusable(root / name, error.strerror) from error
    if _is_ours(root / name):
        return root / name
    # The root is shared, and another user came first. They could read or replace our files there.
    if name.endswith(suffix := f"-{os.geteuid()}"):
        raise _unusable(root / name, "it belongs to another user")
    return private_folder(name + suffix)


def _is_ours(folder: Path) -> bool:
    if (owner := folder.stat().st_uid) == os.geteuid():
        return True
    # NFS and FUSE may give our files to another id.
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        return owner == os.fstat(probe.fileno()).st_uid
    return False


def _unusable(folder: Path, cause: str | None) -> ConfigError:
    return ConfigError(
        f"Can't use the cache at {folder}: {cause}. "
        "Set NEURST_LIKE_CACHE to a local folder that you can write to."
    )
