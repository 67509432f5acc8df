import pytest

from neurst_like.readers.files import File
from neurst_like.readers.splits import corpus_files, table_splits


def divided(choose, names):
    files = [File(f"/test/{name}", name.rpartition("/")[2], 1, 0) for name in names]
    parts = (choose(files, split) for split in ("train", "validation", "test"))
    return [[file.path.removeprefix("/test/") for file in part] for part in parts]


@pytest.mark.parametrize(
    "parts",
    [
        [["corpus.txt"], ["val.txt"], ["test.txt"]],
        [["wiki.txt"], ["wiki.valid.txt"], ["test_2016_flickr.en"]],
        [["corpus.en"], ["newsdev2016.en"], ["newstest2014.en", "tst2013.en"]],
        [["a.txt"], [], ["test/a.txt", "Test set/b.txt"]],
        [["Emma.txt", "The Turing Test.txt"], [], []],
        [["test.txt"], [], []],
    ],
)
def test_held_out_texts_are_known_by_name_though_none_says_train(parts):
    assert divided(corpus_files, [name for part in parts for name in part]) == parts


@pytest.mark.parametrize(
    "parts",
    [
        [["train.csv"], ["val.csv"], ["test.csv"]],
        [["sales.csv"], [], ["sales test.csv"]],
        [["train/a.csv"], [], ["test/a.csv"]],
        [["split=train/part-0"], [], ["split=test/part-0"]],
        [["env=prod/part-0", "env=test/part-0"], [], []],
        [[], [], ["test-0.parquet", "test-1.parquet"]],
        [["blood_test_1.csv", "blood_test_2.csv"], [], []],
    ],
)
def test_held_out_tables_are_known_by_name(parts):
    assert divided(table_splits, [name for part in parts for name in part]) == parts
