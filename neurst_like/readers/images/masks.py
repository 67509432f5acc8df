"""Images with a class for each pixel."""

import functools
import posixpath
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from neurst_like.api.source import Batch, Source
from neurst_like.errors import ConfigError
from neurst_like.extras import require
from neurst_like.readers import splits
from neurst_like.readers.files import File, Locations, find, is_remote
from neurst_like.readers.images.layouts import read_split
from neurst_like.readers.images.pixels import (
    Encoded,
    Size,
    decode_all,
    is_image,
    shape_of,
    to_array,
)
from neurst_like.readers.images.source import Classes, ImageSource, Options, class_names
from neurst_like.readers.indexed import in_order
from neurst_like.readers.store import cached, key_of
from neurst_like.readers.summary import Findings, Summary, counted, named_as
from neurst_like.readers.tables import cells
from neurst_like.readers.webdataset import is_shard, samples_of

_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages"}
_MASK_FOLDERS = {"masks", "mask", "labels", "annotations", "segmentationclass"}
_MASK_FIELDS = {*_MASK_FOLDERS, "label", "seg", "gt", "annotation"}
_MASK_ENDING = re.compile(r"[-_ ](mask|label|seg|gt)$")


def read_segmentation(
    path: Locations,
    split: str | None = "train",
    *,
    size: Size = None,
    channels: int | None = None,
    classes: Classes = None,
    ignore: int | None = None,
) -> ImageSource | None:
    """One split of the `images/` and `masks/` folders at `path`, or None if there is none.

    In WebDataset's shards, a sample has an image and a file such as `a.mask.png`.
    Labels have the shape [n, height, width]. `ignore` is a mask value that need not be a class;
    it stays in the labels, for the loss to leave out.
    """
    everything, findings = find(path), Findings()
    options = Options(size, channels, classes)
    if any(map(is_shard, everything)) and sum(map(is_image, everything)) <= 2:
        pairs_of = functools.partial(_in_shards, named_as(everything, is_shard, findings))
        return read_split(
            functools.partial(_read, pairs_of, ignore), split, options, path, findings
        )
    files = list(filter(is_image, named_as(everything, is_image, findings)))
    images, masks = _within(files, _IMAGE_FOLDERS), _within(files, _MASK_FOLDERS)
    if not images or not masks:
        raise ConfigError(
            f"{path} needs folders named images and masks, with files of the same names in each."
        )
    pairs_of = functools.partial(_in_folders, images, masks)
    return read_split(functools.partial(_read, pairs_of, ignore), split, options, path, findings)


def _within(files: list[File], folders: set[str]) -> dict[str, File]:
    """The files in those folders, by their paths less that folder and the extension."""
    found: dict[str, File] = {}
    for file in files:
        *parts, stem = cells.fold(posixpath.splitext(file.name)[0]).split("/")
        kinds = [part for part in parts if part in _IMAGE_FOLDERS | _MASK_FOLDERS]
        if kinds and kinds[-1] in folders:
            key = "/".join([*(p for p in parts if p not in kinds), _MASK_ENDING.sub("", stem)])
            if found.setdefault(key, file) is not file:
                raise ConfigError(f"{file.path} and {found[key].path} share a name. Remove one.")
    return found


def _split_of(key: str) -> str | None:
    return next(filter(None, map(splits.folder_split, key.split("/")[:-1])), None)


def _in_shards(shards: list[File], split: str | None) -> list[tuple[File, File]]:
    pairs: list[tuple[File, File]] = []
    for sample in samples_of(shards, split):
        files = {name: file for name, file in sample.fields.items() if is_image(file)}
        masks = [name for name in files if name.partition(".")[0] in _MASK_FIELDS]
        if len(files) != 2 or len(masks) != 1:
            raise ConfigError(
                f"{sample.where} has {', '.join(sample.fields)}. It needs one image and one mask, "
                "such as jpg and mask.png. If this is an archive of folders, unpack it."
            )
        mask = files.pop(masks[0])
        pairs.append((files.popitem()[1], mask))
    return pairs


def _in_folders(
    images: dict[str, File], masks: dict[str, File], split: str | None
) -> list[tuple[File, File]]:
    either = images | {key: file for key, file in masks.items() if key not in images}
    keys = splits.select(list(either), split, _split_of, lambda key: either[key].path)
    for key in keys:
        if key not in images or key not in masks:
            missing = "mask" if key in images else "image"
            raise ConfigError(f"{either[key].path} has no {missing}. Add one, or remove the file.")
    return [(images[key], masks[key]) for key in keys]


def _read(
    pairs_of: Callable[[str | None], list[tuple[File, File]]],
    ignore: int | None,
    split: str | None,
    options: Options,
) -> ImageSource | None:
    if not (pairs := pairs_of(split)):
        return None
    shape = shape_of(options.size, options.channels, Encoded.of(pairs[0][0]).rgb_shape())

    def load(row: int) -> tuple[np.ndarray, bytes]:
        image, mask = map(Encoded.of, pairs[row])
        picture, ids = image.open(), _mask(mask)
        if picture.size != ids.size:
            raise ConfigError(
                f"{mask.where} is {ids.width} by {ids.height}, but its image is {picture.width} "
                f"by {picture.height}. Save them at one size."
            )
        ids = ids.resize(shape[1::-1], require("PIL.Image", "images").Resampling.NEAREST)
        # The mask is cached with its image, as one more channel.
        return np.dstack([to_array(picture, shape, image.where), ids]), image.data + mask.data

    stacked = (shape[0], shape[1], shape[2] + 1)
    both = decode_all(
        key_of(pairs),
        len(pairs),
        stacked,
        load,
        lambda row: pairs[row][0].path,
        remote=is_remote(pairs[0][0].path),
    )
    found = {value: pairs[row][1].path for value, row in _values(both) if value != ignore}
    classes, ids_of_values = _classes(found, options.classes)

    def look_up(rows: np.ndarray) -> Batch:
        batch = both.read(rows)
        return np.ascontiguousarray(batch[..., :-1]), ids_of_values[batch[..., -1]]

    fingerprint = key_of(both.fingerprint(), ids_of_values.tolist())
    source = ImageSource(len(both), look_up, fingerprint, shape, classes, [x for x, _ in pairs])
    source.summaries = (Summary("", (counted(2 * len(pairs), "file"),)), *both.summaries)
    return source


def _mask(encoded: Encoded) -> Any:
    image = encoded.open()
    if image.format == "JPEG":
        raise ConfigError(f"{encoded.where} is a JPEG, which blurs class ids. Save masks as PNG.")
    values = np.asarray(image)  # For a palette image, this gives the indices.
    if values.ndim == 3:
        colours = values[..., : 1 if values.shape[2] == 2 else 3]
        if (colours != colours[..., :1]).any():
            raise ConfigError(
                f"{encoded.where} is in colour. Save masks as grey or palette PNGs of class ids."
            )
        values = values[..., 0]
    if (values.astype(np.uint8) != values).any():
        raise ConfigError(
            f"{encoded.where} has values beyond the limit of 0 to 255. Renumber them."
        )
    return require("PIL.Image", "images").fromarray(values.astype(np.uint8))


def _values(both: Source) -> list[tuple[int, int]]:
    """Each value in the masks, with the first row that has it."""

    def scan(_: object) -> list[tuple[int, int]]:
        first: dict[int, int] = {}
        for rows in in_order(len(both), 8):
            for row, mask in zip(rows.tolist(), both.read(rows)[..., -1], strict=True):
                for value in np.flatnonzero(np.bincount(mask.ravel())).tolist():
                    first.setdefault(value, row)
        return sorted(first.items())

    return cached("mask-values", both.fingerprint(), scan)[1]


def _classes(found: dict[int, str], classes: Classes) -> tuple[tuple[str, ...], np.ndarray]:
    """The class names, and the label for each mask value."""
    ids = np.arange(256, dtype=np.int32)
    if 255 in found and set(found) <= {0, 255}:
        names = class_names(2 if classes is None else classes)
        if len(names) == 2:  # Black and white.
            ids[255] = 1
            return names, ids
    # Beside smaller values, 255 nearly always means "unlabelled", not a 256th class.
    names = class_names(max(set(found) - {255}, default=0) + 1 if classes is None else classes)
    for value, path in found.items():
        if value >= len(names):
            raise ConfigError(
                f"{path} has the value {value}, but the classes are 0 to {len(names) - 1}. "
                f"Correct it, set `classes`, or set `ignore` to {value}."
            )
    return names, ids
