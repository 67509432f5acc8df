import bz2
import gzip
import pickle

import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_audio, read_images, read_table, read_text

FILES = {
    "t.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1", "an old Excel workbook"),
    "locked.xlsx": (b"\xd0\xcf\x11\xe0\xa1\xb1", "one with a password"),
    "t.ods": (b"PK\3\4\0", "an OpenDocument spreadsheet"),
    "t.csv.zip": (b"PK\3\4\0", "a zip archive"),
    "t.csv": (b"PK\3\4\0", "a zip archive"),
    "t.csv.bz2": (bz2.compress(b"a,b\n"), "compressed with bzip2"),
    "t.db": (b"SQLite format 3\0", "a SQLite database"),
    "t.pkl.gz": (gzip.compress(pickle.dumps([1] * 9)), "a Python pickle"),
    "t.sav": (b"$FL2\2\0\0\0", "an SPSS file"),
}


@pytest.mark.parametrize("read", [read_table, read_text])
@pytest.mark.parametrize("name", FILES)
def test_a_format_that_is_not_read_is_named(name, read, tmp_path):
    content, message = FILES[name]
    with pytest.raises(ConfigError, match=message):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize(("name", "kind"), [("t.xls", "XML or HTML"), ("t.arff", "Weka's ARFF")])
def test_markup_is_text_but_no_table(name, kind, tmp_path):
    path = write(tmp_path / name, "<html>\n<table>\n")
    assert list(everything(read_text(path))) == ["<html>", "<table>"]
    with pytest.raises(ConfigError, match=f"is {kind}, which is not read as a table"):
        read_table(path)


def test_text_with_the_name_of_another_format_is_read(tmp_path):
    assert len(read_table(write(tmp_path / "export.xls", "a\tb\n1\t2\n"))) == 1
    assert len(read_text(write(tmp_path / "train.pt", "Olá\n"))) == 1


@pytest.mark.parametrize("read", [read_images, read_audio])
def test_a_folder_of_another_format_is_named(read, tmp_path):
    write(tmp_path / "data-00000-of-00001.arrow", b"\xff\xff\xff\xff")
    with pytest.raises(ConfigError, match="which is Arrow"):
        read(tmp_path)
