"""Replaces the constructors of tf.distribute's strategies, for the rest of a script."""

import functools
import json
import os
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.cluster.topology import LOOPBACK
from neurst_like.compat.tf_distribute import models, optimizers, variables
from neurst_like.compat.tf_distribute.extended import Extended
from neurst_like.errors import ConfigError


def install(backend: Backend) -> None:
    """Sets `TF_CONFIG`, and makes any strategy that the script creates stand for `backend`."""
    cluster = {"worker": list(backend.topology.addresses or [f"{LOOPBACK}:0"])}
    task = {"type": "worker", "index": backend.topology.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster),
        task_type="worker",
        task_id=backend.topology.rank,
        rpc_layer="grpc",
    )
    with backend.scope():
        backends_own = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None

    def start(strategy: tf.distribute.Strategy) -> None:
        if strategy is not backends_own:
            tf.distribute.Strategy.__init__(strategy, Extended(strategy, backend))
        _adapt_keras(backend, backends_own)

    def multi_worker(
        strategy: Any, cluster_resolver: Any = None, communication_options: Any = None
    ) -> None:
        start(strategy)
        private.set_cluster_resolver(strategy, resolver)

    def mirrored(strategy: Any, devices: Any = None, cross_device_ops: Any = None) -> None:
        _require_mirrored(backend, devices)
        start(strategy)

    def multi_worker_in_one_process(cls: type, *args: Any, **kwargs: Any) -> Any:
        multi_worker(backends_own)  # Python calls no __init__ on an object of another class.
        return backends_own

    tf.distribute.MultiWorkerMirroredStrategy.__init__ = multi_worker
    tf.distribute.MirroredStrategy.__init__ = mirrored
    if backend.size > 1:
        tf.distribute.ParameterServerStrategy.__init__ = _refuse
        tf.distribute.experimental.CentralStorageStrategy.__init__ = _refuse
    if backends_own:
        tf.distribute.MultiWorkerMirroredStrategy.__new__ = multi_worker_in_one_process
        tf.distribute.MirroredStrategy.__new__ = lambda *args, **kwargs: backends_own


def _refuse(strategy: tf.distribute.Strategy, *args: Any, **kwargs: Any) -> None:
    raise ConfigError(
        f"The script makes a {type(strategy).__name__}, which would not join this job's replicas. "
        "Make a MultiWorkerMirroredStrategy. With --backend=byteps it uses parameter servers."
    )


def _require_mirrored(backend: Backend, devices: Any) -> None:
    if backend.topology.processes > 1:
        raise ConfigError(
            f"The script makes a MirroredStrategy, which holds all replicas in one process, and "
            f"{backend.name} has a process for each. Use --backend=mirrored, or make a "
            "MultiWorkerMirroredStrategy."
        )
    if devices and len(devices) != backend.size:
        raise ConfigError(
            f"The script gives MirroredStrategy {len(devices)} device(s), and the job has "
            f"{backend.size} replica(s). Use --backend=mirrored --replicas={len(devices)}."
        )


@functools.cache
def _adapt_keras(backend: Backend, backends_own: tf.distribute.Strategy | None) -> None:
    """Waits for the script's first strategy, so that other scripts get Keras as it is."""
    optimizers.sum_gradients_first(backend)
    models.route_to_step(backend)
    if backends_own:
        variables.create_eagerly_in_run(backends_own)
