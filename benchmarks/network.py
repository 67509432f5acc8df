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
_MOST_WORKERS_AT_ONCE = 24  # Each keeps some 700 MB while it waits for its turn.
_LOCAL = (
    "Trainer.compression = @LocalSteps()",
    "LocalSteps.steps = 8",
    "Trainer.summary_steps = 8",
)


def _ours(backend: str, *bindings: str) -> Contender:
    return Contender(backend, bindings=bindings)


_WHOLE = "Trainer.bucket_megabytes = 1024"
_ENGINES = ("horovod", "byteps", "multi_worker_mirrored")
_ALONE = {"no communication": Contender("horovod", "limit", tuned=True)}
_STOCK = {"horovod, stock": Contender("horovod", "stock_horovod")}
FITTED = {f"{engine}, one bucket": _ours(engine, _WHOLE) for engine in _ENGINES[:2]}
CONTENDERS = {
    **_STOCK,
    **FITTED,
    "byteps": _ours("byteps"),
    "horovod": _ours("horovod"),
    "SixteenBits": _ours("horovod", "Trainer.compression = @SixteenBits()"),
    "PowerSGD": _ours("horovod", "Trainer.compression = @PowerSGD()"),
    "LocalSteps, 8": _ours("horovod", *_LOCAL),
    "LocalSteps, 8, in 8 parts": _ours("horovod", *_LOCAL, "LocalSteps.parts = 8"),
}
_METHODS = {
    "PowerSGD": ["Trainer.compression = @PowerSGD()"],
    "LocalSteps": ["Trainer.compression = @LocalSteps()"],
    "DiLoCo": [
        "Trainer.compression = @LocalSteps()",
        "LocalSteps.optimizer = @outer/keras.optimizers.SGD()",
        "outer/keras.optimizers.SGD.learning_rate = 0.7",
        "outer/keras.optimizers.SGD.momentum = 0.9",
        "outer/keras.optimizers.SGD.nesterov = True",
    ],
}

Records = Iterator[dict[str, Any]]


def across(hosts: Sequence[Host], command: Sequence[str]) -> list[list[str]]:
    joining = [f"--coordinator={hosts[0].address}:{next(_PORTS)}", f"--hosts={len(hosts)}"]
    return [
        host.command(*command, *joining, f"--host_index={index}")
        for index, host in enumerate(hosts)
    ]


@contextlib.contextmanager
def _network(workers: int, options: argparse.Namespace) -> Iterator[Sequence[Host]]:
    setting = "echo reno > /proc/sys/net/ipv4/tcp_congestion_control"  # Each namespace has its own.
    with network(workers) as hosts:
        for host in hosts if options.reno else ():
            subprocess.run(host.command("sh", "-c", setting), check=True)
        yield hosts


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


def _medians(runners: Mapping[str, Runner], rounds: int) -> dict[str, float]:
    return {name: round(statistics.median(ms), 1) for name, ms in in_turn(runners, rounds).items()}


def steps(options: argparse.Namespace) -> Records:
    """Each method's step. The last run is the one that the cost model is checked on."""
    plan = [(2, (1000, 100), CONTENDERS), (4, (1000, 100), CONTENDERS), (3, (300,), FITTED)]
    for workers, rates, contenders in plan:
        chosen = {title: each for title, each in contenders.items() if title in options.contenders}
        if workers in options.workers:
            yield from _steps(workers, rates, _ALONE | chosen, options)


def _steps(
    workers: int,
    rates: Sequence[int],
    contenders: Mapping[str, Contender],
    options: argparse.Namespace,
) -> Records:
    medians: dict[int, dict[str, float]] = {megabits: {} for megabits in rates}
    pairs, size = list(contenders.items()), _MOST_WORKERS_AT_ONCE // workers
    for group in (dict(pairs[start : start + size]) for start in range(0, len(pairs), size)):
        with _network(workers, options) as hosts, started(hosts, group, "deep") as runners:
            for megabits in rates:
                limit(hosts, megabits)
                medians[megabits] |= _medians(runners, options.rounds)
    for megabits in rates:
        yield {"workers": workers, "megabits": megabits, "ms_per_step": medians[megabits]}


def overlap(options: argparse.Namespace) -> Records:
    """The share of one bucket's cost that several buckets hide, at a batch that suits the link."""
    contenders = dict(_ALONE)
    for engine in _ENGINES:
        contenders |= {f"{engine}, one bucket": _ours(engine, _WHOLE), engine: _ours(engine)}
    for megabits in options.megabits:
        with (
            _network(2, options) as hosts,
            started(hosts, contenders, f"balanced_{megabits}") as runners,
        ):
            limit(hosts, megabits)
            ms = _medians(runners, options.rounds)
        hidden = {}
        for engine in _ENGINES:
            whole = ms[f"{engine}, one bucket"]
            hidden[engine] = round((whole - ms[engine]) / (whole - ms["no communication"]), 2)
        yield {"megabits": megabits, "ms_per_step": ms, "hidden": hidden}


def rows(options: argparse.Namespace) -> Records:
    """A step with a table of a million rows, at 100 Mbit/s."""
    contenders = _ALONE | _STOCK | {"horovod": _ours("horovod")}
    with _network(2, options) as hosts, started(hosts, contenders, "table") as runners:
        limit(hosts, 100)
        yield {"ms_per_step": _medians(runners, options.rounds)}


def accuracy(options: argparse.Namespace) -> Records:
    """Each lossy method's time to 0.90 on Fashion-MNIST at 100 Mbit/s, and its final accuracy."""
    given = [f"DATA = '{options.fashion_mnist}'", f"conv_net.units = {options.units}"]
    with _network(2, options) as hosts:
        plain = _train(hosts, given)  # Before the link is slowed.
        limit(hosts, 100)
        with started(hosts, _STOCK, f"fashion_{options.units}") as runners:
            (stock_ms,) = _medians(runners, options.rounds).values()
        # Stock Horovod takes the same steps as an uncompressed run. Its validations are free here.
        seconds = round(plain["steps to 0.90"] * stock_ms / 1000, 1)
        yield {"method": "horovod, stock", **plain, "seconds to 0.90": seconds}
        for method in options.methods:
            yield {"method": method, **_train(hosts, [*given, *_METHODS[method]])}


def _train(hosts: Sequence[Host], params: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        run, found = Path(name), {"steps to 0.90": None, "seconds to 0.90": None}
        # A multiple of the local steps' period, since replicas also meet to validate.
        params = ["Trainer.eval_steps = 96", *params]
        command = [sys.executable, "-m", "trainer", "--backend=horovod", f"--model_dir={run}"]
        command += ["--gin_file=configs/fashion_mnist.gin", *(f"--gin_param={p}" for p in params)]
        jobs = [subprocess.Popen(c, stdout=subprocess.DEVNULL) for c in across(hosts, command)]
        while jobs[0].poll() is None and not (run / "metrics.jsonl").exists():
            time.sleep(0.05)
        began = time.monotonic()
        while jobs[0].poll() is None and not (step := _reached(run)):
            time.sleep(0.1)
        if jobs[0].poll() is None:
            found = {"steps to 0.90": step, "seconds to 0.90": round(time.monotonic() - began, 1)}
        if {job.wait() for job in jobs} != {0}:
            raise SystemExit(f"This run failed: {' '.join(command)}")
        test = [sys.executable, "-m", "neurst_like", "evaluate", f"--model_dir={run}"]
        test += ["--split=test", f"--output={run}/test.json"]
        subprocess.run(test, check=True, stdout=subprocess.DEVNULL)
        return {**found, "test accuracy": json.loads((run / "test.json").read_text())["accuracy"]}


def _reached(run: Path) -> int | None:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().split("\n")[:-1])
    return next((line["step"] for line in lines if line.get("val_accuracy", 0) >= 0.9), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--reno", action="store_true", help="in place of this host's TCP, such as BBR"
    )
    parts = parser.add_subparsers(required=True)
    for measure in (steps, overlap, rows, accuracy):
        part = parts.add_parser(measure.__name__, help=measure.__doc__)
        part.set_defaults(measure=measure)
        if measure is steps:
            part.add_argument(
                "--workers", type=int, nargs="+", choices=(2, 3, 4), default=(2, 3, 4)
            )
            part.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
        if measure is overlap:
            part.add_argument(
                "--megabits", type=int, nargs="+", choices=(1000, 100), default=(1000, 100)
            )
        if measure is accuracy:
            part.add_argument("--fashion_mnist", type=Path, required=True, help="Its IDX folder.")
            part.add_argument("--units", type=int, choices=(128, 1024), default=128)
            part.add_argument("--methods", nargs="+", choices=_METHODS, default=list(_METHODS))
    options = parser.parse_args()
    for record in options.measure(options):
        print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main()
