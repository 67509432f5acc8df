"""Writes a run's config.gin: all that is needed to build the run again, other than its secrets."""

import re
from pathlib import Path
from typing import Any

import gin

from neurst_like import redaction
from neurst_like.api.observer import Observer
from neurst_like.config import files, load, unused
from neurst_like.files import write_text

_FOR_LATER = "# Not read in training, or read only in a scope:"


class ConfigRecorder(Observer):
    """Writes config.gin at the start event: the resume is accepted, and the model is built."""

    def __init__(self, inner: Observer, config: files.Config, folder: Path | None) -> None:
        self._inner = inner
        self._config = config
        self._path = folder and folder / "config.gin"

    def emit(self, event: str, **fields: Any) -> None:
        if event == "start":
            unused.require_not_overruled(self._config)
        if not self._path or event not in ("start", "finish"):
            return
        if event == "start" and fields["step"] == fields["last_step"] and self._path.exists():
            # No step will be taken, so the record stays. An earlier release's has its secrets.
            earlier = self._path.read_text(encoding="utf-8", errors="replace")
            if (masked := redaction.redact_gin(earlier)) != earlier:
                write_text(self._path, masked)
            self._path = None
            return
        write_text(self._path, _text(self._config))
        if event == "start":
            for binding in unused.unread(self._config):
                self._inner.warn(f"{binding.place}: nothing has used the binding {binding.key}.")


def _text(config: files.Config) -> str:
    text = _without_secret_defaults(gin.operative_config_str(), config)
    if later := unused.for_later(config):
        text = "\n".join([text, _FOR_LATER, *map(str, later), ""])
    return redaction.redact_gin(text)


def _without_secret_defaults(operative: str, config: files.Config) -> str:
    """Gin lists a function's own defaults too. Masked, they would have to be given again."""
    secret = {key for key, _ in redaction.secrets_in_gin(operative)}
    given = [(load.target(binding), f"/{binding.scope}/") for binding in config.bindings]
    for binding in files.read_text(operative).bindings:
        if binding.key in secret and not any(
            target == load.target(binding) and scope in ("//", f"/{binding.scope}/"[: len(scope)])
            for target, scope in given
        ):
            statement = rf"(?m)^{re.escape(binding.key)} = .*\n( +.*\n)*"
            operative = re.sub(statement, "", operative)
    return operative
