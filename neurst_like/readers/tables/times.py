"""Dates and times of day, as seconds since 1970 in UTC, or since midnight.

An export must read them exactly as the reader does, so they are defined by what pyarrow and
TensorFlow both have: rewrites by RE2 patterns, and arithmetic. The patterns are for folded text.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

ORDERS = ("dmy", "mdy", "ymd")
"""The ways to read `01/02/03`."""
EVIDENT, CLOCK = "evident", "clock"
"""The other formats: dates that need no order, such as `2024-01-02`; and times of day."""

DAY = 86_400.0
CYCLES = (DAY, 7 * DAY, 365.2425 * DAY)

_MONTHS = (
    *("jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?"),
    *("aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"),
)
POSSIBLE = (
    r"[0-9]{4}[-/][0-9]{2}|.*[0-9](?::[0-9]{2}|[-/.][0-9]{1,2}[-/.][0-9]).*"
    rf"|.{{0,20}}\b(?:{'|'.join(_MONTHS)})\b.{{0,6}}[0-9]{{2}}"
)
"""Every date and time matches this, and little else does. It spares most columns the parsing."""

_N, _NN, _YEAR, _ANY_YEAR = "([0-9]{1,2})", "([0-9]{2})", "([0-9]{4})", "([0-9]{4}|[0-9]{2})"
_TIME = (
    rf"(?:^|t|,? (?:at )?){_N}:{_NN}(?::([0-9]{{2}}(?:[.,][0-9]+)?))? ?([ap]m)?"
    rf" ?(?:z|utc|gmt)?(?:([+-]){_NN}:?{_NN}?)?$"
)


class Rewrite(NamedTuple):
    """Turns text into a capital letter and then numbers, which folded text can't be mistaken for.

    A text that doesn't match `result` after all the `rules` counts as `otherwise`.
    """

    rules: Sequence[tuple[str, str]]
    result: str
    otherwise: str


# The hour, minute and second; 1 for a.m. and 2 for p.m.; and the zone's hours and minutes.
_CLOCK = Rewrite(
    [(f"^.*?{_TIME}", r"T\1 \2 0\3 0\4 \50\6 \50\7"), ("am", "1"), ("pm", "2"), (",", ".")],
    "T.*",
    "T0 0 0 0 0 0",
)


def seconds(
    numbers: Callable[[Rewrite], Any], form: str, where: Callable[..., Any]
) -> tuple[Any, Any]:
    """Each text's seconds, and whether it is a time in the format `form` at all.

    Args:
        numbers: Applies a rewrite to the texts, and gives a float64 vector for each number.
        form: One of `ORDERS`, `EVIDENT` or `CLOCK`.
        where: NumPy's or TensorFlow's.
    """
    year, month, day = numbers(_calendar(form))
    hour, minute, second, half, zone_hours, zone_minutes = numbers(_CLOCK)
    days = _days(year, month) + day - 1
    valid = (month >= 1) & (month <= 12) & (day >= 1) & (days < _days(year, month + 1))
    valid &= (hour <= 24) & ((half < 1) | (hour <= 12)) & (minute < 60) & (second < 61)
    hour = where(half > 0, hour % 12 + 12 * (half - 1), hour)
    return ((days * 24 + hour - zone_hours) * 60 + minute - zone_minutes) * 60 + second, valid


def described(form: str) -> str:
    """What a cell must be, for a message."""
    if form == CLOCK:
        return "a time of day, such as 13:45"
    order = "" if form == EVIDENT else f", or one in the `date_order` '{form}'"
    return f"a date such as 2024-01-31 or 2024-01-31 13:45{order}"


def _days(year: Any, month: Any) -> Any:
    """From 1970 to the month's start. Years are counted from March, so that leap days come last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (306 * month + 5) // 10 - 719_468


@functools.cache
def _calendar(form: str) -> Rewrite:
    """To the year, month and day."""
    dmy, mdy, ymd = r"D\3 \2 \1", r"D\3 \1 \2", r"D\1 \2 \3"
    short = [f"^{_N}[-/]{_N}[-/]{_ANY_YEAR}$", rf"^{_N}\.{_N}\.{_YEAR}$", rf"^{_NN}\.{_NN}\.{_NN}$"]
    by_form = {
        EVIDENT: [(dotted, dmy) for dotted in short[1:]],  # Points are used with the day first.
        "dmy": [(pattern, dmy) for pattern in short],
        "mdy": [(pattern, mdy) for pattern in short],
        "ymd": [(f"^{_NN}[-/.]{_NN}[-/.]{_NN}$", ymd)],
    }
    rules = [("^$", "D1970 1 1")]
    if form != CLOCK:
        rules = [
            (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
            (r"([0-9])(?:st|nd|rd|th)\b", r"\1"),
            *((rf"\b{name}\b\.?", f"M{number}") for number, name in enumerate(_MONTHS, 1)),
            (f"^{_YEAR}[-/. ]M?{_N}[-/. ]{_N}$", ymd),
            (rf"^{_N}\.?[-/ ]M{_N},?[-/ ]{_ANY_YEAR}$", dmy),
            (f"^M{_N}[-/ ]{_N},?[-/ ]{_ANY_YEAR}$", mdy),
            (f"^M{_N},?[-/ ]{_YEAR}$", r"D\2 \1 1"),
            (f"^((?:19|20)[0-9]{{2}})[-/]{_NN}$", r"D\1 \2 1"),
            *by_form[form],
            # The years 40 to 69 could be of either century, so they stay short, and are refused.
            ("^D([0-3][0-9]) ", r"D20\1 "),
            ("^D([7-9][0-9]) ", r"D19\1 "),
        ]
    return Rewrite([(_TIME, ""), *rules], "D[0-9]{4} .*", "D0 0 0")
