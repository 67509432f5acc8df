"""Helpers for tests that go through the command line."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
SMALL = Path(__file__).with_name("small.gin")
ENDLESS = ("Trainer.train_steps = 10000000", "Trainer.checkpoint_steps = 50")


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def train(model_dir, *bindings, backend="single", replicas=1, gin_file=SMALL, **flags):
    """The arguments that train `gin_file`."""
    flags |= {"backend": backend, "replicas": replicas, "gin_file": gin_file}
    return [
        "train",
        f"--model_dir={model_dir}",
        *(f"--{name}={value}" for name, value in flags.items()),
        *(f"--gin_param={binding}" for binding in bindings),
    ]


def fault(action, step, rank=0, once=None):
    """The bindings that make one rank misbehave after a step."""
    return [
        "Trainer.callbacks = [@Fault()]",
        f"Fault.action = '{action}'",
        f"Fault.step = {step}",
        f"Fault.rank = {rank}",
        f"Fault.once = {str(once) if once else None!r}",
    ]


def start(arguments, **options):
    command = [sys.executable, "-m", "neurst_like", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen(command, **pipes | options)


def result(model_dir):
    return json.loads((Path(model_dir) / "result.json").read_text())


def metrics(model_dir):
    lines = (Path(model_dir) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def saved_steps(folder):
    names = [path.name for path in folder.glob("checkpoints/*")]
    return sorted(int(name) for name in names if name.isdecimal())


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def alive(processes, condition=lambda process: True):
    """Those that run and meet the condition, which a process may end in the middle of."""

    def running(process):
        try:
            living = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return living and condition(process)
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


def job_processes():
    """This process's descendants, other than the fork server that all the tests share."""
    from neurst_like.launch.local.fork_server import ForkServer

    fork_server = ForkServer.shared._process
    children = psutil.Process().children(recursive=True)
    ours = [child for child in children if not fork_server or child.pid != fork_server.pid]
    marks = ("neurst_like.launch.worker", "neurst_like.backends.byteps_service")
    return alive(ours, lambda child: any(mark in child.cmdline() for mark in marks))
