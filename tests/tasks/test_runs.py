"""Every bundled config, through the command line."""

import csv
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

from support.commands import result, train
from support.groups import MULTI_PROCESS
from support.task_data import NAMES, small_run

BACKENDS = dict(zip(NAMES, itertools.cycle(MULTI_PROCESS)))
QUICK = ("bike_sharing",)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trains a config for four steps on `single`, once. Returns its folder and its arguments."""
    made = {}

    def run(cli, name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            steps = ["STEPS = 4", "Trainer.checkpoint_steps = 2", "Trainer.exact = True"]
            bindings = [*small_run(name, folder), *steps]
            if name == "speech_translation":
                (folder / name / "recognition").symlink_to(run(cli, "speech")[0] / "run")
            done = cli(*train(folder / "run", *bindings, gin_file=f"configs/{name}.gin"))
            assert (done.status, done.err) == (0, "")
            assert "\nRead " in done.out or name not in ("bike_sharing", "cifar10")
            assert "is gathered" not in done.out or name in (
                "cifar10",
                "embedding",
            )  # Those mix rows.
            made[name] = folder, bindings
        return made[name]

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.cluster] * (n not in QUICK)) for n in NAMES]
)
def test_a_task_resumed_on_two_processes_has_the_hash_of_one(cli, runs, tmp_path, name):
    folder, bindings = runs(cli, name)
    for kept in ("checkpoints/2", "assets"):
        subprocess.run(["cp", "-r", "--parents", kept, tmp_path], cwd=folder / "run", check=True)
    job = {"backend": BACKENDS[name], "replicas": 2, "gin_file": f"configs/{name}.gin"}
    done = cli(*train(tmp_path, *bindings, **job))
    assert (done.status, done.err) == (0, "")
    assert "Resuming from step 2." in done.out
    for key in ("weights_sha256", "metrics"):
        assert result(tmp_path)[key] == result(folder / "run")[key]


def test_a_table_is_summed_up_and_each_prediction_has_its_row(cli, runs, tmp_path):
    folder, _ = runs(cli, "bike_sharing")
    for name in ("data.txt", "report.html"):
        assert "50 rows, 1 file, 1 numeric column (temp)" in (folder / "run" / name).read_text()
    header, *lines = next(folder.rglob("hour.csv")).read_text().splitlines()
    lines[1] = "," * header.count(",")
    (tmp_path / "new.csv").write_text("\n".join([header, "# new", *lines]))
    given = [f"--input={tmp_path}/new.csv", f"--output={tmp_path}/out.npz"]
    assert "Skipped 1 line(s)" in cli("predict", f"--model_dir={folder}/run", *given).err
    assert np.load(tmp_path / "out.npz")["row"].tolist() == list(range(3, 53))


def test_evaluate_repeats_the_last_validation_and_scores_an_average(cli, runs, tmp_path):
    run = runs(cli, "bike_sharing")[0] / "run"

    def evaluate(*flags):
        done = cli("evaluate", f"--model_dir={run}", f"--output={tmp_path}/out.json", *flags)
        assert done.status == 0, done.err
        return json.loads((tmp_path / "out.json").read_text())

    assert evaluate("--backend=mirrored", "--replicas=2") == result(run)["metrics"]
    assert "steps 2, 4" in cli("average", f"--model_dir={run}", "--count=2").out
    early = evaluate(f"--weights={run}/checkpoints/2")["loss"]
    mean = evaluate(f"--weights={run}/average.keras")["loss"]
    assert (
        min(early, result(run)["metrics"]["loss"])
        < mean
        < max(early, result(run)["metrics"]["loss"])
    )
    assert "holds 2 checkpoint(s), not 5" in cli("average", f"--model_dir={run}").err
    assert "no test data" in cli("evaluate", f"--model_dir={run}", "--split=test").err


def test_predict_gives_every_input_once_and_in_order_on_any_replica_count(cli, runs, tmp_path):
    folder = runs(cli, "cifar10")[0]
    images = sorted((folder / "cifar10/train").rglob("*.png"))
    (tmp_path / "new").mkdir()
    names = ["=1+1.png", *(f"{number:03}.png" for number in range(100))]
    for name, image in zip(names, itertools.cycle(images)):
        (tmp_path / "new" / name).write_bytes(image.read_bytes())

    def predict(output, *flags):
        given = [f"--model_dir={folder}/run", f"--input={tmp_path}/new"]
        done = cli("predict", *given, f"--output={tmp_path / output}", *flags)
        assert "Wrote 101 predictions" in done.out, done.err
        return tmp_path / output

    with np.load(predict("one.npz")) as archive:
        files, expected = archive["file"].tolist(), archive["probabilities"]
    assert files == sorted(names)
    with predict("three.csv", "--backend=horovod", "--replicas=3").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == [*files[:-1], "'=1+1.png"]
    assert [np.float32(row["probabilities_0"]) for row in rows] == expected[:, 0].tolist()


@pytest.mark.cluster
def test_exports_take_raw_input_and_run_without_this_package(cli, runs, tmp_path):
    for name in ("translation", "bike_sharing", "cifar10"):
        run = runs(cli, name)[0] / "run"
        done = cli("export", f"--model_dir={run}", f"--output={tmp_path / name}")
        assert done.status == 0, done.err
    (tmp_path / "new.txt").write_text("a big dog runs.\n")
    given = [f"--input={tmp_path}/new.txt", f"--output={tmp_path}/new.jsonl"]
    assert cli("predict", f"--model_dir={runs(cli, 'translation')[0]}/run", *given).status == 0
    code = """if True:
        import json, sys
        sys.modules["neurst_like"] = sys.modules["sentencepiece"] = None
        import tensorflow as tf
        models = {n: tf.saved_model.load(n) for n in ("bike_sharing", "translation", "cifar10")}
        table = models["bike_sharing"].signatures["serving_default"]
        row = {k: tf.zeros([1], s.dtype) for k, s in table.structured_input_signature[1].items()}
        image = tf.io.encode_png(tf.zeros([20, 30, 3], tf.uint8))[None]
        text = models["translation"].serve(tf.constant(["a big dog runs."]))
        print(json.dumps([
            table(**row)["prediction"].numpy().item(),
            models["cifar10"].serve(image)["class"].numpy()[0].decode(),
            text["translation"].numpy()[0].decode(),
            text["score"].numpy().item(),
        ]))
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    count, label, translation, score = json.loads(done.stdout)
    assert np.isfinite(count)
    assert label.startswith("class_")
    predicted = json.loads((tmp_path / "new.jsonl").read_text())
    assert predicted["translation"] == translation
    assert predicted["score"] == pytest.approx(score, rel=1e-4)
    assert (tmp_path / "translation/assets/sentencepiece.model").exists()
