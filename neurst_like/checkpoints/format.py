"""One checkpoint: a folder with a manifest, and a safetensors file from each writer.

docs/reliability.md describes the format. The launcher imports this, so it needs no TensorFlow.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from neurst_like.checkpoints import migrations
from neurst_like.checkpoints.arrays import LazyArrays, StoredArray, in_raw_file, in_safetensors
from neurst_like.errors import ConfigError

VERSION = 3
MANIFEST = "manifest.json"


class DamagedError(Exception):
    """The folder does not hold what was written to it."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Named arrays, and facts that JSON can hold. `version` is the format it was read from."""

    step: int
    facts: dict[str, Any]
    arrays: Mapping[str, np.ndarray]
    version: int = VERSION

    @property
    def stored(self) -> Mapping[str, StoredArray]:
        """For a checkpoint that `read` gave: where each array is, to read only some rows."""
        assert isinstance(self.arrays, LazyArrays)
        return self.arrays.stored

    def has_ended(self, last_step: int) -> bool:
        """Whether a run that is to reach `last_step` has done so, or a callback has ended it."""
        return last_step in (self.step, self.facts.get("stopped_short_of"))

    def renamed(self, names: Mapping[str, str]) -> "Checkpoint":
        """With each array that is a key of `names` under its new name. No array is read."""
        stored = {names.get(name, name): array for name, array in self.stored.items()}
        return dataclasses.replace(self, arrays=LazyArrays(stored))


class Part(NamedTuple):
    """Some `rows` of the array called `of`, whose whole shape is `shape`."""

    of: str
    shape: tuple[int, ...]
    rows: range
    values: np.ndarray


def write_part(
    folder: Path,
    writer: int,
    arrays: Mapping[str, np.ndarray | Part],
    release: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Writes one writer's file, and returns its entry for the manifest.

    Calls `release` as soon as it is done with the arrays, before the slower checksum.
    """
    path = folder / f"arrays-{writer}.safetensors"
    parts = {
        key: {"of": p.of, "shape": list(p.shape), "rows": [p.rows.start, p.rows.stop, p.rows.step]}
        for key, p in arrays.items()
        if isinstance(p, Part)
    }
    names = [key for key in arrays if key not in parts]
    try:
        safetensors.numpy.save_file({key: _in_c_order(arrays[key]) for key in arrays}, path)
    except safetensors.SafetensorError as error:
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    release()
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
    return {"name": path.name, "sha256": _file_sha256(path), "arrays": names, "parts": parts}


def write_manifest(
    folder: Path, step: int, facts: dict[str, Any], parts: Sequence[dict[str, Any]]
) -> None:
    """`parts` are what `write_part` returned to each writer. No array may be in two of them."""
    names = [name for part in parts for name in part["arrays"]]
    if len(set(names)) < len(names):
        raise ValueError(f"Two writers saved the array {max(names, key=names.count)}.")
    content = {"step": step, "facts": facts, "files": list(parts)}
    manifest = {"format_version": VERSION, "sha256": _sha256(content), "content": content}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest's checked content in today's form, and its `format_version`. Reads no array."""
    try:
        with _reading(folder / MANIFEST):
            manifest = json.loads((folder / MANIFEST).read_bytes())
        version, content = manifest["format_version"], manifest.get("content")
        if version > VERSION:
            raise ConfigError(
                f"{folder} has checkpoint format {version}, and this version of neurst-like "
                f"reads formats up to {VERSION}. Upgrade it."
            )
        if manifest["sha256"] != _sha256(content):
            raise DamagedError(f"{MANIFEST} fails its checksum")
        content = migrations.upgraded(content, version)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is cut short or garbled") from None
    return content | {"format_version": version}


def verify(folder: Path) -> dict[str, Any]:
    """`read_manifest`, once every file has passed its checksum."""
    content = read_manifest(folder)
    for file in content["files"]:
        with _reading(folder / file["name"]):
            if _file_sha256(folder / file["name"]) != file["sha256"]:
                raise DamagedError(f"{file['name']} is cut short or fails its checksum")
    return content


def read(folder: Path) -> Checkpoint:
    """A whole checkpoint, whose arrays stay on disk until they are asked for."""
    content = verify(folder)
    version = content["format_version"]
    stored = (in_raw_file if version == 1 else in_safetensors)(folder.absolute(), content)
    return Checkpoint(content["step"], content["facts"], LazyArrays(stored), version)


def _in_c_order(array: np.ndarray | Part) -> np.ndarray:
    """safetensors takes the bytes as they lie, so a transposed array would be scrambled."""
    return np.asarray(array.values if isinstance(array, Part) else array, order="C")


def _sha256(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path.name} is missing") from None
    except OSError as error:  # Not damage: falling back on an older checkpoint would lose work.
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
