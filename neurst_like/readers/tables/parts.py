"""Which files of a table hold a split: by their names, or by a column `split` in them."""

from collections.abc import Collection

from neurst_like.readers import splits
from neurst_like.readers.files import File
from neurst_like.readers.store import cached, key_of
from neurst_like.readers.tables.columns import TableFile


def files_of(
    files: list[File], split: str, expected: Collection[str], encoding: str | None
) -> dict[File, str | None]:
    """The files that hold `split`. Each has `split` if it holds other rows too, or else None.

    Args:
        expected: Names of columns that are wanted, and so don't name the splits.
    """
    splits.check_split(split)
    named, unnamed = splits.table_splits(files, split), splits.table_splits(files, "train")

    def survey(_: object) -> list[list[str]]:
        return [TableFile(file, expected, encoding).splits() for file in unnamed]

    _, found = cached("splits", key_of(unnamed, sorted(expected), encoding), survey)
    marked = {file: held for file, held in zip(unnamed, found, strict=True) if held}
    chosen = {file: None for file in named if file not in marked}
    return chosen | {file: split for file, held in marked.items() if split in held}
