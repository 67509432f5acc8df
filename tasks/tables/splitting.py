"""The training, validation and test rows of a task whose data is a table."""

from collections.abc import Callable

from neurst_like.api.source import Source
from neurst_like.readers.splits import check_split
from neurst_like.tasks.common import split_of


def table_split(
    read: Callable[[str], Source], has: Callable[[str], bool], split: str, fraction: float
) -> Source | None:
    """As `split_of`, but asks `has` which splits there are.

    Reading the others takes what was learned from the training rows, so those must come first.
    """
    check_split(split)
    if split != "train" and has(split):
        return read(split)
    if split == "test":
        return None
    share = 0 if has("validation") else fraction
    return split_of(lambda name: read(name) if name == "train" else None, split, share)
