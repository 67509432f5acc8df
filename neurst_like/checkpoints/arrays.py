"""Finds an array's bytes in a checkpoint's files, and reads all of it or only some rows.

safetensors' own reader loads a whole tensor to give a slice of it, or else maps the file, whose
pages then count as this process's memory. So the bytes are read here, by their offsets.
"""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from neurst_like.step.sharding.rows import common, in_pieces, matrix_shape, places

RAW_FILE = "arrays.bin"
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


class Extent(NamedTuple):
    """Some rows of an array, which lie end to end in a file."""

    path: Path
    offset: int
    rows: range


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array on disk, in one extent for each replica that wrote a part of it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    extents: list[Extent]

    def whole(self) -> np.ndarray:
        if len(self.extents) > 1:
            return self.rows(range(matrix_shape(self.shape)[0])).reshape(self.shape)
        path, offset, _ = self.extents[0]
        flat = np.fromfile(path, self.dtype, math.prod(self.shape), offset=offset)
        return flat.reshape(self.shape)

    def rows(self, wanted: range) -> np.ndarray:
        """A matrix of those rows. Beside it, only a small piece is in memory at a time."""
        width = matrix_shape(self.shape)[1]
        row_bytes = width * self.dtype.itemsize
        found = np.empty((len(wanted), width), self.dtype)
        for path, offset, held in self.extents:
            rows = common(held, wanted)
            # The rows between those that are wanted are read with them, and dropped.
            for piece in in_pieces(rows, row_bytes * (rows.step // held.step)):
                span = places(piece, held)
                count, start = (span.stop - span.start) * width, offset + span.start * row_bytes
                values = np.fromfile(path, self.dtype, count, offset=start)
                found[places(piece, wanted)] = values.reshape(-1, width)[:: span.step]
        return found


class LazyArrays(Mapping[str, np.ndarray]):
    """Reads an array each time that it is asked for, and keeps none."""

    def __init__(self, stored: Mapping[str, StoredArray]) -> None:
        self.stored = stored

    def __getitem__(self, name: str) -> np.ndarray:
        return self.stored[name].whole()

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def in_safetensors(folder: Path, content: dict[str, Any]) -> dict[str, StoredArray]:
    """A safetensors file is the length of a JSON header, that header, and then the bytes."""
    found: dict[str, StoredArray] = {}
    for entry in content["files"]:
        path = folder / entry["name"]
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        for key in entry["arrays"]:
            tensor = header[key]
            offset = start + tensor["data_offsets"][0]
            found[key] = _whole(path, offset, tensor["shape"], _dtype(tensor["dtype"]))
        for key, part in entry.get("parts", {}).items():
            tensor = header[key]
            empty = StoredArray(tuple(part["shape"]), _dtype(tensor["dtype"]), [])
            extent = Extent(path, start + tensor["data_offsets"][0], range(*part["rows"]))
            found.setdefault(part["of"], empty).extents.append(extent)
    return found


def in_raw_file(folder: Path, content: dict[str, Any]) -> dict[str, StoredArray]:
    """Format 1 has one file of raw arrays, end to end, in the manifest's order."""
    found, path, offset = {}, folder / RAW_FILE, 0
    for entry in content["arrays"]:
        dtype = np.dtype(entry["dtype"])
        found[entry["name"]] = _whole(path, offset, entry["shape"], dtype)
        offset += dtype.itemsize * math.prod(entry["shape"])
    return found


def _whole(path: Path, offset: int, shape: list[int], dtype: np.dtype) -> StoredArray:
    return StoredArray(tuple(shape), dtype, [Extent(path, offset, range(matrix_shape(shape)[0]))])


def _dtype(code: str) -> np.dtype:
    """NumPy's dtype for one of safetensors' codes, such as `F32`."""
    kind = code.rstrip("0123456789")
    return np.dtype(bool if code == "BOOL" else _KINDS[kind] + code.removeprefix(kind))
