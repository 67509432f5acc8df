import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_table
from neurst_like.readers.text.columns import read_text_columns

MARKED = "text,split,y\na,train,1\nb,Test,2\nc,train,3\nd,dev,4\n"


def targets(path, **options):
    return everything(read_table(path, "y", **options))[1].tolist()


def test_a_test_file_beside_the_training_file_is_read_only_when_asked_for(tmp_path):
    for number, name in enumerate(("test", "train")):
        write(tmp_path / f"{name}.csv", f"x,y\n1,{number}\n")
    found = [targets(tmp_path, split=split) for split in (None, "train", "test", "all")]
    assert found == [[1], [1], [0], [0, 1]]
    with pytest.raises(ConfigError, match="no validation split"):
        targets(tmp_path, split="validation")


def test_a_column_gives_the_splits_and_is_no_feature(tmp_path):
    path = write(tmp_path / "t.csv", MARKED)
    assert [targets(path, split=x) for x in ("train", "validation", "test")] == [[1, 3], [4], [2]]
    assert list(everything(read_table(path, "y", split="train"))[0]) == ["text"]
    assert targets(path, split="train", categorical=["split"]) == [1, 2, 3, 4]
    texts = everything(read_text_columns(path, split="train", label=True))
    assert (texts["text"].tolist(), texts["row"].tolist()) == (["a", "c"], [2, 4])


def test_a_column_that_names_no_split_is_a_feature_and_a_mixed_one_is_refused(tmp_path):
    path = write(tmp_path / "t.csv", "split,y\nleft,1\nright,2\n")
    assert everything(read_table(path, "y", split="train"))[0]["split"].tolist() == [
        "left",
        "right",
    ]
    with pytest.raises(ConfigError, match="'split' has 'tset', which is no split"):
        targets(write(path, MARKED + "e,tset,5\n"), split="train")
