"""Images listed in a table of file names and labels."""

import dataclasses
import posixpath
from collections.abc import Callable

from neurst_like.errors import ConfigError
from neurst_like.readers import splits
from neurst_like.readers.files import File
from neurst_like.readers.images.pixels import is_image
from neurst_like.readers.images.source import ImageSource, Options, pixels_of_files, with_labels
from neurst_like.readers.indexed import objects
from neurst_like.readers.labelled_files import Finder, folder_of, label_tables
from neurst_like.readers.listings import TextTable, has_columns, may_be_notes
from neurst_like.readers.summary import Findings
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.columns import TEXT_SUFFIXES

_FILE_COLUMNS = ("file", "filename", "file_name", "filepath", "file_path", "path", "image_path")
_FILE_COLUMNS_LESS_SURE = ("image", "image_name", "image_id", "img", "id", "name")
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")


@dataclasses.dataclass(frozen=True, slots=True)
class _Entry:
    table: File
    place: Callable[[int], str]
    line: int
    name: str
    label: str
    split: str | None

    def where(self) -> str:
        return self.place(self.line)


def image_tables(files: list[File], images: list[File], options: Options) -> list[File]:
    """Those of `files` that list `images`. A workbook or JSON Lines must have the columns."""
    if tables := label_tables([file for file in files if file.suffix in TEXT_SUFFIXES], images):
        return tables
    file_names, label_names = _column_names(options)
    has_classes = len({posixpath.dirname(file.name) for file in images}) > 1
    wanted = [file_names, label_names] if has_classes else [file_names]
    others = label_tables(list(filter(may_be_notes, files)), images)
    return others if any(has_columns(table, *wanted) for table in others) else []


def csv_images(tables: list[File], split: str | None, options: Options) -> ImageSource | None:
    opened = splits.tables_with(tables, split)
    findings = Findings()
    listed = [entry for table in opened for entry in _entries(table, options, findings)]
    entries = splits.select(listed, split, lambda entry: entry.split, _Entry.where)
    if not entries:
        return None
    finders = {f: Finder(f, is_image, "image") for f in set(map(folder_of, opened))}
    files = [finders[folder_of(e.table)].find(e.name, e.split, e.where()) for e in entries]
    if opened == tables and len(entries) == len(listed):  # Else another split may list the rest.
        found = {file.path for finder in finders.values() for file in finder.files}
        for path in sorted(found - {file.path for file in files}):
            findings.add("Left out {} image(s) that no row lists, such as {}.", path)
    labels = objects([entry.label for entry in entries]) if options.labelled else None
    pixels, warnings = pixels_of_files(files, options), findings.warnings
    return with_labels(pixels, labels, options, lambda row: entries[row].where(), files, warnings)


def _column_names(options: Options) -> tuple[list[str], list[str]]:
    """Those that the column of files may have, and those of the column of labels."""
    files = [options.image_key] if options.image_key else [*_FILE_COLUMNS, *_FILE_COLUMNS_LESS_SURE]
    return files, [options.label_key] if options.label_key else [*_LABEL_COLUMNS]


def _rows(
    table: File, names: list[str], findings: Findings
) -> tuple[list[str], list[tuple[int, list[str]]], Callable[[int], str]]:
    """The table's header, its numbered rows, and what a message calls the row of a number."""
    # Only now, since every job imports the readers, and pyarrow takes time and memory.
    from neurst_like.readers.tables.formats.delimited import Delimited

    expected = set(map(cells.column_name, names))
    if may_be_notes(table):
        other = TextTable(table, expected, findings=findings, nested=True)
        columns = zip(*map(other.column, other.names), strict=True)
        numbered = zip(other.numbers.tolist(), map(list, columns), strict=True)
        return other.names, list(numbered), other.stored.where
    csv = Delimited(table, None, expected, findings)
    rows = list(csv.rows(csv.below_header(), csv.header_line + 1))
    if any(_names_image(cell) for cell in csv.header):  # No header: this is the first row.
        rows.insert(0, (csv.header_line, csv.header))
    if not rows:
        raise ConfigError(f"{table.path} has no rows below its header. Check the file.")
    return csv.header, rows, csv.where


def _entries(table: File, options: Options, findings: Findings) -> list[_Entry]:
    file_names, label_names = _column_names(options)
    header, rows, place = _rows(table, [*file_names, *label_names], findings)
    columns = list(map(cells.column_name, header))

    def column(names: list[str], option: str, guesses: list[int]) -> int:
        named = [columns.index(n) for n in map(cells.column_name, names) if n in columns]
        guessed = guesses if len(guesses) == 1 and not getattr(options, option) else []
        # To find the column of file names, trust its cells more than its header.
        found = guessed + named if option == "image_key" else named + guessed
        if not found:
            raise ConfigError(
                f"{table.path} has the columns {header}. If it is no table of images and their "
                f"labels, move it out of the folder. Otherwise choose a column with `{option}`."
            )
        return found[0]

    showing_files = [i for i, cell in enumerate(rows[0][1]) if _names_image(cell)]
    files = column(file_names, "image_key", showing_files)
    part = next((i for i, name in enumerate(columns) if name in ("split", "subset")), None)
    others = [i for i, name in enumerate(columns) if name and i not in (files, part)]
    labels = column(label_names, "label_key", others) if options.labelled else files
    own_split = splits.split_in(table.name)
    return [
        _Entry(
            table,
            place,
            line,
            row[files],
            row[labels],
            own_split if part is None else splits.split_in(row[part]),
        )
        for line, row in rows
    ]


def _names_image(cell: str) -> bool:
    return is_image(File(cell, cell.strip(), 0, 0))
