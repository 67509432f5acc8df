"""Decodes images and masks to arrays of one shape."""

import dataclasses
import hashlib
import io
import math
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.files import File
from neurst_like.readers.indexed import Indexed, in_order
from neurst_like.readers.store import DiskArray, cached, key_of
from neurst_like.readers.summary import Summary

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20

Size = int | Sequence[int] | None
"""(height, width), one number for a square, or None for the first image's."""
Shape = tuple[int, int, int]

_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_SUFFIXES |= {".ppm", ".pgm", ".pbm"}
_SUFFIXES |= {".heic", ".heif", ".avif"}  # Listed so that they are refused, not ignored.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_DARK = "{} image(s) are nearly black, such as {}. If they hold 12 bits in 16, scale them up."
_KEPT_BYTES = 2 << 30
_THREADS = 8
_THREADED_PIXELS = 128 * 128  # Below this, decoding is mostly Python, and threads only queue.


def is_image(file: File) -> bool:
    return file.suffix in _SUFFIXES


def shape_of(size: Size, channels: int | None, default: Shape) -> Shape:
    """The (height, width, channels) that was asked for, completed from `default`."""
    sides = (size, size) if isinstance(size, int) else size
    if sides is not None and not (
        len(sides) == 2
        and all(isinstance(side, int) and side > 0 for side in sides)
        and math.prod(sides) <= MAX_PIXELS
    ):
        raise ConfigError(f"`size` is {size!r}. Give (height, width), up to {MAX_PIXELS:,} pixels.")
    if channels not in (None, 1, 3):
        raise ConfigError(f"`channels` is {channels!r}. Give 1 for grey or 3 for RGB.")
    height, width = sides or default[:2]
    return height, width, channels or default[2]


@dataclasses.dataclass(frozen=True)
class Encoded:
    """An image's bytes, and where to tell the user that they came from."""

    data: bytes
    where: str

    @classmethod
    def of(cls, file: File) -> "Encoded":
        if file.size > MAX_FILE_BYTES:
            raise ConfigError(
                f"{file.path} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Shrink or remove it."
            )
        return cls(file.read(), file.path)

    def open(self) -> Any:
        """The decoded Pillow image, turned upright."""
        pil = require("PIL.Image", "images")
        too_large = f"{self.where} is over the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
        try:
            image = pil.open(io.BytesIO(self.data), formats=_FORMATS)
            if image.width * image.height <= MAX_PIXELS:
                image.load()
                require("PIL.ImageOps", "images").exif_transpose(image, in_place=True)
                return image
        except (pil.DecompressionBombError, pil.DecompressionBombWarning) as error:
            raise ConfigError(too_large) from error
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
            unknown = isinstance(error, pil.UnidentifiedImageError)
            cause = f"not one of {', '.join(_FORMATS)}" if unknown else error
            raise ConfigError(
                f"{self.where} is not a readable image ({cause}). Replace or remove it."
            ) from error
        raise ConfigError(too_large)

    def rgb_shape(self) -> Shape:
        image = self.open()
        return image.height, image.width, 3


def to_array(image: Any, shape: Shape, where: str) -> np.ndarray:
    """A Pillow image of any mode as uint8 of `shape`. `tasks.images.serving` must match it."""
    pil = require("PIL.Image", "images")
    if image.mode == "F":
        raise ConfigError(f"{where} has floating-point pixels. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling.
        values = np.asarray(image)
        low, high = values.min(), values.max()
        # 32 bits have no agreed white. They are taken for 16 unless that clips or blackens them.
        if (
            image.mode == "I"
            and image.format == "TIFF"
            and (low < 0 or 0 < high < 256 or high >> 16)
        ):
            raise ConfigError(
                f"{where} has 32-bit or signed pixels, from {low} to {high}. "
                "Save it with 8 or 16 unsigned bits."
            )
        image = pil.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # The colour under a clear pixel is arbitrary.
        image = pil.alpha_composite(pil.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if shape[2] == 3 else "L")
    # The width first. Each pass rounds, and left to itself Pillow picks their order by the sizes.
    for size in ((shape[1], image.height), (shape[1], shape[0])):
        image = image.resize(size, pil.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def decode_all(
    key: str,
    count: int,
    shape: Shape,
    load: Callable[[int], tuple[np.ndarray, bytes]],
    where: Callable[[int], str],
    *,
    remote: bool = False,
) -> Indexed:
    """A source of the arrays that `load` gives, each with the bytes that it came from.

    All are decoded once beforehand, so that a broken one can't end a run hours in. The pixels are
    kept in the cache unless there are too many.
    """
    keep = count * math.prod(shape) <= _KEPT_BYTES
    threaded = remote or shape[0] * shape[1] >= _THREADED_PIXELS

    def load_hashed(row: int) -> tuple[np.ndarray, bytes]:
        array, data = load(row)
        return array, hashlib.sha256(data).digest()

    def load_many(rows: np.ndarray) -> list[tuple[np.ndarray, bytes]]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return list((pool.map if threaded else map)(load_hashed, rows.tolist()))

    def build(folder: Path) -> tuple[str, list[int]]:
        sha, dark = hashlib.sha256(), []
        with (folder / "pixels").open("wb") as stream:
            for rows in in_order(count, 4 * _THREADS):
                for row, (array, hashed) in zip(rows.tolist(), load_many(rows), strict=True):
                    sha.update(hashed)
                    if 0 < array.max() < 16:
                        dark.append(row)
                    if keep:
                        stream.write(array.tobytes())
        return sha.hexdigest(), dark

    def decode(rows: np.ndarray) -> np.ndarray:
        return np.array([array for array, _ in load_many(rows)], np.uint8).reshape(-1, *shape)

    version = require("PIL", "images").__version__
    folder, (sha, dark) = cached("images", key_of(key, shape, keep, version), build)
    look_up = DiskArray(folder / "pixels", np.uint8, (count, *shape)).read if keep else decode
    warnings = (_DARK.format(f"{len(dark):,}", where(dark[0])),) if dark else ()
    return Indexed(count, look_up, key_of(sha, shape), summaries=[Summary("", (), warnings)])
