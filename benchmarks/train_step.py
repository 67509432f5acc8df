"""What a model's own `train_step` costs on two Horovod replicas, in milliseconds a step.

A step with one optimizer is timed beside the same model as a task, and the bundled GAN beside a
hand-written Horovod loop.
"""

import argparse
import dataclasses
import statistics
import sys
from pathlib import Path

from benchmarks.cases import REPLICAS, STOCK_HOROVOD, bindings
from benchmarks.speed import Contender, measure
from benchmarks.turns import median_and_range
from neurst_like.console import Console
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch

_MOST_DIFFERENCE = 0.05
_GAN_ROWS = 32  # For each replica, as in gan.gin.
_GANS = {"gan": {"units": 128, "window": 50}, "wide_gan": {"units": 1024, "window": 4}}
_CASES = ("mlp", "cnn", *_GANS)


@dataclasses.dataclass(frozen=True)
class OwnStep:
    """Our public command, with a `KerasTask`."""

    def command(self, case: str, folder: Path) -> list[str]:
        if gan := _GANS.get(case):
            gin_file = "configs/gan.gin"
            params = [
                f"digits_gan.units = {gan['units']}",
                f"Trainer.summary_steps = {gan['window']}",
                f"Trainer.global_batch_size = {REPLICAS * _GAN_ROWS}",
                f"Trainer.micro_batch_size = {_GAN_ROWS}",
                *(f"Trainer.{name}_steps = {10**8}" for name in ("train", "eval")),
            ]
        else:
            gin_file, params = str(Path(__file__).with_suffix(".gin")), bindings(case)
        job = ["--backend=horovod", f"--replicas={REPLICAS}", f"--model_dir={folder}"]
        flags = [f"--gin_file={gin_file}", *(f"--gin_param={param}" for param in params)]
        return [sys.executable, "-m", "trainer", *job, *flags]


@dataclasses.dataclass(frozen=True)
class HandWritten:
    """The GAN in stock Horovod. If `tuned`, it gets our process settings and XLA."""

    tuned: bool

    def command(self, case: str, folder: Path) -> list[str]:
        flags = [f"--hand_written={folder}", *["--tuned"] * self.tuned, "--cases", case]
        return [sys.executable, "-m", "benchmarks.train_step", *flags]

    def run(self, case: str, folder: Path) -> None:
        job = Job(
            "horovod",
            REPLICAS,
            "benchmarks.train_step_models:horovod_gan",
            folder,
            arguments={**_GANS[case], "rows": _GAN_ROWS, "use_xla": self.tuned},
            environment=STOCK_HOROVOD,
            placed=self.tuned,
            fast_kernels=self.tuned,
        )
        launch(job, Console())


def compare(case: str, rounds: int) -> bool:
    """Prints a case's rows. Returns whether the loops that should make the same update did."""
    others = {"the same model as a task": Contender("horovod")}
    if case in _GANS:  # Its loops draw different noise, so their updates are not compared.
        others = {"stock Horovod": HandWritten(False), "hand-tuned Horovod": HandWritten(True)}
    times, difference = measure({"train_step": OwnStep(), **others}, case, rounds)
    ours = statistics.median(times["train_step"])
    for title, each in times.items():
        ratio = f"{ours / statistics.median(each):.2f}x" if title in others else ""
        print(f"| {case} | {title} | {median_and_range(each)} | {ratio} |", flush=True)
    if difference > _MOST_DIFFERENCE:
        print(f"The first updates of {case} differ by {difference:.2%}.", file=sys.stderr)
    return difference <= _MOST_DIFFERENCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    parser.add_argument("--rounds", type=int, default=7, help="turns that each loop gets")
    parser.add_argument("--hand_written", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--tuned", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hand_written:
        HandWritten(options.tuned).run(options.cases[0], options.hand_written)
        return 0
    print("| Model | Loop | Milliseconds a step: median (range) | train_step's time over it |")
    print("| --- | --- | --- | --- |", flush=True)
    agreed = [compare(case, options.rounds) for case in options.cases]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
