"""Masks secrets in any text."""

import re
import urllib.parse
from collections.abc import Iterable

from neurst_like.redaction.names import is_secret

MASK = "***"

# A shorter secret would be found in ordinary words and numbers. It is masked only in its own place.
_SHORTEST_REMEMBERED = 6
_USER_INFO = re.compile(
    r"""
    ://(?:
      # A token where the user's name would be. Other schemes have a name or a container there.
      (?:(?<=https://)|(?<=http://)) (?P<token>[^\s/:@?\#"]+)
      (?=(?::|:x-oauth-basic)?@[^\s/@]*(?:[\s/]|$))
      # A password, in which people leave @ and / unescaped. Not a port, fsspec's `::` between
      # chained URLs, or the repository in its github://owner:repository@branch.
    | (?<!github://) [^\s/:?\#"\[]*:
      (?P<password> (?!:)[^\s/"]+(?=@) | (?!:|\d*[/?\#,')\]])(?:(?!://)[^\s@"])+(?=@) )
    )
    """,
    re.VERBOSE,
)
_PARAMETER = re.compile(r"""(?:\?|&(?:amp;)?)([\w.-]+)=([^\s&#"'<>\\]*[^\s&#"'<>\\.,:;)\]])""")
# Names that mean a secret in a query, and something else in a config.
_SIGNING = re.compile(
    r"(?i)(.*[-_])?(sig|signature|hmac)|(rl|resource)?key|code|pass|.*accesskeyid"
)

_remembered: set[str] = set()
_any_remembered: re.Pattern[str] | None = None


def redact(text: str) -> str:
    """`text`, with *** for each secret in its URLs and each that this process has remembered."""
    return redact_remembered(redact_urls(text))


def redact_urls(text: str) -> str:
    """`text`, with *** for each URL's password, token and signature.

    The result is the same in every process, and after the password has changed.
    """
    for start, end in reversed(_spans(text)):
        text = f"{text[:start]}{MASK}{text[end:]}"
    return text


def redact_remembered(text: str) -> str:
    return _any_remembered.sub(MASK, text) if _any_remembered else text


def secrets_in_urls(text: str) -> list[str]:
    return [text[start:end] for start, end in _spans(text)]


def remember(secrets: Iterable[str]) -> None:
    """Has `redact` mask these wherever they stand, also when escaped for a URL or a traceback."""
    global _any_remembered
    forms = {
        form
        for secret in secrets
        if len(secret.strip("*")) >= _SHORTEST_REMEMBERED
        for plain in (secret, urllib.parse.unquote(secret))
        for form in (plain, urllib.parse.quote(plain, "", errors="replace"), repr(plain)[1:-1])
    }
    if not forms <= _remembered:
        _remembered.update(forms)
        longest_first = sorted(_remembered, key=len, reverse=True)
        _any_remembered = re.compile("|".join(map(re.escape, longest_first)))


def _spans(text: str) -> list[tuple[int, int]]:
    """Where the secrets of URLs are, in order. A query needs no scheme: errors often omit it."""
    found = [m.span(m.lastgroup or 0) for m in _USER_INFO.finditer(text)] if "@" in text else []
    for match in _PARAMETER.finditer(text):
        in_password = any(start <= match.start() < end for start, end in found)
        if not in_password and (_SIGNING.fullmatch(match[1]) or is_secret(match[1], match[2])):
            found.append(match.span(2))
    return sorted(found)
