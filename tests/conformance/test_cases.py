"""Keras's public names, each held to plain Keras. docs/compatibility.md says how to run them."""

import contextlib
import itertools

import pytest
from conformance import record
from conformance.case import families
from conformance.checks import check
from conformance.settings import CUT, SWEEP, UNCUT, engine_sample, every_run, missing_runs, sample

_QUICK_SECONDS, _CI_SECONDS = 30, 150


def _runs():
    if SWEEP:
        return [_param(*run) for run in {"all": every_run, "missing": missing_runs}[SWEEP]()]
    quick = sample(_QUICK_SECONDS)
    slow = [run for run in [*sample(_CI_SECONDS), *engine_sample()] if run not in quick]
    return [*itertools.starmap(_param, quick), *(_param(*run, pytest.mark.cluster) for run in slow)]


def _param(name, setting, *marks):
    group = pytest.mark.xdist_group(name.partition("/")[0])  # One writer for each family's record.
    return pytest.param(name, setting, marks=[group, *marks])


@pytest.mark.parametrize(("name", "setting"), _runs(), ids=str)
def test_a_case_matches_or_is_refused(name, setting, tmp_path):
    with record.recording(name, setting) if SWEEP else contextlib.nullcontext():
        check(name, setting, tmp_path)


@pytest.mark.parametrize("key", families())
def test_every_public_name_has_a_case(key):
    family = families()[key]
    public, names = family.public(), [case.name for case in family.cases]
    assert public and len(set(names)) == len(names)
    named = set(family.exempt).union(*(case.covers for case in family.cases))
    covered = [public[name] for name in named & public.keys()]
    assert not [name for name, each in public.items() if not any(each is c for c in covered)]


def test_the_settings_cover_every_pair_of_values():
    settings = [*CUT, UNCUT]
    for one, other in itertools.combinations(range(4), 2):
        wanted = set(itertools.product({s[one] for s in settings}, {s[other] for s in settings}))
        missing = wanted - {(s[one], s[other]) for s in settings}
        assert missing == ({("script", True)} if (one, other) == (0, 2) else set())
