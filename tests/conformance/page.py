"""The tables of docs/compatibility.md, from the recorded outcomes."""

import collections
import re

from conformance import record
from conformance.case import cases, families
from conformance.settings import Setting

from support.commands import ROOT

PAGE = ROOT / "docs" / "compatibility.md"
# A name has the first that any of its cases has.
_VERDICTS = ("failed", None, "refused", "matched")


def rewritten(text):
    """`text`, with a new table after each `<!-- generated: name -->`."""
    tables = {"counts": _counts, "runs": _runs, "refusals": _refusals, "exempt": _exempt}
    return re.sub(
        r"(<!-- generated: (\w+) -->\n\n)(?:\|.*\n)*", lambda m: m[1] + tables[m[2]](), text
    )


def _counts():
    rows = []
    for key, family in families().items():
        names = collections.Counter(_verdicts_by_name(key, family).values())
        rows.append(
            [family.title, len(family.cases), names.total(), *map(names.get, _VERDICTS[::-1])]
        )
    rows = [[value or 0 for value in row] for row in rows]
    rows.append(["**All**", *map(sum, list(zip(*rows, strict=True))[1:])])
    header = ["Family", "Cases", "Names", "Match", "Have a refusal", "Not run", "Differ"]
    return _table(header, rows)


def _verdicts_by_name(key, family):
    by_case, by_name = collections.defaultdict(list), collections.defaultdict(list)
    for outcome in record.read(key):
        by_case[outcome.case].append(outcome.verdict)
    public = family.public()
    for case in family.cases:
        for name in case.covers if case.needs else case.covers & public.keys():
            by_name[name] += by_case[f"{key}/{case.name}"] or [None]
    return {name: min(found, key=_VERDICTS.index) for name, found in by_name.items()}


def _runs():
    settings = [Setting.parse(each.setting) for key in families() for each in record.read(key)]
    ways = {"trainer": "`Trainer`", "fit": "`fit`", "script": "A tf.distribute script"}
    tests = {
        "Runs": lambda setting: True,
        "On three replicas": lambda setting: setting.replicas == 3,
        "Accumulated": lambda setting: setting.accumulated,
        "Resumed": lambda setting: setting.resumed,
        "On a real engine": lambda setting: bool(setting.engine),
    }
    rows = [
        [title, *(sum(test(s) for s in settings if s.way == way) for test in tests.values())]
        for way, title in ways.items()
    ]
    return _table(["Through", *tests], rows)


def _refusals():
    seen = [each for key in families() for each in record.read(key) if each.verdict == "refused"]
    refusals = filter(None, (cases()[each.case].refusal for each in seen))
    return _table(["Cause", "Way round"], dict.fromkeys((r.cause, r.way_round) for r in refusals))


def _exempt():
    by_reason = collections.defaultdict(list)
    for family in families().values():
        for name, reason in family.exempt.items():
            by_reason[reason].append(f"`{name}`")
    return _table(["Name", "Why"], [(", ".join(names), why) for why, names in by_reason.items()])


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
