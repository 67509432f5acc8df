"""Excel's workbooks. A sheet is read as its CSV would be, but its numbers and dates are exact."""

import io
import itertools
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from neurst_like.errors import ConfigError, suggest
from neurst_like.extras import require
from neurst_like.readers.files import File, Sheet
from neurst_like.readers.summary import Findings
from neurst_like.readers.tables import cells
from neurst_like.readers.tables.formats import headers
from neurst_like.readers.tables.formats.headers import Row
from neurst_like.readers.tables.formats.rows import TypedRows, is_filler

_SAMPLED_ROWS = 100
_OTHER_SHEETS = "Passed over {} sheet(s), such as {}. To read one, give that as the path."
# A cell with a formula and no result. One whose result is empty text has the type "str".
_NOT_CALCULATED = re.compile(
    rb'<c r="([A-Z0-9]+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


class Workbook(TypedRows):
    """One sheet. It offers what `Delimited` does."""

    def __init__(
        self, file: File, expected: set[str], findings: Findings, header: bool | None
    ) -> None:
        calamine = require("python_calamine", "xlsx")
        self._book = file.book.path if isinstance(file, Sheet) else file.path
        with file.open_unpacked() as stream:
            content = stream.read()
        try:
            book = calamine.load_workbook(io.BytesIO(content))
            sheets = {
                each.name: book.get_sheet_by_name(each.name, load_merged_cells=True)
                for each in book.sheets_metadata
                if each.typ == calamine.SheetTypeEnum.WorkSheet
            }
            shown = calamine.SheetVisibleEnum.Visible
            hidden = {each.name for each in book.sheets_metadata if each.visible != shown}
            if isinstance(file, Sheet):
                sheet = self._named(sheets, file.title)
            else:
                sheet = self._only_table(sheets, hidden, expected, findings)
            self.where = lambda row: f"{self._book}, sheet '{sheet.name}', row {row}"
            self._rows = _rows_of(sheet)
            self._require_results(content, sheet.name)
        except (
            calamine.CalamineError,
            zipfile.BadZipFile,
            ElementTree.ParseError,
            KeyError,
        ) as error:
            raise ConfigError(
                f"{self._book} is cut off, damaged or not an Excel workbook ({error}). "
                "Save it again as xlsx."
            ) from error
        sample = [row for row in self._rows[:_SAMPLED_ROWS] if not is_filler(row[1])]
        super().__init__(file.path, sample, expected, findings, header)
        # A cell to the right of the header can't be a slip of the quotes. Its column has no name.
        self.names += [""] * (len(self.header) - len(self.names))

    def batches(self, indices: Sequence[int], keep_empty: bool) -> Iterator[tuple[Any, list[Any]]]:
        below = (row for row in self._rows if row[0] > self.header_line)
        return self._batched(self._data(below, keep_empty), indices)

    def _named(self, sheets: dict[str, Any], title: str) -> Any:
        if title not in sheets:
            raise ConfigError(
                f"{self._book} has no sheet '{title}'.{suggest(title, sheets)} "
                f"It has: {', '.join(sheets)[:500]}."
            )
        return sheets[title]

    def _only_table(
        self, sheets: dict[str, Any], hidden: set[str], expected: set[str], findings: Findings
    ) -> Any:
        """Of the visible sheets that hold something, the only one, or the only one that fits."""
        filled = [sheet for sheet in sheets.values() if sheet.height]
        if not (shown := [sheet for sheet in filled if sheet.name not in hidden] or filled):
            raise ConfigError(f"{self._book} is empty. Check the path.")
        chosen, *rivals = [
            sheet
            for sheet in shown
            if any(headers.matches(row, expected) for _, row in _rows_of(sheet, _SAMPLED_ROWS))
        ] or shown
        if rivals:
            names = ", ".join(sheet.name for sheet in (chosen, *rivals))
            raise ConfigError(
                f"{self._book} has several sheets that may be the table: {names[:500]}. Name one "
                f"in the path, as '{self._book}#{chosen.name}', or several in a list of such paths."
            )
        for sheet in (sheet for sheet in filled if sheet is not chosen):
            findings.add(_OTHER_SHEETS, f"{self._book}#{sheet.name}")
        return chosen

    def _require_results(self, content: bytes, title: str) -> None:
        """A script that writes a formula stores no result, and calamine takes that for no cell."""
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            cell = _NOT_CALCULATED.search(archive.read(_part_of(archive, title)))
        if cell:
            raise ConfigError(
                f"{self._book}, sheet '{title}' has formulas that were never calculated, such as "
                f"in {cell[1].decode()}. Open it in a spreadsheet and save it."
            )


def _part_of(archive: zipfile.ZipFile, title: str) -> str:
    """The name of the sheet's XML within the workbook."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    sheet = {each.get("name"): each.attrib for each in sheets}[title]
    [link] = [value for key, value in sheet.items() if key.endswith("}id")]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.attrib["Target"] for each in links}[link]
    return posixpath.join("/xl", target).removeprefix("/")


def _rows_of(sheet: Any, limit: int | None = None) -> list[Row]:
    """The rows from the first that holds something, each with its number in the sheet."""
    top, left = sheet.start or (0, 0)
    values = sheet.to_python(nrows=limit, preserve_errors=True)
    rows = [[cells.spelt(getattr(value, "value", value)) for value in row] for row in values]
    # Only the first of some merged cells holds their value, which is meant for all their rows.
    for (first, column), (last, last_column) in sheet.merged_cell_ranges:
        if column == last_column and first >= top and 0 <= column - left < sheet.width:
            for above, row in itertools.pairwise(rows[first - top : last - top + 1]):
                row[column - left] = above[column - left]
    return list(enumerate(rows, top + 1))
