"""What a reader says of what it read, for the start of a run and for its report."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from neurst_like.readers.files import File, Locations
from neurst_like.redaction import redact

SKIPPED = "Skipped {} line(s) with a title, a comment, a repeated header or no value, such as {}."
HASHED = "Read {} row(s) that start with # as data, such as {}. Delete any that is a comment."
FOLDED = "In {} quoted cell(s) the lines look like rows, such as from {}. Look for a stray quote."
UNNAMED = "Left out {} column(s) without a name, such as in {}."
EMPTY = "Left out {} empty column(s), such as '{}'."
UNITS = "Read {} column(s) of numbers with units as categories, such as '{}'."
HEADLESS = "Read {} file(s) as having no header, such as {}. The columns are column_1 and so on."
HELD_BACK = "Left out {} validation or test file(s), such as {}. `split` chooses which to read."
BLANK = "Skipped {} blank line(s), such as {}."
GUESSED = "Guessed the code page of {} file(s), such as {}. If letters look wrong, set `encoding`."
MATCHED = "Merged {} spelling(s), such as {}."
MERGED = f"{MATCHED} To keep them apart, set `merge_spellings` to False."

_SHOWN_NAMES = 12

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Summary:
    """What was read at `path`, and a warning for each thing that was skipped, merged or guessed."""

    path: str
    facts: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"Read {self.path}: {', '.join(self.facts)}."


@dataclasses.dataclass(frozen=True)
class TableSummary(Summary):
    """Also what a schema needs, to have later tables read as this one was.

    Attributes:
        dates: The name and the format of each column of dates or times.
        merged: Whether categories are folded, and not as they are spelt.
    """

    dates: tuple[tuple[str, str], ...] = ()
    merged: bool = True


class HeldOut(Summary):
    """Which examples `hold_out` set aside. A run's data.txt keeps it, for `evaluate` to compare."""

    def __str__(self) -> str:
        return f"Held out {', '.join(self.facts)}."


def summarise(path: Locations, *facts: str, warnings: Sequence[str] = ()) -> tuple[Summary, ...]:
    """A source's `summaries`. The warnings are logged too, so that they show outside training."""
    first, *others = [path] if isinstance(path, str | os.PathLike | File) else path
    name = first.path if isinstance(first, File) else os.fspath(first)
    name += f" and {len(others):,} more" if others else ""
    return (warned(Summary(redact(name), facts), [redact(warning) for warning in warnings]),)


def warned(summary: Summary, warnings: Sequence[str]) -> Summary:
    """`summary` with more warnings, which are logged too."""
    for warning in warnings:
        _warn_once(summary.path, warning)
    return dataclasses.replace(summary, warnings=(*summary.warnings, *warnings))


@functools.lru_cache(1000)
def _warn_once(path: str, warning: str) -> None:
    """A task opens the same `path` several times, for its schema and for each split."""
    _log.warning("%s", warning)


def counted(count: int, noun: str, names: Sequence[str] = ()) -> str:
    """Such as "1,200 rows", or "2 classes (cat, dog)"."""
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    shown = [" ".join(name.split())[:40] for name in names[:_SHOWN_NAMES]]
    listing = ", ".join(shown + ["..."] * (len(names) > _SHOWN_NAMES))
    return f"{count:,} {noun}{plural}" + (f" ({listing})" if names else "")


class Findings:
    """Counts what a reader skips, merges or guesses, and shows the first example of each kind."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, int]] = {}

    def add(self, wording: str, example: str, count: int = 1) -> None:
        """`wording` has a {} for the count, and then one for the example.

        An example that is added again counts once, so a file may be read in several passes.
        """
        if count:
            self._counts.setdefault(wording, {})[example] = count

    def examples(self, wording: str) -> list[str]:
        return list(self._counts.get(wording, ()))

    @property
    def warnings(self) -> list[str]:
        return [
            wording.format(f"{sum(counts.values()):,}", next(iter(counts)))
            for wording, counts in self._counts.items()
        ]


def named_as(files: list[File], fits: Callable[[File], bool], findings: Findings) -> list[File]:
    """The files whose names fit a format, or all of them if none does. The rest are counted."""
    chosen, others = [file for file in files if fits(file)], [f for f in files if not fits(f)]
    if chosen and others:
        wording = "Passed over {} file(s) for their extensions, such as {}."
        findings.add(wording, others[0].path, len(others))
    return chosen or files


def of_table(facts: dict[str, Any], files: int, target: str | None, dates: Any) -> list[str]:
    """What was inferred of a table, given the facts that its conversion found."""
    columns, words = facts["columns"], facts["categories"]
    numeric = [name for name in columns if not (name == target or name in words or name in dates)]
    timed = [name for name in dates if name != target]
    categorical = [name for name in words if name != target]
    said = [
        counted(facts["rows"], "row"),
        counted(files, "file"),
        counted(len(numeric), "numeric column", numeric),
        counted(len(categorical), "categorical column", categorical),
        *([counted(len(timed), "date or time column", timed)] if timed else []),
    ]
    if target in words:
        classes = counted(len(words[target]), "class", sorted(words[target]))
        return [*said, f"classification of {target} into {classes}"]
    return [*said, f"regression on {target}"] if target else said


def near_twins(words: dict[str, list[str]]) -> list[str]:
    """A warning of categories that differ by a last full stop, which is usually a typing slip."""
    findings = Findings()
    for name, found in words.items():
        for word in sorted({x[:-1] for x in found if x[1:].endswith(".")}.intersection(found)):
            example = f"{word!r} and {word + '.'!r} in '{name}'"
            findings.add("Kept {} pair(s) of nearly equal categories apart, such as {}.", example)
    return findings.warnings
