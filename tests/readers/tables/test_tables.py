import dataclasses
import datetime
import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema, hold_out, read_table

CLEAN = "city,wind speed,price\nZürich,1.5,1200\nOslo,,-3\nOslo,0.25,7\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
UNTIDY = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "separator line": "sep=;\n" + SEMICOLONS,
    "title": "Prices, 2024\n\n" + CLEAN,
    "padded title": "Prices;;\nMade by;Ann;\n;;\n" + SEMICOLONS,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n  \n"),
    "comment": CLEAN + "# checked\n",
    "header case and spaces": CLEAN.replace("city,wind speed,price", " City , WIND_Speed,Price "),
    "value case and spaces": CLEAN.replace("Oslo,,", " OSLO , ,"),
    "decomposed accent": CLEAN.replace("ü", "u\u0308"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "pandas index": ",city,wind speed,price\n0,Zürich,1.5,1200\n1,Oslo,,-3\n2,Oslo,0.25,7\n",
    "repeated header": CLEAN.replace("-3\n", "-3\ncity,wind speed,price\n"),
    "marker for empty": CLEAN.replace(",,", ",N/A,"),
    "minus sign": CLEAN.replace("-", "\u2212"),
}
BROKEN = {
    "text in numbers": (CLEAN.replace("-3", "cheap"), "line 3, column 'price': 'cheap'"),
    "units": ("kg,price\n1 kg,1\n2 kg,2\n", "line 2, column 'kg'"),
    "infinity": (CLEAN.replace("1.5", "1e99"), "line 2, column 'wind_speed'"),
    "cut off": (CLEAN[:-5], "line 4 has 2 cells"),
    "cut-off gzip": (gzip.compress(CLEAN.encode())[:-9], "cut off"),
    "extra cell": (CLEAN + "a,1,2,3\n", "line 5 has 4 cells"),
    "open quote": (CLEAN + '"a,1,2\nb,1,2\n', "line 5 can't be read"),
    "empty target": (CLEAN + "a,1,\n", "line 5: the target 'price' is empty"),
    "unclear point": ("a;price\n1;1.200\n", "line 2.*Set `decimal`"),
    "unclear comma": ('a,price\n1,"1,200"\n', "line 2.*Set `decimal`"),
    "two marks": ("a;price\n1,5;1\n2,5;1\n3.5;1\n", "line 4, column 'a'"),
    "totals": (CLEAN + "Total,1.75,1204\n", "line 5 is a row of totals"),
    "twin columns": ("a,A,price\n1,2,3\n", "two columns 'a'"),
    "no target": ("a,prize\n1,2\n", "no column 'price'. Did you mean 'prize'"),
    "header only": ("a,price\n", "no rows"),
    "empty": ("", "is empty"),
    "workbook": (b"PK\x03\x04\0\0", "Save it as CSV"),
    "cut-off parquet": (b"PAR1 and no more", "cut off"),
    "long line": (CLEAN + "x" * 1_000_001, "line 5 is over the limit"),
}


@pytest.mark.parametrize("kind", UNTIDY)
@pytest.mark.parametrize("target", ["Price", None])
def test_an_untidy_table_reads_like_a_clean_one(tmp_path, kind, target):
    clean = read_table(write(tmp_path / "clean.csv", CLEAN), target)
    untidy = read_table(write(tmp_path / "untidy.CSV", UNTIDY[kind]), target)
    assert untidy.fingerprint() == clean.fingerprint()


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_table_is_refused_with_the_place(tmp_path, kind):
    data, message = BROKEN[kind]
    with pytest.raises(ConfigError, match=f"bad.csv.*{message}"):
        read_table(write(tmp_path / "bad.csv", data), "price")


def test_values_are_raw(tmp_path):
    x, y = everything(read_table(write(tmp_path / "t.csv", CLEAN), "price"))
    assert x["city"].tolist() == ["zürich", "oslo", "oslo"]
    np.testing.assert_array_equal(x["wind_speed"], np.float32([1.5, np.nan, 0.25]), strict=True)
    np.testing.assert_array_equal(y, np.float32([1200, -3, 7]), strict=True)


def test_dates_are_seconds_and_unnamed_columns_are_left_out(tmp_path):
    x = everything(read_table(write(tmp_path / "t.csv", "day,,n\n15.01.2024,note,1\n")))
    assert {name: x[name].tolist() for name in x} == {"day": [1705276800], "n": [1]}


def test_the_decimal_mark_can_be_stated(tmp_path):
    path = write(tmp_path / "t.csv", "a;b\n1;1.200\n")
    assert everything(read_table(path, decimal=","))["b"] == 1200
    assert everything(read_table(path, decimal="."))["b"] == np.float32(1.2)


def test_columns_are_named_inferred_or_excluded(tmp_path):
    path = write(tmp_path / "t.csv", CLEAN)
    assert list(everything(read_table(path, numeric=["price"], categorical=[]))) == ["price"]
    x = everything(read_table(path, categorical=["price"], exclude=["City"]))
    assert (list(x), x["price"][0]) == (["price", "wind_speed"], "1200")
    with pytest.raises(ConfigError, match="Did you mean 'city'"):
        read_table(path, exclude=["citty"])
    with pytest.raises(ConfigError, match="'price' is named twice"):
        read_table(path, "price", numeric=["price"])


def test_parquet_gives_the_same_values_as_csv(tmp_path):
    columns = {
        "code": [1.0, None, 2.5],
        "flag": [True, False, None],
        "day": [datetime.date(2024, 1, 2)] * 3,
        "name": pa.array([b"A", b"b", b"a"]).dictionary_encode(),
        "x": [1, None, 3],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    rows = "1,TRUE,2024-01-02,A,1\n,false,2024-01-02,b,\n2.50,,2024-01-02,a,3\n"
    write(tmp_path / "t.csv", "code,flag,day,name,x\n" + rows)
    csv, parquet = (read_table(p, categorical=["code"]) for p in sorted(tmp_path.iterdir()))
    assert csv.fingerprint() == parquet.fingerprint()
    assert everything(parquet)["code"].tolist() == ["1", "", "2.5"]


def test_a_spark_folder_is_one_table_with_its_partition_columns(tmp_path):
    for year in (9, 10):
        write(tmp_path / f"year={year}" / ".part-0.parquet.crc", "x")
        pq.write_table(pa.table({"x": [year * 2]}), tmp_path / f"year={year}" / "part-0.parquet")
    write(tmp_path / "_SUCCESS", "")
    for path in (tmp_path, tmp_path / "*" / "*.parquet", tmp_path / "**"):
        x = everything(read_table(path))
        assert (x["year"].tolist(), x["x"].tolist()) == ([9, 10], [18, 20])


def test_a_nested_parquet_column_is_refused_by_name(tmp_path):
    pq.write_table(pa.table({"x": [1], "tags": [[1, 2]]}), tmp_path / "t.parquet")
    with pytest.raises(ConfigError, match="column 'tags' holds list"):
        read_table(tmp_path)
    assert list(everything(read_table(tmp_path, exclude=["tags"]))) == ["x"]


def test_a_saved_schema_encodes_rows_without_a_target(tmp_path):
    train = read_table(write(tmp_path / "a.csv", "c,x,y\nb,1,no\na,3,yes\na,,no\n"), "y")
    schema = TableSchema(**json.loads(json.dumps(dataclasses.asdict(TableSchema.fit(train)))))
    assert everything(schema.encoded(train))[1].tolist() == [0, 1, 0]
    path = write(tmp_path / "b.csv", "x,c\n4,B\n,unseen\n1,\n")
    new = read_table(path, numeric=schema.numeric, categorical=schema.categorical)
    encoded = schema.encode(everything(new))
    assert encoded["numeric"].tolist() == [[2], [0], [-1]]
    assert encoded["categorical"].tolist() == [[2], [0], [0]]
    with pytest.raises(ConfigError, match="'maybe' is in no training row"):
        schema.encoded(read_table(write(tmp_path / "c.csv", "c,x,y\na,1,maybe\n"), "y"))


def test_a_schema_is_fitted_on_the_training_rows_alone(tmp_path):
    values = np.random.default_rng(0).integers(10**6, 10**6 + 50, 12_000)
    path = write(tmp_path / "t.csv", "x,same,y\n" + "".join(f"{v},1,{v}\n" for v in values))
    train, _ = hold_out(read_table(path, "y"), 0.2)
    schema, y = TableSchema.fit(train), everything(train)[1].astype(float)
    assert schema.means == pytest.approx([1, y.mean()], rel=1e-12)
    assert schema.deviations == pytest.approx([1, y.std()])
    assert (schema.classes, schema.target_deviation) == (None, pytest.approx(y.std()))
