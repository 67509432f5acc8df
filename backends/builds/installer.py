"""Puts a checked build of an engine into the active environment, or says why there is none."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from neurst_like.backends.builds import cache, environment
from neurst_like.backends.builds.log import Log
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.backends.builds.wheel import PIP
from neurst_like.errors import ConfigError, TrainingError


def install_recipe(recipe: Recipe, check: Callable[[], None], say: Callable[[str], None]) -> None:
    build = environment.wanted_build(recipe)
    if is_ready(recipe):
        say(f"{recipe.engine} is already installed{_with(recipe)}.")
        return
    _require_pip()
    if not os.access(folder := environment.site_packages(), os.W_OK):
        raise ConfigError(f"Cannot write to {folder}. Use a virtual environment of your own.")
    with (
        _built(recipe, say, "was not installed") as (wheel, log),
        cache.locked(folder / ".neurst-like.lock", say) as lock,
    ):
        if not is_ready(recipe):  # Another install may have got here first.
            _install_wheel(recipe, wheel, check, log, lock)
    name = f"{recipe.engine} {recipe.version}{_with(recipe)}"
    say(f"Installed {name} for TensorFlow {build.tensorflow}.")


def write_wheels(recipe: Recipe, folder: Path, say: Callable[[str], None]) -> None:
    """Puts the engine's wheel, and those that it depends on, in `folder`. It installs nothing."""
    _require_pip()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot use {folder} as --wheel_dir: {error.strerror}.") from None
    with _built(recipe, say, "was not written") as (wheel, log):
        log.run("Collecting the wheels", [*PIP, "wheel", "--wheel-dir=.", wheel], cwd=folder)
    say(
        f"Wrote the wheels. Install them with:\n"
        f"  python -m pip install --no-index --find-links={folder} {folder / wheel.name}"
    )


def recipe_problem(recipe: Recipe) -> str | None:
    wanted = environment.wanted_build(recipe)
    version = environment.installed_version(recipe.distribution)
    found = environment.installed_build(recipe)
    if found == wanted:
        return None
    if version is None:
        cause = "is not installed"
    elif found is None:
        cause = f"{version} was not installed by neurst-like"
    elif found.tensorflow != wanted.tensorflow:
        cause = f"was built for TensorFlow {found.tensorflow}, but this is {wanted.tensorflow}"
    else:
        cause = "was built by another version of neurst-like, or for another system"
    arguments = " ".join([recipe.engine, *recipe.flags])
    return f"{recipe.engine} {cause}; run: python -m neurst_like install {arguments}"


def is_ready(recipe: Recipe) -> bool:
    return recipe_problem(recipe) is None and environment.is_checked(recipe)


def _with(recipe: Recipe) -> str:
    return f" with {' '.join(recipe.flags)}" if recipe.flags else ""


@contextlib.contextmanager
def _built(recipe: Recipe, say: Callable[[str], None], or_else: str) -> Iterator[tuple[Path, Log]]:
    """Yields the wheel and the log, and names the log if the build or the block fails."""
    build = environment.wanted_build(recipe)
    entry, log_path = cache.open_entry(recipe, build)
    log = Log(log_path, say)
    try:
        yield cache.cached_wheel(recipe, build, entry, log), log
    except ConfigError:
        raise
    except (TrainingError, OSError) as error:
        raise TrainingError(
            f"{error}\n{recipe.engine} {or_else}. The log is {log.path}; "
            "remove its folder to force a new build."
        ) from error


def _require_pip() -> None:
    if importlib.util.find_spec("pip") is None:
        raise ConfigError("This environment has no pip. Run: python -m ensurepip")


def _install_wheel(
    recipe: Recipe, wheel: Path, check: Callable[[], None], log: Log, lock: int
) -> None:
    def pip(doing: str, *arguments: str | Path) -> None:
        # pip inherits the lock, so the lock outlasts us if we are killed while pip writes.
        log.run(doing, [*PIP, *arguments], cwd=wheel.parent, pass_fds=[lock])

    def remove() -> None:
        if environment.installed_version(recipe.distribution):
            pip(f"Removing {recipe.engine}", "uninstall", "--yes", recipe.distribution)

    # pip would keep a half-written copy of the same version, and --force-reinstall would also
    # replace the user's versions of the dependencies.
    if environment.installed_build(recipe) == environment.wanted_build(recipe):
        remove()
    pip(f"Installing {recipe.engine}", "install", "--no-user", wheel)
    try:
        log.say(f"Checking {recipe.engine} ...")
        check()
    except BaseException:
        remove()
        raise
    environment.mark_checked(recipe)
