"""Deaths, stalls and signals, in real processes."""

import os
import signal
import time
from pathlib import Path

import pytest

from support.commands import (
    ENDLESS,
    alive,
    fault,
    job_processes,
    metrics,
    result,
    saved_steps,
    start,
    train,
    wait_for,
)
from support.groups import MULTI_PROCESS, quick_with


@quick_with("byteps")
def test_the_error_of_rank_1_is_shown_first_and_no_process_is_left(cli, tmp_path, backend):
    done = cli(*train(tmp_path, *fault("raise", 3, rank=1), backend=backend, replicas=2))
    assert done.status == 1
    assert done.err.startswith("error: rank 1 failed: ZeroDivisionError: the user's own bug")
    assert not job_processes()


def test_a_run_crosses_three_engines_and_ends_with_the_unbroken_runs_bits(cli, tmp_path, unbroken):
    """It stops once during the warm-up and once during the decay."""
    killed = cli(*train(tmp_path, *fault("SIGKILL", 5, rank=1), backend="horovod", replicas=2))
    assert killed.status == 1
    assert killed.err.startswith("error: rank 1 was killed")
    assert not job_processes()

    stopped = cli(*train(tmp_path, *fault("SIGTERM launcher", 9), backend="byteps", replicas=3))
    assert stopped.status == 75
    assert "Resuming from step 5." in stopped.out
    assert f"at step {saved_steps(tmp_path)[-1]}, with a checkpoint saved" in stopped.err
    assert 9 <= saved_steps(tmp_path)[-1] < 16

    assert cli(*train(tmp_path, backend="multi_worker_mirrored", replicas=2)).status == 0
    assert result(tmp_path)["weights_sha256"] == unbroken[0]
    for name in ("step", "learning_rate", "loss"):
        assert [line[name] for line in metrics(tmp_path)] == [line[name] for line in unbroken[1]]


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("backend", "name"), [("multi_worker_mirrored", "SIGTERM"), ("horovod", "SIGINT")]
)
def test_a_signal_to_one_rank_makes_all_save_at_one_step(cli, tmp_path, backend, name):
    done = cli(*train(tmp_path, *fault(name, 3, rank=1), backend=backend, replicas=2))
    assert done.status == 75
    assert saved_steps(tmp_path)[-1] == metrics(tmp_path)[-1]["step"] == 3


def test_a_second_signal_ends_the_job_at_once(cli, tmp_path):
    done = cli(*train(tmp_path, *fault("twice", 1)))
    assert (done.status, saved_steps(tmp_path)) == (1, [])
    assert "second signal" in done.err


@pytest.mark.parametrize(
    ("backend", "action", "cause"),
    [
        ("multi_worker_mirrored", "SIGKILL", "rank 1 was killed"),
        pytest.param(
            "byteps", "SIGKILL server", "BytePS server was killed", marks=pytest.mark.cluster
        ),
        pytest.param("horovod", "SIGSTOP", "rank 1 stalled", marks=pytest.mark.cluster),
    ],
)
def test_a_job_restarts_by_itself_and_loses_nothing(
    cli, tmp_path, unbroken, backend, action, cause
):
    bindings = fault(action, 7, rank=1, once=tmp_path / "once")
    stall = 15 if action == "SIGSTOP" else 120
    flags = {"backend": backend, "replicas": 2, "max_restarts": 1, "stall_timeout": stall}
    done = cli(*train(tmp_path / "run", *bindings, **flags))
    assert done.status == 0, done.err
    assert cause in done.err
    assert "Resuming from step 7." in done.out
    assert result(tmp_path / "run")["weights_sha256"] == unbroken[0]
    assert not job_processes()


@pytest.mark.cluster
def test_a_rank_that_hangs_in_the_users_code_is_named(cli, tmp_path):
    flags = {"backend": "byteps", "replicas": 2, "stall_timeout": 15}
    done = cli(*train(tmp_path, *fault("hang", 2, rank=1), **flags))
    assert done.status == 1
    assert done.err.startswith("error: rank 1 stalled")
    assert "on_train_batch_end" in (tmp_path / "logs/rank-1.log").read_text()


def test_drift_between_ranks_is_an_error_and_is_not_saved(cli, tmp_path):
    done = cli(*train(tmp_path, *fault("drift", 3, rank=1), backend="horovod", replicas=2))
    assert done.status == 1
    assert "At step 4, the replicas' weights have drifted apart" in done.err
    assert saved_steps(tmp_path) == [2]


def test_ranks_with_different_models_are_refused_and_not_retried(cli, tmp_path):
    flags = {"backend": "horovod", "replicas": 2, "max_restarts": 3}
    done = cli(*train(tmp_path, "small_model.units_by_rank = True", **flags))
    assert done.status == 2
    assert "(3, 6) float32 on rank 0 and (3, 7) float32 on rank 1" in done.err
    assert "Restarting" not in done.err


@pytest.mark.cluster
def test_a_killed_launcher_leaves_nothing_and_harms_no_job_beside_it(cli, tmp_path, unbroken):
    shared_memory = set(Path("/dev/shm").iterdir())
    launcher = start(train(tmp_path / "first", *ENDLESS, backend="byteps", replicas=2))
    try:
        wait_for(lambda: saved_steps(tmp_path / "first"))
        children = launcher.children(recursive=True)
        assert len(children) == 4  # Two workers, the server and the scheduler.
        sockets = [found for child in children for found in child.net_connections()]
        assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}

        refused = cli(*train(tmp_path / "first"))
        assert refused.status == 2
        assert f"Another job (process {launcher.pid} " in refused.err
        assert cli(*train(tmp_path / "second", backend="byteps", replicas=2)).status == 0
        assert result(tmp_path / "second")["weights_sha256"] == unbroken[0]
        assert alive(children) == children
    finally:
        launcher.kill()
        launcher.communicate()
    wait_for(lambda: not alive(children), seconds=10)
    # Other tests' jobs may have files there, and remove them. Nobody is left to remove this job's.
    new = set(Path("/dev/shm").iterdir()) - shared_memory
    wait_for(lambda: not any(path.exists() for path in new), seconds=600)


@pytest.mark.cluster
def test_a_pause_of_a_minute_is_survived_by_default(tmp_path, unbroken):
    """The three jobs sit through their minute together."""
    launchers = {
        backend: start(
            train(tmp_path / backend, *fault("SIGSTOP", 3, rank=1), backend=backend, replicas=2)
        )
        for backend in MULTI_PROCESS
    }

    def frozen():
        children = [c for launcher in launchers.values() for c in launcher.children()]
        found = alive(children, lambda child: child.status() == "stopped")
        return found if len(found) == len(launchers) else None

    try:
        ranks = wait_for(frozen)
        time.sleep(60)
        for rank in ranks:
            os.kill(rank.pid, signal.SIGCONT)
        for backend, launcher in launchers.items():
            output = launcher.communicate(timeout=120)[0]
            assert launcher.returncode == 0, output
            assert result(tmp_path / backend)["weights_sha256"] == unbroken[0]
    finally:
        for launcher in alive(launchers.values()):
            launcher.kill()


@pytest.mark.cluster
def test_eight_mirrored_replicas_reach_the_same_bits(cli, tmp_path, unbroken):
    assert cli(*train(tmp_path, backend="mirrored", replicas=8)).status == 0
    assert result(tmp_path)["weights_sha256"] == unbroken[0]
