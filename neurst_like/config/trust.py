"""Decides what code a run's folder may bring in, since it may have come from someone else.

A run may import the modules that this user trained it with, and the gin modules of the user's own
project. The working directory is the user's own: `python -m` runs whatever is there in any case.
"""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from neurst_like.cache import private_folder
from neurst_like.config.files import Config
from neurst_like.errors import ConfigError
from neurst_like.redaction import redact_urls
from neurst_like.remote.folder import is_url, local_path

ADVICE = "If you trust the run and whoever made it, pass --trust_run."

_LIBRARIES = ("keras", "keras_hub", "tensorflow", "tensorflow_text")
_IMPORT = re.compile(r"(?:from (\S+) )?import (\S+)")
_REGISTERS_NAMES = re.compile(rb"configurable|\bgin\.(register|constant)|register_keras_")
_MODULE_SUFFIXES = (".py", ".pyc", ".so")


def record(model_dir: str, config: Config) -> None:
    """Notes the code with which the user trains in `model_dir`, outside that folder."""
    # Without a cache, training can go on. The run then counts as anyone's.
    with contextlib.suppress(ConfigError, OSError):
        ways_in = [] if is_url(model_dir) else _importable_through(local_path(model_dir).resolve())
        for code in (*_modules(config), *map(str, ways_in)):
            _record_of(model_dir, code).touch()


def is_own(model_dir: str, config: Config) -> bool:
    """Whether `config` imports modules, and the user trained in `model_dir` with all of them."""
    modules = _modules(config)
    return bool(modules) and all(_is_recorded(model_dir, module) for module in modules)


def require_no_code(model_dir: str, run: Path, config: Config) -> list[Path]:
    """Refuses a run that would bring in code, and returns the project's files that it imports.

    Args:
        model_dir: The run as the user named it.
        run: Its folder on this machine.
        config: What the gin files in that folder hold.
    """
    run = run.resolve()
    for way_in in _importable_through(run):
        if not _is_recorded(model_dir, str(way_in)):
            raise ConfigError(
                f"Python would import from {way_in}, which holds code and is part of the run. "
                f"Start from another folder, or change PYTHONPATH. {ADVICE}"
            )
    own = []
    for module, (statement, place) in zip(_modules(config), config.imports, strict=True):
        if module in _LIBRARIES or _is_recorded(model_dir, module):
            continue
        found = _found(module)
        if objection := _objection(found, run):
            raise ConfigError(f"{place}: `{statement}` would run code {objection}. {ADVICE}")
        own.append(found[-1])
    return own


def require_no_link_out(run: Path, name: str, remedy: str) -> None:
    """Refuses links at or below `name`, through which other files would be read or replaced."""
    top = run / name
    for path in (top, *top.rglob("*")):
        if not path.resolve().is_relative_to(run.resolve()):
            raise ConfigError(f"{path} is a link that leads out of the run. {remedy}")


def _modules(config: Config) -> list[str]:
    parts = (_IMPORT.findall(statement)[0] for statement, _ in config.imports)
    return [".".join(filter(None, each)) for each in parts]


def _record_of(model_dir: str, code: str) -> Path:
    place = (
        redact_urls(model_dir.rstrip("/")) if is_url(model_dir) else local_path(model_dir).resolve()
    )
    return private_folder("trained") / hashlib.sha256(os.fsencode(f"{place}\0{code}")).hexdigest()


def _is_recorded(model_dir: str, code: str) -> bool:
    try:
        return _record_of(model_dir, code).exists()
    except ConfigError:
        return False


def _search_path() -> list[str]:
    """Where a worker looks for modules."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in dict.fromkeys(["", *given, *sys.path])]


def _importable_through(run: Path) -> Iterator[Path]:
    """The folders of the run whose code could stand in for any module that a worker imports."""
    for entry in dict.fromkeys(Path(each).resolve() for each in _search_path()):
        if entry.is_relative_to(run) and _has_modules(entry):
            yield entry
        elif entry == run.parent and any(run.glob("__init__.*")):
            yield run


def _has_modules(entry: Path) -> bool:
    names = (name for _, _, names in os.walk(entry) for name in names)
    return entry.is_file() or any(name.endswith(_MODULE_SUFFIXES) for name in names)


def _found(module: str) -> list[Path]:
    """Each folder and file that importing `module` goes through, or none. It runs none of them."""
    paths: list[Path] = []
    locations = _search_path()
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, locations)
        if spec is None and not paths and part not in sys.modules:
            spec = importlib.util.find_spec(part)  # An editable install has a finder of its own.
        if spec is None:
            return []
        locations = list(spec.submodule_search_locations or ())
        paths += [Path(place) for place in (*locations, spec.origin) if place]
    return paths


def _objection(found: list[Path], run: Path) -> str | None:
    """Why a module is not one of the project's gin modules."""
    places = [*found, *(path.resolve() for path in found)]
    if any(path.is_relative_to(run) or run.is_relative_to(path) for path in places):
        return f"that came with the run ({found[-1]})"
    if not found or any(map(_is_installed, places)):
        return "that is not in your working directory or PYTHONPATH"
    # Another run's module is no more the user's than this one's.
    if any((path / "config.gin").exists() and (path / "starts.jsonl").exists() for path in places):
        return f"that came with another run ({found[-1]})"
    is_package = found[-1].is_dir() or found[-1].stem == "__init__"
    if not (is_package or _REGISTERS_NAMES.search(found[-1].read_bytes())):
        return f"that gives gin no names, such as a script ({found[-1]})"
    return None


def _is_installed(path: Path) -> bool:
    in_library = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
