"""Ctrl-C on a pipeline, a terminal that closes, and nohup."""

import os
import pty
import signal
import subprocess

import psutil
import pytest

from neurst_like.launch.signals import StopRequests, ignoring_hangups, ignoring_repeats
from support.commands import ENDLESS, alive, fault, metrics, saved_steps, start, train, wait_for

HUP, INT, TERM = signal.SIGHUP, signal.SIGINT, signal.SIGTERM


@pytest.fixture(autouse=True)
def _not_under_nohup():
    before = signal.signal(HUP, signal.SIG_DFL)
    yield
    signal.signal(HUP, before)


@pytest.mark.parametrize(
    ("numbers", "forced"),
    [([HUP] * 3, False), ([INT, HUP], False), ([HUP, TERM], False), ([INT, HUP, TERM], True)],
)
def test_a_hangup_asks_for_a_stop_and_never_forces_one(numbers, forced):
    stops = StopRequests()
    for second, number in enumerate(numbers):
        stops.add("launcher", number, second)
        assert stops
    assert stops.forced == forced


@pytest.mark.parametrize(
    ("under_slurm", "numbers", "forced"),
    [(True, [TERM, TERM], False), (True, [INT, INT], True), (False, [TERM, TERM], True)],
)
def test_slurms_second_sigterm_lets_the_save_finish(monkeypatch, under_slurm, numbers, forced):
    monkeypatch.setattr(os, "environ", {"SLURM_JOB_ID": "12"} if under_slurm else {})
    stops = StopRequests()
    for second, number in enumerate(numbers):
        stops.add("launcher", number, second)
    assert stops
    assert stops.forced == forced
    with ignoring_repeats():
        assert (signal.getsignal(TERM) == signal.SIG_IGN) == under_slurm


def test_a_hangup_that_nohup_ignores_stays_ignored():
    stops = StopRequests()
    with ignoring_hangups(), stops.listening():
        signal.raise_signal(HUP)
        assert not stops
    with stops.listening():
        signal.raise_signal(HUP)
    assert stops


def run_until(launcher, condition):
    wait_for(lambda: condition() or launcher.poll() is not None)
    assert launcher.poll() is None


def test_a_job_outlives_its_pipe_and_nohup_and_then_saves_on_ctrl_c(tmp_path):
    """As `nohup trainer 2>&1 | tee log`, where tee ends first. The workers get SIGHUP too."""
    with ignoring_hangups():
        launcher = start(train(tmp_path, *ENDLESS), process_group=0)
    try:
        assert launcher.stdout.readline().startswith("Training on")
        launcher.stdout.close()
        run_until(launcher, lambda: saved_steps(tmp_path))
        for process in [launcher, *launcher.children()]:
            process.send_signal(HUP)
        before = saved_steps(tmp_path)[-1]
        run_until(launcher, lambda: max(saved_steps(tmp_path)) > before + 100)
        os.killpg(launcher.pid, INT)
        assert launcher.wait(120) == 75
    finally:
        for process in alive([launcher]):
            process.kill()
    assert saved_steps(tmp_path)[-1] == metrics(tmp_path)[-1]["step"]


@pytest.mark.cluster
def test_a_terminal_that_hangs_up_saves_the_job(tmp_path):
    """The rank is held still until the launcher has had its second SIGHUP."""
    master, terminal = pty.openpty()
    launcher = start(
        train(tmp_path, *ENDLESS, *fault("SIGSTOP", 3)),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: os.login_tty(terminal),
        pass_fds=[terminal],
    )
    os.close(terminal)

    def held():
        return alive(launcher.children(), lambda child: child.status() == "stopped")

    try:
        run_until(launcher, held)
        os.close(master)  # The kernel sends SIGHUP, and writes to the terminal now fail.
        for _ in range(3):
            with pytest.raises(psutil.TimeoutExpired):
                launcher.wait(0.1)
            launcher.send_signal(HUP)
        (rank,) = held()
        rank.send_signal(HUP)
        rank.resume()
        assert launcher.wait(120) == 75
    finally:
        for process in alive([launcher]):
            process.kill()
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]
