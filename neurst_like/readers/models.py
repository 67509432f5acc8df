"""Opens a `.keras` file."""

import contextlib
import zipfile
from pathlib import Path

import keras

from neurst_like.errors import ConfigError

WITHOUT_SECRETS = b"Secrets in config.json have been replaced by ***."
"""The comment of a `.keras` archive whose layers were given a password or a token."""


def lacks_secrets(path: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == WITHOUT_SECRETS
    return False


def open_model(path: Path, origin: str | None = None) -> keras.Model:
    """Loads a model, uncompiled. If `path` is a temporary copy, errors name its `origin`."""
    name = origin or path
    if not zipfile.is_zipfile(path):
        raise ConfigError(f"{name} is cut off, or is no .keras file. Copy or save it again.")
    try:
        return keras.saving.load_model(path, compile=False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise ConfigError(
            f"Keras can't open {name}: {str(error).splitlines()[0][:300]} If it has layers of "
            "your own, import their module in the gin file."
        ) from error
