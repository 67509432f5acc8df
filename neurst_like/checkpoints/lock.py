"""Keeps a second job out of a live run folder."""

import contextlib
import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from neurst_like.errors import ConfigError

_HELD = "NEURST_LIKE_LOCKED_BY_LAUNCHER"


def held_for_workers(folder: Path) -> dict[str, str]:
    """The environment that tells a worker that its launcher has the lock."""
    return {_HELD: str(folder.resolve())}


@contextlib.contextmanager
def locked(folder: Path, is_new: bool = False) -> Iterator[None]:
    """Makes `folder` and locks it. The kernel lets go when the process ends, however it ends.

    If the block fails before it has written anything, a folder that was made for it goes again.
    `is_new` says that the caller has just made it.
    """
    if os.environ.get(_HELD) == str(folder.resolve()):
        yield
        return
    try:
        is_new = is_new or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / ".lock").open("a+b", buffering=0)
    except OSError as error:
        raise ConfigError(f"Can't use {folder} as model_dir: {error.strerror}.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            owner = file.read().decode(errors="replace") or "another process"
            raise ConfigError(
                f"Another job ({owner}) is training in {folder}. Stop it, or use another "
                "--model_dir."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"The file system of {folder} can't lock files ({error.strerror}), so nothing "
                "would keep two jobs apart. Mount it with locking, or use another --model_dir."
            ) from error
        with contextlib.suppress(OSError):  # This only names the owner; the disk may be full.
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        try:
            yield
        except BaseException as error:
            if is_new and _holds_nothing(folder, error):
                shutil.rmtree(folder, ignore_errors=True)
            raise


def _holds_nothing(folder: Path, error: BaseException) -> bool:
    """Logs count only if the error sends the user to them."""
    spare = {".lock"} if str(folder / "logs") in str(error) else {".lock", "logs"}
    return all(path.name in spare for path in folder.glob("*"))
