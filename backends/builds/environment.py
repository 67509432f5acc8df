"""The active Python environment: what a build must match, and which build it holds."""

import dataclasses
import importlib
import importlib.metadata
import platform
import re
import sysconfig
from pathlib import Path

from neurst_like.backends.builds.recipe import Recipe
from neurst_like.errors import ConfigError

_TENSORFLOW_DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly")
_LABEL = re.compile(r"\+tf(?P<tensorflow>.+)\.neurst(?P<key>[0-9a-f]+(\.\w+)*)$")
_CHECKED = "NEURST_LIKE_CHECKED"


@dataclasses.dataclass(frozen=True)
class Build:
    """Tells builds of an engine apart. The wheel's version carries it, so pip keeps the record."""

    tensorflow: str
    digest: str
    variant: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return ".".join([self.digest, *self.variant])

    @property
    def label(self) -> str:
        return f"tf{self.tensorflow}.neurst{self.key}"


def site_packages() -> Path:
    return Path(sysconfig.get_path("platlib"))


def wanted_build(recipe: Recipe) -> Build:
    tensorflow = _tensorflow_version()
    abi = sysconfig.get_config_var("SOABI")
    # The C library counts because one home folder often serves several operating systems.
    digest = recipe.digest(tensorflow, abi, platform.machine(), *platform.libc_ver())
    return Build(tensorflow, digest, recipe.variant)


def installed_version(distribution: str) -> str | None:
    importlib.invalidate_caches()
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_build(recipe: Recipe) -> Build | None:
    """Returns None if the engine is missing, or is not a build of ours."""
    match = _LABEL.search(installed_version(recipe.distribution) or "")
    if not match:
        return None
    digest, *variant = match["key"].split(".")
    return Build(match["tensorflow"], digest, tuple(variant))


def is_checked(recipe: Recipe) -> bool:
    return importlib.metadata.distribution(recipe.distribution).read_text(_CHECKED) is not None


def mark_checked(recipe: Recipe) -> None:
    """Notes that the installed build passed its check, in a file that pip removes along with it."""
    files = importlib.metadata.files(recipe.distribution) or []
    record = next(Path(f.locate()) for f in files if f.match("*.dist-info/RECORD"))
    with record.open("a", encoding="utf-8") as stream:
        stream.write(f"{record.parent.name}/{_CHECKED},,\n")
    record.with_name(_CHECKED).touch()


def _tensorflow_version() -> str:
    for name in _TENSORFLOW_DISTRIBUTIONS:
        if version := installed_version(name):
            return version.replace("+", ".")  # A label cannot hold a second "+".
    raise ConfigError("TensorFlow is not installed. Run: python -m pip install tensorflow")
