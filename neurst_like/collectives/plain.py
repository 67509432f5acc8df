"""Turns plain values into bytes and back, for the ranks' own messages. Reading them runs no code.

Plain values are None, numbers, text, bytes, paths, ranges, NumPy's arrays, scalars and dtypes,
eager tensors, enums, this package's dataclasses, and lists, tuples, sets and dicts of these.

A message is a line of JSON, followed by the bytes of its arrays. In the JSON, whatever has no
JSON type is a list that begins with the name of its kind.
"""

import collections
import dataclasses
import enum
import io
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict}
_PACKAGE = __name__.partition(".")[0]


def dumps(value: Any) -> bytes:
    """Raises `TypeError` for a value that is not plain."""
    blobs: list[Any] = []
    line = json.dumps(_encoded(value, blobs), separators=(",", ":"))
    return b"".join([line.encode(), b"\n", *blobs])


def loads(data: bytes) -> Any:
    stream = io.BytesIO(data)
    return _decoded(json.loads(stream.readline()), stream)


def _encoded(value: Any, blobs: list[Any]) -> Any:
    """The JSON form of `value`. Its raw bytes are added to `blobs`."""

    def each(items: Any) -> list[Any]:
        return [_encoded(item, blobs) for item in items]

    match value:
        case enum.Enum():
            return ["enum", _name_of(type(value)), value.name]
        case np.generic():
            return ["scalar", *each([np.asarray(value)])]
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            blobs.append(value)
            return ["bytes", len(value)]
        case np.ndarray() if value.dtype == object:
            return ["objects", value.shape, *each(value.flat)]
        case np.ndarray():
            blobs.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
            return ["array", _dtype_name(value.dtype), value.shape]
        case np.dtype():
            return ["dtype", _dtype_name(value)]
        case tf.Tensor():
            return ["tensor", *each([value.numpy()])]
        case Path():
            return ["path", str(value)]
        case range():
            return ["range", value.start, value.stop, value.step]
        case tuple() if hasattr(value, "_fields"):
            return ["namedtuple", _name_of(type(value)), *each(value)]
        case Mapping():
            kind = "OrderedDict" if isinstance(value, collections.OrderedDict) else "dict"
            return [kind, *each(part for item in value.items() for part in item)]
        case _ if _is_own_dataclass(type(value)):
            fields = each(getattr(value, field.name) for field in dataclasses.fields(value))
            return ["dataclass", _name_of(type(value)), *fields]
    for name, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [name, *each(value)]
    raise TypeError(
        f"A {type(value).__name__} is not a plain value, so it can't be sent to a rank."
    )


def _decoded(form: Any, blobs: io.BytesIO) -> Any:
    def each(forms: list[Any]) -> list[Any]:
        return [_decoded(item, blobs) for item in forms]

    match form:
        case None | bool() | int() | float() | str():
            return form
        case [kind, *items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](each(items))
        case [kind, *items] if kind in _MAPPINGS:
            parts = each(items)
            return _MAPPINGS[kind](zip(parts[::2], parts[1::2], strict=True))
        case ["bytes", length]:
            return blobs.read(length)
        case ["array", dtype, shape] if not np.dtype(dtype).hasobject:
            array = np.empty(shape, dtype)
            blobs.readinto(array.reshape(-1).view(np.uint8).data)
            return array
        case ["objects", shape, *items]:
            return np.fromiter(each(items), object, len(items)).reshape(shape)
        case ["scalar", array]:
            return _decoded(array, blobs)[()]
        case ["dtype", name]:
            return np.dtype(name)
        case ["tensor", array]:
            return tf.constant(_decoded(array, blobs))
        case ["path", text]:
            return Path(text)
        case ["range", *bounds]:
            return range(*bounds)
        case ["enum", name, member] if issubclass(named := _class_named(name), enum.Enum):
            return named[member]
        case ["namedtuple", name, *items] if issubclass(named := _class_named(name), tuple):
            return tuple.__new__(named, each(items))
        case ["dataclass", name, *items] if _is_own_dataclass(named := _class_named(name)):
            value: Any = object.__new__(named)
            for field, item in zip(dataclasses.fields(named), each(items), strict=True):
                object.__setattr__(value, field.name, item)
            return value
    raise ValueError(f"A rank sent {str(form)[:60]}, which is not a plain value.")


def _dtype_name(dtype: np.dtype) -> str:
    if dtype.names:
        raise TypeError("A structured array is not a plain value, so it can't be sent to a rank.")
    # The code of a dtype that is not NumPy's own, such as bfloat16, gives only its size.
    return dtype.name if dtype.isbuiltin == 2 else dtype.str


def _is_own_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and kind.__module__.partition(".")[0] == _PACKAGE


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _class_named(name: str) -> Any:
    """Looks only in modules that are loaded already, since an import runs code."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not isinstance(found, type):
        raise ValueError(f"A rank sent a {name}. Define that class at the top of a module.")
    return found
