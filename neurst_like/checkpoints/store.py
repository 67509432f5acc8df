"""A run's checkpoints: written aside, committed by a rename, pruned last."""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path

from neurst_like import files
from neurst_like.checkpoints import format
from neurst_like.checkpoints.format import Checkpoint, DamagedError
from neurst_like.errors import ConfigError

KEEP = 5
_UNFINISHED = ".partial-"


class Store:
    """The folder `checkpoints/`. Only a name of digits is a checkpoint."""

    def __init__(self, folder: Path, keep: int = KEEP) -> None:
        self.folder = folder
        self._keep = keep

    def steps(self) -> list[int]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal() and name == str(int(name)))

    def latest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there never was one. It changes nothing."""
        faults: list[str] = []
        for step in reversed(self.steps()):
            try:
                checkpoint = format.read(self.folder / str(step))
            except DamagedError as error:
                faults.append(f"checkpoint {step} is damaged ({error})")
                continue
            for fault in faults:
                warn(f"In {self.folder}, {fault}. Using checkpoint {step}.")
            return checkpoint
        if faults:
            raise ConfigError(
                f"No checkpoint in {self.folder} is whole: {'; '.join(faults)}. "
                "Restore one from a backup, or use another --model_dir."
            )
        return None

    def go_on_from(self, step: int) -> None:
        """Clears the way: removes unfinished saves, and sets later, damaged checkpoints aside."""
        for path in self.folder.glob(f"{_UNFINISHED}*"):
            shutil.rmtree(path)
        for later in (number for number in self.steps() if number > step):
            names = (self.folder / f"{later}.damaged-{n}" for n in itertools.count(1))
            (self.folder / str(later)).rename(next(name for name in names if not name.exists()))

    def save(self, checkpoint: Checkpoint, release: Callable[[], None] = lambda: None) -> None:
        """Calls `release` once the operating system has the arrays, long before the disk has."""
        final = self.folder / str(checkpoint.step)
        aside = self.folder / f"{_UNFINISHED}{checkpoint.step}"
        with files.writing(final):
            try:
                aside.mkdir(parents=True)
                format.write(checkpoint, aside, release)
                for path in (*aside.iterdir(), aside):
                    files.sync(path)
                aside.rename(final)
                files.sync(self.folder)
            finally:
                shutil.rmtree(aside, ignore_errors=True)
            for step in self._surplus():
                self._remove(step)

    def _surplus(self) -> list[int]:
        return self.steps()[: -self._keep]

    def _remove(self, step: int) -> None:
        # Renamed first, so that a crash leaves no half-removed folder under a checkpoint's name.
        shutil.rmtree((self.folder / str(step)).rename(self.folder / f"{_UNFINISHED}old-{step}"))
