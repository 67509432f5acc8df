"""Names the formats that a reader can't take, so that none is refused as a broken text file."""

import re

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File

START_BYTES = 265
"""Enough of a file to tell its format."""

# For each format: how its files start, where no text does, and their extensions.
_FORMATS = {
    "an Excel workbook": (None, ".xlsx .xlsm"),
    "a binary Excel workbook": (None, ".xlsb"),
    "an OpenDocument spreadsheet": (None, ".ods"),
    "a Numbers spreadsheet": (None, ".numbers"),
    "a Word document": (None, ".docx .doc"),
    "a NumPy file": (rb"\x93NUMPY", ".npy .npz"),
    "a PyTorch file": (None, ".pt .pth"),
    "an old Excel workbook (xls), or one with a password": (rb"\xd0\xcf\x11\xe0", ""),
    "a zip archive": (rb"PK\x03\x04", ".zip"),
    "a tar archive": (rb"(?s).{257}ustar(?:\0|  \0)", ".tar .tgz"),
    "a 7-Zip archive": (rb"7z\xbc\xaf", ".7z"),
    "a RAR archive": (rb"Rar!\x1a", ".rar"),
    "compressed with bzip2": (rb"BZh[1-9]1AY&SY", ".bz2"),
    "compressed with xz": (rb"\xfd7zXZ", ".xz"),
    "compressed with Zstandard": (rb"\x28\xb5\x2f\xfd", ".zst"),
    "Parquet": (rb"PAR1\x15", ".parquet"),
    "Arrow": (rb"ARROW1\0", ".arrow .feather"),
    "Avro": (rb"Obj\x01", ".avro"),
    "ORC": (None, ".orc"),
    "HDF5": (rb"\x89HDF", ".h5 .hdf5"),
    "a SQLite database": (rb"SQLite format 3\0", ".sqlite .sqlite3"),
    "a Python pickle": (rb"\x80(?:[\x02\x03]|[\x04\x05]\x95)", ".pkl .pickle"),
    "a MATLAB file": (None, ".mat"),
    "an R data file": (None, ".rds .rda .rdata"),
    "a SAS data set": (None, ".sas7bdat"),
    "an SPSS file": (None, ".sav"),
    "a Stata file": (None, ".dta"),
    "a PDF document": (rb"%PDF-[12]\.", ".pdf"),
}
# These are text, so only where a table is wanted are they refused.
_MARKUP = {".xml": "XML", ".html": "HTML", ".htm": "HTML", ".yaml": "YAML", ".yml": "YAML"}
_MARKUP |= {".arff": "Weka's ARFF"}
_MARKUP_START = re.compile(rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:\?xml|!doctype|html|table)\b")
_BINARY = re.compile(rb"[\0-\x08]")


def format_of(file: File, start: bytes | None = None) -> str | None:
    """What `file` is, by its extension. Given its `start`, None if that may be text."""
    by_name = next((name for name, (_, x) in _FORMATS.items() if file.suffix in x.split()), None)
    if start is None:
        return by_name
    shown = next((name for name, (x, _) in _FORMATS.items() if x and re.match(x, start)), None)
    if shown == "a zip archive":  # Many formats are that within.
        return by_name or shown
    return shown or (by_name if _BINARY.search(start) else None)


def described(file: File) -> str:
    """Such as `a.h5, which is HDF5`."""
    return f"{file.name}, which is {name}" if (name := format_of(file)) else file.name


def require_text(file: File, start: bytes) -> None:
    if name := format_of(file, start):
        raise ConfigError(f"{file.path} is {name}, not text. Unpack it, or save it as text.")


def require_delimited(file: File, start: bytes) -> None:
    """For a table that is of none of the other formats which are read."""
    is_markup = "XML or HTML" if _MARKUP_START.match(start) else None
    if name := format_of(file, start) or _MARKUP.get(file.suffix) or is_markup:
        raise ConfigError(
            f"{file.path} is {name}, which is not read as a table. Save it as CSV, Parquet, "
            "JSON Lines or xlsx, or load it yourself and give a DataFrame."
        )
