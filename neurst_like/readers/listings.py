"""Tables whose rows list examples, such as texts or recordings and their labels."""

import functools
from collections.abc import Collection

import numpy as np

from neurst_like.errors import ConfigError
from neurst_like.readers.files import WORKBOOK_SUFFIXES, File
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.columns import JSON_LINES_SUFFIXES, TableFile


class TextTable(TableFile):
    """One file, whose columns are read whole and as they are spelt."""

    def column(self, name: str) -> list[str]:
        chunks = self.chunks([name := cells.column_name(name)])
        return [cell for _, columns in chunks for cell in columns[name].text()]

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """Each row's line in a CSV, or else its number."""
        if found := [numbers for numbers, _ in self.chunks([])]:
            return np.concatenate(found)
        raise ConfigError(f"{self.file.path} has no rows below its header. Check the file.")

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, index: int) -> str:
        return self.stored.where(self.numbers[index])

    @property
    def warnings(self) -> list[str]:
        return self.findings.warnings if len(self) else []


def may_be_notes(file: File) -> bool:
    """Whether it is a table of a format that, beside images or recordings, seldom lists them."""
    return file.suffix in (*WORKBOOK_SUFFIXES, *JSON_LINES_SUFFIXES)


def has_columns(file: File, *choices: Collection[str], encoding: str | None = None) -> bool:
    """Whether the table has a column of one of the names in each of `choices`."""
    wanted = [set(map(cells.column_name, names)) for names in choices]
    names = TableFile(file, set().union(*wanted), encoding).names
    return all(each.intersection(names) for each in wanted)
