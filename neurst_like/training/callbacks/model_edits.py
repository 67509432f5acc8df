"""What callbacks set on a model in training, such as a layer's `trainable` or a dropout's rate."""

from collections.abc import Mapping
from typing import Any

from neurst_like import private
from neurst_like.step.learner import Learner

Edits = Mapping[str, Mapping[str, Any]]
"""New values of attributes, by the number of the layer, weight or optimizer that has them."""


class ModelEdits:
    """Watches numbers, strings and switches from when it is made, for a resume to set again."""

    def __init__(self, learner: Learner) -> None:
        # Layers come before their parts, since setting `trainable` on one sets it on those too.
        parts = [*private.all_layers(learner.model), *learner.model.weights]
        parts += [getattr(each, "inner_optimizer", each) for each in learner.optimizers.values()]
        self._parts = {str(number): part for number, part in enumerate(parts)}
        self._initial = {number: _settings(part) for number, part in self._parts.items()}

    def so_far(self) -> Edits:
        edits = {}
        for number, part in self._parts.items():
            initial = self._initial[number]
            if changed := {k: v for k, v in _settings(part).items() if _differs(initial.get(k), v)}:
                edits[number] = changed
        return edits

    def apply(self, edits: Edits) -> None:
        """Makes `edits` the only ones."""
        for number, part in self._parts.items():
            for name, value in {**self._initial[number], **edits.get(number, {})}.items():
                if _differs(getattr(part, name, None), value):
                    setattr(part, name, value)


def _settings(part: Any) -> dict[str, Any]:
    found = {
        name: value
        for name, value in vars(part).items()
        if isinstance(value, bool | int | float | str | None) and not name.startswith("_")
    }
    return found | ({"trainable": part.trainable} if hasattr(part, "trainable") else {})


def _differs(first: Any, second: Any) -> bool:
    return first is not second and bool(first != second)
