"""Builds a wheel from a recipe: download, verify, edit, compile."""

import hashlib
import os
import shutil
import sys
import tarfile
from pathlib import Path

from neurst_like.backends.builds.log import Log
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.errors import ConfigError, TrainingError

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")

# A compiler that reads TensorFlow's headers takes up to about this much memory.
_BYTES_PER_JOB = 2 << 30


def build_wheel(recipe: Recipe, label: str, work: Path, log: Log) -> Path:
    """Builds in the empty folder `work`, and returns the wheel, which lies inside it."""
    env = _private_tools(recipe, work, log)
    source = _unpack(_download(recipe, work, env, log), work / "source")
    for edit in recipe.edits:
        edit.apply(source)
    for place, file in recipe.files.items():
        (source / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, source / place)

    values = {"python": sys.executable, "jobs": _jobs(), "label": label, "tools": work / "tools"}
    env |= recipe.found
    env |= {name: value.format(**values) for name, value in recipe.environment.items()}
    for number, command in enumerate(recipe.commands, 1):
        step = f", step {number} of {len(recipe.commands)}" if len(recipe.commands) > 1 else ""
        arguments = [argument.format(**values) for argument in command]
        log.run(f"Building {recipe.engine}{step}", arguments, cwd=source, env=env)
    (wheel,) = (source / "dist").glob("*.whl")
    return wheel


def require_compiler(engine: str) -> None:
    if sys.platform != "linux":
        raise ConfigError(f"{engine} can be built on Linux only. Choose another backend.")
    programs = [os.environ.get("CXX", "").strip() or "c++", "make"]
    missing = [name for name in programs if not shutil.which(name.split()[0])]
    if missing:
        raise ConfigError(
            f"Building {engine} needs a C++ compiler and make; not found: {', '.join(missing)}. "
            "Run `apt-get install g++ make` or `dnf install gcc-c++ make`, "
            "or set CXX to your compiler."
        )


def _private_tools(recipe: Recipe, work: Path, log: Log) -> dict[str, str]:
    """Puts the build tools beside the build, and returns an environment that prefers them."""
    tools = work / "tools"
    if recipe.tools:
        options = ["--no-user", "--no-compile", "--only-binary=:all:", f"--target={tools}"]
        log.run("Fetching the build tools", [*PIP, "install", *options, *recipe.tools], cwd=work)
    # An engine's own variables would change the build without changing its key in the cache.
    prefix = f"{recipe.engine.upper()}_"
    env = {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
    for name, first in ("PATH", tools / "cmake/data/bin"), ("PYTHONPATH", tools):
        env[name] = os.pathsep.join(filter(None, [str(first), env.get(name)]))
    return env


def _download(recipe: Recipe, work: Path, env: dict[str, str], log: Log) -> Path:
    # pip runs a release's setup.py to read its metadata, but checks a listed hash before that.
    pin = work / "release.txt"
    pin.write_text(f"{recipe.engine}=={recipe.version} --hash=sha256:{recipe.sha256}\n")
    folder = work / "download"
    options = ["--no-deps", "--no-build-isolation", f"--no-binary={recipe.engine}"]
    log.run(
        f"Downloading {recipe.engine} {recipe.version}",
        [*PIP, "download", *options, "--require-hashes", "-r", pin, f"--dest={folder}"],
        cwd=work,
        env=env,
    )
    (archive,) = folder.iterdir()
    # The user's pip settings can add constraints with hashes of their own.
    if hashlib.sha256(archive.read_bytes()).hexdigest() != recipe.sha256:
        raise TrainingError(f"{archive.name} does not have the pinned hash {recipe.sha256}.")
    return archive


def _unpack(archive: Path, folder: Path) -> Path:
    with tarfile.open(archive) as tar:
        # Filters came with Python 3.11.4. Before it, the pinned hash alone vouches for the paths.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    (source,) = folder.iterdir()
    return source


def _jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB, 16))
