"""Times one Horovod script on stock Horovod and, unedited, under `neurst_like run`."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile

from benchmarks.cases import CASES, CLASSIFIERS, REPLICAS
from benchmarks.turns import in_turn, warmed_up

_SCRIPT = "benchmarks.horovod_script"
_STOCK = "stock Horovod"


def commands(backends: list[str], folder: str, *arguments: str) -> dict[str, list[str]]:
    found = {_STOCK: [sys.executable, "-m", "benchmarks.stock_horovod", folder]}
    for backend in backends:
        job = [f"--backend={backend}", f"--replicas={REPLICAS}", f"--log_dir={folder}/{backend}"]
        found[backend] = [sys.executable, "-m", "neurst_like", "run", *job, "-m"]
    return {name: [*command, _SCRIPT, *arguments] for name, command in found.items()}


def show(title: str, times: dict[str, float]) -> None:
    cells = [
        f"{ms:.3g}" + (f", **{times[_STOCK] / ms:.2f}x**" if name != _STOCK else "")
        for name, ms in times.items()
    ]
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CLASSIFIERS, default=CLASSIFIERS[:3])
    parser.add_argument("--backends", nargs="+", default=["horovod"])
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--calls", type=int, default=100, help="of each eager collective")
    options = parser.parse_args()

    print("Median milliseconds a step or a call on two replicas, and speed-up over stock.\n")
    print(f"| | {' | '.join([_STOCK, *options.backends])} |")
    print("| --- " * (len(options.backends) + 2) + "|")
    with tempfile.TemporaryDirectory() as folder:
        for case in options.cases:
            named = commands(options.backends, folder, case)
            with warmed_up({name: ([command], {}) for name, command in named.items()}) as runners:
                times = in_turn(runners, options.rounds)
            show(CASES[case].title, {name: statistics.median(ms) for name, ms in times.items()})
        named = commands(options.backends, folder, "collectives", str(options.calls))
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in named}
        for _, name in itertools.product(range(options.rounds), named):
            runs[name].append(json.loads(subprocess.check_output(named[name]).splitlines()[-1]))
    for title in runs[_STOCK][0]:
        show(title, {name: statistics.median(run[title] for run in runs[name]) for name in runs})


if __name__ == "__main__":
    main()
