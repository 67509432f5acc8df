"""Runs many cases in one job, to pay for its start once, and reports each case by name.

A case that raises, crashes or stalls ends the job, since its peers may be left in a collective.
The failure is then put down to that case, and a new job runs the cases after it.

`ONLY_CASES=a,b pytest ...` runs just those cases, for a quick turn on a few tests.
"""

import os
import pickle
import unittest


def record(backend, cases, folder):
    """In each process: calls those of `cases`, a dict by name, that no earlier job has begun."""
    for name in [n for n in cases if _is_wanted(n) and not (folder / f"{n}.case").exists()]:
        backend.barrier()  # All have finished the case before, so a failure is this one's.
        (begun := folder / f"{name}.case").mkdir(exist_ok=True)
        (running := begun / f"{backend.topology.rank}.running").touch()
        running.write_bytes(pickle.dumps(cases[name]()))
        running.rename(running.with_suffix(".found"))
    backend.barrier()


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


def _is_wanted(case):
    return case in os.environ.get("ONLY_CASES", case).split(",")
