"""The recorded outcome of each run: a file for each family, in `outcomes/`."""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from conformance.case import cases

FOLDER = Path(__file__).with_name("outcomes")


class Outcome(NamedTuple):
    """`verdict` is "matched", "refused" or "failed", and `seconds` are those of the CPU."""

    case: str
    setting: str
    verdict: str
    seconds: float


def read(family):
    """Those of the cases that the family still has."""
    path = FOLDER / f"{family}.tsv"
    rows = [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []
    found = [Outcome(f"{family}/{name}", *rest, float(seconds)) for name, *rest, seconds in rows]
    return [outcome for outcome in found if outcome.case in cases()]


def write(outcome):
    family = outcome.case.partition("/")[0]
    by_run = {(each.case, each.setting): each for each in [*read(family), outcome]}
    lines = (
        f"{each.case.partition('/')[2]}\t{each.setting}\t{each.verdict}\t{each.seconds:.1f}\n"
        for each in sorted(by_run.values())
    )
    (FOLDER / f"{family}.tsv").write_text("".join(lines))


@contextlib.contextmanager
def recording(name, setting):
    """Records how the check within ends. A skip or an interruption records nothing."""
    began = time.process_time()

    def record(verdict):
        write(Outcome(name, str(setting), verdict, time.process_time() - began))

    try:
        yield
    except Exception:
        record("failed")
        raise
    record("refused" if cases()[name].refusal else "matched")
