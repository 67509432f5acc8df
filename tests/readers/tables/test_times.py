"""Dates, times, and numbers that float32 would spoil."""

import datetime
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema, read_table

FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%dT%H:%M:%S.%fZ",
    "%Y-%m-%d %H:%M:%S%z",
    "%d.%m.%Y %H:%M",
    "%d/%m/%Y",
    "%-m/%-d/%y %-I:%M %p",
    "%d-%b-%y",
    "%B %-d, %Y",
    "%a, %d %b %Y %H:%M:%S %z",
    "%Y-%m",
    "%b %Y",
]


def table(folder, cells, name="t.csv"):
    return write(folder / name, "when,y\n" + "".join(f'"{cell}",1\n' for cell in cells))


def read(path, **options):
    return everything(read_table(path, "y", **options))[0]["when"]


@pytest.mark.parametrize("form", FORMATS)
def test_dates_are_the_seconds_that_python_gives(tmp_path, form):
    draw, texts, expected = random.Random(0), [], []
    for _ in range(200):
        zone = datetime.timezone(datetime.timedelta(minutes=draw.choice([-210, 0, 60, 345])))
        texts.append(datetime.datetime.fromtimestamp(draw.uniform(1e6, 2e9), zone).strftime(form))
        moment = datetime.datetime.strptime(texts[-1], form.replace("%-", "%"))
        expected.append(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp())
    found = read(table(tmp_path, [*texts, "", "N/A"]))
    np.testing.assert_allclose(found, [*expected, np.nan, np.nan], rtol=0, atol=1e-6)


def test_a_time_of_day_is_seconds_since_midnight(tmp_path):
    found = read(table(tmp_path, ["0:00", "12:30 AM", "12:00:05 pm", "23:59"]))
    assert found.tolist() == [0, 1800, 43205, 86340]


def test_parquet_gives_the_same_times(tmp_path):
    when = pa.array([1_700_000_001, None], pa.timestamp("s", "Europe/Oslo"))
    pq.write_table(pa.table({"when": when, "y": [1, 1]}), tmp_path / "t.parquet")
    np.testing.assert_array_equal(read(tmp_path / "t.parquet"), [1_700_000_001, np.nan])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["2024-01-05", "01/02/2024", "03/04/2024"], "'01/02/2024' is the day. Set `date_order`"),
        (["2024-01-05", "2024-01-06", "2023-02-29"], "line 4, column 'when': '2023-02-29' is not"),
        (["2024-01-05", "2024-01-06", "soon"], "line 4.*'soon' is not a date"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "line 4.*'01/15/2024'"),
        (["1/15/99", "1/16/80", "1/17/55"], "line 4.*'1/17/55'"),
        (["10:00", "11:00", "2024-01-05"], "line 4.*not a time of day"),
    ],
)
def test_a_date_that_is_ambiguous_or_wrong_is_refused(tmp_path, cells, message):
    with pytest.raises(ConfigError, match=message):
        read(table(tmp_path, cells))


def test_the_order_is_stated_or_comes_from_the_training_table(tmp_path):
    new, february = table(tmp_path, ["01/02/1970"], "new.csv"), 31 * 86400
    assert (read(new, date_order="dmy"), read(new, date_order="mdy")) == (february, 86400)
    schema = TableSchema.fit(read_table(table(tmp_path, ["25/12/2023", "01/01/2024"]), "y"))
    assert read(new, schema=schema) == february


def test_what_only_resembles_a_date_is_a_category(tmp_path):
    for cells in (["1.2.3", "1.10.0"], ["may", "june"], ["555-12-3456"], ["10.0.0.1"]):
        assert read(table(tmp_path, cells)).tolist() == cells
    assert read(table(tmp_path, ["2024-01-05"]), categorical=["when"]).tolist() == ["2024-01-05"]


def test_a_date_gives_a_trend_and_the_cycles_that_training_covers(tmp_path):
    days = np.datetime64("2024-01-01") + np.arange(28)
    rows = read_table(table(tmp_path, days), "y")
    trend, *week = everything(TableSchema.fit(rows).encoded(rows))[0]["numeric"].T
    np.testing.assert_allclose(trend, (np.arange(28) - 13.5) / np.arange(28).std(), rtol=1e-6)
    assert len(week) == 2 and len(np.unique(np.round(week, 4), axis=1).T) == 7


def test_numbers_where_training_had_dates_are_refused(tmp_path):
    schema = TableSchema.fit(read_table(table(tmp_path, ["2024-01-05"]), "y"))
    new = table(tmp_path, ["20240105"], "new.csv")
    with pytest.raises(ConfigError, match="'when' is missing, or not of the kind"):
        schema.encoded(read_table(new, numeric=schema.numeric, categorical=[]))
    with pytest.raises(ConfigError, match="'20240105' is not a date"):
        read_table(new, schema=schema)


@pytest.mark.parametrize(
    ("start", "step"), [(1_700_000_000, 1), (17 * 10**11, 1), (2460000, 1 / 64)]
)
def test_values_far_from_zero_stay_distinct(tmp_path, start, step):
    values = start + step * np.arange(50)
    rows = read_table(table(tmp_path, values), "y")
    assert everything(rows)[0]["when"].tolist() == values.tolist()
    schema = TableSchema.fit(rows)
    encoded = everything(schema.encoded(rows, standardise=False))[0]["numeric"][:, 0]
    np.testing.assert_allclose(np.diff(encoded), step, rtol=1e-5)
    one = read_table(table(tmp_path, values[7:8], "one.csv"), schema=schema)
    assert schema.encode(everything(one), standardise=False)["numeric"] == encoded[7]
