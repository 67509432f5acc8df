"""Turns the data that a script gives `fit` into what `GradAccumModel` takes."""

from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend

_Policy = tf.data.experimental.AutoShardPolicy


def for_step(data: Any, strategy: tf.distribute.Strategy, backend: Backend) -> Any:
    """Global batches, which the step shares out, unless the script has split the data itself."""
    if isinstance(data, tf.distribute.DistributedDataset):
        if (whole := private.dataset_behind(data)) is None:
            return _part_of_process(private.dataset_of_process(data), backend)
        data = whole
    if not isinstance(data, tf.data.Dataset) or backend.topology.processes == 1:
        return data
    if data.options().experimental_distribute.auto_shard_policy in (_Policy.AUTO, _Policy.DATA):
        return data
    distributed = strategy.experimental_distribute_dataset(data)
    return _part_of_process(private.dataset_of_process(distributed), backend)


def has_fixed_shapes(data: Any) -> bool:
    """Whether all of its batches are known to differ only in their number of rows."""
    if isinstance(data, tf.data.Dataset):
        return all(spec.shape[1:].is_fully_defined() for spec in tf.nest.flatten(data.element_spec))
    return not private.yields_batches(data)


def _part_of_process(batches: tf.data.Dataset, backend: Backend) -> tf.data.Dataset:
    """`batches` are one replica's each, and the step wants a batch for all of a process's."""
    if (replicas := len(backend.devices)) > 1:
        first = tf.nest.flatten(next(iter(batches)))[0]
        return batches.rebatch(first.shape[0] * replicas)
    return private.marked_as_shard(batches, backend.topology.processes, backend.topology.rank)
