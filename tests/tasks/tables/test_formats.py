import datasets
import numpy as np
import pandas as pd

from neurst_like import Trainer
from neurst_like.tasks.tables.task import TableTask


def test_the_same_rows_in_any_format_train_to_one_hash(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "City": random.choice(["Oslo", "São Paulo", None], 40),
            "wind": np.where(np.arange(40) % 7, random.normal(size=40).round(6), np.nan),
            "rooms": random.integers(1, 5, 40),
            "day": pd.date_range("2024-01-01", periods=40, freq="29h"),
            "sold": random.random(40) < 0.5,
            "price": random.integers(1000, 9000, 40) / 8,
        }
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    (dataset := datasets.Dataset.from_pandas(frame)).save_to_disk(tmp_path / "saved")

    def trained(table):
        task = TableTask(table, "price", units=[4], validation_fraction=0)
        trainer = Trainer(task, global_batch_size=16, train_steps=4, jit_compile=False)
        return trainer.train().weights_sha256

    files = [tmp_path / name for name in ("t.csv", "t.jsonl", "t.xlsx", "saved")]
    [found] = set(map(trained, [*files, frame, dataset]))
    assert trained(frame.assign(rooms=frame["rooms"][::-1].to_numpy())) != found
