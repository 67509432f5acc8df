"""Builds and installs the native engines. Nothing here imports TensorFlow."""

from collections.abc import Callable, Mapping
from pathlib import Path

from neurst_like.backends.builds import environment, horovod_variants, installer
from neurst_like.backends.builds.byteps_recipe import BYTEPS
from neurst_like.backends.builds.horovod_recipe import HOROVOD
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.errors import ConfigError, suggest

__all__ = ["ENGINES", "OPTIONS", "install", "problem", "require_options", "write_wheels"]

_RECIPES = {recipe.engine: recipe for recipe in (HOROVOD, BYTEPS)}

ENGINES: tuple[str, ...] = tuple(_RECIPES)

OPTIONS = {
    "mpi": "Build Horovod with the MPI of $MPICXX or mpicxx, for use under mpirun.",
    "nccl": "Build Horovod with NCCL, for NVIDIA GPUs.",
}


def install(
    engine: str,
    options: Mapping[str, bool] | None = None,
    *,
    check: Callable[[], None],
    say: Callable[[str], None],
) -> None:
    """Installs `engine` into the active environment, from the cache or else from source.

    Those of `OPTIONS` that `options` leaves out stay as they are in the installed build. `check`
    tries the installed engine out; if it raises, the engine is removed again. `say` gets lines of
    progress.
    """
    recipe = _installed(engine)
    if options or not installer.is_ready(recipe):
        recipe = _to_build(engine, dict.fromkeys(recipe.variant, True) | dict(options or {}))
    installer.install_recipe(recipe, check, say)


def write_wheels(
    engine: str, options: Mapping[str, bool], folder: Path, say: Callable[[str], None]
) -> None:
    """Writes what another environment needs to install `engine` without a network or compiler."""
    installer.write_wheels(_to_build(engine, options), folder, say)


def require_options(engines: list[str], options: Mapping[str, bool]) -> None:
    if options and HOROVOD.engine not in engines:
        raise ConfigError(f"--{next(iter(options))} is an option of {HOROVOD.engine} only.")


def problem(engine: str) -> str | None:
    """Returns why `engine` cannot be used and the command that mends it, or None if it can."""
    return installer.recipe_problem(_installed(engine))


def _installed(engine: str) -> Recipe:
    """The recipe of the variant that is installed, or else the plain one."""
    plain = _plain(engine)
    build = environment.installed_build(plain)
    return horovod_variants.of_variant(build.variant) if build and plain is HOROVOD else plain


def _to_build(engine: str, options: Mapping[str, bool]) -> Recipe:
    plain = _plain(engine)
    wanted = [option for option, on in options.items() if on]
    return horovod_variants.to_build(wanted) if plain is HOROVOD else plain


def _plain(engine: str) -> Recipe:
    if engine not in _RECIPES:
        raise ConfigError(
            f"There is no engine '{engine}' to install; the engines are {', '.join(ENGINES)}."
            f"{suggest(engine, ENGINES)}"
        )
    return _RECIPES[engine]
