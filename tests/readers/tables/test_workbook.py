import datetime
import zipfile

import openpyxl
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_table
from neurst_like.readers.text.columns import read_text_columns
from neurst_like.tasks.tables.task import TableTask

CSV = """city,wind,day,sold,price
Zürich,1.234,2024-01-31,True,1200
Oslo,,2024-02-01 13:45,False,-3
Oslo,0.25,2024-02-02,True,7
"""
HEADER, *ROWS = TABLE = [
    ["city", "wind", "day", "sold", "price"],
    ["Zürich", 1.234, datetime.date(2024, 1, 31), True, 1200],
    ["Oslo", None, datetime.datetime(2024, 2, 1, 13, 45), False, -3],
    ["Oslo", 0.25, datetime.date(2024, 2, 2), True, 7],
]


def book(path, sheets, change=lambda sheet: None):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in (sheets if isinstance(sheets, dict) else {"Sales": sheets}).items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(sheet)
    workbook.save(path)
    return path


def replaced(old, new):
    return [[new if cell == old else cell for cell in row] for row in TABLE]


def hide(sheet):
    sheet.sheet_state = "hidden"


def format_far_below(sheet):
    sheet["G500"].number_format = "0.00"


def count_from_1904(sheet):
    sheet.parent.epoch = datetime.datetime(1904, 1, 1)


SAME = {
    "plain": [TABLE],
    "a title and margins": [[[], [None, "Sales"], [], *([None, *row] for row in TABLE)]],
    "empty rows": [[HEADER, ROWS[0], [], *ROWS[1:], [" "], [""]], format_far_below],
    "a number as text": [replaced(1200, " 1200")],
    "a decimal comma beside stored numbers": [replaced(0.25, "0,25")],
    "a date as text": [replaced(ROWS[0][2], "31.01.2024")],
    "the error for no value": [replaced(None, "#N/A")],
    "a note beside the rows": [[HEADER, [*ROWS[0], None, "check"], *ROWS[1:]]],
    "merged cells": [TABLE, lambda sheet: sheet.merge_cells("A3:A4")],
    "dates of a Mac": [TABLE, count_from_1904],
    "other sheets": [{"Notes": [["From the shop", "=1+1"]], "Sales": TABLE, "Empty": []}],
    "a hidden copy": [{"Sales": TABLE, "Old": TABLE[:2]}, hide],
}
REFUSED = {
    "an error": (replaced(0.25, "#DIV/0!"), "sheet 'Sales', row 4, column 'wind': '#DIV/0!'"),
    "doubtful text": (replaced(0.25, "2,500"), "row 4, column 'wind': '2,500' may have decimals"),
    "a formula with no result": (replaced(0.25, "=1/4"), "never calculated, such as in B4"),
    "totals": ([*TABLE, ["Total", None, None, None, 1204]], "row 5 is a row of totals"),
    "two tables": ({"2023": TABLE, "2024": TABLE}, r"2023, 2024\. Name one .*t\.xlsx#2023"),
    "nothing": ([], "is empty"),
}


@pytest.fixture
def expected(tmp_path):
    return read_table(write(tmp_path / "csv" / "t.csv", CSV), "price").fingerprint()


@pytest.mark.parametrize("name", SAME)
def test_a_sheet_gives_the_same_table_as_a_csv(name, expected, tmp_path):
    assert read_table(book(tmp_path / "t.xlsx", *SAME[name]), "price").fingerprint() == expected


@pytest.mark.parametrize("name", REFUSED)
def test_a_fault_is_named_with_its_place(name, tmp_path):
    rows, message = REFUSED[name]
    with pytest.raises(ConfigError, match=message):
        read_table(book(tmp_path / "t.xlsx", rows), "price")


def test_a_formula_gives_the_result_that_the_spreadsheet_stored(expected, tmp_path):
    rows = replaced(0.25, "=1/4")
    rows[2][1] = '=""'
    with (
        zipfile.ZipFile(book(tmp_path / "script.xlsx", rows)) as script,
        zipfile.ZipFile(tmp_path / "t.xlsx", "w") as saved,
    ):
        for name in script.namelist():
            part = script.read(name).replace(b"<v />", b"<v/>").replace(b"<v></v>", b"<v/>")
            part = part.replace(b"1/4</f><v/>", b"1/4</f><v>0.25</v>")
            saved.writestr(name, part.replace(b'<c r="B3">', b'<c r="B3" t="str">'))
    assert read_table(tmp_path / "t.xlsx", "price").fingerprint() == expected


def test_a_path_names_a_sheet_and_sheets_may_be_splits(tmp_path):
    path = book(tmp_path / "t.xlsx", {"train": TABLE, "test": TABLE[:2]})
    task = TableTask([f"{path}#train", f"{path}#test"], "price", validation_fraction=0)
    assert [len(task.data(split)) for split in ("train", "test")] == [3, 1]
    with pytest.raises(ConfigError, match=r"no sheet 'trian'\. Did you mean 'train'"):
        read_table(f"{path}#trian")


def test_a_sheet_that_is_passed_over_gets_a_warning(tmp_path):
    [summary] = read_table(book(tmp_path / "t.xlsx", *SAME["other sheets"]), "price").summaries
    assert "t.xlsx#Notes" in summary.warnings[0]


def test_ids_and_text_stay_as_they_were_typed(tmp_path):
    path = book(tmp_path / "t.xlsx", [["id", "text"], ["007", 'a,\n"b"'], [7, 2.5]])
    found = everything(read_text_columns(path, ["id", "text"]))
    assert (list(found["id"]), list(found["text"])) == (["007", "7"], ['a,\n"b"', "2.5"])
    assert found["row"].tolist() == [2, 3]


def test_a_workbook_that_is_cut_off_is_refused(tmp_path):
    path = book(tmp_path / "t.xlsx", TABLE)
    with pytest.raises(ConfigError, match="cut off, damaged or not an Excel workbook"):
        read_table(write(path, path.read_bytes()[:-100]))


def test_a_workbook_beside_a_csv_is_passed_over(expected, tmp_path):
    book(tmp_path / "csv" / "copy.xlsx", TABLE)
    assert read_table(tmp_path / "csv", "price").fingerprint() == expected
