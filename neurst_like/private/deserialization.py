"""Limits what a serialized Keras object may name, for files that came from someone else."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NoReturn

from keras.src.saving import serialization_lib
from keras.src.utils import python_utils

_MODELLING = tuple(
    f"keras.src.{package}."
    for package in ("activations", "legacy.backend", "losses", "metrics", "ops", "random")
)
_LAYERS_THAT_LOAD_CODE = ("TFSMLayer", "TorchModuleWrapper")


@contextlib.contextmanager
def only_modelling_code(advice: str) -> Iterator[None]:
    """In the block, Keras loads no code, and of its own functions only those on tensors.

    Its safe mode is not enough: any module can turn that off, and it lets a `Lambda` layer call
    each of Keras's functions that is not on a list, such as some that download or write files.
    A refusal is a `ValueError`, as Keras's own are, which ends with `advice`.
    """
    retrieve, load_function = serialization_lib._retrieve_class_or_fn, python_utils.func_load

    def refuse(what: str) -> NoReturn:
        raise ValueError(f"A saved Keras object would run {what}. {advice}")

    def checked(*args: Any, **kwargs: Any) -> Any:
        found = retrieve(*args, **kwargs)
        name, module = getattr(found, "__name__", ""), f"{getattr(found, '__module__', '')}."
        is_utility = inspect.isroutine(found) and not module.startswith(_MODELLING)
        if module.startswith("keras.") and (is_utility or name in _LAYERS_THAT_LOAD_CODE):
            refuse(f"Keras's {name}")
        return found

    serialization_lib._retrieve_class_or_fn = checked
    python_utils.func_load = lambda *args, **kwargs: refuse("a Python lambda")
    try:
        yield
    finally:
        serialization_lib._retrieve_class_or_fn, python_utils.func_load = retrieve, load_function
