"""Where files that can be made again are kept."""

import os
from pathlib import Path


def cache_root() -> Path:
    """The folder that holds every cache. It may not exist yet."""
    if chosen := os.environ.get("NEURST_LIKE_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "neurst-like"
