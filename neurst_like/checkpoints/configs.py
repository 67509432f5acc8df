"""Turns the configs of layers, losses and optimizers into flat facts that can be compared."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from neurst_like.redaction import holds_secret

# What a process makes up, and what only the first weights follow.
_IGNORED = ("name", "seed", "dtype", "shared_object_id", "input_layers", "output_layers")
_MOST_SHOWN = 8


def config_of(owner: Any) -> dict[str, Any]:
    """`get_config()`, or nothing if that fails. Keras trains such a layer, and so must we."""
    try:
        return dict(owner.get_config())
    except (AttributeError, NotImplementedError, RecursionError):  # GPTQ's and AWQ's hold a cycle.
        return {}


def name_of(thing: Any) -> str:
    """A function's name, or an object's class."""
    return thing if isinstance(thing, str) else getattr(thing, "__name__", type(thing).__name__)


def flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Each setting as text. A nested one has a key of its own, such as `kernel_regularizer.l2`.

    So a setting that a later Keras adds is a new key, and no difference.
    """
    return dict(_settings(config, prefix))


def _settings(config: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in config.items():
        key = f"{prefix}{name}"
        if name in _IGNORED or str(name).endswith("initializer"):
            continue
        if isinstance(value, keras.Regularizer | keras.constraints.Constraint):
            value = {"class_name": name_of(value), "config": config_of(value)}
        if isinstance(value, Mapping):
            yield from _nested(value, key)
        elif (text := _as_text(value, str(name))) is not None:
            yield key, text


def _nested(value: Mapping[str, Any], key: str) -> Iterator[tuple[str, str]]:
    kind, inner = value.get("class_name"), value.get("config")
    if kind is None:
        yield key, "a dict"
        yield from _settings(value, f"{key}.")
    elif kind == "function":
        yield key, repr(inner)
    else:
        yield key, str(kind)
        if isinstance(inner, Mapping) and kind != "__lambda__":  # Its bytecode follows Python's.
            yield from _settings(inner, f"{key}.")


def _as_text(value: Any, name: str) -> str | None:
    """None for what is not plain, and for a secret: a new password makes no new model."""
    is_list = isinstance(value, list | tuple)
    parts = list(value) if is_list else [value]
    if not all(type(part) in (bool, int, float, str, type(None)) for part in parts):
        return None
    text = repr(parts if is_list else value)
    if len(parts) > _MOST_SHOWN:
        return hashlib.sha256(text.encode()).hexdigest()
    return None if holds_secret(value, name) else text
