"""A callback that notes every call that it gets."""

import functools

import keras


class Hooks(keras.callbacks.Callback):
    """Each of `calls` is the hook's name, its epoch or batch if it has one, and its logs."""

    def __init__(self):
        super().__init__()
        self.calls = []
        for name in dir(keras.callbacks.Callback):
            if name.startswith("on_") and not name.startswith("on_batch"):
                setattr(self, name, functools.partial(self._note, name))

    def _note(self, name, *arguments, logs=None):
        has_index = "epoch" in name or "batch" in name
        index, logs = [*arguments, logs][:2] if has_index else [None, [*arguments, logs][0]]
        self.calls.append([name, index, dict(logs or {})])
