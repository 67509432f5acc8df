"""Opens a pretrained model, and cuts off its head."""

import inspect
import os
import tempfile
from pathlib import Path
from typing import Any

import keras

from neurst_like.errors import ConfigError, suggest
from neurst_like.readers.files import find
from neurst_like.readers.images.pixels import Shape
from neurst_like.readers.models import open_model

# Each model's name, and the module that has its `preprocess_input`.
APPLICATIONS = {
    name: module
    for module in vars(keras.applications).values()
    if inspect.ismodule(module) and hasattr(module, "decode_predictions")
    for name in dir(module)
    if name[0].isupper()
}


def application(name: str, shape: Shape, weights: str | None) -> keras.Model:
    """A model of `keras.applications`, without its top."""
    make = getattr(APPLICATIONS[name], name)
    try:
        return make(include_top=False, weights=weights, input_shape=shape)
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise ConfigError(
            f"Can't make {name} with weights={weights!r} for images of {shape}: {error} "
            "Check ImageData.size, or set FineTuneTask.weights to a file of weights."
        ) from error


def saved(location: str) -> keras.Model:
    """The model in a `.keras` file or a run's folder, local or remote."""
    path = location if location.endswith(".keras") else f"{location.rstrip('/')}/model.keras"
    try:
        file = find(path)[0]
    except ConfigError as error:
        raise ConfigError(
            f"{error} A backbone is a .keras file, a finished run's folder, an hf:// name "
            f"or a name in keras.applications.{suggest(location, APPLICATIONS)}"
        ) from error
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, os.path.basename(path))
        copy.write_bytes(file.read())
        model = open_model(copy, path)
    inputs = getattr(model, "inputs", None) or []
    if len(inputs) != 1 or inputs[0].ndim != 4 or inputs[0].shape[3] not in (1, 3):
        raise ConfigError(
            f"{path} is not an image model. A backbone is a functional or sequential model with "
            "one input of [height, width, 1 or 3]."
        )
    return model


def headless(model: keras.Model, layer: str | None) -> keras.Model:
    """`model` up to `layer`, or by default up to a `Dense` that holds its last weights."""
    return keras.Model(model.inputs[0], _features(model, layer), name="backbone")


def _features(model: keras.Model, layer: str | None) -> Any:
    if layer is None:
        weighted = [inner for inner in model.layers if inner.weights]
        has_head = weighted and isinstance(weighted[-1], keras.layers.Dense)
        return weighted[-1].input if has_head else model.outputs[0]
    names = [inner.name for inner in model.layers]
    if layer not in names:
        hint = suggest(str(layer), names) or f" Its last are {', '.join(names[-8:])}."
        raise ConfigError(f"The backbone has no layer {layer!r}.{hint}")
    return model.get_layer(layer).output
