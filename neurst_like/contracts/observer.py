"""How a run speaks to whoever started it."""

from typing import Any


class Observer:
    """Hears of a run's events and may ask it to stop. This one ignores them all.

    | Event | Fields |
    | --- | --- |
    | `notice`, `warning` | `message` |
    | `start` | `step`, `last_step` |
    | `progress` | `step`, `loss`, `examples_per_second` |
    | `record` | `values`: one line of metrics.jsonl |
    | `finish` | `result`: the content of result.json; `model_dir` |

    Every rank emits the same events. The user is shown the chief's.
    """

    stop_requested = False

    def emit(self, event: str, **fields: Any) -> None:
        """Takes one event."""

    def tick(self) -> None:
        """Takes word that work went forward, where there is nothing to show."""

    def notice(self, message: str) -> None:
        self.emit("notice", message=message)

    def warn(self, message: str) -> None:
        self.emit("warning", message=message)
