"""Times the reading of the same examples in each format: with an empty cache, and then again."""

import functools
import io
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas
import soundfile
from PIL import Image

from neurst_like import readers

_ROWS = {"small": 200, "large": 30_000}
_FILES = {"small": 50, "large": 2_000}


def _tables(folder: Path, count: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    frame = pandas.DataFrame(random.random((count, 8)).round(4), columns=list("abcdefgy"))
    frame = frame.assign(city=random.choice(["Oslo", "Lima", "Pune"], count), id=range(count))
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_json(folder / "t.jsonl", orient="records", lines=True)
    frame.to_excel(folder / "t.xlsx", index=False)
    (dataset := datasets.Dataset.from_pandas(frame)).save_to_disk(folder / "saved")
    return {
        "CSV": folder / "t.csv",
        "JSON Lines": folder / "t.jsonl",
        "xlsx": folder / "t.xlsx",
        "DataFrame": frame,
        "Hugging Face dataset": dataset,
        "Hugging Face folder": folder / "saved",
    }


def _image(number: int, stream: io.BytesIO) -> None:
    pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(stream, "JPEG")


def _sound(number: int, stream: io.BytesIO) -> None:
    soundfile.write(stream, np.sin(np.arange(4000) / (1 + number)), 16000, format="WAV")


def _files(
    noun: str, suffix: str, write: Callable[[int, io.BytesIO], None], folder: Path, count: int
) -> dict[str, Any]:
    with tarfile.open(folder / "shard.tar", "w") as shard:
        for number in range(count):
            write(number, stream := io.BytesIO())
            path = folder / "classes" / str(number % 2) / f"{number}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(stream.getvalue())
            for field, data in (suffix, stream.getvalue()), ("cls", path.parent.name.encode()):
                (member := tarfile.TarInfo(f"{number}.{field}")).size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return {f"{noun} in folders": folder / "classes", f"{noun} in a shard": folder / "shard.tar"}


_GROUPS = (
    (_tables, functools.partial(readers.read_table, target="y"), _ROWS),
    (functools.partial(_files, "Images", "jpg", _image), readers.read_images, _FILES),
    (functools.partial(_files, "Recordings", "wav", _sound), readers.read_audio, _FILES),
)


def _seconds(read: Callable[[Any], Any], data: Any) -> float:
    started = time.perf_counter()
    read(data)
    return time.perf_counter() - started


def timed(*_: object, sizes: Sequence[str]) -> list[list[tuple[str, int, float, float]]]:
    """For each kind of example and size: each format, the count, and the seconds of two reads."""
    datasets.disable_progress_bars()
    found = []
    for make, read, counts in _GROUPS:
        for count in (4, *(counts[size] for size in sizes)):  # The first only pays for imports.
            with tempfile.TemporaryDirectory() as folder:
                rows = []
                for name, data in make(Path(folder), count).items():
                    os.environ["NEURST_LIKE_CACHE"] = f"{folder}/cache/{name}"
                    rows.append((name, count, _seconds(read, data), _seconds(read, data)))
            found += [rows] if count in counts.values() else []
    return found
