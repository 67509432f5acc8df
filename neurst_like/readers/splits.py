"""Tells from its name which split a file or folder holds."""

import os
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from neurst_like.errors import ConfigError
from neurst_like.readers.files import File

_Item = TypeVar("_Item")

_SPELLINGS = {
    "train": ("train", "training", "trainset"),
    "validation": ("validation", "val", "valid", "dev", "eval", "newsdev", "devset", "valset"),
    "test": ("test", "testing", "t10k", "tst", "newstest", "devtest", "testset"),
}
_OTHER_PARTITION = re.compile(r"(?i)(?:^|/)(?!split=|subset=)[^/=]+=[^/]*(?=/)")
_PLAIN_WORDS = ("set", "data", "images", "seg")
SPLIT_OF_WORD = {word: split for split, words in _SPELLINGS.items() for word in words}


def words(name: str) -> list[str]:
    return re.findall(r"t10k|[a-z]+", name.lower())


def split_in(name: str) -> str | None:
    """The split that `name` mentions last, if it mentions one."""
    return next((SPLIT_OF_WORD[w] for w in reversed(words(name)) if w in SPLIT_OF_WORD), None)


def folder_split(folder: str) -> str | None:
    """Stricter than `split_in`, since `train_station` is a class and `seg_train` is not."""
    found = [word for word in words(folder) if word not in _PLAIN_WORDS]
    return SPLIT_OF_WORD.get(found[0]) if len(found) == 1 else None


def check_split(split: str | None) -> None:
    if split is not None and split not in _SPELLINGS:
        raise ConfigError(f"The split is {split!r}. Give 'train', 'validation' or 'test'.")


def select(
    items: Sequence[_Item],
    split: str | None,
    split_of: Callable[[_Item], str | None],
    describe: Callable[[_Item], str],
) -> list[_Item]:
    """The items of `split`, or all for None. Where none names a split, all are for training."""
    if split is None:
        return list(items)
    splits = [split_of(item) for item in items]
    if "train" in splits and None in splits:
        raise ConfigError(
            f"{describe(items[splits.index(None)])} belongs to no split, though others do. "
            "Mark it as train, validation or test, or remove it."
        )
    return [item for item, its in zip(items, splits, strict=True) if (its or "train") == split]


def corpus_files(files: Sequence[File], split: str) -> list[File]:
    """The files of `split`. Where none says `train`, those that name no split are for training.

    A text's title may have any word, so then `The Turing Test.txt` names no split.
    """
    divided = any(split_in(file.name) == "train" for file in files)
    return _files_of(files, split, split_in if divided else _split_as_label)


def table_splits(files: Sequence[File], split: str) -> list[File]:
    """The files of `split`. Of Spark's folders, only `split=test/` says so, and not `env=test/`."""
    return _files_of(files, split, lambda name: split_in(_OTHER_PARTITION.sub("", name)))


def _files_of(
    files: Sequence[File], split: str, split_of_name: Callable[[str], str | None]
) -> list[File]:
    """A lone file is for training, and so is a set such as `blood_test_1`, `blood_test_2`."""
    # From the folder that they share, since a list may name `train/a.csv` and `test/a.csv`.
    paths = [file.path for file in files]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath spoils URLs)
    named = {file: split_of_name(file.path[shared:]) for file in files}
    shards = len(files) > 1 and all(split_in("".join(words(f.name)[:1])) for f in files)
    alike = len(set(named.values())) == 1 and not shards
    return select(files, split, lambda file: None if alike else named[file], lambda file: file.path)


def _split_as_label(name: str) -> str | None:
    """The split of `test.txt`, `test/a.txt`, `wiki.test.txt` or `test_2016.en`, but no title's."""
    parts = name.removesuffix(".gz").split("/")
    labels = [part for part in parts if " " not in part and len(words(part)) <= 3]
    return split_in("/".join([*labels, *filter(folder_split, parts)]))


def tables_with(tables: Sequence[File], split: str | None) -> list[File]:
    """The listings that may have rows of `split`. A test table often lacks labels, so stays shut.

    A training table is opened for every split, since a column in it may hold some rows out.
    """
    return [t for t in tables if split is None or split_in(t.name) in (None, "train", split)]
