"""Tables in memory, and the folders that Hugging Face saves."""

import datasets
import grain
import pandas as pd
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_images, read_table
from neurst_like.readers.text.columns import read_text_columns
from neurst_like.tasks.recommender.task import RecommenderTask
from neurst_like.tasks.tables.task import TableTask

CSV = "city,wind,day,price\nZürich,1.234,2024-01-31,1200\nOslo,,2024-02-01,-3\n,0.25,,7\n"


@pytest.fixture
def frame(tmp_path):
    return pd.read_csv(write(tmp_path / "t.csv", CSV), parse_dates=["day"])


def dataset(frame):
    return datasets.Dataset.from_pandas(frame)


def saved(data, folder, **options):
    data.save_to_disk(folder / "saved", **options)
    return folder / "saved"


def with_leftovers(frame, folder):
    saved(dataset(frame), folder, num_shards=3)
    datasets.load_from_disk(path := saved(dataset(frame), folder)).map(lambda _: {"price": 0})
    assert len(list(path.glob("*.arrow"))) == 5
    return path


def with_class_ids(frame):
    names = datasets.ClassLabel(names=["Oslo", "Zürich"])
    return dataset(frame.assign(city=[1, 0, -1])).cast_column("city", names)


def with_hidden_column(frame):
    return dataset(frame.assign(leak=frame["price"])).with_format("numpy", list(frame))


def feather(frame, folder):
    frame.to_feather(folder / "t.feather")
    return folder / "t.feather"


SAME = {
    "a frame": lambda frame, _: frame,
    "a frame of pandas's own types": lambda frame, _: frame.convert_dtypes(),
    "a frame of objects": lambda frame, _: frame.astype(object),
    "categories": lambda frame, _: frame.astype({"city": "category"}),
    "an index with a name": lambda frame, _: frame.set_index("city"),
    "an index with none": lambda frame, _: frame.set_axis([7, 3, 5]),
    "text among numbers": lambda frame, _: frame.assign(wind=[1.234, "n/a", "0,25"]),
    "two frames": lambda frame, _: [frame[:1], frame[1:]],
    "a dataset": lambda frame, _: dataset(frame.set_axis([7, 3, 5])),
    "a selection": lambda frame, _: dataset(frame[::-1]).select([2, 1, 0]),
    "a transform": lambda frame, _: dataset(frame.assign(price=-frame["price"])).with_transform(
        lambda batch: batch | {"price": [-price for price in batch["price"]]}
    ),
    "class ids": lambda frame, _: with_class_ids(frame),
    "a hidden column": lambda frame, _: with_hidden_column(frame),
    "a folder": lambda frame, folder: saved(dataset(frame), folder, num_shards=2),
    "a folder with leftovers": with_leftovers,
    "a folder with class ids": lambda frame, folder: saved(with_class_ids(frame), folder),
    "a folder with a hidden column": lambda frame, to: saved(with_hidden_column(frame), to),
    "Feather": feather,
    "Grain": lambda frame, _: grain.MapDataset.source(frame.to_dict("records")),
}


@pytest.mark.parametrize("name", SAME)
def test_it_gives_the_same_table_as_a_csv(name, frame, tmp_path):
    found = read_table(SAME[name](frame, tmp_path), "price")
    assert found.fingerprint() == read_table(tmp_path / "t.csv", "price").fingerprint()


def test_a_changed_frame_is_read_again(frame):
    read_table(frame, "price")
    frame.loc[1, "price"] = 4
    assert everything(read_table(frame, "price"))[1].tolist() == [1200, 4, 7]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_dataset_dict_keeps_its_splits(is_saved, frame, tmp_path):
    splits = datasets.DatasetDict(train=dataset(frame), test=dataset(frame[:1]))
    task = TableTask(
        saved(splits, tmp_path) if is_saved else splits, "price", validation_fraction=0
    )
    assert [len(task.data(split)) for split in ("train", "test")] == [3, 1]


def test_a_missing_shard_is_named(frame, tmp_path):
    folder = saved(dataset(frame), tmp_path, num_shards=2)
    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ConfigError, match=r"data-00001-of-00002\.arrow is missing"):
        read_table(folder)


def test_a_fault_is_named_with_its_place(frame):
    with pytest.raises(ConfigError, match="the DataFrame, row 2, column 'price': 'cheap'"):
        read_table(frame.assign(price=[1, "cheap", 3]), "price")
    for lists in [[1], [2], [3]], [[1], "a", 3]:
        with pytest.raises(ConfigError, match=r"'tags' holds .*list"):
            read_table(frame.assign(tags=lists))
    with pytest.raises(ConfigError, match="must be a path here, not a DataFrame"):
        read_images(frame)


def test_texts_and_their_labels_come_from_a_dataset():
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"])
    )
    rows = datasets.Dataset.from_dict({"text": ["oh", "ah"], "label": [0, 1]}, features)
    source = read_text_columns(rows, label=True)
    assert [source.classes[i] for i in everything(source)["label"]] == ["sad", "glad"]


def test_a_recommender_takes_frames():
    ratings = pd.DataFrame({"user": [1, 2, 2], "item": ["a", "a", "b"], "rating": [1, 5, 3]})
    users = pd.DataFrame({"user": [1, 2], "age": [30, 40]})
    task = RecommenderTask(ratings, user_features=users, validation_fraction=0)
    assert everything(task.data("train"))[0]["user"].tolist() == [1, 2, 2]
