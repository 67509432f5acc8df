"""Masks secrets in values that are to be saved, in streams, and in logs."""

import os
import shutil
from pathlib import Path
from typing import Any, TextIO

from neurst_like.redaction.names import is_secret
from neurst_like.redaction.text import MASK, redact, redact_remembered


def redact_value(value: Any, name: str = "") -> Any:
    """Settings in any nest of dicts, lists and tuples, with *** for their secrets."""
    if isinstance(value, dict):
        return {
            key: redact_value(item, name if is_secret(name, MASK) else str(key))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [redact_value(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if is_secret(name, value):
        return MASK
    return redact(value) if isinstance(value, str) else value


def holds_secret(value: Any, name: str = "") -> bool:
    """Whether `redact_value` would mask anything."""
    return repr(redact_value(value, name)).count(MASK) > repr(value).count(MASK)


def redact_model_config(config: Any) -> Any:
    """A Keras config, without the secrets that its layers were given as arguments.

    It is more careful than `redact_value`, since a vocabulary's words may look like anything.
    """
    if isinstance(config, dict):
        return {key: redact_model_config(item) for key, item in config.items()}
    if isinstance(config, list):
        return [_redact_listed(item) for item in config]
    if isinstance(config, str):
        return redact(config) if "://" in config else redact_remembered(config)
    return config


def _redact_listed(item: Any) -> Any:
    if isinstance(item, str):
        return redact_remembered(item) if "://" in item else item
    return redact_model_config(item)


def redact_stream(stream: TextIO) -> None:
    """Masks all that Python writes to `stream` from now on.

    The object itself is changed, since logging handlers hold it rather than `sys.stderr`.
    """
    write = stream.write

    def redacting(text: str) -> int:
        write(redact(text))
        return len(text)

    stream.write = redacting  # type: ignore[method-assign]


def redact_file(path: Path) -> None:
    """Masks a log that nothing writes to any more. Native code writes past `redact_stream`."""
    options: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    with path.open(**options) as lines:
        if all(redact(line) == line for line in lines):
            return
    aside = path.with_name(f".partial-{path.name}")
    with path.open(**options) as lines, aside.open("w", **options) as redacted:
        redacted.writelines(map(redact, lines))
    shutil.copymode(path, aside)
    os.replace(aside, path)
