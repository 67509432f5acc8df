"""Images with labels: what the image formats have in common."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from neurst_like.api.source import Source, digest
from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers.files import File, is_remote
from neurst_like.readers.images.pixels import Encoded, Shape, Size, decode_all, shape_of, to_array
from neurst_like.readers.images.ranges import PixelRange, Values
from neurst_like.readers.indexed import Indexed, LookUp, objects, summaries_of
from neurst_like.readers.store import key_of
from neurst_like.readers.summary import Summary, counted
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.labels import label_ids

MAX_CLASSES = 1_000_000

Classes = int | Sequence[str] | None
"""Class names in the order of their ids, a count, or None for those that the data has."""


class ImageSource(Indexed):
    """Gives (uint8 images [n, height, width, channels], int32 labels [n] or [n, height, width]).

    Attributes:
        pixel_range: The values that were taken for black and white, if the images are stored as
            arrays that are not uint8.
    """

    pixel_range: PixelRange | None = None

    def __init__(
        self,
        length: int,
        look_up: LookUp,
        fingerprint: str,
        image_shape: Shape,
        classes: tuple[str, ...],
        files: Sequence[File] | None = None,
    ) -> None:
        super().__init__(length, look_up, fingerprint)
        self.image_shape = image_shape
        self.classes = classes
        self._names = None if files is None else objects([file.name for file in files])

    @property
    def names(self) -> np.ndarray | None:
        """Each image's path below the data's folder, or None if images are not files."""
        return None if self._names is None else self._kept(self._names)


@dataclasses.dataclass(frozen=True)
class Options:
    size: Size = None
    channels: int | None = None
    classes: Classes = None
    labelled: bool = True
    image_key: str | None = None
    label_key: str | None = None
    merge_spellings: bool | None = None
    pixel_range: Sequence[float] | None = None


def class_names(classes: int | Sequence[str]) -> tuple[str, ...]:
    if isinstance(classes, int) and 0 < classes <= MAX_CLASSES:
        return tuple(map(str, range(classes)))
    if not isinstance(classes, int | str):
        names = tuple(map(str, classes))
        if len(set(map(cells.spelling, names))) == len(names):
            return names
    raise ConfigError(
        f"`classes` is {classes!r}. Give distinct names, or a count from 1 to {MAX_CLASSES:,}."
    )


def with_labels(
    pixels: Source,
    labels: np.ndarray | None,
    options: Options,
    where: Callable[[int], str],
    files: Sequence[File] | int,
    warnings: Sequence[str] = (),
) -> ImageSource:
    """Joins pixels to labels, which are ids or names. Without labels, each is -1.

    `files` are each image's own, or else the number of those that hold them all.
    """
    names = None if options.classes is None else class_names(options.classes)
    if labels is None:
        ids, names = np.full(len(pixels), -1, np.int32), names or ()
    elif labels.dtype.kind in "OUS":
        spelt = [x.decode(errors="replace") if isinstance(x, bytes) else x for x in labels.tolist()]
        ids, names, merged = label_ids(spelt, where, names, merge_spellings=options.merge_spellings)
        warnings = [*warnings, *merged]
    else:
        ids, names = _checked_ids(labels, names, where)
    source = ImageSource(
        len(pixels),
        lambda rows: (pixels.read(rows), ids[rows]),
        key_of(pixels.fingerprint(), digest(ids)),
        pixels.read(np.zeros(1, np.int64)).shape[1:],
        names,
        None if isinstance(files, int) else files,
    )
    source.pixel_range = pixels.pixel_range if isinstance(pixels, _ArrayPixels) else None
    count = files if isinstance(files, int) else len(set(files))
    source.summaries = (Summary("", (counted(count, "file"),), (*warnings,)), *summaries_of(pixels))
    return source


def _checked_ids(
    labels: np.ndarray, classes: tuple[str, ...] | None, where: Callable[[int], str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    limit = MAX_CLASSES if classes is None else len(classes)
    values = labels.astype(np.float64)
    good = (values >= 0) & (values < limit) & (values == np.floor(values))
    if not good.all():
        row = int(good.argmin())
        raise ConfigError(
            f"{where(row)}: the label {labels[row]} is not a whole number from 0 to {limit - 1}. "
            "Correct it, or set `classes`."
        )
    return labels.astype(np.int32), classes or class_names(int(labels.max()) + 1)


def pixels_of_files(files: list[File], options: Options) -> Source:
    shape = shape_of(options.size, options.channels, Encoded.of(files[0]).rgb_shape())

    def load(row: int) -> tuple[np.ndarray, bytes]:
        encoded = Encoded.of(files[row])
        return to_array(encoded.open(), shape, encoded.where), encoded.data

    return decode_all(
        key_of(files),
        len(files),
        shape,
        load,
        lambda row: files[row].path,
        remote=is_remote(files[0].path),
    )


class _ArrayPixels(Indexed):
    pixel_range: PixelRange | None


def pixels_of_array(raw: Source, options: Options, where: str) -> Source:
    """Numbers in any of the usual image layouts and ranges, as uint8 [n, h, w, c]."""
    sample = raw.read(np.zeros(1, np.int64))
    if sample.dtype.kind not in "buif":
        raise ConfigError(f"{where} holds {sample.dtype}, not pixels. Set `image_key`.")
    native = _channels_last(sample, where).shape[1:]
    default = native[0], native[1], min(native[2], 3)
    shape = shape_of(options.size, options.channels, default)
    values = None if sample.dtype == np.uint8 else Values.of(raw)
    scaled_from = values.pixel_range(options.pixel_range, where) if values else None

    def look_up(rows: np.ndarray) -> np.ndarray:
        batch = _channels_last(raw.read(rows), where)
        if scaled_from:
            low, high = scaled_from
            batch = np.rint((batch.astype(np.float32) - low) * (255 / (high - low)))
            batch = batch.clip(0, 255).astype(np.uint8)
        if native == shape:
            return batch
        if native == (*shape[:2], 1):
            return batch.repeat(shape[2], axis=3)
        pil = require("PIL.Image", "images")
        images = [pil.fromarray(x[..., 0] if native[2] == 1 else x) for x in batch]
        return np.array([to_array(x, shape, where) for x in images], np.uint8).reshape(-1, *shape)

    # The range identifies the pixels only where the values alone don't give it.
    chosen = [scaled_from] if values and scaled_from != values.usual_range() else []
    pixels = _ArrayPixels(len(raw), look_up, key_of(raw.fingerprint(), shape, *chosen))
    pixels.pixel_range = scaled_from
    return pixels


def _channels_last(batch: np.ndarray, where: str) -> np.ndarray:
    if batch.ndim == 2:
        for channels in (1, 3):
            side = math.isqrt(batch.shape[1] // channels)
            if side > 1 and side * side * channels == batch.shape[1]:
                return batch.reshape(len(batch), side, side, channels)
    if batch.ndim == 3:
        return batch[..., None]
    if batch.ndim == 4 and batch.shape[3] in (1, 3, 4):
        return batch
    if batch.ndim == 4 and batch.shape[1] in (1, 3, 4):
        return np.ascontiguousarray(batch.transpose(0, 2, 3, 1))
    raise ConfigError(
        f"{where} has examples of shape {batch.shape[1:]}. Save them as [height, width] or "
        "[height, width, channels], or as flat squares."
    )
