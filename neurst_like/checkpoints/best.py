"""The folder `best/`: the weights of a run's best validations."""

import math
from pathlib import Path

from neurst_like.checkpoints import format
from neurst_like.checkpoints.format import DamagedError
from neurst_like.checkpoints.store import Store


class Best(Store):
    """Each checkpoint has the fact `merit`, of which more is better. The earlier wins a tie."""

    def ranked(self) -> list[int]:
        """The steps, best first."""
        return sorted(self.steps(), key=lambda step: -self._merit(self.folder / str(step)))

    def admits(self, step: int, merit: float) -> bool:
        kept = self.ranked()[: self._keep]
        if step in kept or math.isnan(merit):
            return False
        return len(kept) < self._keep or merit > self._merit(self.folder / str(kept[-1]))

    def go_on_from(self, step: int) -> None:
        """Later validations will be made again."""
        for later in (number for number in self.steps() if number > step):
            self._remove(later)
        super().go_on_from(step)

    def _surplus(self) -> list[int]:
        return self.ranked()[self._keep :]

    def _merit(self, folder: Path) -> float:
        try:
            return float(format.read_manifest(folder)["facts"]["merit"])
        except DamagedError:
            return -math.inf
