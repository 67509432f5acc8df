"""Recognises other libraries' datasets. It imports none: whoever has such a dataset has."""

import sys
from collections.abc import Sequence
from typing import Any

from neurst_like.errors import ConfigError


def is_data_frame(data: Any) -> bool:
    return _is_instance(data, "pandas", "DataFrame")


def is_hugging_face(data: Any) -> bool:
    return _is_instance(data, "datasets", "Dataset")


def is_dataset_dict(data: Any) -> bool:
    return _is_instance(data, "datasets", "DatasetDict")


def is_grain(data: Any) -> bool:
    return _is_instance(data, "grain", "MapDataset")


def is_streamed(data: Any) -> bool:
    """Whether it is PyTorch's or Hugging Face's `IterableDataset`."""
    return any(_is_instance(data, x, "IterableDataset") for x in ("torch.utils.data", "datasets"))


def is_map_style(data: Any) -> bool:
    """Whether it has a length, and gives an item for an index."""
    is_torch = _is_instance(data, "torch.utils.data", "Dataset") and not is_streamed(data)
    return is_torch or is_hugging_face(data) or is_grain(data)


def is_stored_columns(data: Any) -> bool:
    """Whether it is Hugging Face's, and runs no transform of the user's as it is read."""
    return is_hugging_face(data) and data.format["type"] != "custom"


def shown_columns(dataset: Any) -> list[str]:
    """The columns of a Hugging Face dataset that its format doesn't hide."""
    shown = dataset.format
    return [x for x in dataset.column_names if shown["output_all_columns"] or x in shown["columns"]]


def has_stage(dataset: Any, *names: str) -> bool:
    """Whether a Grain dataset went through one of these stages. Their classes are private."""
    stages = {f"{name}MapDataset" for name in names}
    return type(dataset).__name__ in stages or any(has_stage(x, *names) for x in dataset.parents)


def indices_of(dataset: Any, name: str) -> Sequence[int]:
    """Those at which a map-style dataset has an item. Grain gives None for one that it filters."""
    if not hasattr(dataset, "__len__"):
        raise ConfigError(f"There is no telling how long {name} is. Give its class a __len__.")
    if len(dataset) == sys.maxsize:
        raise ConfigError(f"There is no end to {name}. Remove its repeat(), and ask for epochs.")
    if is_grain(dataset) and has_stage(dataset, "Filter", "FlatMap"):
        return [index for index in range(len(dataset)) if dataset[index] is not None]
    return range(len(dataset))


def _is_instance(data: Any, module: str, name: str) -> bool:
    """A module of the user's own may be called `datasets` too."""
    kind = getattr(sys.modules.get(module), name, None)
    is_real = module != "datasets" or hasattr(sys.modules.get(module), "load_from_disk")
    return is_real and isinstance(kind, type) and isinstance(data, kind)
