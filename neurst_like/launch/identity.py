"""Digests of a job's config and of its user's code, which tell it from that user's other jobs.

Nothing is imported to find them, so they are known before any worker starts.
"""

import ast
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from neurst_like.config import files
from neurst_like.launch.job import Identity
from neurst_like.redaction import redact_urls

_INSTALLED = {"site-packages", "dist-packages"}


def of_config(gin_files: Sequence[str], params: Sequence[str]) -> Identity:
    config = files.read(gin_files, params)
    bindings = {name: _digest(value) for name, value in config.comparable().items()}
    imports = "\n".join(statement for statement, _ in config.imports)
    return Identity(bindings, _code(imports, Path.cwd()))


def of_script(path: str, is_module: bool, arguments: Sequence[str]) -> Identity:
    settings = {"list of arguments for the script": _digest(redact_urls(repr(list(arguments))))}
    if is_module:
        settings["module to run"] = path
        return Identity(settings, _code(f"import {path}.__main__", Path.cwd()))
    source = _source(Path(path))
    code = _code(source, Path(path).resolve().parent)
    return Identity(settings, {"script": _digest(source), **code})


def _code(source: str, folder: Path) -> dict[str, str]:
    """A digest of each of the user's modules that `source` imports, or that those do."""
    digests, seen, pending = {}, set(), list(_imports(source, ""))
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending += [parent] * bool(parent)
        if path := _users_file(name, folder):
            text = _source(path)
            digests[f"module {name}"] = _digest(text)
            pending += _imports(text, name if path.name == "__init__.py" else parent)
    return digests


def _imports(source: str, package: str) -> Iterator[str]:
    """Every name in `source`'s import statements that may be a module's."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The workers will report it.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            for alias in node.names:
                yield ".".join(filter(None, [above, node.module, alias.name]))


def _users_file(name: str, folder: Path) -> Path | None:
    """The module's source, unless it is ours, Python's or an installed package's."""
    top, *rest = name.split(".")
    if top in ("neurst_like", "__main__"):
        return None
    find = importlib.machinery.PathFinder.find_spec
    spec = find(top, [str(folder), *sys.path])
    if not spec and top not in sys.modules:  # An editable install may have a finder of its own.
        spec = importlib.util.find_spec(top)
    for part in rest:
        spec = spec and find(part, list(spec.submodule_search_locations or ()))
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        return None
    path, stdlib = Path(spec.origin), sysconfig.get_path("stdlib")
    return None if _INSTALLED.intersection(path.parts) or path.is_relative_to(stdlib) else path


def _source(path: Path) -> str:
    """Checkouts that differ only in their line endings have the same text."""
    return path.read_text("utf-8-sig", "backslashreplace") if os.access(path, os.R_OK) else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
