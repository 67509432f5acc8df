"""Failures that the user can act on, and the exit status of each."""

import difflib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from neurst_like.redaction import redact

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class TrainingError(RuntimeError):
    """A failure whose message says all there is to say, so it is shown without a traceback."""

    exit_status = EXIT_FAILED

    def __str__(self) -> str:
        return redact(super().__str__())


class ConfigError(TrainingError, ValueError):
    """A bad flag, config or data file. The message gives the cause and the mend."""

    exit_status = EXIT_BAD_INPUT


class MissingSecretError(ConfigError):
    """A value has *** where its secret was, as in a run's config.gin."""

    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} needs its secret again, since a run's files and messages leave that out."
        )


class Stopped(TrainingError):
    """A signal or `max_minutes` ended the run early, and its state has been saved."""

    exit_status = EXIT_STOPPED


class Interrupted(TrainingError):
    """A signal ended the job, and nothing was saved."""


class Crash(TrainingError):
    """A failure that another try may not meet: a death, a stall, or an unforeseen exception."""


class NotFiniteError(TrainingError):
    """Raised on every rank at once, before the step's update is applied.

    Attributes:
        rows: The examples at fault, by their places in the step's global batch.
    """

    def __init__(self, step: int, tensor: str, cause: str = "", rows: Sequence[int] = ()) -> None:
        self.step, self.rows = step, list(rows)
        self._opening = f"At step {step}, {tensor} is not finite.{cause}"
        self.name_examples(self.rows, "this step's batch")

    def name_examples(self, numbers: Sequence[int], where: str) -> None:
        """Words the message with the `numbers` that `rows` have in `where`, counted from 0."""
        shown = ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
        named = f" At fault: example(s) {shown} of {where}, counted from 0." if len(numbers) else ""
        self.args = (
            f"{self._opening}{named} No checkpoint holds this step. "
            "Lower the learning rate, clip gradients, or look for bad values in the data.",
        )


def error_of(exit_status: int, message: str) -> TrainingError:
    """The error that ends a command with `exit_status`."""
    kinds = {EXIT_BAD_INPUT: ConfigError, EXIT_STOPPED: Stopped}
    error = kinds.get(exit_status, TrainingError)(message)
    error.exit_status = exit_status
    return error


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the closest choice, or nothing if none is close."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean '{by_lower[close[0]]}'?" if close else ""


def require_positive(whole: bool, /, **settings: Any) -> None:
    """Refuses a setting that is neither None nor a number above zero."""
    for name, value in settings.items():
        number = isinstance(value, numbers.Integral if whole else numbers.Real)
        if value is not None and (isinstance(value, bool) or not number or not value > 0):
            noun = "whole number" if whole else "number"
            raise ConfigError(f"{name} must be a positive {noun}, not {value!r}.")


def require_kind(name: str, value: Any, kind: type, example: str | None = None) -> None:
    """Refuses a setting that is neither None nor an instance of `kind`."""
    if value is not None and not isinstance(value, kind):
        raise ConfigError(
            f"{name} can't be {value!r}. In gin, write @{example or kind.__name__}(), with the "
            "brackets."
        )
