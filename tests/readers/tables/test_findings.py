"""What a table's reader says of what it read, and what it refuses to guess."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema, decoding, hold_out, read_table
from neurst_like.readers.tables import conversion

AMBIGUOUS = {
    "units": ("a,y\n1,150kg\n2,200kg\n", "line 2, column 'y': '150kg'.*`classify`"),
    "currencies": ("a,y\n1,₹150\n2,R$ 200\n3,USD 17\n", "line 2, column 'y'"),
    "ratios": ("a,y\n1,5.2 mmol/L\n2,6.1 mmol/L\n", "line 2, column 'y'"),
    "lakhs": ('a,y\n1,"1,50,000"\n2,"2,00,000"\n', "line 2, column 'y'"),
    "totals": ("id,name,y\n1,ann,2\n2,bob,4\n,Total,6\n", "line 4 is a row of totals"),
    "stray quotes": ('t\ty\n"Heroes\t1\nb\t2\nvinyl 12"\t4\ne\t5\n', "line 2 .*folds rows"),
    "stray quotes in text": ('t\ty\n"Heroes\tu\nb\tv\nvinyl 12"\tu\n', "line 2 .*folds rows"),
    "weights": ("a,y\n" + "".join(f"{n}kg,1\n" for n in range(40)), "'a' holds numbers with units"),
    "long cell": (f"a,y\n1,2\n{'x' * 140_000},1\n", "line 3 .*limit"),
}
WARNED = {
    "title": ("Prices\n\na,y\n1,2\n# checked\n", 1, "Skipped 2 line(s)", "t.csv, line 1"),
    "comment or row": ("city,y\noslo,3\n#rome,9\n", 2, "1 row(s) that start with #", "line 3"),
    "spellings": ("a,y\n1,A\n2,a\n3,B\n4,b\n", 4, "Merged 2 spelling(s)", "'a' with 'A'"),
    "full stop": ("a,y\n1,no\n2,no.\n", 2, "1 pair(s) of nearly equal", "'no' and 'no.'"),
    "empty column": ("a,b,y\n1,,2\n", 1, "1 empty column(s)", "'b'"),
    "unnamed column": (",a,y\n0,1,2\n", 1, "1 column(s) without a name", "t.csv"),
    "units": ("a,y\n5kg,1\n6kg,2\n", 2, "1 column(s) of numbers with units", "'a'"),
    "quotes": ('a,y\n"b,u\nc",v\n', 1, "Look for a stray quote", "line 2"),
    "code page": ("a,y\ncafé,1\n".encode("cp1252"), 1, "Guessed the code page", "t.csv (cp1252)"),
}


@pytest.mark.parametrize("kind", AMBIGUOUS)
def test_what_is_ambiguous_is_refused(tmp_path, kind):
    data, message = AMBIGUOUS[kind]
    with pytest.raises(ConfigError, match=message):
        read_table(write(tmp_path / "t.csv", data), "y")


@pytest.mark.parametrize("kind", WARNED)
def test_what_is_skipped_or_merged_is_counted_once_with_an_example(tmp_path, caplog, kind):
    data, rows, *phrases = WARNED[kind]
    path = write(tmp_path / "t.csv", data)
    first, cached = read_table(path, "y"), read_table(path, "y")
    [warning] = cached.summaries[0].warnings
    assert (len(first), caplog.messages) == (rows, [warning])
    assert all(phrase in warning for phrase in phrases), warning


def test_a_clean_table_is_summed_up_without_a_warning(tmp_path):
    path = write(tmp_path / "t.csv", 'n,note,y\n1,"one, two\n",u\n2,"a ""b""",v\n\n')
    rows = read_table(path, "y")
    [summary] = rows.summaries
    assert not summary.warnings
    assert str(summary) == (
        f"Read {path}: 2 rows, 1 file, 1 numeric column (n), 1 categorical column (note), "
        "classification of y into 2 classes (u, v)."
    )
    assert str(read_table(path, "n").summaries[0]).endswith("regression on n.")
    assert TableSchema.fit(rows).encoded(hold_out(rows, 0.5)[0]).summaries[0] == summary


def test_spellings_and_units_can_be_classes_as_they_are(tmp_path):
    path = write(tmp_path / "t.csv", "a,y\n1,A\n2,a\n3,1.1\n4,1.10\n5,5kg\n")
    _, y = everything(read_table(path, "y", classify=True, merge_spellings=False))
    assert y.tolist() == ["A", "a", "1.1", "1.10", "5kg"]


def test_a_full_stop_is_a_missing_number(tmp_path):
    x = everything(read_table(write(tmp_path / "t.csv", "a,b\n1.5,1\n.,2\n.,3\n")))
    np.testing.assert_array_equal(x["a"], np.float32([1.5, np.nan, np.nan]), strict=True)


def test_the_header_of_numpy_savetxt_is_read(tmp_path):
    np.savetxt(tmp_path / "t.csv", [[1, 2], [3, 4]], delimiter=",", header="y,a")
    x, y = everything(read_table(tmp_path / "t.csv", "y"))
    assert (x["a"].tolist(), y.tolist()) == ([2, 4], [1, 3])


def test_rows_to_predict_keep_their_places_even_if_empty(tmp_path):
    write(tmp_path / "a.csv", "Title\na,b\n1,2\n,\n\n3,4\n,\n")
    pq.write_table(pa.table({"a": [None, 5], "b": [None, 6]}), tmp_path / "b.parquet")
    rows = read_table(tmp_path, numeric=["a", "b"], categorical=[])
    np.testing.assert_array_equal(everything(rows)["a"], [1, np.nan, 3, np.nan, 5])
    assert rows.places()["row"].tolist() == [3, 4, 6, 1, 2]
    assert rows.subset([4, 0]).places()["file"].tolist() == ["b.parquet", "a.csv"]


@pytest.mark.parametrize("odd", ["", "# note\n", '7,"x\ny",1\n'], ids=["none", "comment", "cell"])
def test_blocks_passes_and_parsers_change_nothing(tmp_path, monkeypatch, odd):
    lines = [f'{i / 4},"w {i % 7}",{i}\n' for i in range(300)]
    text = "a,b,y\n" + "".join([*lines[:200], odd, *lines[200:]])
    whole = read_table(write(tmp_path / "a.csv", text), "y")
    monkeypatch.setattr(decoding, "MAX_LINE_CHARACTERS", 100)
    monkeypatch.setattr(conversion, "_PARSED_ONCE_BYTES", 0)
    pieces = read_table(write(tmp_path / "b.csv", text), "y")
    assert pieces.fingerprint() == whole.fingerprint()
    assert pieces.places()["row"].tolist() == whole.places()["row"].tolist()
    assert pieces.places()["row"][-1] == text.count("\n")


def test_a_wide_parquet_file_has_its_schema_converted_once(tmp_path, monkeypatch):
    """pyarrow builds it anew each time, so a look for each column would take quadratic time."""
    looks, convert = [], pq.ParquetFile.schema_arrow.fget
    counting = property(lambda file: looks.append(1) or convert(file))
    monkeypatch.setattr(pq.ParquetFile, "schema_arrow", counting)
    pq.write_table(pa.table({f"c{i}": [i] for i in range(50)}), tmp_path / "t.parquet")
    assert (everything(read_table(tmp_path))["c49"], len(looks)) == (49, 1)
