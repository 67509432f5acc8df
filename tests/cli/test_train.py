import keras
import pytest

from support.commands import SMALL, metrics, result, train
from support.groups import ENGINES, quick_with


@quick_with("horovod", among=["single", *ENGINES])
def test_digits_reaches_its_accuracy_and_leaves_its_files(cli, tmp_path, monkeypatch, backend):
    monkeypatch.chdir(tmp_path)
    replicas = 1 if backend == "single" else 2
    done = cli(
        "train", "--gin_file=configs/digits.gin", f"--backend={backend}", f"--replicas={replicas}"
    )
    assert (done.status, done.err) == (0, "")
    (folder,) = (tmp_path / "runs").iterdir()
    found = result(folder)
    assert (found["step"], found["backend"], found["replicas"]) == (1000, backend, replicas)
    assert found["metrics"]["accuracy"] >= 0.95
    assert found["examples_per_second"] > 0
    assert found["weights_sha256"] in done.out
    assert "\r" not in done.out
    assert [line["step"] for line in metrics(folder) if "val_loss" in line] == [250, 500, 750, 1000]
    assert type(keras.saving.load_model(folder / "model.keras")) is keras.Sequential
    for name in ("config.gin", "checkpoints/1000", "logs/rank-0.log", "tensorboard", "report.html"):
        assert (folder / name).exists()


def test_an_unused_binding_gets_a_warning_and_config_gin_repeats_the_run(cli, tmp_path):
    done = cli(*train(tmp_path / "a", "Fault.step = 5"))
    assert done.status == 0
    assert done.err.count("warning:") == 1
    assert "nothing has used the binding Fault.step" in done.err
    assert cli(*train(tmp_path / "b", gin_file=tmp_path / "a/config.gin")).status == 0
    assert result(tmp_path / "a")["weights_sha256"] == result(tmp_path / "b")["weights_sha256"]


def test_doctor_tries_every_backend(cli):
    done = cli("doctor")
    assert done.status == 0
    working = [line.split()[0] for line in done.out.splitlines() if line.endswith(" works")]
    assert sorted(working) == sorted(["single", *ENGINES])


@pytest.mark.cluster
def test_tune_prints_the_fastest_settings_within_a_memory_budget(cli):
    flags = ["tune", f"--gin_file={SMALL}", "--backend=single", "--seconds=0.1"]
    sizes = ["--gin_param=Trainer.global_batch_size = 2", "--gin_param=Trainer.exact = False"]
    done = cli(*flags, *sizes, "--memory_megabytes=100000")
    assert done.status == 0, done.err
    assert "Trainer.jit_compile = True" in done.out
    fastest = "Fastest: --backend=single --replicas=1 --gin_param='Trainer.micro_batch_size = 2'"
    assert fastest in done.out
    assert "Not even a micro-batch of 1 fits" in cli(*flags, "--memory_megabytes=1").err


@pytest.mark.parametrize("model_dir", [[], ["--model_dir=runs/new"]])
def test_a_start_that_fails_leaves_no_empty_folder(cli, tmp_path, monkeypatch, model_dir):
    monkeypatch.chdir(tmp_path)
    done = cli("train", f"--gin_file={SMALL}", "--gin_param=Trainer.precision='half'", *model_dir)
    assert done.status == 2
    assert "precision must be" in done.err
    assert not list(tmp_path.glob("runs/*"))
