"""Runs many cases in one job, to pay for its start once, and reports each case by name.

A test gets the outcomes from `of_module` or `of_script`, and the job's processes call `record`.

A case that raises, crashes or stalls ends the job, since its peers may be left in a collective.
The failure is then put down to that case, and a new job runs the cases after it.

`ONLY_CASES=a,b pytest ...` runs just those cases, for a quick turn on a few tests.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import runpy
import sys
import tempfile
import unittest
from pathlib import Path

from neurst_like.api.observer import Observer
from neurst_like.cli.main import main
from neurst_like.errors import TrainingError
from neurst_like.launch.job import Job
from neurst_like.launch.supervisor import launch
from support.commands import ROOT, Finished


@functools.cache
def of_module(module, names, backend, replicas, **environment):
    """Calls `CASES[name](backend, folder)` of `module` in each process, for each of `names`."""

    def start():
        try:
            launch(job, Observer())
        except TrainingError as error:
            return error

    with tempfile.TemporaryDirectory() as folder:
        target, arguments = f"{__name__}:run", {"module": module, "names": names, "folder": folder}
        job = Job(backend, replicas, target, Path(folder), arguments, environment, threads_per_op=1)
        return Outcomes(start, Path(folder))


@functools.cache
def of_script(script, backend, replicas, *arguments):
    """Runs a script that calls `record_script`, through the `run` command.

    The outcomes also have `finished`: the last job's status and errors, and every job's output.
    """

    def start():
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err := io.StringIO()):
            status = main(["run", *flags, str(ROOT / script), folder, *arguments])
        ends.append(Finished(status, out.getvalue(), err.getvalue()))
        return err.getvalue()

    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--backend={backend}", f"--replicas={replicas}", f"--log_dir={folder}"]
        flags.append("--stall_timeout=60")
        out, ends = io.StringIO(), []
        outcomes = Outcomes(start, Path(folder))
    outcomes.finished = ends[-1]
    return outcomes


class Outcomes:
    """Calls `start` until a job gets through `record`. It returns why the job failed, if it did."""

    def __init__(self, start, folder):
        self._found, self._failures = {}, {}
        while True:
            self._last_failure = start()
            unfinished = list(folder.glob("*.case/*.running"))
            for marker in unfinished:
                self._failures[marker.parent.stem] = self._last_failure
                marker.unlink()
            if not unfinished:
                break
        for case in folder.glob("*.case"):
            paths = sorted(case.glob("*.found"), key=lambda path: int(path.stem))
            if case.stem not in self._failures:
                self._found[case.stem] = [pickle.loads(path.read_bytes()) for path in paths]

    def __getitem__(self, case):
        """What `case` returned in each process."""
        if not _is_wanted(case):
            raise unittest.SkipTest("ONLY_CASES leaves its case out.")
        if case in self._failures:
            raise AssertionError(f"The case {case} failed: {self._failures[case]}")
        if case not in self._found:
            raise AssertionError(f"The case {case} did not run. {self._last_failure or ''}")
        return self._found[case]


def run(backend, observer, module, names, folder):
    """Each process of `of_module`."""

    def call(name):
        observer.tick()
        return cases[name](backend, Path(folder) / name)

    cases = importlib.import_module(module).CASES
    record(backend, {name: functools.partial(call, name) for name in names}, Path(folder))


def record_script(backend, cases):
    """In a script of `of_script`: calls each of `cases`, a list of functions."""
    record(backend, {case.__name__: case for case in cases}, Path(sys.argv[1]))


def record(backend, cases, folder):
    """In each process: calls those of `cases`, a dict by name, that no earlier job has begun."""
    for name in [n for n in cases if _is_wanted(n) and not (folder / f"{n}.case").exists()]:
        backend.barrier()  # All have finished the case before, so a failure is this one's.
        (begun := folder / f"{name}.case").mkdir(exist_ok=True)
        (running := begun / f"{backend.topology.rank}.running").touch()
        running.write_bytes(pickle.dumps(cases[name]()))
        running.rename(running.with_suffix(".found"))
    backend.barrier()


def example(name, *arguments):
    """In a script: runs an example, and returns its global names."""
    path, own = str(ROOT / "examples" / name), sys.argv
    sys.argv = [path, *map(str, arguments)]
    try:
        return runpy.run_path(path, run_name="__main__")
    finally:
        sys.argv = own


def _is_wanted(case):
    return case in os.environ.get("ONLY_CASES", case).split(",")
