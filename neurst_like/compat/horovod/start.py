"""`hvd.init`, and what it changes in TensorFlow and Keras for the rest of the script."""

import functools
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.backends import registry
from neurst_like.cluster.topology import Topology
from neurst_like.compat.horovod import batch_norm, drift, session
from neurst_like.compat.horovod import process_sets as sets
from neurst_like.compat.horovod.errors import NotOfferedError
from neurst_like.compat.keras2 import spellings
from neurst_like.errors import ConfigError


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job that `python -m neurst_like run` started, or else is a job of one process."""
    backend = registry.get_backend()
    if comm and not (isinstance(comm, list | tuple) and list(comm) == list(range(backend.size))):
        raise NotOfferedError("init on some ranks, or on an MPI communicator", "Use a process set.")
    if backend.size != backend.topology.processes:
        others = [name for name in registry.names() if registry.describe(name).multi_process]
        raise ConfigError(
            f"A Horovod script needs a process for each replica, and {backend.name} has one for "
            f"all. Use --backend with one of {', '.join(others)}."
        )
    if session.is_initialized():
        return
    private.note_growth_on_hidden_gpus()
    list_a_gpu_for_each_local_rank(backend.topology)
    if backend.size > 1:
        private.turn_off_auto_xla()
        drift.watch_optimizers()
    spellings.restore()
    batch_norm.synchronize()
    session.begin(backend)
    sets.begin(backend)
    # `process_sets` is a list, None, or the word "dynamic".
    for given in () if isinstance(process_sets, str) else process_sets or ():
        if not sets.find(given.ranks):
            sets.add_process_set(given)


def list_a_gpu_for_each_local_rank(topology: Topology) -> None:
    """Keeps `list_physical_devices("GPU")[hvd.local_rank()]`, which most scripts have, working.

    A scheduler may show each process only its own GPU, and that line would then raise on all but
    local rank 0. So the list is repeated, with this process's GPU at its local rank.
    """
    own = tf.config.list_physical_devices
    gpus, local_size = own("GPU"), topology.local_processes
    if not gpus or topology.gpus_needed == local_size:
        return
    shift = topology.gpu_index - topology.local_rank
    repeated = [gpus[(index + shift) % len(gpus)] for index in range(max(local_size, len(gpus)))]

    @functools.wraps(own)
    def listed(device_type: str | None = None) -> list[tf.config.PhysicalDevice]:
        return list(repeated) if device_type == "GPU" else own(device_type)

    tf.config.list_physical_devices = tf.config.experimental.list_physical_devices = listed
