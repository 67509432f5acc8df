"""Checks of the tasks' settings. Each refusal names the setting as gin spells it."""

import numbers
from typing import Any

import keras

from neurst_like.errors import ConfigError, require_positive


def require_counts(owner: str, **settings: Any) -> None:
    require_positive(True, **{f"{owner}.{name}": value or 0 for name, value in settings.items()})


def require_fractions(owner: str, *, one_allowed: bool = False, **settings: Any) -> None:
    for name, value in settings.items():
        number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not number or not (0 <= value < 1 or (one_allowed and value == 1)):
            top = "1" if one_allowed else "below 1"
            raise ConfigError(f"{owner}.{name} must be a number from 0 to {top}, not {value!r}.")


def require_instance(setting: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(
            f"{setting} is {value!r}. In gin, write @{kind.__name__}(), with the brackets."
        )


def require_model_fn(owner: str, model_fn: Any) -> None:
    if isinstance(model_fn, keras.Model) or not callable(model_fn):
        raise ConfigError(
            f"{owner}.model_fn must be a function of (image shape, number of classes) that "
            "returns a model. In gin, write @build_model, without brackets."
        )
