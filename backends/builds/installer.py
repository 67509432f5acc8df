"""Puts a checked build of an engine into the active environment, or says why there is none."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from neurst_like.backends.builds import cache, environment
from neurst_like.backends.builds.environment import Build
from neurst_like.backends.builds.log import Log
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.backends.builds.wheel import PIP
from neurst_like.errors import ConfigError, TrainingError


def install_recipe(recipe: Recipe, check: Callable[[], None], say: Callable[[str], None]) -> None:
    build = environment.wanted_build(recipe)
    if _is_ready(recipe, build):
        say(f"{recipe.engine} is already installed.")
        return
    _require_pip()
    entry, log_path = cache.open_entry(recipe, build)
    log = Log(log_path, say)
    try:
        wheel = cache.cached_wheel(recipe, build, entry, log)
        with cache.locked(environment.site_packages() / ".neurst-like.lock", say) as lock:
            if not _is_ready(recipe, build):  # Another install may have got here first.
                _install_wheel(recipe, wheel, check, log, lock)
    except ConfigError:
        raise
    except (TrainingError, OSError) as error:
        raise TrainingError(
            f"{error}\n{recipe.engine} was not installed. The log is {log.path}; "
            "remove its folder to force a new build."
        ) from error
    say(f"Installed {recipe.engine} {recipe.version} for TensorFlow {build.tensorflow}.")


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
    return f"{recipe.engine} {cause}; run: python -m neurst_like install {recipe.engine}"


def _is_ready(recipe: Recipe, build: Build) -> bool:
    return environment.installed_build(recipe) == build and environment.is_checked(recipe)


def _require_pip() -> None:
    if importlib.util.find_spec("pip") is None:
        raise ConfigError("This environment has no pip. Run: python -m ensurepip")
    folder = environment.site_packages()
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"Cannot write to {folder}. Use a virtual environment of your own.")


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
