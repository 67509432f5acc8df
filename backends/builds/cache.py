"""Keeps built wheels, so that each is compiled once for all of a user's environments."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from neurst_like.backends.builds.environment import Build
from neurst_like.backends.builds.log import Log
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.backends.builds.wheel import build_wheel, require_compiler
from neurst_like.cache import cache_root
from neurst_like.errors import ConfigError


def open_entry(recipe: Recipe, build: Build) -> tuple[Path, Path]:
    """Returns the build's folder in the cache, and a new log file inside it."""
    entry = cache_root().absolute() / "engines" / f"{recipe.engine}-{build.key}"
    try:
        entry.mkdir(parents=True, exist_ok=True)
        handle, log = tempfile.mkstemp(".log", "install-", entry)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {entry}: {error.strerror}. Set NEURST_LIKE_CACHE to another folder."
        ) from None
    os.close(handle)
    return entry, Path(log)


def cached_wheel(recipe: Recipe, build: Build, entry: Path, log: Log) -> Path:
    """Returns the wheel in `entry`, after building it if it is not there."""
    with locked(entry / "lock", log.say):
        if wheel := next(entry.glob("*.whl"), None):
            log.say(f"Using the cached build in {entry}")
            return wheel
        require_compiler(recipe.engine)
        # Each build has a new folder, because a killed one's compilers may still write to theirs.
        for abandoned in entry.glob("work-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        log.say(f"Building {recipe.engine} once, which takes some minutes. Log: {log.path}")
        with tempfile.TemporaryDirectory("", "work-", entry, ignore_cleanup_errors=True) as work:
            wheel = build_wheel(recipe, build.label, Path(work), log)
            return wheel.rename(entry / wheel.name)


@contextlib.contextmanager
def locked(path: Path, say: Callable[[str], None]) -> Iterator[int]:
    """Holds a lock that the kernel frees when its holders die, and yields its descriptor."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say("Waiting for another install to finish ...")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file.fileno()
