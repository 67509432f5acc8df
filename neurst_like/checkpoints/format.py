"""One checkpoint: a folder with `manifest.json` and `arrays.bin`. docs/reliability.md has more."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from neurst_like.errors import ConfigError

VERSION = 1
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"


class DamagedError(Exception):
    """The folder does not hold what was written to it."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Named arrays, and facts that JSON can hold."""

    step: int
    facts: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


def write(checkpoint: Checkpoint, folder: Path, release: Callable[[], None]) -> None:
    """Calls `release` as soon as it is done with the arrays, before the slower checksum."""
    content = _contents(checkpoint)
    with (folder / ARRAYS).open("wb") as file:
        file.writelines(map(_raw, checkpoint.arrays.values()))
        release()
    with (folder / ARRAYS).open("rb") as file:
        content["arrays_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    manifest = {"format_version": VERSION, "sha256": _sha256(content), "content": content}
    (folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The checked content of the manifest, without reading any array."""
    try:
        manifest = json.loads(_read(folder / MANIFEST))
        version = manifest["format_version"]
        if version > VERSION:
            raise ConfigError(
                f"{folder} has checkpoint format {version}, and this version of neurst-like "
                f"reads formats up to {VERSION}. Upgrade it, or use another --model_dir."
            )
        if manifest["sha256"] != _sha256(manifest["content"]):
            raise DamagedError(f"{MANIFEST} fails its checksum")
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise DamagedError(f"{MANIFEST} is cut short or garbled") from None
    return manifest["content"]


def read(folder: Path) -> Checkpoint:
    content = read_manifest(folder)
    raw = _read(folder / ARRAYS)
    if hashlib.sha256(raw).hexdigest() != content["arrays_sha256"]:
        raise DamagedError(f"{ARRAYS} is cut short or fails its checksum")
    return _assemble(content, raw)


def to_bytes(checkpoint: Checkpoint) -> bytes:
    """The same content in one piece, to send to ranks that can't see the folder."""
    header = json.dumps(_contents(checkpoint)).encode()
    return b"".join([header, b"\n", *map(_raw, checkpoint.arrays.values())])


def from_bytes(payload: bytes) -> Checkpoint:
    header, _, raw = payload.partition(b"\n")
    return _assemble(json.loads(header), raw)


def _contents(checkpoint: Checkpoint) -> dict[str, Any]:
    arrays = [
        {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
        for name, array in checkpoint.arrays.items()
    ]
    return {"step": checkpoint.step, "facts": checkpoint.facts, "arrays": arrays}


def _assemble(content: dict[str, Any], raw: bytes) -> Checkpoint:
    arrays = {}
    offset = 0
    for entry in content["arrays"]:
        array = np.frombuffer(raw, np.dtype(entry["dtype"]), math.prod(entry["shape"]), offset)
        arrays[entry["name"]] = array.reshape(entry["shape"])
        offset += array.nbytes
    return Checkpoint(content["step"], content["facts"], arrays)


def _raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _sha256(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedError(f"{path.name} is missing") from None
    except OSError as error:  # Not damage: falling back on an older checkpoint would lose work.
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from error
