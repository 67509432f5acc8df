"""The lines that a run records, in metrics.jsonl or, with no folder, in memory."""

from typing import Any

from neurst_like.checkpoints.format import Checkpoint
from neurst_like.run_folder.outputs import Outputs
from neurst_like.training.callbacks.runner import Logs


class Journal:
    """Records summaries and validations, going on from the checkpoint `found`.

    Attributes:
        notes: Facts for each checkpoint: the hyperparameters and the last line.
    """

    def __init__(
        self, outputs: Outputs | None, hyperparameters: dict[str, Any], found: Checkpoint | None
    ) -> None:
        self.outputs = outputs
        self.notes: dict[str, Any] = {"hyperparameters": hyperparameters}
        self._lines: list[Logs] = []
        # If another replica saved the checkpoint, the chief may have died before it wrote this.
        last = found.facts.get("last_line") if found else None
        if outputs and last and all(line["step"] < last["step"] for line in outputs.history()):
            self.record(last)

    def record(self, line: Logs) -> None:
        (self.outputs.record if self.outputs else self._lines.append)(line)
        self.notes["last_line"] = line

    def history(self) -> list[Logs]:
        return self.outputs.history() if self.outputs else self._lines
