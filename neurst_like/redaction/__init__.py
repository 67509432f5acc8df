"""Keeps passwords and tokens out of whatever is shown, logged or saved.

A secret is recognised by its place in a URL, or by the name that it is given to. Once `remember`
has been told of one, it is also masked wherever else it turns up, such as in a library's error.
"""

from neurst_like.redaction.gin_text import redact_gin, secrets_in_gin
from neurst_like.redaction.names import is_secret
from neurst_like.redaction.outputs import (
    holds_secret,
    redact_file,
    redact_model_config,
    redact_stream,
    redact_value,
)
from neurst_like.redaction.text import MASK, redact, redact_urls, remember, secrets_in_urls

__all__ = [
    "MASK",
    "holds_secret",
    "is_secret",
    "redact",
    "redact_file",
    "redact_gin",
    "redact_model_config",
    "redact_stream",
    "redact_urls",
    "redact_value",
    "remember",
    "secrets_in_gin",
    "secrets_in_urls",
]
