"""`make bench`: milliseconds a step on two replicas, ours beside each engine's own loop."""

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks import chart, saving
from benchmarks.cases import CASES, CLASSIFIERS, GIN_FILE, REPLICAS, bindings
from benchmarks.turns import WEIGHTS, in_turn, median_and_range, warmed_up

Times = dict[str, dict[str, list[float]]]

_MOST_DIFFERENCE = 0.05
_SAVED_CASE = "transformer"


class Command(Protocol):
    def command(self, case: str, folder: Path) -> list[str]:
        """The words that train `case` without end, with the run's files in `folder`."""


@dataclasses.dataclass(frozen=True)
class Contender:
    """One of benchmarks.loops, or with no `loop` our public command."""

    backend: str
    loop: str | None = None
    tuned: bool = False
    against: str | None = None
    bindings: tuple[str, ...] = ()

    def command(self, case: str, folder: Path, replicas: int = REPLICAS) -> list[str]:
        count = 1 if self.backend == "single" else replicas
        job = [f"--backend={self.backend}", f"--replicas={count}", f"--model_dir={folder}"]
        if self.loop:
            tuned = ["--tuned"] * self.tuned
            return [sys.executable, "-m", "benchmarks.baseline", *job, *tuned, self.loop, case]
        params = [f"--gin_param={b}" for b in (*bindings(case, replicas), *self.bindings)]
        return [sys.executable, "-m", "trainer", *job, f"--gin_file={GIN_FILE}", *params]


def _three(backend: str, loop: str) -> dict[str, Contender]:
    stock = f"{backend}, stock"
    return {
        stock: Contender(backend, loop),
        f"{backend}, hand-tuned": Contender(backend, loop, tuned=True, against=stock),
        backend: Contender(backend, against=stock),
    }


CONTENDERS = {
    "no communication": Contender("horovod", "limit", tuned=True),
    **_three("horovod", "stock_horovod"),
    "horovod, one changed line": Contender("horovod", "one_line", True, "horovod, stock"),
    "byteps": Contender("byteps", against="horovod, stock"),
    **_three("multi_worker_mirrored", "stock_strategy"),
    **_three("mirrored", "stock_strategy"),
    "Keras fit": Contender("single", "keras_fit"),
    "single": Contender("single", against="Keras fit"),
}


def measure(
    contenders: Mapping[str, Command], case: str, rounds: int
) -> tuple[dict[str, list[float]], float]:
    """The times, and how far any two loops' first updates differ, as a share of their size."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = {
            title: ([each.command(case, folder / str(i))], {WEIGHTS: str(folder / f"{i}.npy")})
            for i, (title, each) in enumerate(contenders.items())
        }
        with warmed_up(jobs) as runners:
            times = in_turn(runners, rounds)
        moves = [np.load(path) for path in sorted(folder.glob("*.npy"))]
    gaps = [np.linalg.norm(move - moves[0]) / np.linalg.norm(moves[0]) for move in moves]
    return times, float(max(gaps, default=0))


def markdown(times: Times) -> str:
    rows = [["Loop", *(CASES[case].title for case in times)], ["---"] * (len(times) + 1)]
    for title in next(iter(times.values())):
        rows.append([title])
        for each in times.values():
            median, cell = statistics.median(each[title]), median_and_range(each[title])
            if (against := CONTENDERS[title].against) in each:
                ratio = statistics.median(each[against]) / median
                cell += f", **{ratio:.2f}x**"
            rows[-1].append(cell)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CLASSIFIERS, default=CLASSIFIERS[:3])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="a folder")
    options = parser.parse_args()

    times: Times = {}
    differences = {}
    contenders = {title: CONTENDERS[title] for title in options.contenders}
    for case in options.cases:
        print(f"Timing the {CASES[case].title}.", flush=True)
        times[case], differences[case] = measure(contenders, case, options.rounds)
    print(f"\nMilliseconds a step: median (range), and speed-up over stock.\n\n{markdown(times)}")
    print("\nThe loops' first updates differ by at most", f"{max(differences.values()):.2%}.")
    save = saving.measure(_SAVED_CASE)
    print(f"A save pauses training for {save['pause_ms']:.2f} ms.", end=" ")
    print(f"A copy of the {CASES[_SAVED_CASE].title}'s state takes {save['copy_ms']:.2f} ms.")

    options.output.mkdir(parents=True, exist_ok=True)
    found = {"ms_per_step": times, "difference_of_updates": differences, "save": save}
    (options.output / "speed.json").write_text(json.dumps(found, indent=2) + "\n")
    ours = {title for title, each in contenders.items() if each.loop in (None, "one_line")}
    panels = {CASES[case].title: each for case, each in times.items()}
    (options.output / "speed.svg").write_text(chart.bars(panels, ours))
    return int(max(differences.values()) > _MOST_DIFFERENCE)


if __name__ == "__main__":
    sys.exit(main())
