"""`parity`: trains a few steps on each backend, and compares the weights bit for bit."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from neurst_like.api.observer import Observer
from neurst_like.backends import registry
from neurst_like.cli import options, trials
from neurst_like.console import table
from neurst_like.errors import EXIT_FAILED, Interrupted, TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.local.fork_server import shared_fork_server
from neurst_like.launch.supervisor import launch


@dataclasses.dataclass(frozen=True)
class Trial:
    """One backend's run: its result, each weight's checksum after each step, and final weights."""

    result: dict[str, Any]
    paths: list[str]
    checksums: list[list[int]]
    weights: Path


def define(values: flags.FlagValues) -> None:
    options.define_gin(values)
    flags.DEFINE_integer("steps", 20, "Steps to compare.", 1, 1_000_000, values)
    trials.define(values)


@shared_fork_server()
def run(values: flags.FlagValues, arguments: list[str]) -> int:
    options.read_config(values)
    names = trials.backends(values.backend, values.replicas)
    print(f"Comparing {values.steps} steps in exact mode with {registry.REFERENCE}.", flush=True)
    rows = [["backend", "replicas", "weights_sha256", "largest difference", "examples/s"]]
    faults = []
    observer = trials.Warnings()
    with tempfile.TemporaryDirectory() as folder:
        reference = _trial(values, registry.REFERENCE, 1, Path(folder), observer)
        rows.append(_row(reference, reference))
        for name in names:
            try:
                trial = _trial(values, name, values.replicas, Path(folder), observer)
            except Interrupted:
                raise
            except TrainingError as error:
                rows.append([name, str(values.replicas), "failed", "", ""])
                faults.append(f"{name} failed: {error}")
                continue
            rows.append(_row(trial, reference))
            if place := _first_difference(trial, reference):
                faults.append(f"{name} first differs from {registry.REFERENCE} {place}.")
    print(table(rows), *faults or ["All are equal, bit for bit."], sep="\n")
    return EXIT_FAILED if faults else 0


def _trial(
    values: flags.FlagValues, name: str, replicas: int, folder: Path, observer: Observer
) -> Trial:
    weights = folder / f"{name}.npz"
    arguments = {
        "files": values.gin_file,
        "params": values.gin_param,
        "steps": values.steps,
        "micro_batches": values.replicas,
        "weights_file": str(weights),
    }
    target = "neurst_like.config.trials:compared"
    job = Job(name, replicas, target, folder / name, arguments, threads_per_op=1)
    return Trial(**launch(job, observer)[0], weights=weights)


def _row(trial: Trial, reference: Trial) -> list[str]:
    with np.load(trial.weights) as ours, np.load(reference.weights) as theirs:
        largest = max(np.abs(ours[key] - theirs[key]).max(initial=0) for key in ours)
    result = trial.result
    return [
        result["backend"],
        str(result["replicas"]),
        result["weights_sha256"][:16],
        f"{largest:.3g}",
        f"{result['examples_per_second']:,.0f}",
    ]


def _first_difference(trial: Trial, reference: Trial) -> str | None:
    for step, pair in enumerate(zip(trial.checksums, reference.checksums, strict=False)):
        for path, ours, theirs in zip(trial.paths, *pair, strict=True):
            if ours != theirs:
                return f"at step {step}, in {path}" if step else f"before step 1, in {path}"
    if trial.result["weights_sha256"] != reference.result["weights_sha256"]:
        return "in its final weights"
    return None
