"""Labelled images in WebDataset's shards."""

import numpy as np

from neurst_like.readers import webdataset
from neurst_like.readers.files import File
from neurst_like.readers.images.pixels import is_image
from neurst_like.readers.images.source import ImageSource, Options, pixels_of_files, with_labels
from neurst_like.readers.indexed import objects

_LABEL_NAMES = ("cls", "label", "class", "category", "target")


def shard_images(shards: list[File], split: str | None, options: Options) -> ImageSource | None:
    if not (samples := webdataset.samples_of(shards, split)):
        return None
    files: list[File] = [x.only(is_image, options.image_key, "image", "image_key") for x in samples]
    labels = None
    if options.labelled:
        names = [options.label_key] if options.label_key else _LABEL_NAMES
        texts = webdataset.values_of(samples, names, "label", "label_key")
        # Whole numbers are ids, as in TFRecords. Anything else is the name of a class.
        are_ids = all(text.removeprefix("-").isdecimal() and len(text) < 19 for text in texts)
        labels = np.array(list(map(int, texts))) if are_ids else objects(texts)
    pixels = pixels_of_files(files, options)
    return with_labels(pixels, labels, options, lambda row: samples[row].where, files)
