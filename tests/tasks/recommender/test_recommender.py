import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import Trainer
from neurst_like.errors import ConfigError
from neurst_like.tasks.recommender.task import RecommenderTask
from support.commands import train

PAIRS = [(user, item) for user in range(20) for item in range(10) if (user + item) % 5]


def table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def trained(task):
    optimizer = keras.optimizers.Adam(0.03)
    return Trainer(
        task, optimizer=optimizer, global_batch_size=64, train_steps=150, jit_compile=False
    ).train()


def recommended(task, model, tmp_path, *users):
    source = task.inputs(str(table(tmp_path / "new.csv", "user", [[user] for user in users])))
    return task.predict(model, source.read(np.arange(len(users))))


def test_ratings_are_learned_and_each_user_gets_unseen_items_by_their_scores(tmp_path):
    rows = [(user, item, 5 if user % 2 == item % 2 else 1) for user, item in PAIRS]
    task = RecommenderTask(table(tmp_path / "t.csv", "User,Item,Rating", rows), width=4, top_k=3)
    result = trained(task)
    assert result.metrics["rmse"] < 0.5
    found = recommended(task, result.model, tmp_path, "0", "1", "00")
    assert found["items"][:2] == [["0", "5", ""], ["9", "4", ""]]
    assert found["known_user"].tolist() == [True, True, False]
    names = {"user": np.array([[1]]), "item": np.array([[1, 6]])}  # Ids start from 1.
    np.testing.assert_allclose(found["scores"][0, :2], result.model(names)[0], rtol=1e-5)


def test_side_features_place_a_user_who_never_clicked(tmp_path):
    clicks = [(user, item) for user, item in PAIRS if user % 2 == item % 2]
    ages = [(user, 20 + 40 * (user % 2), ("even", "odd")[user % 2]) for user in range(22)]
    task = RecommenderTask(
        table(tmp_path / "t.csv", "user,item", clicks),
        rating=None,
        user_features=table(tmp_path / "users.csv", "user,age,kind", ages),
        width=4,
        l2=0.01,
        top_k=3,
        validation_fraction=0,
    )
    found = recommended(task, trained(task).model, tmp_path, "20", "21")
    assert [{int(item) % 2 for item in items} for items in found["items"]] == [{0}, {1}]


@pytest.mark.parametrize(
    ("header", "rows", "features", "message"),
    [
        ("user,movie,rating", [(1, 1, 5)], None, "no column 'item'"),
        ("user,item,rating", [(1, 1, 5), ("", 2, 3)], None, "'user' is empty at row 3"),
        ("user,item,rating", [(1, 1, 1), (2, 2, 1)], None, "RecommenderTask.rating = None"),
        ("user,item,rating", [(1, 1, 5)], [(1, 20), (1, 30)], "2 rows whose user is '1'"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(tmp_path, header, rows, features, message):
    side = features and table(tmp_path / "users.csv", "user,age", features)
    with pytest.raises(ConfigError, match=message):
        RecommenderTask(table(tmp_path / "t.csv", header, rows), user_features=side).build_model()


def test_test_rows_give_the_model_nothing(tmp_path):
    table(tmp_path / "train.csv", "user,item,rating", [(*pair, 1 + pair[0] % 2) for pair in PAIRS])
    table(tmp_path / "test.csv", "user,item,rating", [(0, 0, 5), ("new", 1, 5)])
    task = RecommenderTask(tmp_path)
    seen, test = (x.read(np.arange(len(x))) for x in map(task.data, ("train", "test")))
    assert (seen[1].max(), test[1].tolist(), test[0]["user"].tolist()) == (2, [5, 5], [1, 0])
    assert json.loads(task.assets()["recommender.json"])["offset"] == seen[1].mean(dtype=float)


def test_side_features_may_be_dates_and_their_columns_can_be_chosen(tmp_path):
    path = table(tmp_path / "t.csv", "user,item,rating", [(1, 1, 5), (2, 1, 3)])
    rows = [(1, "01/02/2024", 150, "a"), (2, "01/03/2024", 151, "b")]
    options = {"user_features": table(tmp_path / "u.csv", "user,joined,zip,note", rows)}
    options |= {"date_order": "mdy", "categorical": ["Zip"], "validation_fraction": 0}
    inputs = RecommenderTask(path, exclude=["note"], **options).build_model().input
    assert (inputs["user_numeric"].shape[-1], inputs["user_categorical"].shape[-1]) == (1, 1)
    with pytest.raises(ConfigError, match="No table of features has the column 'notes'"):
        RecommenderTask(path, exclude=["notes"], **options).build_model()


def test_an_export_agrees_with_predict_on_awkward_names(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["Jose\u0301", "Zoë", "ann", "Ann", "007", "m²"]
    rows = [(names[user % 6], item, 1 + item % 5) for user, item in PAIRS[:48]]
    table(tmp_path / "data.csv", "user,item,rating", rows)
    known, unknown = [*names, "José", "Zoe\u0308", "\xa0ann\u3000"], ["ANN", "7", "m2"]
    table(tmp_path / "new.csv", "user", [[name] for name in known + unknown])
    short = ["DATA='data.csv'", "STEPS=4", "WARMUP=2", "Trainer.jit_compile=False"]
    for command in (
        train("run", *short, "RecommenderTask.top_k=2", gin_file="configs/recommender.gin"),
        ["predict", "--model_dir=run", "--input=new.csv", "--output=out.npz"],
        ["export", "--model_dir=run"],
    ):
        assert (done := cli(*command)).status == 0, done.err
    predicted, export = np.load("out.npz"), tf.saved_model.load("run/export")
    served = export.serve(tf.constant(known + unknown))
    assert served["known_user"].numpy().tolist() == [True] * 9 + [False] * 3
    np.testing.assert_array_equal(served["known_user"], predicted["known_user"])
    np.testing.assert_allclose(served["scores"], predicted["scores"], rtol=1e-5)
    for name in ("user", "items"):
        texts = np.vectorize(bytes.decode)(served[name].numpy())
        np.testing.assert_array_equal(texts, predicted[name])
    with pytest.raises(tf.errors.InvalidArgumentError, match="user is empty"):
        export.serve(tf.constant(["ann", " "]))
