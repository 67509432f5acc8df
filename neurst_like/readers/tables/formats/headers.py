"""Finds the header among a file's first rows, or that it has none."""

import collections
import re
from collections.abc import Callable, Iterator

from neurst_like.errors import ConfigError
from neurst_like.readers.tables import cells, times

Row = tuple[int, list[str]]  # A line number and the cells.

_ROWS_JUDGED = 20


def header(rows: list[Row], expected: set[str]) -> Row:
    """The first row with most of the expected names, or else the first that spans the table."""
    width, _ = usual_width(rows)
    best = max(rows, key=lambda item: (matches(item[1], expected), len(item[1]) >= width))
    if matches(best[1], expected):
        return best
    filled = [{i for i, cell in enumerate(row) if cell.strip()} for _, row in rows]
    # The first column may lack a name: pandas writes its index so.
    used = {i for at, (_, row) in enumerate(rows) if len(row) == width for i in filled[at]} - {0}
    first = next((at for at, places in enumerate(filled) if places >= used), 0)
    # A row with numbers is data, so the one above it is a header that leaves a column unnamed.
    is_data = any(map(cells.looks_numeric, rows[first][1]))
    return rows[first - bool(first and is_data and len(filled[first - 1]) > max(1, width / 2))]


def is_header(rows: list[Row], line: int, expected: set[str], where: Callable[[int], str]) -> bool:
    """Whether the row on `line` names the columns, and is not the first of the data."""
    row = dict(rows)[line]
    if matches(row, expected):
        return True
    if matches(numbered(rows), expected):
        return False
    # A header has a word above numbers. Where no column has numbers, nothing says otherwise.
    verdicts = _against_numbers(rows, row)
    if next(verdicts, True) or any(verdicts):
        return True
    numbers = [cell.strip() for cell in row if cells.looks_numeric(cell)]
    counting = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    years = numbers and all(re.fullmatch("(?:19|20)[0-9]{2}", cell) for cell in numbers)
    if (counting or years) and not expected:  # As pandas and statistics offices name columns.
        raise ConfigError(
            f"{where(line)} may be a header, or else the file has no header. Put a line of column "
            "names that are words at its top, or set `header` to True or False."
        )
    return False


def titles(rows: list[Row], line: int) -> list[int]:
    """In a file with no header, the lines before its data. `line` is one of the data."""
    width, _ = usual_width(rows)
    before = [(number, row) for number, row in rows if number < line]
    while before and len(row := before[-1][1]) >= width and not any(_against_numbers(rows, row)):
        before.pop()
    return [number for number, _ in before]


def numbered(rows: list[Row]) -> list[str]:
    """The names of the columns of a file with no header."""
    return [f"column_{number + 1}" for number in range(usual_width(rows)[0])]


def _against_numbers(rows: list[Row], row: list[str]) -> Iterator[bool]:
    """For each filled cell of `row` in a column of numbers or dates, whether it stands out."""
    for place, cell in enumerate(row):
        column = (_kind(other[place]) for _, other in rows[:_ROWS_JUDGED] if place < len(other))
        counts = collections.Counter(column)
        usual = max(("number", "date", "word"), key=counts.__getitem__)
        if cell.strip() and counts[usual] and usual != "word":
            yield _kind(cell) not in (usual, "gap")


def _kind(cell: str) -> str:
    patterns = {"gap": cells.GAP, "number": cells.NUMERIC, "date": times.POSSIBLE}
    text = cells.fold(cell[:80])
    return next((kind for kind, x in patterns.items() if re.fullmatch(x, text)), "word")


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = collections.Counter(len(row) for _, row in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def matches(row: list[str], expected: set[str]) -> int:
    return len(expected.intersection(map(cells.column_name, row))) if expected else 0
