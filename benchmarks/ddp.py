"""Milliseconds a step on two replicas, ours beside PyTorch's DistributedDataParallel."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.speed import Contender
from benchmarks.turns import in_turn, median_and_range, warmed_up

_CASES = ("mlp", "cnn", "cnn_bn", "transformer", "mlp_18m")
_VARIANTS = {"DDP": [], "DDP, compiled": ["--compile"], "DDP, ZeRO": ["--zero"]}


def measure(case: str, options: argparse.Namespace) -> dict[str, list[float]]:
    ddp = [options.torch_python, "-m", "benchmarks.ddp_loop", case]
    commands = {
        title: [*ddp, *flags]
        for title, flags in _VARIANTS.items()
        if case == "mlp_18m" or "--zero" not in flags
    }
    with tempfile.TemporaryDirectory() as folder:
        commands["ours"] = Contender(options.backend).command(case, Path(folder))
        with warmed_up({title: ([each], {}) for title, each in commands.items()}) as runners:
            return in_turn(runners, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch_python", required=True, help="a Python with torch and numpy")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--rounds", type=int, default=9, help="turns that each contender gets")
    options = parser.parse_args()

    ratios = []
    for case in options.cases:
        times = measure(case, options)
        medians = {title: statistics.median(each) for title, each in times.items()}
        print(CASES[case].title)
        for title, each in times.items():
            print(f"  {title}: {median_and_range(each)} ms")
        ours = medians.pop("ours")
        ratios.append(min(medians.values()) / ours)
        print(f"  Ours has {ratios[-1]:.2f} times the speed of the best DDP.", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    main()
