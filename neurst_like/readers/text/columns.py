"""Columns of text in a table, alone or with a column of labels."""

import hashlib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.api.source import Batch
from neurst_like.errors import ConfigError
from neurst_like.readers.files import File, Locations
from neurst_like.readers.indexed import Indexed, objects
from neurst_like.readers.listings import TextTable
from neurst_like.readers.store import Blobs, cached, key_of
from neurst_like.readers.summary import Findings, counted, summarise
from neurst_like.readers.tables.cells import column_name
from neurst_like.readers.tables.columns import table_files
from neurst_like.readers.tables.held import Tables, held
from neurst_like.readers.tables.labels import label_ids
from neurst_like.readers.tables.parts import files_of

LABEL_NAMES = ("label", "labels", "category", "class", "intent", "target")


class TextSource(Indexed):
    """Gives a dict: each column of text by its name, `row`, and any class ids as `label`."""

    classes: tuple[str, ...] = ()


def read_text_columns(
    path: Tables,
    columns: Sequence[str] = ("text",),
    split: str | None = None,
    *,
    label: str | bool = False,
    classes: Sequence[str] | None = None,
    merge_spellings: bool | None = None,
    encoding: str | None = None,
    nested: bool = False,
) -> TextSource | None:
    """The rows of the tables that hold `split`, or None if none does. `row` is each one's line.

    Args:
        label: The column of labels. True finds it: the only other column, or else the one with a
            usual name, such as `label` or `category`.
        classes: By default, the labels that occur.
        merge_spellings: Whether labels that differ only in case or spacing are one class. With
            None they are, unless both spellings are common, which is refused.
        nested: Whether a cell that holds a list or an object gives its JSON, and is not refused.
    """
    findings, path = Findings(), held(path)
    files = table_files(path, findings)
    expected = [*columns, *([label] if isinstance(label, str) else LABEL_NAMES * label)]
    chosen = files_of(files, split, expected, encoding) if split else dict.fromkeys(files)
    if not (files := list(chosen)):
        return None

    def build(folder: Path) -> dict[str, Any]:
        tables = [
            TextTable(file, expected, encoding, split=part, nested=nested)
            for file, part in chosen.items()
        ]
        warnings, sha = [line for table in tables for line in table.warnings], hashlib.sha256()
        places = [(table, index) for table in tables for index in range(len(table))]

        def where(index: int) -> str:
            return places[index][0].where(places[index][1])

        for number, name in enumerate(columns):
            blobs = [_tidy(cell) for table in tables for cell in table.column(name)]
            Blobs.write(folder / str(number), blobs)
            sha.update(b"\0".join(blobs))
            if empty := blobs.count(b""):
                first = where(blobs.index(b""))
                warnings.append(f"'{name}' is empty in {counted(empty, 'row')}, such as {first}.")
        numbers: dict[str, Any] = {"row": np.concatenate([table.numbers for table in tables])}
        found: tuple[str, ...] = ()
        if label:
            cells = [c for t in tables for c in t.column(_label_column(t, columns, label))]
            numbers["label"], found, more = label_ids(
                cells, where, classes, merge_spellings=merge_spellings
            )
            sha.update(numbers["label"].tobytes())
            warnings += more
        np.savez(folder / "numbers.npz", **numbers)
        return {"sha": sha.hexdigest(), "classes": found, "warnings": warnings}

    options = (tuple(columns), label, classes and tuple(classes), merge_spellings, encoding)
    folder, facts = cached("text-columns", key_of([*chosen.items()], options, nested), build)
    facts["warnings"] += findings.warnings
    return _opened(path, files, columns, folder, facts)


def _opened(
    path: Locations, files: list[File], columns: Sequence[str], folder: Path, facts: dict[str, Any]
) -> TextSource:
    texts = {name: Blobs(folder / str(number)) for number, name in enumerate(columns)}
    with np.load(folder / "numbers.npz") as archive:
        numbers = dict(archive)

    def look_up(rows: np.ndarray) -> Batch:
        batch = {name: objects([b.decode() for b in texts[name].read(rows)]) for name in texts}
        return batch | {name: array[rows] for name, array in numbers.items()}

    count, classes = len(numbers["row"]), tuple(facts["classes"])
    counts = [counted(count, "row"), counted(len(files), "file")]
    counts += [counted(len(classes), "class", classes)] if classes else []
    summaries = summarise(path, *counts, warnings=facts["warnings"])
    source = TextSource(count, look_up, facts["sha"], summaries=summaries)
    source.classes = classes
    return source


def _tidy(cell: str) -> bytes:
    return unicodedata.normalize("NFC", cell.strip().replace("\r\n", "\n")).encode()


def _label_column(table: TextTable, columns: Sequence[str], label: str | bool) -> str:
    if isinstance(label, str):
        return label
    others = [name for name in table.names if name not in map(column_name, columns)]
    found = others if len(others) == 1 else [name for name in others if name in LABEL_NAMES]
    if len(found) != 1:
        raise ConfigError(
            f"Can't tell which column of {table.file.path} holds the labels. It has "
            f"{', '.join(table.names)[:200]}. Name one as `label`."
        )
    return found[0]
