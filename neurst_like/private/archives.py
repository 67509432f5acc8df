"""Saves a Keras object for another process of the same job, with any code of the user's.

Keras's file names a custom class or function, which must then be registered, and keeps only the
bytecode of a lambda, without its globals. Here each gets a name of its own, and the caller carries
the code that the names stand for.
"""

import contextlib
import functools
import json
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import object_registration, saving_lib, serialization_lib
from keras.src.utils import python_utils

from neurst_like.private.models import replaced

Code = dict[str, Any]
"""Classes and functions, by their names in a file."""

_patching = threading.RLock()


def save(obj: Any, path: Path, check: Callable[[Any, dict[str, Any]], None]) -> Code:
    """Saves a model, layer, metric or optimizer. `check` sees each custom object and its config."""
    code: Code = {}
    prefix = uuid.uuid4().hex

    def name_of(definition: Any) -> str:
        name = f"{prefix}>{id(definition)}"
        code[name] = keras.saving.get_custom_objects()[name] = definition
        return name

    def registered_name(stock: Any, definition: Any) -> str:
        return stock(definition) if _is_found_by_name(definition) else name_of(definition)

    def record(stock: Any, part: Any, whole: dict[str, Any]) -> None:
        if isinstance(whole["config"], dict) and not type(part).__module__.startswith("keras"):
            check(part, whole["config"])
        stock(part, whole)

    with (
        _known(code),
        _patched(object_registration, "get_registered_name", registered_name),
        _patched(serialization_lib, "record_object_after_serialization", record),
        _patched(python_utils, "func_dump", lambda _, function: (name_of(function), None, None)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The object being serialized includes a `lambda`")
        warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        if isinstance(obj, keras.Model):
            obj.save(path)
        else:
            _, (archive,) = obj.__reduce__()
            path.write_bytes(archive.getbuffer())
    return code


def load(path: Path, code: Code, prepare: Callable[[Any], None]) -> Any:
    """Opens what `save` wrote. `prepare` gets the object before its optimizer is built."""

    def from_config(stock: Any, text: bytes, *args: Any, **kwargs: Any) -> Any:
        config = json.loads(text)
        compile_config = config.pop("compile_config", None)
        prepare(obj := stock(json.dumps(config), *args, **kwargs))
        if compile_config:
            with serialization_lib.SafeModeScope(False):
                obj.compile_from_config(compile_config)
            obj.compiled = True
        return obj

    with _known(code), _patched(saving_lib, "_model_from_config", from_config):
        return keras.saving.load_model(path, safe_mode=False)


def untraced(function: Any) -> Callable[[], Any]:
    """What makes a `tf.function` anew. Once traced, it holds graphs, which can't be pickled."""
    return functools.partial(
        tf.function,
        function.python_function,
        input_signature=function.input_signature,
        autograph=function._autograph,
        jit_compile=function._jit_compile,
        reduce_retracing=function._reduce_retracing,
    )


def _is_found_by_name(definition: Any) -> bool:
    """Keras finds its own classes, and its functions other than the ops."""
    module = getattr(definition, "__module__", None) or ""
    return module.startswith("keras.") and not module.startswith("keras.src.ops.")


@contextlib.contextmanager
def _known(code: Code) -> Iterator[None]:
    """In the block, Keras finds `code` by its names."""

    def function_of(_: Any, dumped: Any, **unused: Any) -> Any:
        return code[dumped if isinstance(dumped, str) else dumped[0]]

    registered = keras.saving.get_custom_objects()
    with _patching, _patched(python_utils, "func_load", function_of):
        registered.update(code)
        try:
            yield
        finally:
            for name in code:
                del registered[name]


def _patched(module: Any, name: str, ours: Any) -> contextlib.AbstractContextManager[None]:
    """Calls `ours(stock, ...)` in place of a function. Other threads may be saving real files."""
    stock, thread = getattr(module, name), threading.current_thread()

    def either(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is thread:
            return ours(stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return replaced(module, name, either)
