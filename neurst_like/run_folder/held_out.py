"""Refuses to score a model on held-out examples that it may have been trained on.

`hold_out` draws its examples anew each time the data is read. If the data has changed since a
model was trained, most of those that it now draws were that model's training examples.
"""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from neurst_like.api.source import Source
from neurst_like.api.task import Task
from neurst_like.checkpoints.format import DamagedError, read_manifest
from neurst_like.checkpoints.store import Store
from neurst_like.errors import ConfigError
from neurst_like.readers.indexed import summaries_of
from neurst_like.readers.summary import HeldOut, Summary
from neurst_like.remote.mirror import fetched, is_url
from neurst_like.reports.runs import DATA


def require_own_split(task: Task, split: str, run: Path) -> None:
    """Raises if the examples of `split` may be ones that `run` was trained on."""
    if split == "train" or not (said := summaries_of(task.data(split))):
        return
    recorded = [line for line in _recorded(run) if not line.startswith("Warning")]
    drawn = [summary for summary in said if isinstance(summary, HeldOut)]
    other = [summary for summary in drawn if str(summary) not in recorded]
    if other and not _was_trained_on(task.data("train"), run):
        raise ConfigError(
            f"The {split} split is held out of the training data, and that data or its reading has "
            f"changed since the run was trained: it now has {other[0].facts[0]}, which may be "
            "ones that the model has seen. Restore the data, or put the examples to score in a "
            "validation or test set of their own, such as test.csv."
        )
    if not drawn and len(recorded) == 1 and _is_all_splits_together(recorded[0], task):
        raise ConfigError(
            f"The run was trained on all of its data as one set, the {split} split included. "
            "Train it again, or score it on other examples."
        )


def require_unseen_by(warm_start: str, said: Sequence[Summary]) -> None:
    """Raises if examples are held out of data that has grown or shrunk since `warm_start` read it.

    Args:
        warm_start: A run's folder, or a model or checkpoint in one.
        said: The summaries of the validation data.
    """
    if not any(isinstance(summary, HeldOut) for summary in said):
        return
    recorded = _recorded_around(warm_start)
    for summary in (summary for summary in said if summary.path):
        now = _count(str(summary))
        then = [_count(line) for line in recorded if line.startswith(f"Read {summary.path}: ")]
        if then and now not in then:
            raise ConfigError(
                f"{warm_start} was trained on {summary.path} when that had {then[0]:,} examples. "
                f"It now has {now:,}, so those held out for validation would include some that the "
                "model has seen. Give a validation set of its own, such as val.csv, or hold "
                "nothing out, with a `validation_fraction` of 0."
            )


def _count(line: str) -> int:
    """The number of examples in a summary's line."""
    return int(found[1].replace(",", "")) if (found := re.search(r": ([\d,]+) ", line)) else 0


def _is_all_splits_together(line: str, task: Task) -> bool:
    """Whether the one source that a run read had just as many examples as the splits now have."""
    read: set[Summary] = set()
    for split in ("train", "validation", "test"):
        with contextlib.suppress(ConfigError):  # Such as a test set with no labels.
            read.update(summaries_of(task.data(split))[:1])
    return len(read) > 1 and _count(line) == sum(_count(str(summary)) for summary in read)


def _recorded(run: Path) -> list[str]:
    path = run / DATA
    return path.read_text("utf-8", "replace").splitlines() if path.is_file() else []


def _recorded_around(location: str) -> list[str]:
    """The data.txt of the run that `location` is, or is in."""
    if is_url(location):
        if Path(location).suffix:  # A lone file, which would be downloaded for nothing.
            return []
        with fetched(location, only=[DATA]) as run:
            return _recorded(run)
    path = Path(location.removeprefix("file://")).expanduser()
    return next(filter(None, map(_recorded, (path, path.parent, path.parent.parent))), [])


def _was_trained_on(train: object, run: Path) -> bool:
    """For a run whose data.txt names no split: its checkpoints say what it was trained on."""
    if not isinstance(train, Source):
        return False
    store = Store(run / "checkpoints")
    for step in reversed(store.steps()):
        with contextlib.suppress(DamagedError):
            identity = read_manifest(store.folder / str(step))["facts"]["identity"]
            return identity.get("data/training_data") == train.fingerprint()
    return False
