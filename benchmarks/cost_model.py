"""ESTIMATES scaling efficiency at 8 to 512 workers, from what benchmarks.network measured.

A sum takes `overhead * bytes / rate + host_cost * bytes + latency * messages`. Overhead and host
cost are fitted. Latency is given, since namespaces have next to none. A ring passes 2(n - 1)
messages in a row. With a server beside each worker, a worker pushes to all at once, then pulls.
Both put 2(n - 1)/n of the gradient on each host's link. No overlap is assumed.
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


def terms(workers: int, megabytes: float, megabits: float) -> list[float]:
    """The milliseconds that a host's bytes would take at the link's full rate, and their MB."""
    sent = 2 * (workers - 1) / workers * megabytes
    return [8000 * sent / megabits, sent]


def fit(rows: np.ndarray, milliseconds: np.ndarray) -> np.ndarray:
    """The least relative error, with no host cost below zero."""
    scaled = rows / milliseconds[:, np.newaxis]
    both = np.linalg.lstsq(scaled, np.ones(len(rows)))[0]
    return both if both[1] >= 0 else np.array([scaled[:, 0].sum() / (scaled[:, 0] ** 2).sum(), 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, required=True, help="What `network steps` printed.")
    parser.add_argument("--megabytes", type=float, default=16, help="The gradient's size.")
    parser.add_argument("--compute_ms", type=float, default=300, help="A step on one replica.")
    parser.add_argument("--megabits", type=float, default=1000, help="Each host's link.")
    parser.add_argument("--latency_ms", type=float, default=0.1, help="Of one message.")
    options = parser.parse_args()
    runs = [json.loads(line) for line in options.runs.read_text().splitlines()]
    fitted = np.array([run["workers"] in (2, 4) for run in runs])
    rows = np.array([terms(run["workers"], MEASURED_MEGABYTES, run["megabits"]) for run in runs])
    times = [run["ms_per_step"] for run in runs]
    for shape, (contender, messages) in SHAPES.items():
        sums = np.array([each[contender] - each["no communication"] for each in times])
        model = fit(rows[fitted], sums[fitted])
        print(f"{shape}: overhead {model[0]:.2f}, host cost {model[1]:.2f} ms for each MB")
        for row, measured in zip(rows[~fitted], sums[~fitted], strict=True):
            print(f"  on a run not fitted to: {row @ model:.0f} ms, and {measured:.0f} measured")
        for workers in WORKERS:
            cost = model @ terms(workers, options.megabytes, options.megabits)
            cost += options.latency_ms * messages(workers)
            efficiency = options.compute_ms / (options.compute_ms + cost)
            print(f"  estimated efficiency at {workers} workers: {efficiency:.0%}")


if __name__ == "__main__":
    main()
