"""Turns a callback's attribute into JSON and arrays, and back. A checkpoint holds no pickle.

A value is one of three kinds:

- Data is saved: numbers, text, arrays, variables, containers, random generators, and objects of
  the user's own classes, field by field.
- A handle on something else, such as a file, a function or a dataset, is left as it is.
- Anything else is opaque. It may stay as it is, but if it changes, a resume is refused.
"""

import argparse
import base64
import builtins
import collections
import dataclasses
import datetime
import enum
import hashlib
import io
import json
import logging
import pickle
import queue
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.redaction import holds_secret

KEPT = {"kept": None}
# Keras gives `params` anew, and flips the sign of `min_delta` on first use.
_NOT_STATE = ("params", "min_delta", "_model", private.ORBAX_PENDING_SAVES)
# But for TensorBoard's counts of batches, their attributes describe open files and a terminal.
_REPORTERS = (keras.callbacks.CSVLogger, keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard)
_HANDLES = (
    io.IOBase,
    logging.Logger,
    queue.Queue,
    threading.Event,
    threading.Thread,
    type,
    types.ModuleType,
    tf.data.Dataset,
    keras.utils.PyDataset,
)
_METHODS_OF_HANDLES = ("close", "flush", "write", "writerow", "draw", "submit", "__enter__")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

# For each kind: its type, a function to plain data, and one back.
_CONVERTED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda value: base64.b64encode(value).decode(), base64.b64decode),
    "path": (Path, str, Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        datetime.timedelta.total_seconds,
        lambda seconds: datetime.timedelta(seconds=seconds),
    ),
    "tensor": (tf.Tensor, lambda tensor: tensor.numpy(), tf.constant),
    "deque": (
        collections.deque,
        lambda items: (list(items), items.maxlen),
        lambda parts: collections.deque(*parts),
    ),
    "set": (set, lambda items: sorted(items, key=repr), set),
    "frozenset": (frozenset, lambda items: sorted(items, key=repr), frozenset),
    "counter": (collections.Counter, dict, collections.Counter),
    "ordered_dict": (collections.OrderedDict, dict, collections.OrderedDict),
}
# For each kind: its type, and how to read and to set its state.
_GENERATORS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any, Any], None]]] = {
    "random": (random.Random, random.Random.getstate, random.Random.setstate),
    "numpy_generator": (
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    "numpy_random_state": (
        np.random.RandomState,
        np.random.RandomState.get_state,
        np.random.RandomState.set_state,
    ),
}


class Encoding:
    """One attribute as JSON, in `value`, and what was met on the way."""

    def __init__(self, callback: Any, elsewhere: set[int], known_opaque: set[str]) -> None:
        self.value: Any = None
        self.arrays: dict[str, np.ndarray] = {}
        self.opaque: set[str] = set()
        self.has_iterator = False
        self._owner = type(callback)
        self._elsewhere = elsewhere
        self._known_opaque = known_opaque
        self._inside = {id(callback)}

    def digest(self) -> str:
        sha = hashlib.sha256(json.dumps(self.value).encode())
        for array in self.arrays.values():
            sha.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return sha.hexdigest()

    def encode(self, value: Any, name: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self._inside:  # It refers back to what holds it.
            return KEPT
        self._inside.add(id(value))
        try:
            return self._as_data(value, name) or self._as_object(value, name)
        finally:
            self._inside.remove(id(value))

    def _as_data(self, value: Any, name: str) -> dict[str, Any] | None:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "OSU":
                return {"items": self.encode((value.tolist(), value.dtype.str), name)}
            if value.dtype.kind not in "biufV" or value.dtype.names:
                return None
            self.arrays[name] = np.asarray(value)
            return {"array": name}
        if (variables := _variables(value, self._elsewhere)) is not None:
            arrays = [variable.numpy() for variable in variables]
            return {"variables": self.encode(arrays, name)} if arrays else KEPT
        for kind, (of, read, _) in (*_CONVERTED.items(), *_GENERATORS.items()):
            if isinstance(value, of) and not tf.is_symbolic_tensor(value):
                return {kind: self.encode(read(value), name)}
        if isinstance(value, enum.Enum):
            return {"enum": [_name_of(type(value)), value.name]}
        if isinstance(value, collections.defaultdict):
            factory = getattr(value.default_factory, "__name__", "")
            return {"default_dict": [factory, self.encode(dict(value), name)]}
        if isinstance(value, dict):
            pairs = [pair for pair in value.items() if not _is_secret(*pair)]
            return {"dict": self.encode(pairs, name)}
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{name}/{index}") for index, item in enumerate(value)]
            if hasattr(value, "_fields"):
                return {"named_tuple": [_name_of(type(value)), items]}
            return {"list" if isinstance(value, list) else "tuple": items}
        return None

    def _as_object(self, value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, Iterator) and not isinstance(value, _HANDLES):
            if not _is_walked(type(value), self._owner):
                self.has_iterator = True
                return self._as_opaque(value)
        elif _is_handle(value):
            return KEPT
        if _is_walked(type(value), self._owner) and hasattr(value, "__dict__"):
            fields = {k: self.encode(v, f"{name}/{k}") for k, v in fields_of(value).items()}
            return {"object": [_name_of(type(value)), fields]}
        return KEPT if callable(value) else self._as_opaque(value)

    def _as_opaque(self, value: Any) -> dict[str, Any]:
        try:  # The bytes only show a change. They are neither stored nor loaded.
            mark = hashlib.sha256(pickle.dumps(value)).hexdigest()
        except Exception:  # An object's own `__reduce__` may raise anything.
            mark = str(id(value))
        self.opaque.add(mark)
        return KEPT if mark in self._known_opaque else {"opaque": type(value).__name__}


class NotRestorableError(Exception):
    """Its text names the kind of value."""


@dataclasses.dataclass(frozen=True)
class Decoder:
    arrays: Mapping[str, np.ndarray]
    elsewhere: set[int]
    owner: type

    def decode(self, value: Any, present: Any) -> Any:
        """`present` is what the new callback has in that place. It is updated, where it can be."""
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in _CONVERTED:
            of, read, build = _CONVERTED[kind]
            return build(self.decode(content, read(present) if isinstance(present, of) else None))
        if kind in _GENERATORS:
            of, _, assign = _GENERATORS[kind]
            if not isinstance(present, of):
                raise NotRestorableError("random generator that on_train_begin has not made")
            assign(present, self.decode(content, None))
            return present
        return getattr(self, f"_{kind}")(content, present)

    def _kept(self, content: None, present: Any) -> Any:
        return present

    def _opaque(self, content: str, present: Any) -> Any:
        raise NotRestorableError(content)

    def _array(self, content: str, present: Any) -> Any:
        return self.arrays[content].copy()[()]

    def _items(self, content: Any, present: Any) -> Any:
        return np.array(*self.decode(content, None))[()]

    def _variables(self, content: Any, present: Any) -> Any:
        arrays, variables = self.decode(content, None), _variables(present, self.elsewhere) or []
        if [np.shape(array) for array in arrays] != [tuple(v.shape) for v in variables]:
            raise NotRestorableError("variable that on_train_begin has not made")
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)
        return present

    def _list(self, content: list[Any], present: Any) -> list[Any]:
        before = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        return [self.decode(item, before.get(index)) for index, item in enumerate(content)]

    def _tuple(self, content: list[Any], present: Any) -> tuple[Any, ...]:
        return tuple(self._list(content, present))

    def _dict(self, content: Any, present: Any) -> dict[Any, Any]:
        before = present if isinstance(present, dict) else {}
        pairs = ((self.decode(p["tuple"][0], None), p["tuple"][1]) for p in content["list"])
        secrets = {key: item for key, item in before.items() if _is_secret(key, item)}
        return secrets | {key: self.decode(item, before.get(key)) for key, item in pairs}

    def _default_dict(self, content: list[Any], present: Any) -> Any:
        factory = getattr(present, "default_factory", None)
        if factory is None and content[0] not in ("dict", "float", "int", "list", "set"):
            raise NotRestorableError("defaultdict that on_train_begin has not made")
        items = self.decode(content[1], present)
        return collections.defaultdict(factory or getattr(builtins, content[0]), items)

    def _enum(self, content: list[str], present: Any) -> Any:
        return self._class(content[0], present, lambda c: issubclass(c, enum.Enum))[content[1]]

    def _named_tuple(self, content: list[Any], present: Any) -> Any:
        kind = self._class(content[0], present, lambda c: issubclass(c, tuple))
        return tuple.__new__(kind, self._list(content[1], present))

    def _object(self, content: list[Any], present: Any) -> Any:
        kind = self._class(content[0], present, lambda c: _is_walked(c, self.owner))
        if type(present) is not kind:
            present = kind.__new__(kind)
        fields = vars(present)
        fields.update({key: self.decode(item, fields.get(key)) for key, item in content[1].items()})
        return present

    def _class(self, name: str, present: Any, is_allowed: Callable[[type], bool]) -> Any:
        """Looks only in modules that the program has imported, so a checkpoint runs no code."""
        if _name_of(type(present)) == name:
            return type(present)
        module, _, path = name.partition(":")
        found: Any = sys.modules.get(module)
        for part in path.split("."):
            found = getattr(found, part, None)
        if not (isinstance(found, type) and is_allowed(found)):
            raise NotRestorableError(f"{path}, a class that can't be found by its name")
        return found


def fields_of(owner: Any) -> dict[str, Any]:
    if isinstance(owner, _REPORTERS):
        return {k: v for k, v in vars(owner).items() if k in private.TENSORBOARD_COUNTERS}
    is_callback = isinstance(owner, keras.callbacks.Callback)
    skipped = (*_NOT_STATE, *getattr(owner, "not_saved", ())) if is_callback else ()
    return {
        name: value
        for name, value in vars(owner).items()
        if name not in skipped and not _is_secret(name, value)
    }


def _is_secret(name: Any, value: Any) -> bool:
    return isinstance(value, str) and holds_secret(value, str(name))


def _variables(value: Any, elsewhere: set[int]) -> list[Any] | None:
    """Those that `value` is or has, other than the ones saved elsewhere. None for other kinds."""
    if isinstance(value, keras.Variable | tf.Variable):
        found = [value]
    elif isinstance(value, keras.Layer):
        found = value.weights
    elif isinstance(value, keras.Metric | keras.Optimizer):
        found = value.variables
    elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
        found = [value.state]
    else:
        return None
    return [variable for variable in found if id(variable) not in elsewhere]


def _is_handle(value: Any) -> bool:
    kind = type(value)
    is_ours = kind.__module__.partition(".")[0] == "neurst_like"
    if isinstance(value, keras.callbacks.Callback):
        return isinstance(value, _REPORTERS)
    return (
        is_ours or isinstance(value, _HANDLES) or any(hasattr(kind, m) for m in _METHODS_OF_HANDLES)
    )


def _is_walked(kind: type, owner: type) -> bool:
    """Whether it is saved field by field. Setting the fields of a library's object isn't safe."""
    records = (keras.callbacks.Callback, types.SimpleNamespace, argparse.Namespace)
    if issubclass(kind, records) or dataclasses.is_dataclass(kind):
        return True
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("keras", "tensorflow"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == owner.__module__.partition(".")[0] or not file.startswith(_LIBRARIES)


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
