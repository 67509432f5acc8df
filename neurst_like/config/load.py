"""Hands a config to gin, and finds the mistakes that gin would ignore or report badly."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import gin

from neurst_like.config import files, withheld
from neurst_like.config.files import Binding, Config, Macro, Reference
from neurst_like.config.register import register
from neurst_like.errors import ConfigError, MissingSecretError, suggest

# Gin offers no public way to list its names, which a suggestion needs.
_REGISTRY = gin.config._REGISTRY
_CONSTANTS = gin.config._CONSTANTS


def load(config: Config) -> None:
    """Replaces whatever gin holds with `config`, and locks it."""
    register()
    gin.clear_config()
    for statement, place in config.imports:
        _import(statement, place)
    macros = [binding.key for binding in config.bindings if not binding.parameter]
    lacking = withheld.by_key(config)
    for binding in config.in_force():
        _check(binding, macros)
        try:
            gin.parse_config(str(binding))
        except ValueError as error:
            raise ConfigError(f"{binding.place}: {str(error).splitlines()[0]}") from None
        if sources := lacking.get(binding.key):
            # Our readers ask for a URL's secret when they open it, which a command may never do.
            is_ours = full_name(binding.selector).startswith("neurst_like.")
            if not (is_ours and withheld.are_urls(sources)):
                gin.bind_parameter(binding.key, withheld.Unavailable(sources))
    gin.finalize()


def build(name: str) -> Any:
    """Calls a configurable, and with it all that its bindings refer to."""
    with plain_errors():
        return gin.get_configurable(name)()


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turns what a wrong binding raises, inside a configurable, into one plain message."""
    try:
        yield
    except Exception as error:
        # Gin wraps an error once for each configurable on the way, and adds a line each time.
        first, *_ = str(error).split("\n  In call to configurable")
        if isinstance(error, MissingSecretError):
            raise ConfigError(first + withheld.flags_for(first)) from error
        if "In call to configurable" not in str(error):
            raise
        if isinstance(error, ConfigError):
            raise ConfigError(first) from error
        if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
            raise ConfigError(f"{first.rstrip('.')}. Check the paths in the config.") from error
        if "No values supplied by Gin" in first or "Required bindings for" in first:
            cause = first.splitlines()[0].replace(".__init__()", "").rstrip(".")
            raise ConfigError(f"The config is not complete: {cause}. Bind that in gin.") from error
        if isinstance(error, ValueError | TypeError) and _raised_by_keras_constructor(error):
            where = str(error).split("In call to configurable ")[1].split(" ")[0]
            raise ConfigError(f"{where} refuses its bindings: {' '.join(first.split())}") from error
        raise


def target(binding: Binding) -> tuple[str, str]:
    """The configurable and the parameter that `binding` sets, however it spells them."""
    if not binding.parameter:
        return binding.selector, ""
    return full_name(binding.selector), binding.parameter


def full_name(selector: str) -> str:
    """A configurable's name with its module. One that was overridden need not exist."""
    matches = _REGISTRY.matching_selectors(selector)
    return matches[0] if len(matches) == 1 else selector


def _import(statement: str, place: str) -> None:
    if "__gin__" in statement:
        raise ConfigError(
            f"{place}: gin's dynamic registration is not supported. "
            "Mark your functions with @gin.configurable instead."
        )
    try:
        gin.parse_config(statement)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{place}: `{statement}` failed: {str(error).splitlines()[0]}. "
            "A module must be installed, or lie in the working directory."
        ) from error


def _check(binding: Binding, macros: list[str]) -> None:
    if binding.parameter:
        accepted = _parameters(_configurable(binding.selector, binding.place))
        if accepted is not None and binding.parameter not in accepted:
            raise ConfigError(
                f"{binding.place}: {binding.selector} has no parameter '{binding.parameter}'."
                + (suggest(binding.parameter, accepted) or f" It takes {', '.join(accepted)}.")
            )
    for leaf in files.leaves(binding.value):
        if isinstance(leaf, Reference):
            _configurable(leaf.selector.rpartition("/")[2], binding.place)
        elif leaf == Macro("gin.REQUIRED"):
            raise ConfigError(
                f"{binding.place}: {binding.key} has no value yet. "
                f"Give it one with --gin_param=\"{binding.key}='...'\"."
            )
        elif isinstance(leaf, Macro) and not (
            leaf.name in macros or _CONSTANTS.matching_selectors(leaf.name)
        ):
            hint = suggest(leaf.name, macros) or f" Add {leaf.name} = ... to the config."
            raise ConfigError(f"{binding.place}: the macro {leaf!r} is not defined.{hint}")


def _configurable(selector: str, place: str) -> Any:
    matches = _REGISTRY.matching_selectors(selector)
    if len(matches) > 1:
        raise ConfigError(f"{place}: '{selector}' could be {' or '.join(matches)}. Say which.")
    if not matches:
        depth = selector.count(".") + 1
        known = {".".join(name.split(".")[-depth:]) for name, _ in _REGISTRY.items()}
        hint = suggest(selector, known) or " Import the module that marks it @gin.configurable."
        raise ConfigError(f"{place}: nothing is called '{selector}'.{hint}")
    return _REGISTRY[matches[0]].wrapped


def _parameters(called: Any) -> list[str] | None:
    """The names that `called` takes, following `**kwargs` up a class's bases. None means any."""
    if inspect.isclass(called):
        functions = [
            vars(base)["__init__"] for base in called.__mro__[:-1] if "__init__" in vars(base)
        ]
    else:
        functions = [called]
    names: list[str] = []
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        names += [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    else:
        # Keras's base classes take **kwargs only to refuse them.
        if not called.__module__.startswith("keras."):
            return None
    return [name for name in dict.fromkeys(names) if name != "self"]


def _raised_by_keras_constructor(error: Exception) -> bool:
    calls = str(error).split("In call to configurable ")
    return len(calls) > 1 and "<class 'keras." in calls[1]
