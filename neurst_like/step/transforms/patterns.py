"""Picks variables: by regular expressions that are searched for in their paths, or as frozen."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from neurst_like.errors import ConfigError

_MOST_LISTED = 12
_IN_BASE = "_neurst_like_in_base"


def matching(paths: Sequence[str], pattern: str, setting: str) -> set[int]:
    """The indices of the paths that match. It is an error if none does."""
    try:
        found = {index for index, path in enumerate(paths) if re.search(pattern, path)}
    except (re.error, TypeError) as error:
        raise ConfigError(f"{setting} = {pattern!r} is no regular expression: {error}.") from None
    if not found:
        raise ConfigError(
            f"{setting} = {pattern!r} matches no variable. The model has {listed(paths)}."
        )
    return found


def frozen_ids(weights: Sequence[Any], pattern: str | None) -> set[int]:
    """The ids of the weights that the option `freeze_variables` picks, and of LoRA's base."""
    paths = [weight.path for weight in weights]
    found = set() if pattern is None else matching(paths, pattern, "freeze_variables")
    return {id(weights[index]) for index in found} | set(map(id, base_of(weights)))


def freeze_as_base(weights: Iterable[Any]) -> None:
    """Marks weights as LoRA's base: no step changes them, so no checkpoint needs them."""
    for weight in weights:
        weight.trainable = False
        setattr(weight, _IN_BASE, True)


def base_of(weights: Iterable[Any]) -> list[Any]:
    """Those of `weights` that are in LoRA's base, and have not been made trainable again."""
    return [w for w in weights if getattr(w, _IN_BASE, False) and not w.trainable]


def selected(
    paths: Sequence[str], include: str | None, exclude: str | None, owner: str
) -> set[int]:
    chosen = matching(paths, include or "", f"{owner}.include")
    if exclude is not None:
        chosen -= matching(paths, exclude, f"{owner}.exclude")
    if not chosen:
        raise ConfigError(f"{owner}.exclude = {exclude!r} leaves no variable.")
    return chosen


def listed(paths: Sequence[str]) -> str:
    more = len(paths) - _MOST_LISTED
    return ", ".join(paths[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
