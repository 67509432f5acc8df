"""Which labels are one class, in a table's column and in any other list of labels."""

import pytest
from readers.samples import everything, write

from neurst_like.errors import ConfigError
from neurst_like.readers import TableSchema, read_table
from neurst_like.readers.tables.labels import label_ids


@pytest.fixture(params=["table", "list"])
def classes(request, tmp_path):
    def count(labels, **options):
        if request.param == "list":
            return len(label_ids(labels, str, **options).classes)
        path = write(tmp_path / "t.csv", "x,y\n" + "".join(f'1,"{x}"\n' for x in labels))
        return len(TableSchema.fit(read_table(path, "y", classify=True, **options)).classes)

    return count


@pytest.mark.parametrize("pair", [["mW", "MW"], ["1.1", "1.10"], ["m²", "m2"]])
def test_two_common_spellings_are_left_to_the_user(classes, pair):
    with pytest.raises(ConfigError, match="Set `merge_spellings` to False"):
        classes(pair * 5)
    assert [classes(pair * 5, merge_spellings=merge) for merge in (True, False)] == [1, 2]


def test_a_small_share_of_many_rows_is_common_too(classes):
    with pytest.raises(ConfigError, match="'MW' is in 100 rows and 'mW' in 5,000"):
        classes(["mW"] * 5000 + ["MW"] * 100)


def test_a_stray_spelling_joins_the_usual_one(classes):
    labels = ["OSLO", "OSLO", *["Oslo", " Oslo", "Rome"] * 20]
    assert classes(labels) == 2
    assert label_ids(labels, str).classes == ("Oslo", "Rome")


@pytest.mark.parametrize("merge", [None, True])
@pytest.mark.parametrize("pair", [["1", "1,000"], ["1", "1.000"], ["2.5", "2,500"]])
def test_thousands_are_never_taken_for_trailing_zeros(classes, pair, merge):
    assert classes([pair[0]] * 50 + [pair[1]], merge_spellings=merge) == 2


def test_every_category_is_kept_and_those_that_are_not_known_are_counted(tmp_path):
    rows = read_table(write(tmp_path / "t.csv", "c\n" + "".join(f"s{n}\n" for n in range(12_000))))
    whole = TableSchema.fit(rows).encoded(rows)
    assert len(set(everything(whole)["categorical"][:, 0]) - {0}) == 12_000
    assert not whole.summaries[0].warnings
    [warning] = TableSchema.fit(rows, max_categories=2000).encoded(rows).summaries[0].warnings
    assert warning.startswith("In 10,000 rows of 12,000, the column 'c' has a category that")
