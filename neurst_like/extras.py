"""Imports of optional packages, which fail with the command that installs them."""

import importlib
from typing import Any

from neurst_like.errors import ConfigError

_PACKAGES = {
    "audio": "soundfile soxr",
    "datasets": "datasets",
    "images": "pillow",
    "mlflow": "mlflow-skinny",
    "remote": "fsspec s3fs",
    "text": "sentencepiece sacrebleu",
    "xlsx": "python-calamine",
}


def require(module: str, extra: str) -> Any:
    """Imports `module`, which the extra named `extra` provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        packages = _PACKAGES.get(extra, module.partition(".")[0])
        raise ConfigError(
            f"This needs {module}, which can't be imported ({error}). "
            f'Run `pip install {packages}`, or `pip install ".[{extra}]"` in a clone.'
        ) from error
