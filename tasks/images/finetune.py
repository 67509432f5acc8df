"""A new head on a pretrained backbone."""

import dataclasses
import functools
import os
from collections.abc import Mapping

import keras

from neurst_like.errors import ConfigError
from neurst_like.readers import ImageSource
from neurst_like.readers.images.pixels import Shape
from neurst_like.tasks.images import backbones, presets
from neurst_like.tasks.images.base import ImageData
from neurst_like.tasks.images.classification import ImageClassificationTask
from neurst_like.tasks.images.models import head
from neurst_like.tasks.pretrained.huggingface import hub

_USUAL_SIDE = 224


class FineTuneTask(ImageClassificationTask):
    """Classifies images, which are read at the backbone's own size unless `images` gives one.

    Args:
        images: The data.
        backbone: A `.keras` file, an earlier run's folder, a name in `keras.applications`,
            `hf://org/model[@revision]`, or the folder of such a model. A saved model is given
            pixels from 0 to 255.
        layer: The last layer to keep. By default, all but a final `Dense` are kept.
        weights: For `keras.applications`: `"imagenet"`, a file, or None.
        trainable: Whether the backbone is trained too.
        shift: The most pixels by which a training image is moved, each way.
        flip: Whether half of them are mirrored.
    """

    def __init__(
        self,
        images: ImageData,
        backbone: str | os.PathLike[str],
        layer: str | None = None,
        weights: str | None = "imagenet",
        trainable: bool = False,
        shift: int = 0,
        flip: bool = False,
    ) -> None:
        super().__init__(images, self._with_new_head, shift, flip)
        self._backbone = str(backbone)
        self._layer = layer
        self._weights = weights
        self._trainable = trainable

    @functools.cached_property
    def base(self) -> hub.Base:
        is_preset = presets.is_preset(self._backbone)
        return hub.Base.named(self._backbone) if is_preset else hub.Base(self._backbone)

    def assets(self) -> Mapping[str, bytes]:
        return {**self.base.assets, **super().assets()}

    def use_assets(self, assets: Mapping[str, bytes]) -> None:
        self.base = hub.Base.recorded(self._backbone, assets)
        super().use_assets(assets)

    def read(self, images: ImageData, split: str) -> ImageSource | None:
        if images.size is None or images.channels is None:
            height, width, channels = None, None, 3
            if presets.is_preset(self._backbone):
                height, width = presets.preparation(self.base.pinned).size
            elif self._backbone not in backbones.APPLICATIONS:
                height, width, channels = backbones.saved(self._backbone).inputs[0].shape[1:]
            size = images.size or (height or _USUAL_SIDE, width or _USUAL_SIDE)
            images = dataclasses.replace(images, size=size, channels=images.channels or channels)
        return images.read(split)

    def _with_new_head(self, shape: Shape, classes: int) -> keras.Model:
        x = pixels = keras.Input(shape, name="pixels")
        if self._backbone in backbones.APPLICATIONS:
            whole = backbones.application(self._backbone, shape, self._weights)
            x = backbones.APPLICATIONS[self._backbone].preprocess_input(x)
        elif presets.is_preset(self._backbone):
            _, scale, offset = presets.preparation(self.base.pinned)
            whole = presets.backbone(self.base.pinned, shape)
            x = keras.layers.Rescaling(scale, offset, name="rescaling")(x)
        else:
            whole = backbones.saved(self._backbone)
        wanted = tuple(whole.inputs[0].shape[1:])
        if any(side not in (None, given) for side, given in zip(wanted, shape, strict=True)):
            raise ConfigError(
                f"The backbone takes images of {wanted}, not {shape}. "
                "Set ImageData.size and ImageData.channels to None."
            )
        backbone = backbones.headless(whole, self._layer)
        backbone.trainable = self._trainable
        x = backbone(x)
        if x.ndim == 4:
            x = keras.layers.GlobalAveragePooling2D(name="pool")(x)
        elif x.ndim == 3:
            x = keras.layers.GlobalAveragePooling1D(name="pool")(x)
        return keras.Model(pixels, head(classes)(x), name="fine_tuned")
