"""Runs a script of many cases once on each backend, through `run`, and keeps what it found."""

import contextlib
import functools
import io
import pickle
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from neurst_like.cli.main import main
from support.commands import ROOT, Finished


class Ran(NamedTuple):
    finished: Finished
    found: list[dict]

    def __getitem__(self, case):
        """What each process found in `case`."""
        assert self.found and all(case in found for found in self.found), self.finished.err
        return [found[case] for found in self.found]


@functools.cache
def ran(script, backend, replicas):
    out, err = io.StringIO(), io.StringIO()
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--backend={backend}", f"--replicas={replicas}", f"--log_dir={folder}"]
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(["run", *flags, "--stall_timeout=60", str(ROOT / script), folder])
        found = [pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.found"))]
    return Ran(Finished(status, out.getvalue(), err.getvalue()), found)


def record(backend, cases):
    """In the script: runs each case, and leaves the results where `ran` looks for them."""
    path = Path(sys.argv[1]) / f"{backend.topology.rank}.found"
    found = {}
    for case in cases:
        found[case.__name__] = case()
        path.write_bytes(pickle.dumps(found))
    backend.exchange(b"")


def example(name, *arguments):
    """In the script: runs an example, and returns its global names."""
    path, own = str(ROOT / "examples" / name), sys.argv
    sys.argv = [path, *map(str, arguments)]
    try:
        return runpy.run_path(path, run_name="__main__")
    finally:
        sys.argv = own
