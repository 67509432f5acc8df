"""Tables, in files or in memory, as sources of raw values."""

import collections
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurst_like.api.source import Batch
from neurst_like.errors import ConfigError
from neurst_like.readers.files import File
from neurst_like.readers.indexed import Indexed, objects
from neurst_like.readers.splits import table_splits
from neurst_like.readers.store import DiskArray, cached, key_of
from neurst_like.readers.summary import (
    HELD_BACK,
    Findings,
    TableSummary,
    near_twins,
    of_table,
    summarise,
)
from neurst_like.readers.tables import cells, times
from neurst_like.readers.tables.columns import table_files
from neurst_like.readers.tables.conversion import Conversion
from neurst_like.readers.tables.held import Tables, held
from neurst_like.readers.tables.parts import files_of
from neurst_like.readers.tables.schema import TableSchema


def read_table(
    path: Tables,
    target: str | None = None,
    *,
    numeric: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    classify: bool | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    merge_spellings: bool | None = None,
    date_order: str | None = None,
    header: bool | None = None,
    split: str | None = None,
    schema: TableSchema | None = None,
) -> Indexed:
    """Gives `({column: values}, targets)`, or only the dict if there is no `target`.

    Numbers are float32, or float64 where that would spoil them, and NaN where empty. Dates are
    float64 seconds since 1970. Categories are normalised strings, "" where empty.
    With both `numeric` and `categorical`, only those columns are read. Otherwise the kind of
    every other column not in `exclude` is inferred, as is the target's unless `classify` is set.
    With a `schema`, nothing is inferred: the table is read as the schema's own was.
    docs/data.md describes the other options.
    """
    _require_one_of(decimal=(decimal, ".", ","), date_order=(date_order, *times.ORDERS))
    _require_one_of(merge_spellings=(merge_spellings, True, False), header=(header, True, False))
    if schema:
        numeric, categorical, exclude = schema.numeric, schema.categorical, ()
        classify, merge_spellings = bool(schema.classes), schema.merge_spellings
    target = cells.column_name(target) if target else None
    given = [
        (column_names(numeric), False),
        (column_names(categorical), True),
        (column_names(target), classify),
    ]
    listed = collections.Counter(
        x for names, _ in [*given, (column_names(exclude), None)] for x in names
    )
    if twice := [name for name, count in listed.items() if count > 1]:
        raise ConfigError(
            f"The column '{twice[0]}' is named twice among `target`, `numeric`, `categorical` "
            "and `exclude`. Name it once."
        )
    kinds = {name: is_category for names, is_category in given for name in names}
    unused = column_names(exclude) if numeric is None or categorical is None else None
    findings, path = Findings(), held(path)
    files = _chosen(table_files(path, findings), split, kinds, target, encoding, findings)
    options = decimal, encoding, merge_spellings, date_order, header
    conversion = Conversion(target, kinds, unused, *options)
    if schema:
        conversion.dates, conversion.precise = schema.dates, list(schema.origins)
        conversion.precise += [target] if target and schema.target_origin is not None else []
    key = key_of([*files.items()], conversion)
    folder, built = cached("table", key, lambda to: conversion.run(files, to))
    facts, dates = built["facts"], built["dates"]
    count, values_of = facts["rows"], _stored(folder, facts)

    def look_up(rows: np.ndarray) -> Batch:
        values = values_of(rows)
        return (values, values.pop(target)) if target else values

    def places() -> dict[str, np.ndarray]:
        row = {"row": np.fromfile(folder / "numbers", np.int64)}
        names = objects([file.name for file in files])
        return {"file": names.repeat(built["counts"])} | row if len(files) > 1 else row

    said = findings.warnings + built["warnings"] + near_twins(facts["categories"])
    [told] = summarise(path, *of_table(facts, len(files), target, dates), warnings=said)
    summary = TableSummary(
        **vars(told), dates=(*dates.items(),), merged=merge_spellings is not False
    )
    return Indexed(count, look_up, key_of(facts, target), summaries=[summary], places=places)


def has_split(path: Tables, split: str, names: Sequence[str], encoding: str | None) -> bool:
    """Whether `read_table` finds rows of `split`. `names` are some of the columns that it reads."""
    return bool(files_of(table_files(path), split, column_names(names), encoding))


def _chosen(
    files: list[File],
    split: str | None,
    names: Collection[str],
    target: str | None,
    encoding: str | None,
    findings: Findings,
) -> dict[File, str | None]:
    if split == "all" or not (split or target):
        return dict.fromkeys(files)
    if split:
        chosen = files_of(files, split, names, encoding)
    else:  # Rows with targets are read to be trained on.
        chosen = dict.fromkeys(table_splits(files, "train") or files)
        for file in (file for file in files if file not in chosen):
            findings.add(HELD_BACK, file.path)
    if not chosen:
        raise ConfigError(
            f"There is no {split} split in {files[0].path} or beside it. Name a file for it, "
            f"such as {split}.csv, or mark its rows in a column `split`."
        )
    return chosen


def _stored(folder: Path, facts: dict[str, Any]) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Reads rows that `Conversion` wrote."""
    precise = set(facts.get("precise", ()))
    ends = np.cumsum([1 + (name in precise) for name in facts["columns"]]).tolist()
    stored = DiskArray(folder / "rows", np.int32, (facts["rows"], ends[-1]))
    words = {name: objects(found) for name, found in facts["categories"].items()}

    def column(name: str, parts: np.ndarray, end: int) -> np.ndarray:
        if name in precise:
            return parts[end - 2 : end].T.flatten().view(np.float64)
        return words[name][parts[end - 1]] if name in words else parts[end - 1].view(np.float32)

    def read(rows: np.ndarray) -> dict[str, np.ndarray]:
        parts = stored.read(rows).T.copy()
        return {x: column(x, parts, end) for x, end in zip(facts["columns"], ends, strict=True)}

    return read


def _require_one_of(**options: tuple[Any, ...]) -> None:
    """Each option comes as its value, and then the values other than None that it may have."""
    for name, (value, *allowed) in options.items():
        if value not in (None, *allowed):
            raise ConfigError(f"`{name}` is {value!r}. Give {' or '.join(map(repr, allowed))}.")


def column_names(names: Sequence[str] | None) -> list[str]:
    return sorted(map(cells.column_name, [names] if isinstance(names, str) else names or ()))
