"""What a table's cell means: a name, a number or a category. The patterns are for folded text."""

import datetime
import json
import re
import unicodedata
from typing import Any

from neurst_like.errors import ConfigError

GAP = r"|na|#?n/a|<na>|nan|null|none|\\n|[-?.]"  # How programs write a missing number.


def _digits(mark: str, groups: str) -> str:
    return f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"


NUMBER = {  # For each decimal mark.
    mark: f"[+-]?(?:{_digits(mark, groups)}|[{mark}][0-9]+)(?:e[+-]?[0-9]+)?"
    for mark, groups in ((".", ", '\u2019"), (",", ". '\u2019"))
}
# Also `12 kg` and `$5`, which should be refused rather than become categories.
NUMERIC = (
    f"{NUMBER['.']}|{NUMBER[',']}|[(+-]?[$€£¥]? ?-?(?:{_digits('.', ',')}|{_digits(',', '.')})"
    " ?(?:[%$€£)-]| [a-z°]{1,4})?"
)
_MONEY = r"[a-z]{0,3}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|rs\.?|kr"
_UNIT = "[kmμ]?(?:g|m|l|w|wh|hz|pa|cal)|cm|[kmgt]b|lbs?|oz|ft|mi|mph|ms|sec|min|hrs?|°[cf]?"
# Such as `150kg`, `USD 17` and `1,50,000`: a number, or else the name of a size or a band.
QUANTITY = (
    f"-?(?:{_MONEY}) ?-?[0-9][0-9., ]*[km]?|-?[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}(?:[.][0-9]+)?"
    f"|-?[0-9][0-9., ]*(?:{_MONEY}|(?:{_UNIT})[23]?|[a-zμ]+/[a-z]+[23]?)"
)
# How a category that is a number loses its trailing zeros, unless they may be those of a thousand.
ZEROS = ((r"^(-?[0-9]+)[.,]0+$", r"\1"), (r"^(-?[0-9]+)[.,]([0-9]*[1-9])0*$", r"\1.\2"))
THOUSANDS = r"-?[1-9][0-9]{0,2}[.,][0-9]{3}"
REPLACED = {"\u2212": "-", "\u200b": ""}  # The minus sign, and the space of no width.
_REPLACED = str.maketrans(REPLACED)


class Number(str):
    """A cell that is stored as a number, so its point is decimal whatever text is beside it."""

    __slots__ = ()


def spelt(value: Any) -> str:
    """A stored value as the text of a cell. A duration is its seconds, as a time of day is."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):  # A sheet has no integers, and an id must not become `7.0`.
        return Number(int(value) if value.is_integer() and abs(value) < 1e16 else value)
    return "" if value is None else Number(value) if type(value) is int else str(value)


def of_value(value: Any, nested: bool, path: str, name: str) -> str:
    """As `spelt`, for any object. If `nested`, a list or a dict gives its JSON."""
    if isinstance(value, list | tuple | dict) and nested:
        return json.dumps(value, default=str)
    if hasattr(value, "__len__") and not isinstance(value, str):
        raise neither_number_nor_text(path, name, f"a {type(value).__name__}")
    return "" if value != value else spelt(value)


def neither_number_nor_text(path: str, name: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{path}: the column '{name}' holds {kind}, which is neither a number nor text. "
        "Flatten it, or list it in `exclude`."
    )


def fold(text: str) -> str:
    """Lower case, with one Unicode form and single spaces."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_REPLACED)
    return " ".join(text.lower().split())


def column_name(text: str) -> str:
    """`Wind Speed`, `wind-speed` and ` WIND_SPEED ` are all `wind_speed`."""
    return re.sub(r"[ _-]+", "_", fold(text))


def category(text: str) -> str:
    """The folded text. `1.0` is `1`, since a column with gaps turns integers into floats."""
    text = fold(text)
    if ("." in text or "," in text) and not re.fullmatch(THOUSANDS, text):
        for pattern, replacement in ZEROS:
            text = re.sub(pattern, replacement, text)
    return text


def spelling(text: str) -> str:
    """The text as a reader sees it: in one Unicode form, and without spaces round it."""
    return unicodedata.normalize("NFC", text.strip())


def looks_numeric(text: str) -> bool:
    return bool(re.fullmatch(NUMERIC, fold(text)))
