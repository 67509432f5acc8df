"""Each benchmark runs, at its smallest size, and prints its figures. No speed is judged here."""

import importlib
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support.commands import ROOT
from support.presets import labelled, preset, write_table

pytestmark = pytest.mark.cluster

ONE_OF_EACH_LOOP = (
    "no communication",
    "horovod",
    "horovod, hand-tuned",
    "horovod, one changed line",
    "mirrored, hand-tuned",
    "Keras fit",
)
RATIO = r"\*\*\d+\.\d\dx?\*\*"


@pytest.fixture(autouse=True)
def _in_the_repository_with_short_turns(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(module("turns"), "_SECONDS_A_TURN", 0.05)


def module(name):
    return importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def benchmark(monkeypatch, capsys):
    """Runs a benchmark's `main` with some of its constants made smaller, and gives its output."""

    def run(name, *arguments, **constants):
        for constant, value in constants.items():
            monkeypatch.setattr(module(name), constant, value)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        status = module(name).main()
        printed = capsys.readouterr().out
        assert not status, printed
        return printed

    return run


def figures(printed):
    return {name: each for line in printed.splitlines() for name, each in json.loads(line).items()}


def test_every_benchmark_that_the_manual_shows_has_a_test():
    shown = re.findall(r"-m benchmarks\.([a-z_]+)", (ROOT / "docs/benchmarks.md").read_text())
    assert [
        name for name in shown if not any(t.startswith(f"test_{name}_") for t in globals())
    ] == []


def test_speed_finds_that_each_kind_of_loop_makes_the_same_first_update(benchmark, tmp_path):
    contenders = module("speed").CONTENDERS
    kinds = {contenders[title].loop for title in ONE_OF_EACH_LOOP}
    assert kinds == {each.loop for each in contenders.values()}

    flags = ["--cases=mlp", "--rounds=1", f"--output={tmp_path}", "--contenders", *ONE_OF_EACH_LOOP]
    benchmark("speed", *flags, _SAVED_CASE="mlp")

    found = json.loads((tmp_path / "speed.json").read_text())
    assert [len(found["ms_per_step"]["mlp"][title]) for title in ONE_OF_EACH_LOOP] == [1] * 6
    assert found["difference_of_updates"]["mlp"] < 0.05
    assert found["save"]["pause_ms"] > 0
    assert "Keras fit" in (tmp_path / "speed.svg").read_text()


def test_revision_gives_a_ratio(benchmark):
    printed = benchmark("revision", f"--against={ROOT}", "--cases=mlp", "--rounds=1")
    assert re.search(rf"MLP, horovod .* ms .* ms \| {RATIO}", printed)


def test_revision_runs_the_other_trees_product_and_this_trees_benchmarks(tmp_path):
    (tmp_path / "neurst_like").mkdir()
    (tmp_path / "neurst_like/__init__.py").write_text("NAME = 'other'")
    (tmp_path / "trainer.py").write_text(
        "import neurst_like, benchmarks.cases; print(neurst_like.NAME, benchmarks.cases.REPLICAS)"
    )
    revision = module("revision")
    with revision.checked_out(str(tmp_path)) as root:
        other = revision.AtRevision(revision.CONTENDERS["horovod"], root)
        assert subprocess.check_output(other.command("mlp", tmp_path)) == b"other 2\n"


@pytest.mark.parametrize(
    ("against", "message"), [("no-such-revision", "neither a folder"), ("docs", "no neurst_like")]
)
def test_revision_refuses_what_is_no_tree_of_this_project(benchmark, against, message):
    with pytest.raises(SystemExit, match=message):
        benchmark("revision", f"--against={against}")


def test_whole_batch_measures_a_contrastive_loss(benchmark):
    on_pairs = module("whole_batch")._on_pairs
    printed = benchmark(
        "whole_batch",
        f"--against={ROOT}",
        "--cases=memory",
        LARGE_BATCH=64,
        _on_pairs=lambda *given: on_pairs(*given, "Trainer.jit_compile = False"),
    )
    assert re.search(rf"\d+ MB \| \d+ MB \| {RATIO}", printed)


@pytest.mark.parametrize(("package", "peer"), [("torch", "DDP"), ("jax", "JAX, two devices")])
def test_peers_are_compared_with_ours(benchmark, package, peer):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed.")
    flags = [f"--python={sys.executable}", "--cases=mlp", "--rows=accumulated", "--rounds=1"]
    assert "Geometric mean" in benchmark("peers", *flags, "--peers", peer)


def test_exact_is_compared_with_the_same_micro_batches(benchmark):
    flags = ["--cases=mlp", "--micro_batches=2", "--backend=single", "--after=300", "--rounds=1"]
    assert "| MLP | 2 |" in benchmark("exact", *flags)


def test_unedited_compares_a_script_with_stock_horovod(benchmark):
    printed = benchmark("unedited", "--cases", "--rounds=1", "--calls=1")
    assert re.search(rf"allgather, 4 MB .* {RATIO}", printed)


def test_tf_distribute_compares_fit_with_trainer(benchmark):
    assert re.search(rf"MLP .* {RATIO}", benchmark("tf_distribute", "--cases=mlp", "--rounds=1"))


def test_train_step_makes_the_same_update_as_a_task(benchmark):
    assert "the same model as a task" in benchmark("train_step", "--cases=mlp", "--rounds=1")


def test_tables_times_each_kind_of_update(benchmark):
    printed = benchmark("tables", "--only=speed", "--rows=1000", "--window=1")
    assert len(re.findall(r"replica\(s\)( \| [\d.]+){3}", printed)) == 4


def test_footprint_reads_the_workers_memory(benchmark):
    small = {"_BATCH_SIZES": (256,), "_EXAMPLES": 256}
    (peak,) = figures(benchmark("footprint", "--only=batch", **small)).values()
    assert 100 < peak < 2000


def test_sharding_times_both_steps(benchmark):
    found = figures(benchmark("sharding", "--only=speed", WIDTH=8))
    assert found["horovod: sharded over whole"] > 0


def test_recompute_keeps_the_weights(benchmark):
    found = json.loads(benchmark("recompute", BLOCKS=1, LENGTH=8))
    assert found["weights_differ_by"] < 1e-5


def test_network_times_steps_across_slow_links(benchmark):
    flags = ["--rounds=1", "steps", "--workers=2", "--contenders=PowerSGD"]
    fast, slow = map(json.loads, benchmark("network", *flags, _ALONE={}).splitlines())
    assert (fast["megabits"], slow["megabits"]) == (1000, 100)
    assert min(fast["ms_per_step"]["PowerSGD"], slow["ms_per_step"]["PowerSGD"]) > 0


def test_cost_model_recovers_the_costs_that_its_runs_had(benchmark, tmp_path):
    cost_model, lines = module("cost_model"), []
    for workers, megabits in ((2, 1000), (2, 100), (4, 1000), (4, 100)):
        wire, sent = cost_model.terms(workers, cost_model.MEASURED_MEGABYTES, megabits)
        times = dict.fromkeys(module("network").FITTED, 80 + 1.25 * wire + 3 * sent)
        times["no communication"] = 80
        lines.append(json.dumps({"workers": workers, "megabits": megabits, "ms_per_step": times}))
    (runs := tmp_path / "steps.jsonl").write_text("\n".join(lines))

    assert benchmark("cost_model", f"--runs={runs}").count("overhead 1.25, host cost 3.00") == 2


def test_faults_kills_a_worker_and_gets_the_same_hash(benchmark):
    faults = module("faults")
    # Other tests' jobs may be making files in /dev/shm.
    system = SimpleNamespace(listdir=lambda _: [], readlink=faults.os.readlink)
    printed = benchmark("faults", "--kills=1", VICTIMS={"horovod": ("rank-1",)}, os=system)
    assert '"killed the rank 1": 1, ' in printed
    assert '"same hash, nothing left": 1' in printed


def test_goodput_compares_two_jobs(benchmark):
    assert "same hash" in benchmark("goodput", "--backends=horovod", "--steps=10")


def test_workloads_trains_a_config_on_the_given_data(benchmark, tmp_path):
    (tmp_path / "ml-100k").mkdir()
    ratings = (f"{n % 20}\t{n % 31}\t{1 + n % 5}\t{n}\n" for n in range(600))
    (tmp_path / "ml-100k/u.data").write_text("".join(ratings))
    printed = benchmark("workloads", f"--data={tmp_path}", f"--out={tmp_path}/out", "recommender")
    assert 0 < json.loads(printed)["figure"] < 5


def test_embedding_scores_an_encoder_before_and_after_tuning(benchmark, tmp_path):
    for split, count in (("train", 24), ("test", 8)):
        texts, topics = labelled(count)
        write_table(tmp_path / f"{split}.csv", text=texts, label=topics)
    settings = [
        f"BACKBONE='{preset('bert')}'",
        "STEPS=2",
        "WARMUP=1",
        "Trainer.global_batch_size=8",
    ]
    flags = [f"--gin_param={each}" for each in [*settings, "EmbeddingTask.max_length=8"]]
    printed = benchmark(
        "embedding",
        f"--data={tmp_path}",
        "--backend=single",
        "--replicas=1",
        *flags,
        SCORED_TOKENS=8,
    )
    lines = list(map(json.loads, printed.splitlines()))
    assert [line["encoder"] for line in lines] == ["untuned", "tuned on 1 replica(s)"]
    assert all(0 <= line["accuracy"] <= 1 for line in lines)


def test_readers_reads_along_every_axis(benchmark, monkeypatch):
    monkeypatch.setenv("NEURST_LIKE_CACHE", "")  # The benchmark sets it, so it must be restored.
    axes = {name: (2, prepare) for name, (_, prepare) in module("readers").AXES.items()}
    assert len(figures(benchmark("readers", "--only", *axes, AXES=axes))) == len(axes)


def test_decoding_counts_the_decodes(benchmark):
    printed = benchmark("decoding", "--replicas=2", "--steps=2")
    assert len(re.findall(r"on 2: [1-9][\d.]+ decodes an example", printed)) == 2


def test_interfaces_gives_ratios_and_counts_loads(benchmark):
    rows = ["--calls", "evaluate", "Trainer", "--data=PyDataset", "--sizes=small", "--batches=4"]
    printed = benchmark("interfaces", *rows, "--rounds=1", "--parts", "calls", "loads")
    assert len(re.findall(r"\| PyDataset \| small (\| \d+\.\d\d ){4}\|", printed)) == 2
    loads = figures(printed[printed.index("{") :])
    assert [round(each["loads an example"], 1) for each in loads.values()] == [1] * 3


def test_interfaces_times_datasets_of_examples_and_each_format(benchmark):
    rows = ["--calls=evaluate", "--data=HuggingFace", "--sizes=small", "--batches=4", "--rounds=1"]
    printed = benchmark("interfaces", *rows, "--replicas=1", "--parts", "calls", "formats")
    assert re.search(r"\| HuggingFace \| small (\| \d+\.\d\d ){2}\|", printed)
    assert len(re.findall(r"\| (?:200|50) (?:\| \d+\.\d+ ){3}\|", printed)) == 10


def test_interfaces_times_spawn_against_a_script(benchmark):
    printed = benchmark("interfaces", "--parts=spawn", "--rounds=1")
    assert re.search(r"spawn to a trained model, seconds: .*, \d+\.\d\d times", printed)
