"""The replicas in this process: several under `mirrored`, and one under any other backend."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from neurst_like.api.backend import Backend


def on_each(backend: Backend, function: Callable[..., Any], *arguments: Sequence[Any]) -> list[Any]:
    """Calls `function(local, its arguments)` on the device of each replica in this process.

    `local` is the replica's index within the process, and each argument has an entry for each.
    """
    results = []
    for local, device in enumerate(backend.devices):
        with tf.device(device):
            results.append(function(local, *(argument[local] for argument in arguments)))
    return results


def from_all(backend: Backend, numbers: Sequence[tf.Tensor]) -> tf.Tensor:
    """Takes a few int64 from each local replica, and gives a row for each replica of the job."""
    if backend.topology.processes == 1:
        return tf.stack(numbers)
    return backend.transport.gather_counts(numbers[0])
