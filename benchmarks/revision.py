"""Milliseconds a step of this tree, beside those of another revision in the same run."""

import argparse
import contextlib
import dataclasses
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, CLASSIFIERS
from benchmarks.speed import CONTENDERS, Command, Contender, measure
from benchmarks.turns import median_and_range

ROOT = Path(__file__).parents[1]
HEADER = "| Case | Measured | Baseline | Ratio: median (quartiles) |\n| --- | --- | --- | --- |"


@dataclasses.dataclass(frozen=True)
class AtRevision:
    """A contender that runs in a folder from `checked_out`, and so on that revision's product."""

    contender: Contender
    root: Path

    def command(self, case: str, folder: Path) -> list[str]:
        return ["env", f"--chdir={self.root}", *self.contender.command(case, folder)]


@contextlib.contextmanager
def checked_out(against: str) -> Iterator[Path]:
    """A folder with this tree's benchmarks, and the product of a git revision or of a folder."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        tree = Path(against).resolve() if Path(against).is_dir() else _unpack(against, root / "git")
        for part in ("neurst_like", "trainer.py"):
            if not (tree / part).exists():  # Python would fall back on the installed package.
                raise SystemExit(f"{against} has no {part}.")
            (root / part).symlink_to(tree / part)
        (root / "benchmarks").symlink_to(ROOT / "benchmarks")
        yield root


def _unpack(revision: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", revision], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(f"{revision} is neither a folder nor a revision of this repository.")
    folder.mkdir()
    subprocess.run(["tar", "--extract"], cwd=folder, input=archive.stdout, check=True)
    return folder


def compare(title: str, case: str, measured: Command, baseline: Command, rounds: int) -> None:
    """Times the two in turns, and prints a row of the table that `HEADER` begins."""
    times, _ = measure({"measured": measured, "baseline": baseline}, case, rounds)
    cells = [f"{median_and_range(each)} ms" for each in times.values()]
    print(f"| {title} | {' | '.join(cells)} | {ratio(*times.values())} |", flush=True)


def ratio(measured: Sequence[float], baseline: Sequence[float]) -> str:
    """Round by round, since the machine's speed drifts by more than the two may differ."""
    ratios = [ours / theirs for ours, theirs in zip(measured, baseline, strict=True)]
    low, median, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"**{median:.2f}** ({low:.2f} to {high:.2f})"


def parser_with_revision(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--against", required=True, help="a git revision, or a tree's folder")
    parser.add_argument("--rounds", type=int, default=11, help="turns that each side gets")
    return parser


def main() -> None:
    # The other contenders are loops of ours that use this tree's internal names.
    commands = [title for title, each in CONTENDERS.items() if each.loop is None]
    parser = parser_with_revision(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CLASSIFIERS, default=CLASSIFIERS[:3])
    parser.add_argument("--contenders", nargs="+", choices=commands, default=["horovod"])
    options = parser.parse_args()
    with checked_out(options.against) as root:
        print(HEADER, flush=True)
        for name in options.contenders:
            ours, theirs = CONTENDERS[name], AtRevision(CONTENDERS[name], root)
            for case in options.cases:
                compare(f"{CASES[case].title}, {name}", case, ours, theirs, options.rounds)


if __name__ == "__main__":
    main()
