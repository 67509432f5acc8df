"""One class for each pixel."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.api.keras_terms import summed_loss
from neurst_like.errors import ConfigError
from neurst_like.readers import ImageSource, read_segmentation
from neurst_like.readers.images.pixels import Shape
from neurst_like.tasks.images import augment
from neurst_like.tasks.images.base import ImageData, ImageTask
from neurst_like.tasks.images.confusion import confusion_metrics
from neurst_like.tasks.images.models import unet
from neurst_like.tasks.inference import Outputs
from neurst_like.tasks.settings import require_model_fn


class SegmentationTask(ImageTask):
    """Cross-entropy over pixels, with pixel accuracy, mean IoU and F1.

    Args:
        images: The data: folders of images and of masks.
        model_fn: Takes the images' shape and the number of classes. Its model gives logits.
        ignore: A mask value whose pixels count in neither the loss nor the metrics.
        shift: The most pixels by which a training image and its mask are moved, each way.
        flip: Whether half of them are mirrored.
    """

    def __init__(
        self,
        images: ImageData,
        model_fn: Callable[[Shape, int], keras.Model] = unet,
        ignore: int | None = None,
        shift: int = 0,
        flip: bool = False,
    ) -> None:
        super().__init__(images)
        require_model_fn("SegmentationTask", model_fn)
        augment.check_moves("SegmentationTask", shift, flip)
        if ignore is not None and (type(ignore) is not int or not 0 <= ignore <= 255):
            raise ConfigError(
                f"SegmentationTask.ignore is {ignore!r}. Give a mask value from 0 to 255, or None."
            )
        self._model_fn = model_fn
        self._ignore = ignore
        self._moves = shift, flip
        self._loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def read(self, images: ImageData, split: str) -> ImageSource | None:
        return read_segmentation(
            images.path,
            split,
            size=images.size,
            channels=images.channels,
            classes=images.classes,
            ignore=self._ignore,
        )

    def build_model(self) -> keras.Model:
        if len(self.classes) < 2:
            raise ConfigError(
                f"The masks of {self._images.path} have one class, so there is nothing to learn. "
                f"Check them, and SegmentationTask.ignore, which is {self._ignore}."
            )
        return self._model_fn(self.shape, len(self.classes))

    def prepare(self, batch: Any, seed: augment.Seed, training: bool) -> tuple[Any, Any, Any]:
        images, masks = augment.moved(batch, *self._moves, seed) if training else batch
        counted = tf.not_equal(masks, -1 if self._ignore is None else self._ignore)
        labels = tf.where(counted, masks, 0)
        return tf.cast(images, tf.float32), labels, tf.cast(counted, tf.float32)

    def loss(self, y: Any, prediction: Any, weight: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return summed_loss(self._loss, y, prediction, weight)

    def metrics(self) -> Sequence[keras.Metric]:
        return confusion_metrics(len(self.classes))

    def update_metrics(
        self, metrics: Sequence[keras.Metric], y: Any, prediction: Any, weight: Any
    ) -> None:
        super().update_metrics(metrics, y, tf.argmax(prediction, -1, tf.int32), weight)

    def outputs(self, model: keras.Model, pixels: tf.Tensor) -> Outputs:
        return {"mask": tf.cast(tf.argmax(model(pixels, training=False), -1), tf.uint8)}
