"""Groups of real processes: which a test runs on, and what a case of `support.cases` gave there."""

import importlib

import pytest

from support import shared_job

MULTI_PROCESS = ("horovod", "byteps", "multi_worker_mirrored")
ENGINES = (*MULTI_PROCESS, "mirrored")
# For what is built on the sum alone: one engine of processes, and the one without.
TWO_KINDS = ("byteps", "mirrored")
# A group's job runs all its cases, so a group is wholly quick or wholly slow, or CI runs it twice.
# The same goes for a group whose results are compared with those of `single`.
_QUICK_GROUPS = {
    ("single", 1),
    *((backend, 2) for backend in ENGINES),
    *((backend, 3) for backend in ("horovod", "byteps", "mirrored")),
    ("byteps", 4),
}


def pairs(*replicas, only=ENGINES):
    """Those backends at those replica counts, and `single` if one of the counts is 1."""
    found = [(backend, count) for count in replicas for backend in only]
    return [("single", 1), *found] if 1 in replicas else found


def groups(*replicas, only=ENGINES):
    """Parametrises a test over `pairs`."""
    return on_groups(pairs(*replicas, only=only))


def groups_of(case):
    """Parametrises a test over the groups that run a case."""
    return on_groups(_cases().GROUPS[case])


def on_groups(pairs):
    marked = [pytest.param(*pair, marks=_marks(pair, _QUICK_GROUPS)) for pair in pairs]
    return pytest.mark.parametrize(("backend", "replicas"), marked)


def quick_with(*quick, among=MULTI_PROCESS):
    """Parametrises a test over backends, of which `make test` takes only those that are `quick`."""
    marked = [pytest.param(backend, marks=_marks(backend, quick)) for backend in among]
    return pytest.mark.parametrize("backend", marked)


def outcome(backend, replicas, case):
    """What `case` returned in each process. A group runs all its cases in one job."""
    names = tuple(name for name, where in _cases().GROUPS.items() if (backend, replicas) in where)
    return shared_job.of_module("support.every_case", names, backend, replicas)[case]


def _marks(value, quick):
    return [] if value in quick else [pytest.mark.cluster]


def _cases():
    return importlib.import_module("support.every_case")  # Not at the top: they import this.
