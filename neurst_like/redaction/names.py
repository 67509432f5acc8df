"""Which names are those of secrets."""

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ANYWHERE = re.compile(r"(password|passwd|passphrase|secret|credential)s?$")
_AT_THE_END = re.compile(
    r"(^|_)(pwd|auth|authorization|cookies?|jwt|sas|(api|access|auth|hf)_?tokens?|connection_string"
    r"|(db|ftp|proxy|sftp|smtp|ssh|user)_?pass"
    r"|(access|account|anthropic|api|app|auth|aws|azure|client|encryption|hf|kaggle|license|master"
    r"|openai|private|sas|service|shared|signing|ssh|storage|subscription|wandb)_?keys?)$"
)
# A name that ends in one of these says something about a secret, as `password_file` does.
_ABOUT = re.compile(r"col(umn)?|dim|dir|env|field|file|folder|len(gth)?|name|path|size|type|var")
# In these a token is a piece of text, which is what the word usually means to a model.
_TEXT_TOKEN = re.compile(
    r"(^|_)(begin|blank|bos|class|cls|delimiter|end|eod|eol|eos|eot|first|image|lang|language|last"
    r"|mask|newline|next|oov|pad|padding|per|prefix|sentinel|sep|separator|sos|space|special|start"
    r"|stop|suffix|unk|unknown)_"
)
_MARKUP = re.compile(r"<.*>|\[.*\]")


def is_secret(name: str, value: object) -> bool:
    """Whether a macro, a parameter or a dict's key called `name` makes a secret of `value`."""
    kind = _kind(name)
    if isinstance(value, str | bytes):
        is_text_token = kind == "token" and isinstance(value, str) and _MARKUP.fullmatch(value)
        return bool(kind and value and not is_text_token)
    return kind == "password" and type(value) is int  # A token that is a number is a token's id.


@functools.lru_cache(1024)
def _kind(name: str) -> str:
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or _ABOUT.fullmatch(words[-1]):
        return ""
    joined = "_".join(words)
    if any(map(_ANYWHERE.search, words)) or _AT_THE_END.search(joined):
        return "password"
    return "token" if joined.endswith("token") and not _TEXT_TOKEN.search(joined) else ""
