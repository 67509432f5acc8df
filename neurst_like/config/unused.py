"""Finds the bindings that have no effect, which gin would pass over in silence."""

import collections
import difflib
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path

import gin

from neurst_like.config import files, load
from neurst_like.config.files import Binding, Config, Macro, Reference
from neurst_like.errors import ConfigError

_ROOT = "neurst_like.Trainer"


def require_effect(config: Config) -> None:
    """Refuses a binding of the last file or the command line that can't do what it was meant to.

    Other files may hold settings for several choices. So may one that a later file overrides.
    """
    reach = _Reach(config)
    in_force = set(map(id, config.in_force()))
    for turn, binding in _in_turns(config):
        if id(binding) not in in_force or not _is_users_last_word(binding, config):
            continue
        if cause := _why_futile(binding, turn, reach, config):
            raise ConfigError(f"{binding.place}: {binding.key} has no effect, {cause}")


def require_not_overruled(config: Config) -> None:
    """Refuses a binding of a parameter that its caller has set, such as a model's classes."""
    called = re.findall(r"(?m)^# Parameters for (?:(.*)/)?(.*):$", gin.operative_config_str())
    for binding in unread(config):
        owner = _owner(binding)
        if _is_called_directly(owner) or not _is_users_last_word(binding, config):
            continue
        if any(
            load.full_name(name) == owner and _applies(binding, scope) for scope, name in called
        ):
            raise ConfigError(
                f"{binding.place}: {binding.key} has no effect, since what calls "
                f"{binding.selector} sets that parameter itself. Remove the binding."
            )


def unread(config: Config) -> Iterator[Binding]:
    """The user's bindings that no call has read so far, other than those that were overridden."""
    read = {(*load.target(binding), binding.scope) for binding in _operative()}
    for binding in config.in_force():
        target = load.target(binding)
        is_read = any(entry[:2] == target and _applies(binding, entry[2]) for entry in read)
        if not is_read and not binding.place.startswith(str(files.BUNDLED)):
            yield binding


def for_later(config: Config) -> list[Binding]:
    """The bindings that gin's operative config lacks and a later call may read, as for a test."""
    listed = {(*load.target(binding), binding.scope) for binding in _operative()}
    reach = _Reach(config)
    return [
        binding
        for binding in config.in_force()
        if (*load.target(binding), binding.scope) not in listed
        and reach.last_turn(_owner(binding)) == math.inf
    ]


class _Reach:
    """Which configurables and macros the trainer can reach, and until which turn it could.

    A turn is a stretch of one file, or the command line.

    Attributes:
        scopes: Every scope that a reference names.
    """

    def __init__(self, config: Config) -> None:
        self.scopes: set[str] = set()
        self._last_turns: dict[str, float] = {}
        uses = collections.defaultdict(list)
        overridden_at: dict[tuple[str, ...], int] = {}
        for turn, binding in reversed(list(_in_turns(config))):
            which = (*load.target(binding), binding.scope)
            until, overridden_at[which] = overridden_at.get(which, math.inf), turn
            for leaf in files.leaves(binding.value):
                if isinstance(leaf, Reference):
                    *scopes, selector = leaf.selector.split("/")
                    self.scopes.update(scopes)
                    uses[_owner(binding)].append((load.full_name(selector), until))
                elif isinstance(leaf, Macro):
                    uses[_owner(binding)].append((repr(leaf), until))
        waiting = [(owner, math.inf) for owner in uses if _is_called_directly(owner)]
        while waiting:
            owner, last = waiting.pop()
            if last > self._last_turns.get(owner, -1):
                self._last_turns[owner] = last
                waiting += [(used, min(last, until)) for used, until in uses.get(owner, ())]

    def last_turn(self, owner: str) -> float:
        """Infinite if it is in use, and -1 if it never was."""
        return math.inf if _is_called_directly(owner) else self._last_turns.get(owner, -1)

    def macros(self) -> list[str]:
        return [owner[1:] for owner in self._last_turns if owner.startswith("%")]


def _why_futile(binding: Binding, turn: int, reach: _Reach, config: Config) -> str | None:
    last_turn = reach.last_turn(owner := _owner(binding))
    if binding.parameter:
        if last_turn < turn:
            return (
                f"since the config does not use @{binding.selector}. Bind the name that it does "
                "use, refer to this one, or remove the binding."
            )
        for scope in set(filter(None, binding.scope.split("/"))) - reach.scopes:
            # The user's own code may open a scope, so there only a likely typo is refused.
            if (meant := _near(scope, reach.scopes)) or not config.imports:
                hint = f"Did you mean '{meant}'?" if meant else "Use it, or remove the binding."
                return f"since no reference has the scope '{scope}'. {hint}"
    elif 0 <= last_turn < turn:
        return (
            f"since every binding that used {owner} has been overridden. Set that, or remove this."
        )
    elif last_turn < 0:  # The user's own code may read a macro, so only likely slips are refused.
        beside = {other.key for other in config.bindings if other.origin == binding.origin}
        if meant := _near(binding.key, set(reach.macros()) - beside):
            return f"since nothing uses {owner}. Did you mean '{meant}'?"
        if binding.origin is None and binding.key in _bundled_macros():
            return f"since this config, unlike some bundled ones, does not use {owner}. Remove it."
    return None


def _applies(binding: Binding, scope: str) -> bool:
    return not binding.scope or f"{scope}/".startswith(f"{binding.scope}/")


def _is_users_last_word(binding: Binding, config: Config) -> bool:
    if binding.origin is None:
        return True
    # A run's config.gin was checked when it was trained.
    is_written_by_us = binding.origin.name == "config.gin" or binding.origin.parent == files.BUNDLED
    return binding.origin in config.named[-1:] and not is_written_by_us


def _in_turns(config: Config) -> Iterator[tuple[int, Binding]]:
    stretches = itertools.groupby(config.bindings, lambda binding: binding.origin)
    for turn, (_, bindings) in enumerate(stretches):
        yield from ((turn, binding) for binding in bindings)


def _owner(binding: Binding) -> str:
    return load.full_name(binding.selector) if binding.parameter else f"%{binding.key}"


def _is_called_directly(owner: str) -> bool:
    """The user's configurables may be. Ours and Keras's get bindings only through a reference."""
    return owner == _ROOT or not owner.startswith(("%", "neurst_like.", "keras."))


def _near(name: str, choices: Collection[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.8)
    return by_lower[close[0]] if close else None


def _bundled_macros() -> set[str]:
    paths = map(str, Path(files.BUNDLED).glob("*.gin"))
    return {name for path in paths for name in files.read([path]).macros()}


def _operative() -> list[Binding]:
    return files.read_text(gin.operative_config_str()).bindings
