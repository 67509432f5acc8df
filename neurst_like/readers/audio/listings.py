"""Tells which files beside recordings list them, whatever those files are called."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Sequence

from neurst_like.errors import ConfigError
from neurst_like.readers import splits
from neurst_like.readers.audio.samples import is_audio
from neurst_like.readers.decoding import read_lines
from neurst_like.readers.files import File
from neurst_like.readers.labelled_files import folder_of, label_tables
from neurst_like.readers.listings import has_columns, may_be_notes
from neurst_like.readers.tables.cells import column_name, looks_numeric
from neurst_like.readers.tables.columns import SUFFIXES, TEXT_SUFFIXES

LIBRISPEECH_ENDING = ".trans.txt"

_LISTING_WORDS = ("transcripts", "manifest")
_TOP_LINES = 5  # A header may be below a title.


class Listings:
    """The tables and lists among `files`.

    Args:
        audio_names: The names that a column of recordings may have.
        text_names: Likewise for their text.
    """

    def __init__(
        self,
        files: list[File],
        audio_names: Sequence[str],
        text_names: Sequence[str],
        encoding: str | None,
    ) -> None:
        self._audio_names = set(map(column_name, audio_names))
        self._text_names = set(map(column_name, text_names))
        self._encoding = encoding
        self._recordings = [file for file in files if is_audio(file)]
        self._tables = [file for file in files if file.suffix in SUFFIXES]
        self._others = list(filter(may_be_notes, files))
        # A text file that is named after a recording or a table is its transcript, or a copy.
        stems = {_stem(file) for file in (*self._recordings, *self._tables)}
        self._texts = [
            file
            for file in files
            if file.suffix == ".txt" and file.name.count("/") <= 1 and _stem(file) not in stems
            if not file.name.lower().endswith(LIBRISPEECH_ENDING)
        ]

    def tables(self, wanted: bool) -> list[File]:
        """Those that give recordings their text. Any table will do if one is `wanted`."""
        tables = [*self._tables, *filter(self._is_table, self._texts)]
        chosen = label_tables(tables, [] if wanted else self._recordings, "transcripts")
        # Or else the folders' names would be taken for the text, though a table has it.
        chosen = chosen or [file for file in label_tables(tables, []) if self._has_both(file)]
        others = label_tables(self._others, [] if wanted else self._recordings, *_LISTING_WORDS)
        return chosen or (others if any(map(self._lists_recordings, others)) else [])

    def held_out(self) -> dict[str, str]:
        """The split of each path in a list such as `testing_list.txt`, as Speech Commands has."""
        found: dict[str, str] = {}
        for file in self._texts:
            split, top = splits.split_in(posixpath.basename(file.name)), self._top(file)
            if split in ("validation", "test") and top and names_recording(top[0][0]):
                found |= dict.fromkeys(self._paths_in(file), split)
        return found

    def has_header(self, table: File) -> bool:
        return not any(names_recording(cell) for row in self._top(table)[:1] for cell in row)

    def _paths_in(self, file: File) -> set[str]:
        """A list may also name recordings that are gone, as when only some classes are kept."""
        lines = read_lines(file, self._encoding, cr_ends_line=True)
        names, folder = (line.strip().replace("\\", "/") for line in lines), folder_of(file)
        paths = {posixpath.join(folder, posixpath.normpath(name)) for name in names if name} & {
            recording.path for recording in self._recordings
        }
        if not paths:
            raise ConfigError(
                f"{file.path} names none of the recordings, so they would all be trained on. "
                "Give their paths from its folder, or remove it."
            )
        return paths

    def _is_table(self, file: File) -> bool:
        """Unlike a README. A list of paths alone is one only where no recording is beside it."""
        if not (top := self._top(file)):  # Reading a damaged train.txt will name its fault.
            return splits.split_in(posixpath.basename(file.name)) == "train"
        return any(
            names_recording(cell) or column_name(cell) in self._audio_names
            for row in top
            if len(row) > 1 or not self._recordings
            for cell in row
        )

    def _lists_recordings(self, file: File) -> bool:
        """For a workbook or JSON Lines. One that is named on its own needs no text."""
        wanted = [self._audio_names, self._text_names][: 2 if self._recordings else 1]
        return has_columns(file, *wanted, encoding=self._encoding)

    def _has_both(self, file: File) -> bool:
        """Whether a table has recordings and their text, and not just their lengths, say."""
        top = self._top(file)
        if not self.has_header(file):
            return any(x and not (names_recording(x) or looks_numeric(x)) for x in top[0])
        headers = [set(map(column_name, row)) for row in top]
        return any(names & self._audio_names and names & self._text_names for names in headers)

    def _top(self, file: File) -> list[list[str]]:
        """The cells of a file's first lines, split roughly. None, if it is not text."""
        with contextlib.suppress(ConfigError):
            if file.suffix in (*TEXT_SUFFIXES, ".txt"):
                lines = filter(str.strip, read_lines(file, self._encoding, cr_ends_line=True))
                rows = (re.split("[\t,;|]", line) for line in itertools.islice(lines, _TOP_LINES))
                return [[cell.strip().strip('"') for cell in row] for row in rows]
        return []


def names_recording(cell: str) -> bool:
    return is_audio(File(cell, cell.strip(), 0, 0))


def _stem(file: File) -> str:
    return posixpath.splitext(file.path.removesuffix(".gz"))[0]
