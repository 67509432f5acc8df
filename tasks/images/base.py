"""What the image tasks share: reading, assets, prediction and export."""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.errors import ConfigError
from neurst_like.readers import ImageSource, read_images
from neurst_like.readers.files import Locations
from neurst_like.readers.images.pixels import Shape, Size
from neurst_like.readers.images.ranges import BYTE_RANGE
from neurst_like.readers.images.source import Classes
from neurst_like.tasks.common import json_asset, json_bytes, mapped, split_of
from neurst_like.tasks.images.serving import decoded
from neurst_like.tasks.inference import Columns, Outputs, Predictor, traced
from neurst_like.tasks.settings import require_fractions, require_instance

_ASSET = "images.json"


@dataclasses.dataclass(frozen=True)
class ImageData:
    """Where a task's images are, and how to read them. docs/data.md describes the options.

    Attributes:
        validation_fraction: The share of the training set to hold out, if the data has no
            validation set.
    """

    path: Locations
    size: Size = None
    channels: int | None = None
    classes: Classes = None
    image_key: str | None = None
    label_key: str | None = None
    validation_fraction: float = 0.1
    merge_spellings: bool | None = None
    pixel_range: Sequence[float] | None = None

    def __post_init__(self) -> None:
        require_fractions("ImageData", validation_fraction=self.validation_fraction)

    def read(self, split: str | None, labelled: bool = True) -> ImageSource | None:
        return read_images(
            self.path,
            split,
            size=self.size,
            channels=self.channels,
            classes=self.classes,
            labelled=labelled,
            image_key=self.image_key,
            label_key=self.label_key,
            merge_spellings=self.merge_spellings,
            pixel_range=self.pixel_range,
        )


class ImageTask(Task):
    """A task whose model takes float32 pixels from 0 to 255."""

    def __init__(self, images: ImageData) -> None:
        require_instance(f"{type(self).__name__}.images", images, ImageData)
        self._images = images
        self._sources: dict[str, ImageSource | None] = {}
        self._predictor = Predictor(self._on_pixels)

    @abc.abstractmethod
    def outputs(self, model: keras.Model, pixels: tf.Tensor) -> Outputs:
        """What both `predict` and an export give for a batch of images."""

    def read(self, images: ImageData, split: str) -> ImageSource | None:
        return images.read(split)

    @property
    def shape(self) -> Shape:
        return tuple(self._facts["shape"])

    @property
    def classes(self) -> list[str]:
        return self._facts["classes"]

    def data(self, split: str) -> Source | None:
        return split_of(self._source, split, self._images.validation_fraction)

    def inputs(self, path: str) -> Source:
        images = dataclasses.replace(self._fitted(), path=path)
        source = images.read(None, labelled=False)
        if source and source.pixel_range and images.pixel_range is None:
            images = dataclasses.replace(images, pixel_range=self._unrecorded_range())
            source = images.read(None, labelled=False)
        if source is None:
            raise ConfigError(f"{path} has no images. Check the path.")
        if (names := source.names) is None:
            return source
        return mapped(source, lambda batch, rows: {"image": batch[0], "file": names[rows]})

    def predict(self, model: keras.Model, batch: Any) -> Columns:
        if isinstance(batch, Mapping):
            return {"file": batch["file"], **self._predictor(model, batch["image"])}
        return self._predictor(model, batch[0])

    def serving(self, model: keras.Model) -> Any:
        return traced(
            lambda image: self.outputs(model, decoded(image, self.shape)),
            tf.TensorSpec([None], tf.string, "image"),
        )

    def assets(self) -> Mapping[str, bytes]:
        return {_ASSET: json_bytes(self._facts)}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self._facts = json_asset(assets, _ASSET)

    @functools.cached_property
    def _facts(self) -> dict[str, Any]:
        train = self._sources["train"] = self.read(self._images, "train")
        if train is None:
            raise ConfigError(
                f"{self._images.path} has only validation or test images. Add a training set."
            )
        return {
            "shape": list(train.image_shape),
            "classes": list(train.classes),
            "pixel_range": list(train.pixel_range or BYTE_RANGE),
        }

    def _unrecorded_range(self) -> Sequence[float]:
        """The training set's pixel range, for a run from before assets held it."""
        try:
            train = self._source("train")
        except ConfigError as error:
            raise ConfigError(
                f"assets/{_ASSET} has no pixel range, and the training set can't give it. Set "
                f"ImageData.pixel_range to the input's black and white. ({error})"
            ) from error
        return (train and train.pixel_range) or BYTE_RANGE

    def _fitted(self) -> ImageData:
        """The reader's options that give any split the model's shape, classes and pixel range."""
        size, channels, classes = self.shape[:2], self.shape[2], self.classes or None
        pixel_range = self._images.pixel_range or self._facts.get("pixel_range")
        return dataclasses.replace(
            self._images, size=size, channels=channels, classes=classes, pixel_range=pixel_range
        )

    def _source(self, split: str) -> ImageSource | None:
        images = self._fitted()
        if split not in self._sources:
            self._sources[split] = self.read(images, split)
        return self._sources[split]

    def _on_pixels(self, model: keras.Model) -> Any:
        return traced(
            lambda pixels: self.outputs(model, tf.cast(pixels, tf.float32)),
            tf.TensorSpec([None, *self.shape], tf.uint8),
        )
