"""Opens fsspec URLs, and evens out the differences between the stores' clients."""

import re
from typing import Any

from neurst_like import redaction
from neurst_like.errors import ConfigError, MissingSecretError
from neurst_like.extras import require

_AZURE_ACCOUNT = re.compile(r"\b(abfss?|az)://[^/@]+@[^/]+")
# By name, since only the client of the store in use is installed: boto's, Azure's and Google's.
_CREDENTIAL_ERRORS = {
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
    "ClientAuthenticationError",
    "DefaultCredentialsError",
    "RefreshError",
}


def connect(url: str, **options: Any) -> tuple[Any, str]:
    """The fsspec client for `url`, and the path by which that client knows it."""
    secrets = redaction.secrets_in_urls(url)
    if redaction.MASK in secrets:
        raise MissingSecretError(url)
    redaction.remember(secrets)  # The client's errors may quote them without the URL.
    fsspec = require("fsspec", "remote")
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "remote")
    try:
        return fsspec.core.url_to_fs(url, **options)
    except Exception as error:  # Each store's client has exceptions of its own.
        raise ConfigError(f"Can't open {url}: {error}") from None


def find(client: Any, path: str) -> dict[str, dict[str, Any]]:
    """The details of each file at or below `path`."""
    found = client.find(path, detail=True)
    # Of a lone file, adlfs gives a list with its name, and other clients give no details.
    listed = found if isinstance(found, dict) else dict.fromkeys(found)
    return {key: details or client.info(key) for key, details in listed.items()}


def url_of(client: Any, key: str, url: str, path: str) -> str:
    """The URL of `key`, which was found at the `path` of `url`.

    The client's own answer would drop SFTP's host and Azure's account.
    """
    if account := _AZURE_ACCOUNT.search(url):  # Its paths begin with the container.
        return f"{url[: account.end()]}/{key.partition('/')[2]}"
    if not path or path not in url:
        return client.unstrip_protocol(key)
    before, _, after = url.rpartition(path)
    return before + key + after.lstrip("/")


def is_missing(error: BaseException) -> bool:
    """Whether a store has no such file or bucket."""
    return (
        isinstance(error, FileNotFoundError)
        or type(error).__name__ == "ParamValidationError"  # No bucket can have that name.
        or _http_status(error) == 404
    )


def is_refusal(error: BaseException) -> bool:
    """Whether credentials are missing or were refused, which another try won't change."""
    return (
        isinstance(error, PermissionError)
        or any(kind.__name__ in _CREDENTIAL_ERRORS for kind in type(error).__mro__)
        or _http_status(error) in (401, 403)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden: "))  # gcsfs's 403.
        or (error.__cause__ is not None and is_refusal(error.__cause__))
    )


def _http_status(error: BaseException) -> object:
    """Azure, aiohttp and Google each have a name for it."""
    names = ("status_code", "status", "code")
    return next((getattr(error, name) for name in names if hasattr(error, name)), None)
