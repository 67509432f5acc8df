import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_table
from neurst_like.readers.tables.columns import holds_tables
from neurst_like.readers.text.columns import read_text_columns

CSV = "city,wind,price\nZürich,1.234,1200\nOslo,,-3\nOslo,0.25,7\n"
RECORDS = [
    {"city": "Zürich", "wind": 1.234, "price": 1200},
    {"price": -3, "city": "Oslo"},
    {"city": "Oslo", "wind": 0.25, "price": 7},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAME = {
    "plain.jsonl": LINES,
    "lines.json": LINES,
    "list.json": json.dumps(RECORDS),
    "list.jsonl": json.dumps(RECORDS),
    "one_long_line.json": "[" + " " * 3_000_000 + json.dumps(RECORDS, ensure_ascii=False)[1:],
    "indented.json": "\n" + json.dumps(RECORDS, indent=1, ensure_ascii=False),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "null.ndjson": LINES.replace('"price": -3', '"price": -3, "wind": null'),
    "nan.jsonl": LINES.replace('"price": -3', '"price": -3, "wind": NaN'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
}
BROKEN = {
    "cut.jsonl": (LINES[:-5], "line 3 is not JSON"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-5], "line 14 is not JSON"),
    "deep.jsonl": ("[" * 50_000, "nested too deeply"),
    "rows.jsonl": ("[1, 2]\n", "line 1 is not a JSON object"),
    "nested.jsonl": (LINES.replace("0.25", "[1]"), "line 3: 'wind' holds a JSON list"),
    "text.json": (json.dumps(RECORDS).replace("-3", '"cheap"'), "record 2, column 'price'"),
    "half.jsonl": (LINES.replace("Oslo", r"\ud83d"), "line 2: 'city' has half of a character"),
    "empty.jsonl": ("\n", "is empty"),
}


@pytest.mark.parametrize("name", SAME)
def test_records_give_the_same_table_as_a_csv(name, tmp_path):
    expected = read_table(write(tmp_path / "t.csv", CSV), target="price")
    found = read_table(write(tmp_path / name, SAME[name]), target="price")
    assert found.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_is_named_with_its_place(name, tmp_path):
    content, message = BROKEN[name]
    with pytest.raises(ConfigError, match=message):
        read_table(write(tmp_path / name, content), target="price")


def test_prompts_in_json_lines_are_not_taken_for_plain_text(tmp_path):
    write(tmp_path / "pairs.jsonl", json.dumps({"prompt": "1 +\n1", "answer": 2, "tags": []}))
    write(tmp_path / "dataset_info.json", "{}")
    assert holds_tables(tmp_path)
    batch = read_text_columns(tmp_path, ["prompt", "answer"]).read([0])
    assert (batch["prompt"][0], batch["answer"][0]) == ("1 +\n1", "2")


def test_json_beside_a_csv_is_passed_over(tmp_path):
    write(tmp_path / "t.csv", CSV)
    write(tmp_path / "log.jsonl", LINES)
    assert len(read_table(tmp_path, target="price")) == 3


def test_a_stored_number_keeps_its_point_beside_text_with_a_comma(tmp_path):
    path = write(tmp_path / "t.json", json.dumps([{"x": 1.234}, {"x": "2,5"}]))
    assert read_table(path).read([0, 1])["x"].tolist() == pytest.approx([1.234, 2.5])


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_nested_cell_gives_its_json_if_that_is_asked_for(kind, tmp_path):
    records = [{"messages": [{"role": "user", "content": "é", "weight": 0.5, "turn": 1}]}]
    path = write(tmp_path / f"t.{kind}", json.dumps(records[0]))
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    [cell] = read_text_columns(path, ["messages"], nested=True).read([0])["messages"]
    assert cell == json.dumps(records[0]["messages"])
    with pytest.raises(ConfigError, match="neither a number nor text"):
        read_text_columns(path, ["messages"])
