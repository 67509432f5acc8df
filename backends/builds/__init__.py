"""Builds and installs the native engines. Nothing here imports TensorFlow."""

from collections.abc import Callable

from neurst_like.backends.builds.byteps_recipe import BYTEPS
from neurst_like.backends.builds.horovod_recipe import HOROVOD
from neurst_like.backends.builds.installer import install_recipe, recipe_problem
from neurst_like.backends.builds.recipe import Recipe
from neurst_like.errors import ConfigError, suggest

__all__ = ["ENGINES", "install", "problem"]

_RECIPES = {recipe.engine: recipe for recipe in (HOROVOD, BYTEPS)}

ENGINES: tuple[str, ...] = tuple(_RECIPES)


def install(engine: str, *, check: Callable[[], None], say: Callable[[str], None]) -> None:
    """Installs `engine` into the active environment, from the cache or else from source.

    `check` tries the installed engine out; if it raises, the engine is removed again. `say` gets
    lines of progress.
    """
    install_recipe(_recipe(engine), check, say)


def problem(engine: str) -> str | None:
    """Returns why `engine` cannot be used and the command that mends it, or None if it can."""
    return recipe_problem(_recipe(engine))


def _recipe(engine: str) -> Recipe:
    if engine not in _RECIPES:
        raise ConfigError(
            f"There is no engine '{engine}' to install; the engines are {', '.join(ENGINES)}."
            f"{suggest(engine, ENGINES)}"
        )
    return _RECIPES[engine]
