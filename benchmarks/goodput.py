"""Kills a random worker at fixed intervals, and compares the job with an unbroken one.

Both train digits.gin on two replicas in exact mode, with checkpoints too far apart to help. They
take turns, so that both meet the same drift in the machine's speed. A job's time is that of all its
turns, from the command's start to its end, so every restart counts against it. Two jobs can differ
in speed by several percent with no kill, so the pauses in the log are also added up.
"""

import argparse
import contextlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import psutil

from benchmarks.faults import VICTIMS, kill_worker, left_behind, text_of
from benchmarks.turns import STEP, signal_job

_SECONDS_A_TURN = 10  # Longer than a recovery, whose waits would otherwise pass while it sleeps.
_LEAST_PAUSE = 1.0  # Seconds. A job that is training prints a step several times a second.


class Job:
    """A command that is suspended outside its turns.

    Attributes:
        seconds: The time of all its turns.
        pauses: Each long wait, in that time, from one step in its output to the next.
    """

    def __init__(self, launcher: psutil.Popen, folder: Path, output: Path, tail: TextIO) -> None:
        self.launcher, self.folder, self.output = launcher, folder, output
        self.seconds = 0.0
        self.pauses: list[float] = []
        self._tail = tail
        self._stepped_at: float | None = None
        signal_job(launcher, signal.SIGSTOP)

    def is_running(self) -> bool:
        return self.launcher.poll() is None

    def turn(self) -> None:
        woke = time.monotonic()
        signal_job(self.launcher, signal.SIGCONT)
        while self.is_running() and time.monotonic() - woke < _SECONDS_A_TURN:
            time.sleep(0.05)
            self._note_steps(self.seconds + time.monotonic() - woke)
        signal_job(self.launcher, signal.SIGSTOP)
        self.seconds += time.monotonic() - woke
        if self.launcher.poll():
            raise SystemExit(text_of(self.output)[-2000:])

    def hash(self) -> str:
        return json.loads(text_of(self.folder / "result.json"))["weights_sha256"]

    def _note_steps(self, now: float) -> None:
        if STEP.search(self._tail.read()):
            if self._stepped_at is not None and now - self._stepped_at > _LEAST_PAUSE:
                self.pauses.append(now - self._stepped_at)
            self._stepped_at = now


@contextlib.contextmanager
def started(backend: str, folder: Path, steps: int) -> Iterator[Job]:
    bindings = ["exact = True", f"train_steps = {steps}", f"checkpoint_steps = {-(-steps // 2)}"]
    words = [sys.executable, "-m", "trainer", "--gin_file=configs/digits.gin"]
    words += [f"--model_dir={folder}", f"--backend={backend}", "--replicas=2"]
    words += ["--max_restarts=10000", *(f"--gin_param=Trainer.{each}" for each in bindings)]
    output = folder.with_suffix(".log")
    with (
        output.open("w") as file,
        output.open() as tail,
        psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT) as launcher,
    ):
        try:
            yield Job(launcher, folder, output, tail)
        finally:
            signal_job(launcher, signal.SIGKILL)


def race(unbroken: Job, broken: Job, every: float, chance: random.Random) -> int:
    """Runs both to their ends, and returns how many of `broken`'s workers it killed."""
    kills = 0
    while running := [job for job in (unbroken, broken) if job.is_running()]:
        if broken in running and broken.seconds >= every * (kills + 1):
            kills += kill_worker(broken.launcher, broken.folder, chance.randrange(2))
        for job in running:
            job.turn()
    return kills


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=VICTIMS, default=list(VICTIMS))
    parser.add_argument("--steps", type=int, required=True, help="Enough for ten minutes, say.")
    parser.add_argument("--every", type=float, default=60, help="Seconds between kills.")
    options = parser.parse_args()
    failed = False
    for backend in options.backends:
        with (
            tempfile.TemporaryDirectory() as name,
            started(backend, Path(name, "unbroken"), options.steps) as unbroken,
            started(backend, Path(name, "broken"), options.steps) as broken,
        ):
            kills = race(unbroken, broken, options.every, random.Random(backend))
            same, left = broken.hash() == unbroken.hash(), left_behind(broken.folder)
            failed |= not same or bool(left)
            saves = text_of(broken.output).count("work saved up to")
            print(
                f"{backend}: {kills} kills, a survivor saved after {saves}; "
                f"{broken.seconds:.0f} s against {unbroken.seconds:.0f} s, or "
                f"{unbroken.seconds / broken.seconds:.0%} of the speed; "
                f"{len(broken.pauses)} pauses took {sum(broken.pauses):.0f} s, "
                f"and {len(unbroken.pauses)} in the unbroken job {sum(unbroken.pauses):.0f} s; "
                f"{'same' if same else 'WRONG'} hash; left behind: {left or 'nothing'}",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
