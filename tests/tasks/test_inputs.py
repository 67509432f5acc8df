"""`predict --input` for the tasks that take any arrays."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import ConfigError, SupervisedTask
from neurst_like.data.arrays import ArraySource
from neurst_like.readers import read_table

X = np.arange(6, dtype=np.float32).reshape(3, 2)
NAMED = {"Wind Speed": X[:, :1], "city": np.array(["a", "b", "c"]), "id": np.int32([7, 8, 9])}


def read(path, like):
    source = SupervisedTask(keras.Sequential, "mse", (like, X)).inputs(str(path))
    (x,) = source.read(np.arange(len(source)))
    keras.tree.map_structure(lambda a, b: np.testing.assert_equal(a, b.tolist()), x, like)
    return x


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / "cache"))


def test_one_input_is_an_array_or_all_the_columns_in_their_order(tmp_path):
    np.save("x.npy", X.astype(np.float64))
    np.savez("only.npz", X)
    np.savez("labelled.npz", y=X[:, 0], x=X)
    (tmp_path / "x.csv").write_text("z,a\n0,1\n2,3\n4,5\n")
    for name in ("x.npy", "only.npz", "labelled.npz", "x.csv"):
        assert read(name, X).dtype == np.float32


def test_named_inputs_are_found_by_name_and_others_by_order(tmp_path):
    np.savez("x.npz", spare=X, **NAMED)
    (tmp_path / "x.csv").write_text("id,wind_speed,spare,city\n7,0,x,a\n8,2,x,b\n9,4,x,c\n")
    for name in ("x.npz", "x.csv"):
        assert read(name, NAMED)["id"].dtype == np.int32
    np.savez("two.npz", z=X, a=X[:, 0])
    assert len(read("two.npz", (X, X[:, 0]))) == 2


@pytest.mark.parametrize("kind", ["arrays", "table"])
def test_text_reaches_the_model_as_it_did_in_training(tmp_path, kind):
    cities = ["Paris", "S\u00e3o  Paulo", "\u0392\u039f\u039b\u039f\u03a3", "k\u03c3", "1.50"]
    rows = "".join(f"{city},{number}\n" for number, city in enumerate(cities))
    (tmp_path / "x.csv").write_text("city,y\n" + rows, encoding="utf-8")
    train = ArraySource(({"city": np.array(cities, object)}, np.arange(5.0)))
    if kind == "table":
        train = read_table("x.csv", "y", categorical=["city"])
    seen = train.read(np.arange(5))[0]["city"].tolist()
    assert (seen == cities) == (kind == "arrays")

    city = keras.Input((), dtype="string", name="city")
    model = keras.Model({"city": city}, keras.layers.StringLookup(vocabulary=seen)(city))
    task = SupervisedTask(lambda: model, "mse", train)
    assert task.inputs("x.csv").read(np.arange(5))[0]["city"].tolist() == seen
    serve = task.serving(model) or model
    assert serve({"city": tf.constant(cities)}).numpy().tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("text", "like", "words"),
    [
        ("a,b,y\n1,2,3\n", X, r"3 columns \(a, b, y\), and the model takes 2"),
        ("a,b\n1,2.5\n", X.astype(int), "2.5"),
        ("a,b\n1,9007199254740993\n", X.astype(int), "too large"),
        ("id,city\n1,a\n", NAMED, "no column 'wind_speed'"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, text, like, words):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(ConfigError, match=words):
        read("x.csv", like)


def test_arrays_that_do_not_fit_are_refused(tmp_path):
    np.save("cube.npy", np.ones((3, 2, 2)))
    np.savez("two.npz", a=X, b=X)
    (tmp_path / "text.npy").write_text("a,b")
    for name, words in {"cube.npy": "shape", "two.npz": "'x'", "text.npy": "not a .npy"}.items():
        with pytest.raises(ConfigError, match=words):
            read(name, X)
