"""An export prepares input as `predict` does."""

import csv
import json
import random
import sys

import numpy as np
import pytest
import tensorflow as tf

from neurst_like.readers import TableSchema
from neurst_like.tasks.tables import serving
from support.commands import train

KINDS = [
    "plain",
    "m²",
    "µg",
    "Sa\u0303o Paulo",
    "Acme™",
    "\uff21\uff22",
    "ΟΔΟΣ",
    "1,000",
    "1",
    "2.5",
]
NEW_KINDS = [
    *KINDS,
    " PLAIN\xa0",
    "São  Paulo",
    "m2",
    "1.0",
    "2,50",
    "οδοσ",
    "pla\u200bin",
    "new",
    "",
]
NEW_DAYS = ["01/02/2024", "2024-02-01T13:30:00+01:00", " 1 FEB 2024 1:30 pm", "", "NA"]


def write(path, rows):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("Kind", "Day", "stamp", "size", "price"), *rows])


def test_an_export_agrees_with_predict_on_awkward_input(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        "data.csv",
        [
            (KINDS[n % 10], f"{1 + n % 28}/01/2024 {n % 24}:00", 1_700_000_000 + n, n / 7, n % 10)
            for n in range(200)
        ],
    )
    new = [
        (kind, NEW_DAYS[n % 5], 1_700_000_001 + n if n % 4 else np.nan, n if n % 3 else np.nan, 0)
        for n, kind in enumerate(NEW_KINDS)
    ]
    write("new.csv", new)
    columns = ["TableTask.target='price'", "TableTask.categorical=None", "TableTask.exclude=[]"]
    short = ["DATA='data.csv'", "STEPS=20", "WARMUP=2", "Trainer.jit_compile=False"]
    for command in (
        train("run", *columns, *short, gin_file="configs/bike_sharing.gin"),
        ["predict", "--model_dir=run", "--input=new.csv", "--output=out.jsonl"],
        ["export", "--model_dir=run"],
    ):
        assert (done := cli(*command)).status == 0, done.err
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    export = tf.saved_model.load("run/export")
    kind, day, stamp, size, _ = zip(*new, strict=True)
    given = {"kind": tf.constant(kind), "day": tf.constant(day)}
    given |= {"stamp": np.float64(stamp), "size": np.float32(size)}
    served = export.serve(given)["prediction"]
    np.testing.assert_allclose(served, [json.loads(x)["prediction"] for x in lines], atol=1e-5)
    assert len(set(served.numpy())) == len(new)

    for name, value, message in (
        ("day", tf.constant(["31/02/2024"] * len(new)), "day takes a date"),
        ("size", np.full(len(new), np.inf, np.float32), "size is not finite"),
        ("kind", tf.constant(["é".encode("cp1252")] * len(new)), "UTF-8"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            export.serve(given | {name: value})


@pytest.mark.parametrize("merge", [True, False])
def test_any_text_gets_the_id_that_the_schema_gives_it(merge):
    draw = random.Random(0)
    alphabet = (
        "aAeE10.,-  \t\xa0\x1c\x85\u200b\u2212\u0301\u0323\u0307ΣσςİẞéÅ²™ﬁ\u1100\u1161가\u3000"  # noqa: RUF001
    )
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(6))) for _ in range(3000)]
    texts += [f"a{x}" for x in map(chr, range(sys.maxunicode)) if x.isspace() or x != x.lower()]
    key = TableSchema([], [], [], [], [], merge_spellings=merge).key
    words = sorted({*map(key, texts)} - {""})
    schema = TableSchema([], [], [], ["c"], [words], merge_spellings=merge, version=2)
    expected = [schema.ids[0].get(key(text), 0) for text in texts]
    served = serving.encoded(schema, {"c": tf.constant(texts)})["categorical"]
    assert served[:, 0].numpy().tolist() == expected
