"""Steps across slow links, between network namespaces. It needs root, `ip` and `tc`."""

import argparse
import contextlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed import Contender
from benchmarks.turns import Runner, in_turn, warmed_up
from tests.support.namespaces import Host, network

_PORTS = itertools.count(29400)
_LOCAL = (
    "Trainer.compression = @LocalSteps()",
    "LocalSteps.steps = 8",
    "Trainer.summary_steps = 8",
)


def _ours(backend: str, *bindings: str) -> Contender:
    return Contender(backend, bindings=("Trainer.jit_compile = False", *bindings))


_WHOLE = "Trainer.bucket_megabytes = 1024"
FITTED = {
    "horovod, one bucket": _ours("horovod", _WHOLE),
    "byteps, one bucket": _ours("byteps", _WHOLE),
}
CONTENDERS = {
    "horovod, stock": Contender("horovod", "stock_horovod"),
    **FITTED,
    "horovod": _ours("horovod"),
    "horovod, 1 MB buckets": _ours("horovod", "Trainer.bucket_megabytes = 1"),
    "SixteenBits": _ours("horovod", "Trainer.compression = @SixteenBits()"),
    "PowerSGD": _ours("horovod", "Trainer.compression = @PowerSGD()"),
    "LocalSteps, 8": _ours("horovod", *_LOCAL),
}
_ALONE = {"no communication": Contender("horovod", "limit_without_xla", tuned=True)}


def across(hosts: Sequence[Host], command: Sequence[str]) -> list[list[str]]:
    joining = [f"--coordinator={hosts[0].address}:{next(_PORTS)}", f"--hosts={len(hosts)}"]
    return [
        host.command(*command, *joining, f"--host_index={index}")
        for index, host in enumerate(hosts)
    ]


def limit(hosts: Sequence[Host], megabits: int) -> None:
    rule = f"root tbf rate {megabits}mbit burst 128kb latency 100ms".split()
    for host in hosts:
        for namespace, device in (host.plug, (host.namespace, host.interface)):
            subprocess.run(
                ["tc", "-n", namespace, "qdisc", "replace", "dev", device, *rule], check=True
            )


@contextlib.contextmanager
def started(
    hosts: Sequence[Host], contenders: Mapping[str, Contender], case: str
) -> Iterator[dict[str, Runner]]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            title: (across(hosts, each.command(case, Path(folder, str(i)), len(hosts))), {})
            for i, (title, each) in enumerate(contenders.items())
        }
        with warmed_up(jobs) as runners:
            yield runners


def steps(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The last is the run that the cost model is checked on."""
    plan = [(2, (1000, 100), CONTENDERS), (4, (1000, 100), CONTENDERS), (3, (300,), FITTED)]
    for workers, rates, contenders in plan:
        with network(workers) as hosts, started(hosts, _ALONE | contenders, "deep") as runners:
            for megabits in rates:
                limit(hosts, megabits)
                times = in_turn(runners, options.rounds)
                medians = {name: round(statistics.median(ms), 1) for name, ms in times.items()}
                yield {"workers": workers, "megabits": megabits, "ms_per_step": medians}


def accuracy(options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Stock Horovod's time is that of its step, times the steps that an uncompressed run takes."""
    with network(2) as hosts, tempfile.TemporaryDirectory() as folder:
        limit(hosts, 100)
        with started(hosts, {"stock": CONTENDERS["horovod, stock"]}, "fashion") as runners:
            stock_ms = statistics.median(in_turn(runners, options.rounds)["stock"])
        params = [f"DATA = '{options.fashion_mnist}'", *options.gin_param]
        command = [sys.executable, "-m", "trainer", "--backend=horovod", f"--model_dir={folder}"]
        command += ["--gin_file=configs/fashion_mnist.gin", *(f"--gin_param={p}" for p in params)]
        jobs = [
            subprocess.Popen(words, stdout=subprocess.DEVNULL) for words in across(hosts, command)
        ]
        began, seconds = None, None
        while jobs[0].poll() is None:
            time.sleep(0.2)
            began = began or (time.monotonic() if Path(folder, "metrics.jsonl").exists() else None)
            if began and seconds is None and _reached(Path(folder)):
                seconds = time.monotonic() - began
        if any(job.wait() for job in jobs):
            raise SystemExit("The compressed run failed.")
        test = [sys.executable, "-m", "neurst_like", "evaluate", f"--model_dir={folder}"]
        subprocess.run([*test, "--split=test", f"--output={folder}/test.json"], check=True)
        yield {
            "bindings": options.gin_param,
            "steps to 0.90": _reached(Path(folder)),
            "seconds to 0.90": seconds,
            "test accuracy": json.loads(Path(folder, "test.json").read_text())["accuracy"],
            "stock ms_per_step": stock_ms,
            "uncompressed steps to 0.90": _reached(options.uncompressed),
        }


def _reached(run: Path) -> int | None:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().split("\n")[:-1])
    return next((line["step"] for line in lines if line.get("val_accuracy", 0) >= 0.9), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parts = parser.add_subparsers(required=True)
    parts.add_parser("steps").set_defaults(measure=steps)
    part = parts.add_parser("accuracy")
    part.set_defaults(measure=accuracy)
    part.add_argument("--fashion_mnist", type=Path, required=True, help="Its IDX files' folder.")
    part.add_argument("--uncompressed", type=Path, required=True, help="A run of its config.")
    part.add_argument("--gin_param", action="append", required=True, help="The compression.")
    options = parser.parse_args()
    for record in options.measure(options):
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
