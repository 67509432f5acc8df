"""How labels become classes."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from neurst_like.errors import ConfigError, suggest
from neurst_like.readers.files import natural_order
from neurst_like.readers.summary import MATCHED, MERGED, Findings, near_twins
from neurst_like.readers.tables import cells

# A spelling is common if it has this many rows, or else two or more and this share of its class's.
_COMMON_ROWS, _COMMON_SHARE = 100, 0.1


class Labels(NamedTuple):
    """Each label's int32 id, the classes that the ids stand for, and what was merged."""

    ids: np.ndarray
    classes: tuple[str, ...]
    warnings: list[str]


def label_ids(
    labels: Sequence[str],
    where: Callable[[int], str],
    classes: Sequence[str] | None = None,
    *,
    merge_spellings: bool | None = None,
) -> Labels:
    """Gives each label the id of its class. `where` names a label's place, given its index.

    Without `classes`, they are the labels' own, in natural order. Unless `merge_spellings` is
    False, labels that differ only in case, spacing or trailing zeros are one class, named as most
    are spelt. If it is None, that is refused where two such spellings are both common.
    A label that no class spells exactly takes the class that it would be merged with.
    """
    firsts = dict(zip(reversed(labels), range(len(labels) - 1, -1, -1), strict=True))
    counts = collections.Counter(labels)
    spellings, merges = list(counts), merge_spellings is not False
    findings = Findings()
    wording = MERGED if merges and classes is None else MATCHED
    if classes is None:
        key = cells.category if merges else cells.spelling
        names = {key(label): label.strip() for label, _ in counts.most_common()[::-1]}.values()
        classes = sorted(names, key=lambda name: (natural_order(cells.category(name)), name))
    exact = {cells.spelling(name): [i] for i, name in enumerate(classes)}
    alike = collections.defaultdict(list)
    for i, name in enumerate(classes):
        alike[cells.category(name)].append(i)
    ids = {}
    for label in spellings:
        if not cells.category(label):
            raise ConfigError(f"{where(firsts[label])} has no label. Add it or delete it.")
        found = exact.get(cells.spelling(label)) or alike[cells.category(label)]
        if len(found) != 1:
            raise ConfigError(
                f"{where(firsts[label])}: '{label}' is not one of the {len(classes)} "
                f"classes.{suggest(label, classes)} Correct it, or give all of them in `classes`."
            )
        ids[label], name = found[0], classes[found[0]]
        if (label.strip() if merges else label) != name:
            findings.add(wording, f"{label!r} with {name!r} ({where(firsts[label])})")
    if merge_spellings is None:
        require_one_common_spelling(counts, ids, lambda label: where(firsts[label]))
    warnings = findings.warnings + near_twins({"label": list(classes)})
    return Labels(np.array([ids[x] for x in labels], np.int32), tuple(classes), warnings)


def require_one_common_spelling(
    counts: Mapping[str, int], ids: Mapping[str, int], where: Callable[[str], str]
) -> None:
    """Raises if two texts of one id are both too common to be slips, as `mW` and `MW` may be."""
    if len(set(ids.values())) == len(ids):
        return
    groups: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    texts: dict[str, str] = {}
    for text, count in counts.items():
        groups[ids[text]][spelt := cells.spelling(text)] += count
        texts.setdefault(spelt, text)
    for group in (group for group in groups.values() if len(group) > 1):
        (first, most), (second, count) = group.most_common(2)
        if count >= _COMMON_ROWS or count >= max(2, _COMMON_SHARE * group.total()):
            raise ConfigError(
                f"{where(texts[second])}: {second!r} is in {count:,} rows and {first!r} in "
                f"{most:,}, so they may differ on purpose. Set `merge_spellings` to False to keep "
                "them apart, or to True if they mean the same."
            )
