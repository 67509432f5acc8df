"""Which cases run, and how each is run. Both follow from `CONFORMANCE_SEED`."""

import hashlib
import itertools
import os
from typing import NamedTuple

from conformance import record
from conformance.case import cases, families

SEED = os.environ.get("CONFORMANCE_SEED", "0")


class Setting(NamedTuple):
    """Three replicas get 3, 3 and 2 examples, or 2, 1 and 1 micro-batches."""

    way: str
    replicas: int = 1
    accumulated: bool = False
    resumed: bool = False

    def __str__(self):
        switches = [name for name in ("accumulated", "resumed") if getattr(self, name)]
        return "-".join([self.way, str(self.replicas), *switches])

    @classmethod
    def parse(cls, text):
        way, replicas, *switches = text.split("-")
        return cls(way, int(replicas), **dict.fromkeys(switches, True))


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


def every_run():
    """Each case's id with each of its settings."""
    return [(name, setting) for name in cases() for setting in settings_of(name)]


def missing_runs():
    """Those of `every_run` that have no recorded outcome, and those that are recorded as failed."""
    outcomes = [each for key in families() for each in record.read(key)]
    done = {(each.case, each.setting) for each in outcomes if each.verdict != "failed"}
    failed = [(e.case, Setting.parse(e.setting)) for e in outcomes if e.verdict == "failed"]
    runs = dict.fromkeys([*every_run(), *failed])
    return [(name, setting) for name, setting in runs if (name, str(setting)) not in done]


def sample(seconds):
    """Runs that are recorded as good, from each family in turn, that take this long in all."""
    good = [[e for e in record.read(key) if e.verdict != "failed"] for key in families()]
    shuffled = [sorted(own, key=lambda each: draw(each.case, each.setting)) for own in good]
    runs, longest = [], seconds / len(families())
    for each in filter(None, itertools.chain(*itertools.zip_longest(*shuffled))):
        if each.seconds <= min(seconds, longest):
            runs.append((each.case, Setting.parse(each.setting)))
            seconds -= each.seconds
    return runs
