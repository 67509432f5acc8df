"""A replica that outlives another saves the last finished step."""

import re
import time
from pathlib import Path

import psutil
import pytest

from support.commands import job_processes, metrics, result, saved_steps, start, train

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(
    ("backend", "deaths"),
    [("horovod", [(0, 5), (1, 8)]), ("byteps", [(0, 5)]), ("multi_worker_mirrored", [(1, 5)])],
)
def test_a_death_in_a_call_of_many_steps_or_before_a_validation_costs_no_step(
    cli, tmp_path, unbroken, backend, deaths
):
    bindings = [
        "import support.deaths",
        "keras.optimizers.Adam.learning_rate = @Deadly()",
        "Deadly.inner = @keras.optimizers.schedules.CosineDecay()",
        f"Deadly.deaths = {deaths}",
        *(f"Trainer.{name}_steps = 8" for name in ("summary", "eval")),
        "Trainer.checkpoint_steps = 100",
    ]
    done = cli(*train(tmp_path, *bindings, backend=backend, replicas=2, max_restarts=len(deaths)))
    assert done.status == 0, done.err
    assert re.findall(r"Resuming from step (\d+)", done.out) == [str(step) for _, step in deaths]
    assert result(tmp_path)["weights_sha256"] == unbroken[0]
    assert [line["step"] for line in metrics(tmp_path) if "val_loss" in line] == [8, 16]
    first_losses = [line["loss"] for line in unbroken[1][:8]]
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(sum(first_losses) / 8)
    assert 0 < result(tmp_path)["timing"]["goodput"] < 1
    assert not job_processes()
    assert not list(tmp_path.rglob(".partial-*"))


def spoiled(cli, folder, spoils, dies):
    bindings = [
        "import support.deaths",
        "Trainer.callbacks = [@SpoilsAndDies()]",
        f"SpoilsAndDies.spoils = {spoils}",
        f"SpoilsAndDies.dies = {dies}",
        "Trainer.checkpoint_steps = 100",
    ]
    return cli(*train(folder, *bindings, backend="horovod", replicas=2, max_restarts=1))


@pytest.mark.parametrize("rank", [0, 1])
def test_a_drift_on_any_rank_ends_the_job_before_a_survivor_can_save_it(cli, tmp_path, rank):
    done = spoiled(cli, tmp_path, spoils=(rank, 5), dies=(0, 6))
    assert done.status == 1
    assert "the replicas' weights have drifted apart" in done.err
    assert saved_steps(tmp_path) == []


def test_a_survivor_that_could_not_be_compared_is_not_saved_and_says_so(cli, tmp_path, unbroken):
    done = spoiled(cli, tmp_path, spoils=(1, 5), dies=(0, 5))
    assert done.status == 0, done.err
    assert "could not be saved. A callback had changed the weights" in done.out + done.err
    assert result(tmp_path)["weights_sha256"] == unbroken[0]


def test_a_survivor_is_not_taken_for_silent_after_the_whole_job_was_suspended(tmp_path):
    bindings = [f"Trainer.{name}_steps = 1000000" for name in ("train", "checkpoint")]
    with start(train(tmp_path, *bindings, backend="horovod", replicas=2)) as launcher:
        next(line for line in launcher.stdout if line.startswith("step "))
        logs = [(tmp_path / f"logs/rank-{rank}.log").read_text() for rank in (0, 1)]
        survivor, victim = (psutil.Process(int(re.search(r"Process (\d+)", s)[1])) for s in logs)
        survivor.suspend()
        time.sleep(1)  # The launcher reads its last heartbeat.
        launcher.suspend()
        time.sleep(6)
        victim.kill()
        launcher.resume()
        time.sleep(1)
        if survivor.is_running():
            survivor.resume()
        assert "with its work saved up to step" in launcher.stdout.read()


def test_fit_goes_on_from_the_last_step_of_an_epoch_and_still_ends_that_epoch(cli, tmp_path):
    script = Path(__file__).parents[1] / "compat/keras_fit/killed.py"
    flags = ["--backend=horovod", "--replicas=2", "--max_restarts=1", "--threads_per_op=1"]
    done = cli("run", *flags, script, tmp_path / "backup")
    assert done.status == 0, done.err
    assert "Resuming from step 3." in done.out
    assert "As unbroken: True" in done.out
