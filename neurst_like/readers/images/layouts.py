"""Works out how a set of labelled images is laid out."""

import dataclasses
import functools
import posixpath
from collections.abc import Callable, Sequence

from neurst_like.errors import ConfigError
from neurst_like.readers import other_formats, splits
from neurst_like.readers.files import File, Locations, find
from neurst_like.readers.images.from_arrays import IDX_IMAGES, idx_images, npz_images
from neurst_like.readers.images.from_records import tfrecord_images
from neurst_like.readers.images.from_shards import shard_images
from neurst_like.readers.images.label_csv import csv_images, image_tables
from neurst_like.readers.images.pixels import Size, is_image
from neurst_like.readers.images.ranges import BYTE_RANGE
from neurst_like.readers.images.source import (
    Classes,
    ImageSource,
    Options,
    pixels_of_files,
    with_labels,
)
from neurst_like.readers.indexed import objects
from neurst_like.readers.labelled_files import class_folders
from neurst_like.readers.records.container import is_tfrecord
from neurst_like.readers.summary import Findings, counted, named_as, summarise
from neurst_like.readers.webdataset import is_shard

Reader = Callable[[str | None, Options], ImageSource | None]

_NO_CLASS = "{} folder(s) have no file with an image's extension, and give no class, such as {}."
_LOOSE = "Left out {} image(s) in no class folder, such as {}."


def read_images(
    path: Locations,
    split: str | None = "train",
    *,
    size: Size = None,
    channels: int | None = None,
    classes: Classes = None,
    labelled: bool = True,
    image_key: str | None = None,
    label_key: str | None = None,
    merge_spellings: bool | None = None,
    pixel_range: Sequence[float] | None = None,
) -> ImageSource | None:
    """One split of the images at `path`, or None if the data has no such split.

    The layout may be IDX, npz, TFRecords, WebDataset's shards, a table of labels or class folders.
    Data without splits is all "train", and a `split` of None takes whatever is there. The other
    splits take their classes, shape and `pixel_range` from the training set. With `labelled=False`
    every label is -1.
    """
    keys = image_key, label_key
    options = Options(size, channels, classes, labelled, *keys, merge_spellings, pixel_range)
    findings = Findings()
    return read_split(_reader(find(path), path, options, findings), split, options, path, findings)


def read_split(
    read: Reader, split: str | None, options: Options, path: Locations, findings: Findings
) -> ImageSource | None:
    """Reads `split` so that it fits a model made for the training set, and sums it up."""
    splits.check_split(split)
    open_ended = options.size is None or (options.classes is None and options.labelled)
    held_out = split in ("validation", "test")
    source = read(split, _as_trained(read, options) if held_out and open_ended else options)
    # Only now is it known that the pixels need scaling. Decoding the training set may take long.
    if held_out and not open_ended and source and source.pixel_range and not options.pixel_range:
        source = read(split, _as_trained(read, options))
    if source is None:
        return None
    shape, parts = " x ".join(map(str, source.image_shape)), source.summaries
    facts = [counted(len(source), f"{split} image" if split else "image") + f" of {shape}"]
    facts += [fact for part in parts for fact in part.facts]
    if options.labelled:
        facts.append(counted(len(source.classes), "class", source.classes))
    warnings = findings.warnings + [text for part in parts for text in part.warnings]
    source.summaries = summarise(path, *facts, warnings=warnings)
    return source


def _as_trained(read: Reader, options: Options) -> Options:
    """`options`, with all that they leave open taken from the training set."""
    if (train := read("train", options)) is None:
        return options
    *size, channels = train.image_shape
    pixel_range = options.pixel_range or train.pixel_range or BYTE_RANGE
    return dataclasses.replace(
        options, size=size, channels=channels, classes=train.classes, pixel_range=pixel_range
    )


def _reader(files: list[File], path: Locations, options: Options, findings: Findings) -> Reader:
    images = [file for file in files if is_image(file)]
    records = [file for file in files if is_tfrecord(file)]
    archives = [file for file in files if file.suffix == ".npz"]
    if any(IDX_IMAGES.search(file.name) for file in files):
        return functools.partial(idx_images, files)
    # One or two image files beside TFRecords are previews. With more, the images are the data.
    if records and len(images) <= 2:
        return functools.partial(tfrecord_images, named_as(files, is_tfrecord, findings))
    if archives and len(images) <= 2:
        return functools.partial(
            npz_images, named_as(files, lambda f: f.suffix == ".npz", findings)
        )
    if tables := image_tables(files, images, options):
        return functools.partial(csv_images, tables)
    if any(map(is_shard, files)) and len(images) <= 2:
        return functools.partial(shard_images, named_as(files, is_shard, findings))
    if images:
        used = {posixpath.dirname(file.name) for file in named_as(files, is_image, findings)}
        parents = {name.rsplit("/", up)[0] for name in used for up in range(name.count("/") + 1)}
        for folder in sorted({posixpath.dirname(file.name) for file in files} - parents - {""}):
            findings.add(_NO_CLASS, folder)
        return functools.partial(_folder_images, images)
    if len(files) == 1 and not files[0].suffix:
        return functools.partial(tfrecord_images, files)
    raise ConfigError(
        f"{path} has no images, only files such as {other_formats.described(files[0])}. Give "
        "class folders, a CSV of file names and labels, WebDataset's shards, or IDX, npz or "
        "TFRecord files. Unpack any other archive first."
    )


def _folder_images(files: list[File], split: str | None, options: Options) -> ImageSource | None:
    findings = Findings()
    if not (found := class_folders(files, split, lambda file: findings.add(_LOOSE, file.path))):
        return None
    files, labels = [file for file, _ in found], None
    if options.labelled:
        loose = [file for file, name in found if name is None]
        if len(loose) == len(files):
            raise ConfigError(
                f"{loose[0].path} has no label. Put the images in a folder for each class, "
                "or list them in a labels.csv."
            )
        for file in loose:
            findings.add(_LOOSE, file.path)
        files = [file for file, name in found if name is not None]
        labels = objects([name for _, name in found if name is not None])
    pixels = pixels_of_files(files, options)
    options = dataclasses.replace(options, merge_spellings=False)  # Two folders are two classes.
    return with_labels(
        pixels, labels, options, lambda row: files[row].path, files, findings.warnings
    )
