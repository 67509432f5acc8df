"""Chooses a process's devices and threads, which TensorFlow allows only before its first op."""

import contextlib
import os
from collections.abc import Iterator

import tensorflow as tf

from neurst_like.cluster import network
from neurst_like.cluster.topology import LOOPBACK, Topology
from neurst_like.errors import ConfigError

NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"


def use_one_device(topology: Topology) -> None:
    """Gives this worker a GPU of its own, if it sees any. A scheduler may show it only that one."""
    gpus = tf.config.list_physical_devices("GPU")
    _require(gpus, topology.gpus_needed)
    with _before_first_op():
        # Across hosts, buckets must be able to leave while a thread is in the backward pass.
        _set_threads(topology, concurrent_ops=3 if topology.spans_hosts else 1)
        if gpus:
            _use([gpus[topology.gpu_index]])


def keep_nccl_to(host: str) -> None:
    """Has NCCL open its ports on the interface of `host`, unless the user has chosen one."""
    os.environ.setdefault(NCCL_INTERFACE, network.interface_of(host))


def let_woken_threads_run() -> None:
    """Undoes the launcher's SCHED_BATCH, for the threads that start from now on.

    Horovod hands each bucket from thread to thread several times. On a core that is busy with the
    backward pass, each would otherwise wait for the end of a time slice while the link idles.
    """
    if os.sched_getscheduler(0) == os.SCHED_BATCH:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def use_many_devices(topology: Topology) -> list[str]:
    """Names a device for each replica: GPUs, or logical CPUs on a host that has none."""
    gpus = tf.config.list_physical_devices("GPU")
    _require(gpus, topology.replicas)
    with _before_first_op():
        _set_threads(topology, concurrent_ops=topology.replicas)
        if gpus:
            _use(gpus[: topology.replicas])
            keep_nccl_to(LOOPBACK)
        else:
            if topology.threads_per_op:
                # A pool of threads for each device. In a shared one, XLA's replicas take turns.
                os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
            tf.config.set_logical_device_configuration(
                tf.config.list_physical_devices("CPU")[0],
                [tf.config.LogicalDeviceConfiguration() for _ in range(topology.replicas)],
            )
    return [f"/device:{'GPU' if gpus else 'CPU'}:{index}" for index in range(topology.replicas)]


def _require(gpus: list[tf.config.PhysicalDevice], replicas: int) -> None:
    if 0 < len(gpus) < replicas:
        raise ConfigError(
            f"This host has {len(gpus)} GPU(s) for {replicas} replicas. Lower --replicas, or set "
            'CUDA_VISIBLE_DEVICES="" to train on CPUs.'
        )


def _use(gpus: list[tf.config.PhysicalDevice]) -> None:
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)


def _set_threads(topology: Topology, concurrent_ops: int) -> None:
    if topology.threads_per_op:
        tf.config.threading.set_intra_op_parallelism_threads(topology.threads_per_op)
    chosen = "TF_NUM_INTEROP_THREADS" in os.environ
    if topology.threads_per_op == 1 and not (chosen or tf.config.list_physical_devices("GPU")):
        # With a core for each replica, more threads would only take turns on it.
        tf.config.threading.set_inter_op_parallelism_threads(concurrent_ops)


@contextlib.contextmanager
def _before_first_op() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConfigError(
            "TensorFlow was already running when the backend started. Call get_backend() before "
            f"making any model, optimizer or tensor. ({error})"
        ) from error
