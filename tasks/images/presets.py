"""An image model from Hugging Face, through KerasHub, and the pixels that it was trained on."""

import os
from typing import Any, NamedTuple

import keras
import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers.images.pixels import Shape
from neurst_like.tasks.pretrained.huggingface import hub
from neurst_like.tasks.pretrained.presets import from_preset, keras_hub, loading


class Preparation(NamedTuple):
    """A model takes images of `size`, as pixels from 0 to 255 times `scale` plus `offset`."""

    size: tuple[Any, ...]
    scale: Any
    offset: Any


def is_preset(backbone: str) -> bool:
    if backbone.startswith(hub.SCHEME):
        return not backbone.endswith(".keras")
    folder = os.path.expanduser(backbone)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return "config.json" in names and "model.keras" not in names


def backbone(name: str, shape: Shape) -> keras.Model:
    if shape[2] != 3:
        raise ConfigError(f"{name} takes colour images. Set ImageData.channels to None.")
    precision = keras.config.dtype_policy().name
    return from_preset("Backbone", name, image_shape=tuple(shape), dtype=precision)


def preparation(name: str) -> Preparation:
    # KerasHub reads transformers' file for only a few families, and for others gives no scale.
    if config := hub.config_in(hub.folder(name), "preprocessor_config.json"):
        with loading(name, "model of images"):
            return _of_transformers(config)
    if (converter := _converter(name)) is None:
        raise ConfigError(
            f"{name} is no model of images, or doesn't say how their pixels are scaled. Give one "
            "such as hf://timm/resnet18.a1_in1k."
        )
    scale, offset = converter.scale or 1.0, converter.offset or 0.0
    return Preparation(tuple(converter.image_size or (None, None)), scale, offset)


def _converter(name: str) -> Any:
    if "model_type" in hub.config_in(hub.folder(name)):
        return None
    return from_preset(keras_hub().layers.ImageConverter, name)


def _of_transformers(config: dict[str, Any]) -> Preparation:
    size = config["crop_size"] if config.get("do_center_crop") else config["size"]
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    mean, std = np.zeros(3), np.ones(3)
    if config.get("do_normalize", True):
        mean, std = np.array(config["image_mean"]), np.array(config["image_std"])
    sides = tuple(np.broadcast_to(size, 2).tolist())
    return Preparation(sides, (scale / std).tolist(), (-mean / std).tolist())
