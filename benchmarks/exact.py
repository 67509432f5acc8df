"""What exact mode costs: its time a step, over that of the same micro-batches without it."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.cases import CASES, CLASSIFIERS
from benchmarks.revision import ratio
from benchmarks.speed import Contender
from benchmarks.turns import in_turn, warmed_up

_CASES = ("mlp_dropout", "cnn_bn", "transformer_dropout", "mlp_18m")


def measure(case: str, micro_batches: int, options: argparse.Namespace) -> list[list[float]]:
    """The times without exact mode, and with it."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for exact in ("False", "True"):
            bindings = f"Trainer.update_cycle = {micro_batches}", f"Trainer.exact = {exact}"
            contender = Contender(options.backend, bindings=bindings)
            jobs[exact] = [contender.command(case, Path(folder) / exact)], {}
        with warmed_up(jobs) as runners:
            for runner in runners.values():
                runner.run_to(options.after)
            return list(in_turn(runners, options.rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CLASSIFIERS, default=_CASES)
    parser.add_argument("--micro_batches", nargs="+", type=int, default=[2, 8])
    parser.add_argument("--after", type=int, default=0, help="steps to take before any is timed")
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side gets")
    options = parser.parse_args()

    print(f"| Model | Micro-batches | Default | Exact | Cost (quartiles) |\n{'| --- ' * 5}|")
    for case in options.cases:
        for count in options.micro_batches:
            default, exact = measure(case, count, options)
            medians = (f"{statistics.median(times):.3g}" for times in (default, exact))
            cells = CASES[case].title, str(count), *medians, ratio(exact, default)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
