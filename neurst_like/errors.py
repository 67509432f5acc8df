"""Failures that the user can act on, and the exit status of each."""

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class TrainingError(RuntimeError):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    exit_status = EXIT_FAILED


class ConfigError(TrainingError, ValueError):
    """A bad flag, config or data file. The message gives the cause and the mend."""

    exit_status = EXIT_BAD_INPUT


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the closest choice, or nothing if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""
