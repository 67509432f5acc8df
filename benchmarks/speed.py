"""`make bench`: milliseconds a step, ours beside each engine's own loop, on two replicas."""

import argparse
import collections
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.cases import CASES, REPLICAS
from neurst_like.contracts.observer import Observer
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch
from neurst_like.launch.template import shared_template

GIN_FILE = str(Path(__file__).with_suffix(".gin"))

# Each contender's backend, how it is run, and the contender that it is compared with.
CONTENDERS = {
    "no communication": ("horovod", "limit", None),
    "horovod, stock": ("horovod", "stock_horovod", None),
    "horovod": ("horovod", "ours", "horovod, stock"),
    "horovod, exact": ("horovod", "exact", "horovod"),
    "byteps": ("byteps", "ours", "horovod, stock"),
    "multi_worker_mirrored, stock": ("multi_worker_mirrored", "stock_strategy", None),
    "multi_worker_mirrored": ("multi_worker_mirrored", "ours", "multi_worker_mirrored, stock"),
    "mirrored, stock": ("mirrored", "stock_strategy", None),
    "mirrored": ("mirrored", "ours", "mirrored, stock"),
}


class Stopwatch(Observer):
    """One clock, in the launcher, for ours and the baselines alike."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def emit(self, event: str, **fields: Any) -> None:
        if event == "record":
            self.moments.append(time.perf_counter())


def bindings(case: str, steps: int) -> list[str]:
    return [
        f"CASE = '{case}'",
        f"Trainer.global_batch_size = {REPLICAS * CASES[case].batch_per_replica}",
        f"Trainer.train_steps = {steps}",
        f"Trainer.summary_steps = {CASES[case].window}",
    ]


def job_for(contender: str, case: str, windows: int, folder: Path, extra: list[str]) -> Job:
    backend, kind, _ = CONTENDERS[contender]
    # One step more, so that the last window ends before the closing save.
    params = [*bindings(case, windows * CASES[case].window + 1), *extra]
    if kind.startswith("stock"):
        arguments = {"case": case, "windows": windows}
        as_released = {"HOROVOD_WAKE_ON_WORK": "0"}
        target = f"benchmarks.loops:{kind}"
        return Job(backend, REPLICAS, target, folder, arguments, as_released, placed=False)
    if kind == "limit":
        arguments = {"gin_file": GIN_FILE, "params": params}
        return Job(backend, REPLICAS, "benchmarks.loops:limit", folder, arguments)
    if kind == "exact":
        params += ["Trainer.exact = True", f"Trainer.update_cycle = {REPLICAS}"]
    arguments = {"files": [GIN_FILE], "params": params, "model_dir": str(folder)}
    threads = 1 if kind == "exact" else None
    target = "neurst_like.config.targets:train"
    return Job(backend, REPLICAS, target, folder, arguments, threads_per_op=threads)


def measure(contender: str, case: str, windows: int, extra: list[str]) -> list[float]:
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder:
        launch(job_for(contender, case, windows + 1, Path(folder), extra), watch)
    pairs = itertools.pairwise(watch.moments[: windows + 1])
    return [1000 * (end - start) / CASES[case].window for start, end in pairs]


def measure_save(case: str) -> dict[str, float]:
    params = [*bindings(case, 30), "Trainer.checkpoint_steps = 2", "Trainer.jit_compile = False"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = {"gin_file": GIN_FILE, "params": params, "model_dir": folder}
        job = Job("horovod", REPLICAS, "benchmarks.loops:save_pause", Path(folder), arguments)
        return launch(job, Observer())[0]


def markdown(times: dict[str, dict[str, list[float]]]) -> str:
    cases = list(next(iter(times.values())))
    rows = [["Loop", *(CASES[case].title for case in cases)], ["---"] * (len(cases) + 1)]
    for contender, by_case in times.items():
        _, kind, against = CONTENDERS[contender]
        rows.append([contender])
        for case, values in by_case.items():
            median = statistics.median(values)
            cell = f"{median:.3g} ({min(values):.3g} to {max(values):.3g})"
            if against in times:
                ratio = statistics.median(times[against][case]) / median
                cell += f", costs {1 / ratio:.2f}x" if kind == "exact" else f", **{ratio:.2f}x**"
            rows[-1].append(cell)
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@shared_template()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=1, help="turns that each contender gets")
    parser.add_argument("--windows", type=int, default=5, help="timed windows in each turn")
    parser.add_argument("--gin_param", action="append", default=[], help="for our loop")
    parser.add_argument("--no_save", action="store_true", help="leave out the save's pause")
    parser.add_argument("--output", type=Path, default=Path("runs/bench.json"))
    options = parser.parse_args()

    times: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for case, _, contender in itertools.product(
        options.cases, range(options.rounds), options.contenders
    ):
        values = measure(contender, case, options.windows, options.gin_param)
        times[contender].setdefault(case, []).extend(values)
        print(f"{case}, {contender}: {statistics.median(values):.3g} ms a step", flush=True)
    print(f"\nMilliseconds a step: median (range), and speed-up over stock.\n\n{markdown(times)}")

    save = {} if options.no_save else measure_save("transformer")
    if save:
        print(f"\nA save pauses training for {save['pause_ms']:.2f} ms.", end=" ")
        print(f"A copy of the Transformer's state takes {save['copy_ms']:.2f} ms.")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({"ms_per_step": times, "save": save}, indent=2) + "\n")


if __name__ == "__main__":
    main()
