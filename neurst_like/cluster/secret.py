"""The secret by which a user's hosts know each other, where no launcher gives them one."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from neurst_like.errors import ConfigError

VARIABLE = "NEURST_LIKE_SECRET"
ADVICE = (
    f"Set {VARIABLE} to one long random value on every host, such as the output of "
    "`openssl rand -hex 32`"
)


def new() -> str:
    return secrets.token_hex()


def from_variable() -> str:
    """Empty if it is not set. A value that was read from a file often ends in a newline."""
    return os.environ.get(VARIABLE, "").strip()


def file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "neurst-like", "secret")


def of_user() -> str:
    """The variable's value, or else the content of a private file that is made on first use."""
    if given := from_variable():
        return given
    path = file()
    try:
        if not path.exists():
            _make(path)
        status, found = path.stat(), os.fsdecode(path.read_bytes()).strip()
    except OSError as error:
        raise ConfigError(
            f"A job of several hosts needs a secret, and {path} can't hold one ({error.strerror}). "
            f"{ADVICE}."
        ) from None
    if status.st_mode & 0o077:
        raise ConfigError(f"Other users have access to the secret. Run `chmod 600 {path}`.")
    if not found:
        raise ConfigError(f"{path} is empty. Delete it, and a new secret will be made.")
    return found


def _make(path: Path) -> None:
    """Hosts that share a home may all come here at once. The first link wins, and is whole."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(new(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
