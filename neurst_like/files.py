"""Writes files so that a crash leaves the old content or the new, never a mixture."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neurst_like.errors import TrainingError

UNFINISHED = ".partial-"
"""Starts the name of a file or folder that is still being written."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `path` if the block succeeds."""
    aside = path.with_name(f"{UNFINISHED}{path.name}")
    try:
        with writing(path):
            yield aside
            sync(aside)
            aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def clear_unfinished(folder: Path) -> None:
    """Removes the files that `replacing` was writing in `folder` when its process was killed."""
    for path in folder.glob(f"{UNFINISHED}*.*"):
        if path.is_file():
            path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failed write, such as to a full disk, into a plain message."""
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are "
            "unharmed: mend that, and run the same command to go on."
        ) from error


def sync(path: Path) -> None:
    """Returns once a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def strict_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null where Python would write NaN."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)
