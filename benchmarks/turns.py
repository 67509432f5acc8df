"""Times commands that take turns on the machine. Each is suspended while another runs.

So all meet the same drift in the machine's speed, and each starts and compiles only once.
"""

import concurrent.futures
import contextlib
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

WEIGHTS = "BENCHMARK_WEIGHTS"
STEP = re.compile(r"step (\d+)/")

_SECONDS_A_TURN = 0.7


class Runner:
    """One job, as one command or one for each host. The first prints `step N/` as it goes."""

    def __init__(self, commands: Sequence[Sequence[str]], environment: Mapping[str, str]) -> None:
        self._launchers = [
            psutil.Popen(
                command,
                env={**os.environ, **environment},
                stdout=subprocess.DEVNULL if index else subprocess.PIPE,
                text=True,
            )
            for index, command in enumerate(commands)
        ]

    def warm_up(self) -> None:
        self._next_step()
        self.run_to(0)

    def run_to(self, step: int) -> None:
        """Lets the job go on until it next reports that step or a later one."""
        self._signal(signal.SIGCONT)
        while self._next_step() < step:
            pass
        self._signal(signal.SIGSTOP)

    def turn(self) -> float:
        """Milliseconds a step, over whole windows that began after the job woke."""
        self._signal(signal.SIGCONT)
        woke = time.perf_counter()
        first = self._next_step()
        while time.perf_counter() - woke < 0.1:  # These lines were written before it slept.
            first = self._next_step()
        started, last = time.perf_counter(), first
        while time.perf_counter() - started < _SECONDS_A_TURN:
            last = self._next_step()
        seconds = time.perf_counter() - started
        self._signal(signal.SIGSTOP)
        return 1000 * seconds / (last - first)

    def peak_megabytes(self) -> int:
        """The most memory that any one of the job's processes has held so far."""
        children = [child for launcher in self._launchers for child in launcher.children()]
        return round(max(megabytes(child.pid, "VmHWM") for child in children))

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        for launcher in self._launchers:
            launcher.communicate()

    def _next_step(self) -> int:
        for line in self._launchers[0].stdout:
            if match := STEP.match(line):
                return int(match[1])
        raise SystemExit(f"This command ended early: {' '.join(self._launchers[0].args)}")

    def _signal(self, number: int) -> None:
        for launcher in self._launchers:
            signal_job(launcher, number)


def megabytes(pid: int, field: str) -> float:
    """A process's resident memory: `VmRSS` is what it holds now, and `VmHWM` is its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


def median_and_range(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def signal_job(launcher: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [launcher, *launcher.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def in_turn(runners: Mapping[str, Runner], rounds: int) -> dict[str, list[float]]:
    """Each job's milliseconds a step, in each round."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            times[name].append(runner.turn())
    return times


@contextlib.contextmanager
def warmed_up(
    jobs: Mapping[str, tuple[Sequence[Sequence[str]], Mapping[str, str]]],
) -> Iterator[dict[str, Runner]]:
    runners: dict[str, Runner] = {}

    def start(name: str) -> None:
        runners[name] = Runner(*jobs[name])
        runners[name].warm_up()

    try:
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(start, jobs))
        yield {name: runners[name] for name in jobs}
    finally:
        for runner in runners.values():
            runner.close()
