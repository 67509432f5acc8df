"""release_0_1/ holds a run of that release, its data, and what it predicted for new.csv.

It took dates for categories and Unix times for float32, and held rows out of train.csv and
test.csv together.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from neurst_like.readers import TableSchema


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("release_0_1"), tmp_path / "copy"))


@pytest.mark.usefixtures("stored")
def test_it_predicts_and_exports_as_it_did(cli):
    assert cli("predict", "--model_dir=run", "--input=new.csv", "--output=now.csv").status == 0
    then, now = (np.loadtxt(x, delimiter=",", skiprows=1) for x in ("predicted.csv", "now.csv"))
    np.testing.assert_allclose(now, then, rtol=1e-6)
    assert cli("export", "--model_dir=run").status == 0
    given = {"day": ["01/02/2024", "09/02/2024"], "kind": [" oslo", "Rome"]}
    given["stamp"] = [1700000501.0, np.nan]
    export = tf.saved_model.load("run/export")
    served = export.serve({name: tf.constant(cells) for name, cells in given.items()})
    np.testing.assert_allclose(served["prediction"], then[:, 1], rtol=1e-6)


@pytest.mark.usefixtures("stored")
def test_it_is_scored_only_on_the_rows_that_it_held_out(cli):
    assert cli("evaluate", "--model_dir=run", "--output=scores.json").status == 0
    then = json.loads(Path("run/result.json").read_text())["metrics"]
    assert json.loads(Path("scores.json").read_text()) == pytest.approx(then, rel=1e-4)
    assert "has no test data" in cli("evaluate", "--model_dir=run", "--split=test").err
    with open("data/train.csv", "a") as file:
        file.write("01/02/2024,1700000000,Rome,1\n")
    assert "changed since the run was trained" in cli("evaluate", "--model_dir=run").err


@pytest.mark.usefixtures("stored")
def test_it_resumes(cli):
    done = cli("train", "--model_dir=run", "--gin_file=run/config.gin", "--gin_param=STEPS=6")
    assert (done.status, "Resuming from step 4." in done.out) == (0, True), done.err


def test_a_schema_of_that_release_still_takes_thousands_for_decimals():
    schema = TableSchema([], [], [], ["c"], [["1", "2.5", "3.125"]])
    ids = schema.encode({"c": np.array(["1,000", "2.500", "3,125", "4,000"])})["categorical"]
    assert ids[:, 0].tolist() == [1, 2, 3, 0]
