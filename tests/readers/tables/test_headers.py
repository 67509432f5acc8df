import numpy as np
import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import read_table

REST = "4,5,6\n7,8,9\n"


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("1.5,2,3\n" + REST, [1.5, 2, 3]),
        ("1.5,NA,3\n" + REST, [1.5, np.nan, 3]),
        ("1.5,,3\n" + REST, [1.5, np.nan, 3]),
        (",,3\n" + REST, [np.nan, np.nan, 3]),
        ("# readings\n1.5,2,3\n" + REST, [1.5, 2, 3]),
        ("oslo,2,3\nrome,5,6\nbern,8,9\n", ["oslo", 2, 3]),
        ("1970-01-02,a,b\n1970-01-03,c,d\n1970-01-04,e,f\n", [86400, "a", "b"]),
    ],
)
def test_a_table_with_no_header_keeps_its_first_row(tmp_path, text, first):
    x = everything(read_table(write(tmp_path / "t.csv", text)))
    assert [len(x[f"column_{n}"]) for n in (1, 2, 3)] == [3, 3, 3]
    np.testing.assert_equal([column[0] for column in x.values()], first)


def test_a_column_is_named_by_its_place_or_the_header_is_stated(tmp_path):
    path = write(tmp_path / "t.csv", "a,b\nc,d\n")
    assert everything(read_table(path, "column_2"))[1].tolist() == ["b", "d"]
    assert [len(read_table(path, header=header)) for header in (None, True, False)] == [1, 1, 2]
    with pytest.raises(ConfigError, match="no header, only: column_1, column_2, column_3"):
        read_table(write(tmp_path / "u.csv", REST), "price")


@pytest.mark.parametrize("header", ["0,1,2", "2019,2020,2021"])
def test_numbers_that_may_be_names_are_refused_unless_one_is_asked_for(tmp_path, header):
    path = write(tmp_path / "t.csv", f"{header}\n{REST}")
    with pytest.raises(ConfigError, match="line 1 may be a header"):
        read_table(path)
    assert everything(read_table(path, header.split(",")[2]))[1].tolist() == [6, 9]


@pytest.mark.parametrize("header", ["a,2024-01,2024-02", "a,10,20", ",b,c"])
def test_a_header_may_have_dates_numbers_or_gaps(tmp_path, header):
    assert len(read_table(write(tmp_path / "t.csv", f"{header}\n{REST}"))) == 2
