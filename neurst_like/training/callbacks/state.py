"""Which of callbacks' attributes go into a checkpoint, and how they come back from it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from neurst_like.checkpoints.attributes import (
    KEPT,
    Decoder,
    Encoding,
    NotRestorableError,
    fields_of,
)
from neurst_like.errors import ConfigError

_WAY_OUT = "If training doesn't depend on it, list its name in the callback's `not_saved`."


class CallbackState:
    """The state of a callback is every attribute that has changed since training began.

    So best scores and counters are restored, while a setting such as `patience` follows the script.
    An array counts as changed if `on_train_begin` set it, since it may hold the first weights.

    Make this just before `on_train_begin`, and call `begun` after it.

    Args:
        named: The callbacks, by a name that is the same after a restart.
        saved_elsewhere: The variables that a checkpoint holds anyway.
    """

    def __init__(
        self, named: Mapping[str, keras.callbacks.Callback], saved_elsewhere: Iterable[Any]
    ) -> None:
        self._named = named
        self._elsewhere = set(map(id, saved_elsewhere))
        self._known_opaque: set[str] = set()
        self._iterators: list[str] = []
        self._note_opaque()
        self._initial = {key: found.digest() for key, found in self._encoded() if found.arrays}

    def begun(self) -> None:
        self._note_opaque()
        for key, found in self._encoded():
            self._iterators += [_label(*key)] if found.has_iterator else []
            if not found.arrays:
                self._initial[key] = found.digest()

    def require_savable(self) -> None:
        if self._iterators:
            raise ConfigError(
                f"{self._iterators[0]} holds an iterator, whose position a checkpoint can't save, "
                f"so a resumed run would differ. Keep a counter instead. {_WAY_OUT}"
            )

    def saved(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The changed attributes of each callback, and the arrays that they refer to."""
        changed: dict[str, dict[str, Any]] = {name: {} for name in self._named}
        arrays: dict[str, np.ndarray] = {}
        for (name, attribute), found in self._encoded():
            if found.digest() != self._initial.get((name, attribute)) and found.value != KEPT:
                changed[name][attribute] = found.value
                arrays |= {key: np.array(array) for key, array in found.arrays.items()}
        return changed, arrays

    def restore(self, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        for name, callback in self._named.items():
            decoder = Decoder(arrays, self._elsewhere, type(callback))
            for attribute, value in state.get(name, {}).items():
                if attribute in getattr(callback, "not_saved", ()):
                    continue
                try:
                    restored = decoder.decode(value, getattr(callback, attribute, None))
                except NotRestorableError as error:
                    raise ConfigError(
                        f"Can't resume: {_label(name, attribute)} changed during training, and "
                        f"holds a {error}, which a checkpoint can't bring back. {_WAY_OUT}"
                    ) from None
                setattr(callback, attribute, restored)

    def _note_opaque(self) -> None:
        for _, found in self._encoded():
            self._known_opaque |= found.opaque

    def _encoded(self) -> Iterator[tuple[tuple[str, str], Encoding]]:
        for name, callback in self._named.items():
            for attribute, value in fields_of(callback).items():
                encoding = Encoding(callback, self._elsewhere, self._known_opaque)
                encoding.value = encoding.encode(value, f"callbacks/{name}/{attribute}")
                yield (name, attribute), encoding


def _label(callback: str, attribute: str) -> str:
    return f"{callback.rpartition('.')[0]}.{attribute}"
