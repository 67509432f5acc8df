"""Refuses a run that can't fit in memory, before its optimizer is built.

The estimate is a floor: activations and buffers are left out, so no run that would fit is refused.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import keras
import psutil
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.cluster import memory
from neurst_like.errors import ConfigError
from neurst_like.step.options import StepOptions
from neurst_like.step.sharding.shards import whole_shape

_LEAST_BYTES = 16 << 20  # Smaller weights are not worth a look.
_MOST_SLOTS = 8


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What training adds to a process that holds the model.

    Attributes:
        dense, tables: The bytes of the trained weights, those of `Embedding` layers apart.
        slots: The optimizer's bytes for each of those.
        tables_are_sharded: Whether the process holds only its share of the tables already.
    """

    dense: int
    tables: int
    slots: float
    tables_are_sharded: bool

    def added(self, options: StepOptions, replicas: int) -> float:
        """For one replica: the gradients and the optimizer's state, less what sharding frees."""
        dense, tables = self.dense, self.tables
        if not options.sparse_updates:
            dense, tables = dense + tables, 0
        if options.shard_embeddings:
            freed = 0 if self.tables_are_sharded else tables - tables / replicas
            tables_add = self.slots * tables / replicas - freed
        else:
            tables_add = self.slots * tables
        state = self.slots * dense / (replicas if options.shard_optimizer else 1)
        return dense + state + tables_add


def require_room(
    model: keras.Model,
    optimizer: keras.Optimizer,
    trained: Sequence[keras.Variable],
    backend: Backend,
    options: StepOptions,
) -> None:
    """A collective. A GPU's memory is not checked, since TensorFlow doesn't say how much it has."""
    total = sum(map(_bytes, trained))
    if total < _LEAST_BYTES:
        return
    on_cpu = not tf.config.get_visible_devices("GPU")
    # Without the pages that it shares, a process's memory can be added to the others'.
    used = psutil.Process().memory_full_info().uss
    everyone = backend.peers.all_gather_object((used, memory.limits() * on_cpu, optimizer.built))
    if any(built for *_, built in everyone):
        return
    users = collections.defaultdict(list)
    for used, limits, _ in everyone:
        for limit in limits:
            users[limit].append(used)
    for limit, each in users.items():
        replicas = len(each) * len(backend.devices)
        if sum(each) + replicas * total * _MOST_SLOTS > limit.size:
            table_ids = _table_ids(model)
            tables = sum(_bytes(weight) for weight in trained if id(weight) in table_ids)
            slots = _slots_per_value(optimizer, trained)
            sizes = Sizes(total - tables, tables, slots, options.shard_embeddings)
            check(sizes, options, backend.size, limit, sum(each), replicas)


def check(
    sizes: Sizes, options: StepOptions, replicas: int, limit: memory.Limit, used: int, sharing: int
) -> None:
    """Raises if `sharing` of the job's `replicas`, which use `used` bytes now, outgrow `limit`."""

    def needed(**changes: Any) -> float:
        return used + sharing * sizes.added(dataclasses.replace(options, **changes), replicas)

    if needed() <= limit.size:
        return
    advice = "Use a smaller model or optimizer, or more memory."
    if sharing > 1 or replicas == 1:
        advice = "Use more hosts with fewer replicas on each, with Trainer.shard_optimizer = True."
    local_steps = options.compression and not options.compression.shares_gradients
    for names in () if local_steps else memory.SAVINGS:
        if (size := needed(**dict.fromkeys(names, True))) <= limit.size:
            changed = [f"Trainer.{name} = True" for name in names if not getattr(options, name)]
            advice = f"With {' and '.join(changed)}, that would be {_gigabytes(size)}."
            if names != ("shard_optimizer",) and not options.sparse_updates:
                advice += " Updating only the rows that a step looks up changes the result."
            break
    raise ConfigError(
        f"{memory.CANNOT_FIT}: with their gradients and optimizer state, {sharing} replica(s) need "
        f"at least {_gigabytes(needed())}, and {limit.name} {_gigabytes(limit.size)}. {advice}"
    )


def _slots_per_value(optimizer: keras.Optimizer, trained: Sequence[keras.Variable]) -> float:
    """Builds a copy of the optimizer for one small matrix, and counts its slots."""
    updater = private.optimizer_for(optimizer, max(trained, key=_bytes))
    with private.outside_strategy():
        try:
            copy = type(updater).from_config(updater.get_config())
        except (NotImplementedError, TypeError, ValueError):
            return 0  # An optimizer or a schedule of the user's own need not describe itself.
        matrix = keras.Variable(tf.zeros([8, 8]), name="matrix")
        copy.build([matrix])
    return sum(slot.shape == matrix.shape for slot in copy.variables)


def _table_ids(model: keras.Model) -> set[int]:
    layers = (x for x in private.all_layers(model) if isinstance(x, keras.layers.Embedding))
    return {id(weight) for layer in layers for weight in layer.weights}


def _bytes(weight: keras.Variable) -> int:
    return math.prod(whole_shape(weight)) * int(tf.as_dtype(weight.dtype).size)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"
