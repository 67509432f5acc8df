"""Milliseconds a step on two cores: ours with default settings, beside PyTorch and Keras on JAX."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import CASES
from benchmarks.revision import ratio
from benchmarks.speed import Contender
from benchmarks.turns import in_turn, warmed_up


class Row(NamedTuple):
    """One way to train, in a peer's flags and in our bindings."""

    flags: tuple[str, ...] = ()
    bindings: tuple[str, ...] = ()


_CASES = ("mlp_dropout", "cnn_bn", "transformer", "transformer_dropout", "mlp_18m")
_ROWS = {
    "float32": Row(),
    "bfloat16": Row(("--bfloat16",), ("Trainer.precision = 'mixed_bfloat16'",)),
    "accumulated": Row(("--micro_batches=8",), ("Trainer.update_cycle = 8",)),
}
_PEERS = {
    "DDP": ("benchmarks.ddp_loop",),
    "DDP, compiled": ("benchmarks.ddp_loop", "--compile"),
    "DDP, ZeRO": ("benchmarks.ddp_loop", "--zero"),
    "JAX, one device": ("benchmarks.jax_loop",),
    "JAX, two devices": ("benchmarks.jax_loop", "--devices=2"),
}


def measure(case: str, row: Row, options: argparse.Namespace) -> dict[str, list[float]]:
    commands = {
        peer: [options.python, "-m", *_PEERS[peer], case, *row.flags] for peer in options.peers
    }
    with tempfile.TemporaryDirectory() as folder:
        ours = Contender(options.backend, bindings=row.bindings)
        commands["ours"] = ours.command(case, Path(folder))
        with warmed_up({title: ([each], {}) for title, each in commands.items()}) as runners:
            return in_turn(runners, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="a Python with torch, jax and keras")
    parser.add_argument("--cases", nargs="+", choices=("mlp", "cnn", *_CASES), default=_CASES)
    parser.add_argument("--rows", nargs="+", choices=_ROWS, default=list(_ROWS))
    parser.add_argument("--peers", nargs="+", choices=_PEERS, default=list(_PEERS))
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets")
    options = parser.parse_args()

    columns = ["Model", "Row", *options.peers, "Ours", "Our speed over the best (quartiles)"]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|", flush=True)
    speed_ups = []
    for row in options.rows:
        for case in options.cases:
            times = measure(case, _ROWS[row], options)
            cells = [f"{statistics.median(each):.3g}" for each in times.values()]
            ours = times.pop("ours")
            best = min(times.values(), key=statistics.median)
            speed_ups.append(statistics.median(a / b for a, b in zip(best, ours, strict=True)))
            cells = [CASES[case].title, row, *cells, ratio(best, ours)]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(speed_ups):.2f}.")


if __name__ == "__main__":
    main()
