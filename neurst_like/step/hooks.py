"""Work that goes with the step, and has state of its own: pruning, or a compressor's memory."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf


class StepHook:
    """Every rank calls `barrier`, `settle`, `state` and `restore`, so they may be collectives.

    Each rank chooses by its own clock how many steps to take in a call. So `before` and `after` may
    hold a collective only at a step that `next_pause` has named, or at the very first.
    """

    def barrier(self) -> None:
        """Eagerly, before steps: may wait for ranks that are still in a callback or a summary."""

    def next_pause(self, step: int) -> int | None:
        """The first step after `step` at which `after` must be called, if there is one."""
        return None

    def before(self, step: int) -> None:
        """Eagerly: some steps are about to follow the `step` that have been taken."""

    def begun(self) -> None:
        """In the step's graph: may start a collective, which then runs beside the forward pass."""

    def updated(self, local: int) -> None:
        """In the step's graph: the optimizer has updated one local replica."""

    def after(self, step: int) -> None:
        """Eagerly: `step` steps have now been taken."""

    def settle(self) -> None:
        """Makes the replicas' weights equal, since they are about to be used or saved."""

    def state(self) -> dict[str, np.ndarray]:
        """What a checkpoint must hold, in a form that suits any replica count."""
        return {}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes what `state` gave, perhaps under other settings or none."""


def per_device(devices: Sequence[str], value: np.ndarray) -> list[tf.Variable]:
    """A separate variable on each device."""
    variables = []
    for device in devices:
        with tf.device(device):
            variables.append(tf.Variable(value, trainable=False))
    return variables


def load(variables: list[tf.Variable], value: np.ndarray | None) -> None:
    """Assigns a checkpoint's value, unless a change of settings has made it unfit."""
    for variable in variables:
        if value is not None and variable.shape == value.shape:
            variable.assign(value)
