import html.parser
import json
import re

import pytest
from absl import flags

from neurst_like.cli.commands import report
from neurst_like.errors import ConfigError
from neurst_like.reports.page import write_report
from support.s3 import s3, s3_server  # noqa: F401

LINES = [
    {"step": 10, "loss": 2.0, "learning_rate": 0.1, "examples_per_second": 900.0},
    {"step": 20, "loss": 1.0, "val_loss": 1.25, "val_bleu": 21.5, "examples_per_second": 1200.0},
]


def make_run(folder, lines=LINES, starts=None, result=None, config=None):
    folder.mkdir(parents=True)
    for name, records in (("metrics", lines), ("starts", starts)):
        if records is not None:
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    if result:
        (folder / "result.json").write_text(json.dumps(result))
    if config:
        (folder / "config.gin").write_text(config)
    return folder


class Page(html.parser.HTMLParser):
    def __init__(self, *runs):
        super().__init__()
        output = runs[0].parent / "report.html"
        write_report(runs, output)
        self.source = output.read_text()
        self.tags, self.attributes, self.rows, self.text = set(), set(), [], ""
        self._in_cell = False
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attrs}
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("th", "td")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data

    def curves(self):
        """For each chart's name, the points of each of its paths."""
        return {
            name: [
                [tuple(map(float, xy)) for xy in re.findall(r"([\d.]+),([\d.]+)", path)]
                for path in re.findall(r'<path d="(.*?)"', body)
            ]
            for name, body in re.findall(r'aria-label="(.*?) by step">(.*?)</svg>', self.source)
        }


def command(*words):
    values = flags.FlagValues()
    report.define(values)
    values.set_gnu_getopt()
    return report.run(values, values(["report", *map(str, words)])[1:])


def test_a_finished_run_shows_its_result_curves_restarts_and_config(tmp_path):
    starts = [{"step": s, "time": "noon", "backend": "horovod", "replicas": 2} for s in (0, 10)]
    result = {"step": 20, "backend": "byteps", "examples_per_second": 12345.6}
    result["devices"] = ["GPU:0 (H100)", "GPU:1 (H100)", "CPU", "CPU"]
    result["timing"] = {"goodput": 0.914}
    page = Page(make_run(tmp_path / "a", LINES, starts, result, "Trainer.seed = 1\n"))
    for row in (
        ["State", "Finished"],
        ["Backend", "byteps"],
        ["Devices", "GPU:0 (H100), GPU:1 (H100), 2 \N{MULTIPLICATION SIGN} CPU"],
        ["Examples a second", "12,346"],
        ["Time in kept steps", "91%"],
        ["val_loss", "1.25"],
        ["Restart 1", "10", "noon", "horovod", "2"],
    ):
        assert row in page.rows
    curves = page.curves()
    assert list(curves) == ["loss", "bleu", "learning_rate", "examples_per_second"]
    (first, last), (validation,) = curves["loss"]
    assert first[0] < last[0] == validation[0]
    assert first[1] < validation[1] < last[1]
    assert "Trainer.seed = 1" in page.text


def test_a_live_run_may_have_nulls_lists_a_cut_line_and_an_old_result(tmp_path):
    lines = [*LINES, {"step": 30, "loss": None, "f1": [0.25, None, 0.75], "note": "text"}]
    folder = make_run(tmp_path / "a", lines, result={"step": 20})
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 40, "lo')
    page = Page(folder)
    for row in (["State", "Not finished"], ["Step", "30"], ["f1 (mean)", "0.5"]):
        assert row in page.rows
    for note in ("1 line(s)", "not finite", "has no config.gin"):
        assert note in page.text


def test_a_result_may_have_no_devices_and_a_metric_that_was_never_a_number(tmp_path):
    lines = [{"step": 1, "loss": 1.0, "recall": None, "val_recall": None, "f1": [None, None]}]
    page = Page(make_run(tmp_path / "a", lines, result={"step": 1, "metrics": {"recall": None}}))
    for name in ("recall", "val_recall", "f1 (mean)"):
        assert [name, "\N{EN DASH}"] in page.rows
    assert "Devices" not in page.text


@pytest.mark.parametrize(
    "values", [[], [None], [0, 0], [1, 1 + 1e-15], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [-3]]
)
def test_any_values_are_drawn_inside_the_chart(tmp_path, values):
    lines = [{"step": step, "loss": value} for step, value in enumerate(values)]
    curves = Page(make_run(tmp_path / "a", lines)).curves()
    points = curves["loss"][0] if values else []
    assert len(points) == sum(value is not None for value in values)
    assert all(0 < x < 480 and 0 < y < 250 for x, y in points)


def test_runs_stand_side_by_side_with_the_bindings_that_differ_marked(tmp_path):
    config = "# Macros:\nTrainer.seed = 1\nval/data.paths = \\\n    ['a',\n     '{}']\n"
    page = Page(
        make_run(tmp_path / "x" / "run", config=config.format("b")),
        make_run(tmp_path / "y" / "run", LINES[:1], config=config.format("c") + "Adam.eps = 2\n"),
    )
    assert ["Bindings that differ", "x/run", "y/run"] in page.rows
    assert ["val/data.paths", "['a', 'b']", "['a', 'c']"] in page.rows
    assert ["Adam.eps", "\N{EN DASH}", "2"] in page.rows
    assert ["Trainer.seed", "1"] in page.rows
    assert page.source.count("<mark>") == 4
    assert len(page.curves()["loss"]) == 3


@pytest.mark.parametrize("count", [1, 2])
def test_users_text_stays_text(tmp_path, count):
    text = '"><blink lang2="x">a & b'
    runs = [
        make_run(
            tmp_path / f"{text}{n}\udcff",
            [{"step": 1, text: 1.0, f"val_{text}": 2.0}],
            [{"step": 0, "time": text, "backend": text, "replicas": text}],
            {"step": 1, "weights_sha256": text, "devices": [text]},
            f"DATA = '{text}{n}'\nSAME = '{text}'\n",
        )
        for n in range(count)
    ]
    page = Page(*runs)
    assert not page.tags & {"blink", "script", "img"}
    assert not page.attributes & {"lang2", "src"}
    assert ["First start", "0", text, text, text] in page.rows


def test_samples_are_shown_only_while_they_are_of_the_runs_last_step(tmp_path):
    ended = make_run(tmp_path / "ended", result={"step": 20})
    extended = make_run(tmp_path / "extended", result={"step": 10})
    for run in (ended, extended):
        (run / "samples.png").write_bytes(b"PNG")
    page = Page(ended, extended)
    assert re.findall('<img .*?src="(.*?)"', page.source) == ["data:image/png;base64,UE5H"]
    assert "ended, at step 20" in page.text
    assert "Samples" not in Page(extended).text


def test_a_second_optimizers_rate_is_drawn_after_the_metrics_and_is_not_one(tmp_path):
    line = {"step": 1, "learning_rate": 0.1, "g_optimizer_learning_rate": 0.2, "g_loss": 1.0}
    page = Page(make_run(tmp_path / "a", [line, line | {"step": 2}]))
    assert list(page.curves()) == ["g_loss", "learning_rate", "g_optimizer_learning_rate"]
    assert not any("learning_rate" in row[0] for row in page.rows)


def test_a_long_run_makes_a_small_page_that_keeps_a_spike(tmp_path):
    lines = [{"step": step, "error": 1.0 + (step == 54_321)} for step in range(100_000)]
    page = Page(make_run(tmp_path / "a", lines, [{"step": step} for step in range(2000)]))
    assert len(page.source) < 30_000
    heights = [y for _, y in page.curves()["error"][0]]
    assert len(set(heights)) == 2
    assert heights.count(min(heights)) == 1


def test_the_command_writes_beside_one_run_and_here_for_several(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [make_run(tmp_path / name) for name in "ab"]
    assert command(runs[0]) == command(*runs) == command("b", "--output=new/page.html") == 0
    pages = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.html")}
    assert pages == {"a/report.html", "report.html", "new/page.html"}


def test_the_command_reads_and_writes_urls(s3, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("NEURST_LIKE_CACHE", str(tmp_path))
    s3.put("run/metrics.jsonl", json.dumps(LINES[1]).encode())
    command(f"{s3.url}/run")
    stored = s3.client.get_object(Bucket=s3.name, Key="run/report.html")
    assert stored["ContentType"] == "text/html"
    assert f"<h1>{s3.url}/run</h1>" in stored["Body"].read().decode()


def test_what_is_not_a_run_is_refused(tmp_path):
    for words, cause in (
        ([], "at least one"),
        ([tmp_path / "typo"], "not a folder"),
        ([tmp_path], "no metrics.jsonl"),
    ):
        with pytest.raises(ConfigError, match=cause):
            command(*words)
    assert not list(tmp_path.iterdir())


def test_what_the_readers_found_is_shown_as_text(tmp_path):
    run = make_run(tmp_path / "a")
    assert "<h2>Data" not in Page(run).source
    (run / "data.txt").write_text("Read <b>.csv: 2 rows.\nWarning: Merged 1 spelling(s).\n")
    page = Page(run)
    assert "Read <b>.csv: 2 rows." in page.text
    assert "Warning: Merged 1" in page.text


def test_a_run_with_times_has_its_duration_and_curves_by_time(tmp_path):
    times = [{}, {"elapsed_seconds": 600}, {"elapsed_seconds": 900}, {"elapsed_seconds": 3725}]
    lines = [{"step": step, "loss": 5 - step, **time} for step, time in enumerate(times, 1)]
    page = Page(make_run(tmp_path / "run", lines))
    assert ["Duration", "1:02:05"] in page.rows
    assert "elapsed_seconds" not in page.text
    by_time = page.source.partition("<h2>Curves, by minute</h2>")[2]
    assert re.findall(r"(\d) at minute ([\d.]+)", by_time) == [
        ("3", "10.0"),
        ("2", "15.0"),
        ("1", "62.1"),
    ]
