"""Which cases run, and how each is run. Both follow from `CONFORMANCE_SEED`."""

import datetime
import hashlib
import itertools
import os
from typing import NamedTuple

from conformance import record
from conformance.case import Case, cases, families

from support.groups import ENGINES

SEED = os.environ.get("CONFORMANCE_SEED", "0")
SWEEP = os.environ.get("CONFORMANCE")  # "all" or "missing". Without it, a sample runs.


class Setting(NamedTuple):
    """Three replicas get 3, 3 and 2 examples, or 2, 1 and 1 micro-batches.

    Without an `engine`, they are in the test's own process.
    """

    way: str
    replicas: int = 1
    accumulated: bool = False
    resumed: bool = False
    engine: str = ""

    def __str__(self):
        switches = [name for name in ("accumulated", "resumed") if getattr(self, name)]
        return "-".join(filter(None, [self.way, str(self.replicas), *switches, self.engine]))

    @classmethod
    def parse(cls, text):
        way, replicas, *rest = text.split("-")
        engine = next((word for word in rest if word in ENGINES), "")
        return cls(way, int(replicas), "accumulated" in rest, "resumed" in rest, engine)


# With `UNCUT`, these hold each pair of values but one: an unedited script can't ask to accumulate.
CUT = (
    Setting("trainer", 1, accumulated=True, resumed=True),
    Setting("trainer", 3),
    Setting("fit", 1, accumulated=True),
    Setting("fit", 3, accumulated=True),
    Setting("fit", 3, resumed=True),
    Setting("script", 3),
    Setting("script", 3, resumed=True),
)
UNCUT = Setting("script", 1)
_UNCUT_ONE_IN = 16
_RUNS_PER_ENGINE = 2


def draw(*words):
    """A number that depends only on the seed and `words`, so that a new case moves no other."""
    return int.from_bytes(hashlib.sha256(repr((SEED, *words)).encode()).digest()[:8])


def settings_of(name):
    """One setting that cuts the batch, and for a few cases `UNCUT` too."""
    case = cases()[name]
    resumes = case.resumes and not case.one_step
    able = [s._replace(resumed=s.resumed and resumes) for s in CUT if s.way in case.ways]
    also_uncut = UNCUT.way in case.ways and not case.one_step and not case.refusal
    also_uncut = also_uncut and draw("uncut", name) % _UNCUT_ONE_IN == 0
    return [able[draw("setting", name) % len(able)], *[UNCUT] * also_uncut]


def _runs_on(engine):
    """Only cases that observe nothing of their own, since that may be only on the chief."""

    def is_plain(case):
        usual = (case.program, case.observe, case.callbacks) == (None, Case.observe, Case.callbacks)
        return usual and not (case.refusal or case.needs or case.one_step)

    runs = [(name, settings_of(name)[0]) for name, case in cases().items() if is_plain(case)]
    runs = sorted((run for run in runs if run[1].replicas > 1), key=lambda r: draw(engine, r[0]))
    return [(name, setting._replace(engine=engine)) for name, setting in runs[:_RUNS_PER_ENGINE]]


def every_run():
    """Each case's id with each of its settings, and then a few on each engine."""
    in_memory = [(name, setting) for name in cases() for setting in settings_of(name)]
    return [*in_memory, *(run for engine in ENGINES for run in _runs_on(engine))]


def missing_runs():
    """Those of `every_run` that have no recorded outcome, and any that are recorded as failed."""
    verdicts = {_run_of(each): each.verdict for key in families() for each in record.read(key)}
    runs = dict.fromkeys([*every_run(), *verdicts])
    return [run for run in runs if verdicts.get(run, "failed") == "failed"]


def sample(seconds):
    """Runs in memory, from each family in turn, that took this long in all when they passed."""
    by_family = [_passed([key], engine="") for key in families()]
    runs, longest = [], 2 * seconds / len(by_family)
    for each in filter(None, itertools.chain(*itertools.zip_longest(*by_family))):
        if each.seconds <= min(seconds, longest):
            runs.append(_run_of(each))
            seconds -= each.seconds
    return runs


def engine_sample():
    """For each engine, one run that has passed. Each day takes the next."""
    day, passed = datetime.date.today().toordinal(), [_passed(families(), e) for e in ENGINES]
    return [_run_of(runs[day % len(runs)]) for runs in passed]


def _passed(keys, engine):
    outcomes = [each for key in keys for each in record.read(key) if each.verdict != "failed"]
    outcomes = [each for each in outcomes if Setting.parse(each.setting).engine == engine]
    return sorted(outcomes, key=lambda each: draw(each.case, each.setting))


def _run_of(outcome):
    return outcome.case, Setting.parse(outcome.setting)
