"""adapter.safetensors: what a run with LoRA trained, without the frozen base.

Each array is named `<index>/<path>`, after its place in `model.weights`. The metadata has, as JSON,
the `paths` of all the weights, the `base`'s SHA-256, and the `layers` that have factors.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import safetensors.numpy

from neurst_like import files
from neurst_like.checkpoints.state import sha256_of
from neurst_like.errors import ConfigError
from neurst_like.step.transforms.lora import adaptable_layers, adapted_layers, add_factors
from neurst_like.step.transforms.patterns import base_of

SUFFIX = ".safetensors"
NAME = f"adapter{SUFFIX}"


class InBase(NamedTuple):
    """Stands for the value of a weight that a file leaves out. The hash is of all such weights."""

    sha256: str


Named = list[tuple[str, np.ndarray | InBase]]
"""Each weight of a model, by its path."""


def save_adapter(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """Writes the weights of `model` that are not in its frozen base: LoRA's factors, and a head."""
    if not (base := base_of(model.weights)):
        raise ConfigError("The model has no adapter. Train it with lora=LoRA().")
    left_out = set(map(id, base))
    arrays = {
        f"{index}/{weight.path}": weight.numpy()
        for index, weight in enumerate(model.weights)
        if id(weight) not in left_out
    }
    facts = {
        "paths": [weight.path for weight in model.weights],
        "base": sha256_of(base),
        "layers": [[index, *sizes] for index, sizes in adapted_layers(model).items()],
    }
    with files.replacing(Path(path)) as aside:
        metadata = {key: json.dumps(value) for key, value in facts.items()}
        aside.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_into(model: keras.Model | None, path: Path) -> Named:
    """The file's weights. `model` is given the factors that they need, where it lacks them."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            paths, base, layers = (
                json.loads((file.metadata() or {})[key]) for key in ("paths", "base", "layers")
            )
            arrays = {int(n.partition("/")[0]): file.get_tensor(n) for n in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise ConfigError(f"{path} is damaged, or is no adapter ({error}).") from error
    if model is not None:
        able = adaptable_layers(model)
        for index, rank, alpha in layers:
            if index < len(able) and not able[index].lora_enabled:
                add_factors(able[index], rank, alpha)
        if adapted_layers(model) != {index: tuple(sizes) for index, *sizes in layers}:
            raise ConfigError(f"{path} is for another model, or for LoRA with other settings.")
    return [(name, arrays.get(index, InBase(base))) for index, name in enumerate(paths)]
