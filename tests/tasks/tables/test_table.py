import keras
import numpy as np
import pytest
import tensorflow as tf

from neurst_like import Trainer
from neurst_like.tasks.tables.task import TableTask


def table(tmp_path, header, rows):
    path = tmp_path / "table.csv"
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def trained(task):
    return Trainer(task, global_batch_size=32, train_steps=200, jit_compile=False).train()


def test_a_target_far_from_zero_is_learned_and_scored_in_its_own_units(tmp_path):
    x = np.random.default_rng(0).uniform(1000, 1010, 200)
    task = TableTask(table(tmp_path, "x,y", zip(x, 1e5 + 3 * x, strict=True)), "y", units=[32])
    result = trained(task)
    batch = task.data("validation").read(np.arange(40))
    y = batch[1].astype(np.float64)
    errors = task.predict(result.model, batch)["prediction"] - y
    assert result.metrics["r2_score"] == pytest.approx(1 - np.mean(errors**2) / y.var(), abs=1e-3)
    assert result.metrics["r2_score"] > 0.9
    assert result.metrics["mae"] == pytest.approx(np.abs(errors).mean(), rel=0.01)
    empty = task.serving(result.model)({"x": tf.constant([np.nan])})["prediction"]
    assert float(empty[0]) == pytest.approx(1e5 + 3 * x.mean(), abs=3)


def test_a_text_target_is_classified_and_an_export_tidies_categories(tmp_path):
    rows = [("New York", "us"), ("Malmö", "se"), ("2.5", "none of these")] * 20
    task = TableTask(table(tmp_path, "City,country", rows), "country", units=[32])
    result = trained(task)
    assert result.metrics["accuracy"] == 1
    cities = tf.constant([" NEW  york", "MALMÖ", "2.50", "Atlantis", ""])
    served = task.serving(result.model)({"city": cities})
    assert served["class"].numpy().tolist()[:3] == [b"us", b"se", b"none of these"]
    np.testing.assert_allclose(served["probabilities"][3], served["probabilities"][4], rtol=1e-5)


def test_dates_and_unix_times_are_learned_from_and_predicted(tmp_path):
    days = np.datetime64("2024-01-01") + np.arange(200)
    rows = [(day, 1_700_000_000 + n + 100 * (n % 7 > 4)) for n, day in enumerate(days)]
    task = TableTask(table(tmp_path, "day,stamp", rows), "stamp", units=[64])
    optimizer = keras.optimizers.Adam(0.01)
    options = {"global_batch_size": 32, "train_steps": 300, "jit_compile": False}
    result = Trainer(task, optimizer=optimizer, **options).train()
    assert result.metrics["r2_score"] > 0.98
    served = task.serving(result.model)({"day": tf.constant(days.astype(str))})["prediction"]
    assert np.abs(served.numpy() - [stamp for _, stamp in rows]).mean() < 8


@pytest.mark.parametrize("names", [("train", "test"), ("data", "val", "test")])
def test_files_named_for_other_splits_are_not_trained_on(tmp_path, names):
    for number, name in enumerate(names):
        (tmp_path / f"{name}.csv").write_text("x,y\n" + f"1,{number}\n" * 10)
    task = TableTask(tmp_path, "y")
    sources = [task.data(split) for split in ("train", "validation", "test")]
    found = [source.read(np.arange(len(source)))[1].tolist() for source in sources]
    assert found == (
        [[0] * 8, [0] * 2, [1] * 10] if "train" in names else [[n] * 10 for n in range(3)]
    )


def test_a_table_read_by_its_saved_schema_is_the_same_data(tmp_path):
    rows = [(f"{n + 1}/01/2024", 10**9 + n, "AB"[n % 2], "", 10**9 - n) for n in range(20)]
    path = table(tmp_path, "day,stamp,kind,blank,y", rows)
    first, resumed = TableTask(path, "y"), TableTask(path, "y")
    resumed.use_assets(first.assets())
    assert resumed.assets() == first.assets()
    assert resumed.data("train").fingerprint() == first.data("train").fingerprint()
