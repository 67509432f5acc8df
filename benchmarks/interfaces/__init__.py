"""Compares each call, on each kind of data, with plain Keras. All figures are ratios within a run.

`calls` times passes and first calls, `start` times EfficientNetB0 to its first step, `loads`
counts how often two replicas load each example of a slow loader, and `formats` times the reading of
the same examples in each format. `--data examples` stands for the datasets of single examples.
`spawn` times a function to its result, against the same function as a script under `run`.
"""

import argparse
import importlib.util
import itertools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurst_like.api.observer import Observer
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.supervisor import launch

PARTS = ("calls", "start", "loads", "formats", "spawn")
ON_BATCH = ("train_on_batch", "test_on_batch", "predict_on_batch")
CALLS = ("fit", "evaluate", "predict", "Trainer", *ON_BATCH)
EXAMPLES = ("TorchDataset", "GrainExamples", "HuggingFace", "DataFrame")
KINDS = ("arrays", "batch", "map", "generator", "PyDataset", "DataLoader", "Grain", *EXAMPLES)
INDEXABLE = ("PyDataset", "DataLoader", "Grain", "TorchDataset")
SIZES = ("small", "large")
APPLICATION = "EfficientNetB0"

_PACKAGES = {"DataLoader": "torch", "Grain": "grain", "TorchDataset": "torch"}
_PACKAGES |= {"GrainExamples": "grain", "HuggingFace": "datasets", "DataFrame": "pandas"}


def _job(backend: str, replicas: int, target: str, **arguments: Any) -> list[Any]:
    """What each process of a job returned."""
    with tempfile.TemporaryDirectory() as logs:
        target = f"benchmarks.interfaces.{target}"
        return launch(Job(backend, replicas, target, Path(logs), arguments), Observer())


def _calls(options: argparse.Namespace, kinds: Sequence[str]) -> None:
    rows = [
        (call, kind, size)
        for size, call, kind in itertools.product(options.sizes, options.calls, kinds)
        if call not in ON_BATCH or kind == "arrays"
        if call != "predict" or kind not in EXAMPLES  # It is Keras's own, which takes none of them.
    ]
    settings = {"rounds": options.rounds, "batches": options.batches}
    (alone,) = _job("single", 1, "calls:timed", rows=rows, sides=["keras", "ours"], **settings)
    # Predictions are Keras's own on any replica count, so a second replica has no part in them.
    shared = [row for row in rows if "predict" not in row[0] and options.replicas > 1]
    together = {}
    if shared:
        settings |= {"rows": shared, "sides": ["ours"]}
        found = _job(options.backend, options.replicas, "calls:timed", **settings)
        together = dict(zip(shared, found[0], strict=True))
    print(
        "| Call | Data | Size | Keras, ms a batch | Our speed, 1 replica "
        f"| {options.replicas} replicas | Our first call's time |\n{'| --- ' * 7}|"
    )
    for row, times in zip(rows, alone, strict=True):
        keras, ours = times["keras"], times["ours"]
        several = f"{keras['pass'] / together[row]['ours']['pass']:.2f}" if row in together else ""
        first = f"{ours['first'] / keras['first']:.2f}" if ours["first"] else ""
        cells = [*row, f"{1000 * keras['pass']:.2f}", f"{keras['pass'] / ours['pass']:.2f}"]
        print(f"| {' | '.join([*cells, several, first])} |", flush=True)


def _start() -> None:
    keras, ours = (
        _job("single", 1, "start:first_step", application=APPLICATION, ours=ours)[0]
        for ours in (False, True)
    )
    for name, value in keras.items():
        print(
            f"{APPLICATION} to its first step, {name}: {ours[name]:.2f} "
            f"against Keras's {value:.2f}, {ours[name] / value:.2f} times",
            flush=True,
        )


def _loads(options: argparse.Namespace, kinds: Sequence[str]) -> None:
    kinds = [kind for kind in kinds if kind in INDEXABLE]
    found = _job(options.backend, options.replicas, "loads:counted", kinds=kinds)
    for name, (_, examples, *speeds) in found[0].items():
        loads = sum(process[name][0] for process in found) / examples
        figures = {"loads an example": round(loads, 3)}
        if speeds:
            figures["speed over loading alone"] = round(speeds[0], 2)
        print(json.dumps({name: figures}), flush=True)


def _formats(options: argparse.Namespace) -> None:
    (found,) = _job("single", 1, "formats:timed", sizes=options.sizes)
    print(
        f"| Format | Examples | First read, s | Over CSV or folders | Again, s |\n{'| --- ' * 5}|"
    )
    for rows in found:
        for name, count, first, again in rows:
            cells = f"{count:,} | {first:.3f} | {first / rows[0][2]:.2f} | {again:.3f}"
            print(f"| {name} | {cells} |", flush=True)


@shared_fork_server()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in ("parts", PARTS), ("calls", CALLS), ("sizes", SIZES):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--data", nargs="+", choices=(*KINDS, "examples"), default=KINDS)
    parser.add_argument("--backend", default="horovod")
    parser.add_argument("--replicas", type=int, default=2, help="1 leaves out the second job")
    parser.add_argument("--rounds", type=int, default=2, help="timed passes; the median counts")
    parser.add_argument("--batches", type=int, help="in a pass, in place of each size's own")
    options = parser.parse_args()
    options.data = [
        x for kind in options.data for x in (EXAMPLES if kind == "examples" else [kind])
    ]
    missing = {kind for kind, name in _PACKAGES.items() if not importlib.util.find_spec(name)}
    for kind in missing.intersection(options.data):
        print(f"{kind} is left out, since {_PACKAGES[kind]} is not installed.")
    kinds = [kind for kind in options.data if kind not in missing]
    if "calls" in options.parts:
        _calls(options, kinds)
    if "start" in options.parts:
        _start()
    if "loads" in options.parts:
        _loads(options, kinds)
    if "formats" in options.parts:
        _formats(options)
    if "spawn" in options.parts:
        from benchmarks.interfaces import spawning  # It imports TensorFlow.

        spawning.compare(options.backend, options.replicas, options.rounds)
