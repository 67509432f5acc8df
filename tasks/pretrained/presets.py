"""Loads KerasHub's presets, so that a host downloads each once."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Any

import keras

from neurst_like.cache import cache_root
from neurst_like.errors import ConfigError, TrainingError, suggest
from neurst_like.extras import require
from neurst_like.readers.store import key_of
from neurst_like.tasks.pretrained.huggingface import corrections, hub


def keras_hub() -> Any:
    library = require("keras_hub", "pretrained")
    corrections.save_tying(library.models.LlamaBackbone)
    return library


def from_preset(kind: Any, preset: str | os.PathLike[str], **options: Any) -> Any:
    """`kind.from_preset(preset, **options)`. One process on a host downloads, and the rest wait.

    Args:
        kind: A class of KerasHub's, or its name in `keras_hub.models`, such as `"TextClassifier"`.
        preset: The name of a preset, a `kaggle://` name, `hf://org/model[@revision]` or a folder.
    """
    name, kind = os.fspath(preset), _class_of(kind)
    if issubclass(kind, keras.Model) and "backbone" not in options:
        with loading(name, kind.__name__):
            missed = corrections.backbone_options(hub.config_in(hub.folder(name)))
        if not issubclass(kind, keras_hub().models.Task):
            options = missed | options
        elif missed:  # A task passes only these two on to its backbone.
            shared = {key: options.pop(key) for key in options.keys() & {"dtype", "load_weights"}}
            options["backbone"] = from_preset("Backbone", name, **shared)
    found = as_converted(kind, name, **options)
    tokenizer = getattr(getattr(found, "preprocessor", found), "tokenizer", found)
    if getattr(tokenizer, "unsplittable_tokens", None):
        # They come from a set, so each process would have another order in the model's config.
        tokenizer.unsplittable_tokens = sorted(tokenizer.unsplittable_tokens)
    return found


def as_converted(kind: Any, name: str, /, **options: Any) -> Any:
    """`from_preset`, without its corrections of what KerasHub makes of a transformers model."""
    kind = _class_of(kind)
    weights = issubclass(kind, keras.Model) and bool(options.get("load_weights", True))
    is_local = os.path.isdir(os.path.expanduser(name))
    with contextlib.nullcontext() if is_local else _one_first(name), loading(name, kind.__name__):
        return kind.from_preset(hub.folder(name, weights), **options)


@contextlib.contextmanager
def loading(name: str, what: str) -> Iterator[None]:
    """Makes one line of whatever goes wrong in the block."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:  # Each hub's client and each converter has exceptions of its own.
        hub.require_whole(name)
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise ConfigError(
            f"Can't load {name} as a {what}: {' '.join(cause.split())[:500]}"
        ) from error


def _class_of(kind: Any) -> Any:
    if not isinstance(kind, str):
        return kind
    if not hasattr(keras_hub().models, kind):
        raise ConfigError(
            f"keras_hub.models has no {kind}.{suggest(kind, dir(keras_hub().models))}"
        )
    return getattr(keras_hub().models, kind)


@contextlib.contextmanager
def _one_first(name: str) -> Iterator[None]:
    """One process enters alone. Those that had to wait for it then enter together."""
    path = cache_root() / "presets" / f"{key_of(name)[:32]}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
