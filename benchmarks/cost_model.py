"""ESTIMATES scaling efficiency at 8 to 512 workers, from what benchmarks.network measured.

A sum takes `delay * messages + overhead * bytes / rate`. A ring passes 2(n - 1) messages one after
another. With a server beside each worker, a worker pushes to all at once, and then pulls. Both put
2(n - 1)/n of the gradient on each host's link. No overlap with the backward pass is assumed.
"""

import argparse
import json
from pathlib import Path

import numpy as np

WORKERS = (8, 32, 128, 512)
MEASURED_MEGABYTES = 4 * (784 * 512 + 15 * 512 * 512 + 512 * 10 + 16 * 512 + 10) / 1e6
SHAPES = {
    "ring": ("horovod, one bucket", lambda workers: 2 * (workers - 1)),
    "parameter servers": ("byteps, one bucket", lambda workers: 2),
}


def terms(shape: str, workers: int, megabytes: float, megabits: float) -> list[float]:
    """Messages in a row, and the milliseconds that the bytes would take at the link's full rate."""
    return [SHAPES[shape][1](workers), 2 * (workers - 1) / workers * 8000 * megabytes / megabits]


def fit(rows: np.ndarray, milliseconds: np.ndarray) -> np.ndarray:
    """The least relative error, with neither coefficient below zero."""
    scaled = rows / milliseconds[:, np.newaxis]
    both = np.linalg.lstsq(scaled, np.ones(len(rows)))[0]
    return (
        both if both.min() >= 0 else np.array([0, scaled[:, 1].sum() / (scaled[:, 1] ** 2).sum()])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="What `network steps` printed.")
    parser.add_argument("--megabytes", type=float, default=100, help="The gradient's size.")
    parser.add_argument("--compute_ms", type=float, default=300, help="A step on one replica.")
    parser.add_argument("--megabits", type=float, default=10_000, help="Each host's link.")
    options = parser.parse_args()
    runs = [json.loads(line) for line in options.runs.read_text().splitlines()]
    fitted = np.array([run["workers"] in (2, 4) for run in runs])
    for shape, (contender, _) in SHAPES.items():
        rows = np.array(
            [terms(shape, r["workers"], MEASURED_MEGABYTES, r["megabits"]) for r in runs]
        )
        times = [run["ms_per_step"] for run in runs]
        sums = np.array([each[contender] - each["no communication"] for each in times])
        model = fit(rows[fitted], sums[fitted])
        print(f"{shape}: delay {model[0]:.2f} ms, overhead {model[1]:.2f}")
        for row, measured in zip(rows[~fitted], sums[~fitted], strict=True):
            print(
                f"  a run that it was not fitted to: {row @ model:.0f} ms, measured {measured:.0f}"
            )
        for workers in WORKERS:
            cost = model @ terms(shape, workers, options.megabytes, options.megabits)
            efficiency = options.compute_ms / (options.compute_ms + cost)
            print(f"  estimated efficiency at {workers} workers: {efficiency:.0%}")


if __name__ == "__main__":
    main()
