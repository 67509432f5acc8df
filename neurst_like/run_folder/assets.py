"""A run's `assets/`: files that its model needs to be of use, such as a vocabulary."""

from collections.abc import Mapping
from pathlib import Path

from neurst_like import files
from neurst_like.api.backend import Backend
from neurst_like.api.task import Task

FOLDER = "assets"


def share(task: Task, run: Path | None, backend: Backend) -> Mapping[str, bytes]:
    """A collective: gives every rank's task the chief's assets, read from `run` or else built."""
    found: Mapping[str, bytes] = {}
    if backend.is_chief:
        if run and (found := _read(run / FOLDER)):
            task.use_assets(found)
        else:
            found = task.assets()
    found = backend.peers.broadcast_object(dict(found))
    if found and not backend.is_chief:
        task.use_assets(found)
    return found


def write(assets: Mapping[str, bytes], folder: Path) -> None:
    for name, content in assets.items():
        path = folder / FOLDER / name
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as aside:
            aside.write_bytes(content)


def _read(folder: Path) -> dict[str, bytes]:
    paths = [p for p in sorted(folder.rglob("*")) if p.is_file() and not p.name.startswith(".")]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
