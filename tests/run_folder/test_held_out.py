"""A run is never scored, in silence, on examples that it was trained on."""

import pytest

from neurst_like import ConfigError, Trainer, WarmStart
from neurst_like.readers import read_text
from neurst_like.readers.indexed import summaries_of
from neurst_like.run_folder import data_summary, held_out
from neurst_like.tasks.tables.task import TableTask
from neurst_like.tasks.text.masked_lm import MaskedLMTask
from neurst_like.tasks.text.transformer import Transformer

ROWS = [f"{n},{n % 7}\n" for n in range(40)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path / "cache"))


def table(path, rows):
    path.write_text("x,y\n" + "".join(rows))
    return path


def record(task, run):
    data_summary.write(summaries_of(task.data("train"), task.data("validation")), run)


@pytest.mark.parametrize(
    ("rows", "fraction"),
    [([*ROWS, "40,1\n"], 0.2), (ROWS[::-1], 0.2), (ROWS[1:], 0.2), (ROWS, 0.5)],
    ids=["appended", "sorted", "deleted", "another share"],
)
def test_a_split_of_changed_data_is_refused(tmp_path, rows, fraction):
    record(TableTask(path := table(tmp_path / "t.csv", ROWS), "y"), tmp_path)
    moved = TableTask(table(tmp_path / "moved.csv", ROWS), "y")
    held_out.require_own_split(moved, "validation", tmp_path)
    changed = TableTask(table(path, rows), "y", validation_fraction=fraction)
    held_out.require_own_split(changed, "train", tmp_path)
    with pytest.raises(ConfigError, match="changed since the run was trained"):
        held_out.require_own_split(changed, "validation", tmp_path)


def test_a_run_that_held_nothing_out_has_no_validation_rows_but_may_get_test_rows(tmp_path):
    paths = [table(tmp_path / "t.csv", ROWS), table(tmp_path / "test.csv", ["50,1\n"])]
    record(TableTask(paths[0], "y", validation_fraction=0), tmp_path)
    held_out.require_own_split(TableTask(paths, "y"), "test", tmp_path)
    with pytest.raises(ConfigError, match="may be ones that the model has seen"):
        held_out.require_own_split(TableTask(paths, "y"), "validation", tmp_path)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_run_that_trained_on_all_files_is_scored_on_none(tmp_path, split):
    (data := tmp_path / "data").mkdir()
    for name in ("corpus", "val", "test"):
        (data / f"{name}.txt").write_text("".join(f"{name} {row}" for row in ROWS))
    data_summary.write(read_text(data).summaries, tmp_path)
    with pytest.raises(ConfigError, match="all of its data as one set"):
        held_out.require_own_split(MaskedLMTask(data, Transformer()), split, tmp_path)


def test_a_warm_start_on_a_table_that_has_grown_needs_a_validation_set_of_its_own(tmp_path):
    def train(folder, paths, **options):
        task = TableTask(paths, "y", units=[2])
        trainer = Trainer(task, global_batch_size=8, train_steps=1, jit_compile=False, **options)
        return trainer.train(tmp_path / folder)

    train("first", path := table(tmp_path / "t.csv", ROWS))
    start = WarmStart(str(tmp_path / "first" / "model.keras"))
    with pytest.raises(ConfigError, match=r"when that had 40 examples\. It now has 80"):
        train("second", table(path, ROWS * 2), warm_start=start)
    assert train("third", [path, table(tmp_path / "val.csv", ["50,1\n"])], warm_start=start).step
