"""The secrets that a run's config.gin leaves out. Each is asked for only when it is needed."""

from collections.abc import Iterator
from typing import Any, NoReturn

import gin

from neurst_like import redaction
from neurst_like.config import files
from neurst_like.config.files import Binding, Config, Macro
from neurst_like.errors import ConfigError, MissingSecretError


class Unavailable:
    """Takes the place of a value that lacks its secret, so that no function is given ***."""

    def __init__(self, sources: list[Binding]) -> None:
        self._sources = sources

    def __deepcopy__(self, memo: Any) -> NoReturn:
        """Gin copies a binding's value when it calls the function."""
        first = self._sources[0]
        raise ConfigError(f"{first.place}: {MissingSecretError(first.key)}{_flags(self._sources)}")


def by_key(config: Config) -> dict[str, list[Binding]]:
    """For each parameter that lacks a secret, the bindings that have *** in its place."""
    bindings, macros = config.in_force(), config.macros()
    text = "\n".join(map(str, bindings))
    masked = {key for key, secret in redaction.secrets_in_gin(text) if secret == redaction.MASK}

    def sources(binding: Binding) -> Iterator[Binding]:
        if binding.key in masked:
            yield binding
        for name in {leaf.name for leaf in files.leaves(binding.value) if isinstance(leaf, Macro)}:
            yield from sources(macros[name]) if name in macros else ()

    found = {b.key: list(sources(b)) for b in bindings if b.parameter and masked}
    return {key: lacking for key, lacking in found.items() if lacking}


def are_urls(sources: list[Binding]) -> bool:
    return all("://" in text for binding in sources for text in _masked_texts(binding))


def flags_for(message: str) -> str:
    """How to give the URL that a reader's error names."""
    bindings = files.read_text(gin.config_str()).bindings
    return _flags(
        [b for b in bindings if any("://" in t and t in message for t in _masked_texts(b))]
    )


def _masked_texts(binding: Binding) -> list[str]:
    texts = (leaf for leaf in files.leaves(binding.value) if isinstance(leaf, str))
    return [text for text in texts if redaction.MASK in text]


def _flags(bindings: list[Binding]) -> str:
    flags = dict.fromkeys(f'--gin_param="{binding}"' for binding in bindings)
    return f" Pass {' '.join(flags)}, with the secret in place of ***." if flags else ""
