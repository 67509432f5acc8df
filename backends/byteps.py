"""BytePS's push-pull, through the op that `install byteps` builds."""

import importlib
import os
from pathlib import Path

import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.backends import byteps_processes, devices, firewall
from neurst_like.cluster.topology import Topology
from neurst_like.collectives.transport import Transport

_MOST_BYTES_AT_ONCE = 16 << 20  # The engine keeps buffers as long as its longest sum.


class _AnyLength(Transport):
    """Our op takes a vector of any length, and finds the keys for it as it runs."""

    def reduce(self, vector: tf.Tensor, op: str) -> tf.Tensor:
        if op != "sum":
            return super().reduce(vector, op)
        return self.in_order(("reduce", vector.dtype), self.backend.sum, vector, static=False)

    def all_gather(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        return tf.cond(
            tf.reduce_sum(lengths) <= _MOST_BYTES_AT_ONCE,
            lambda: self.gather_through(lambda words: self.reduce(words, "sum"), data, lengths),
            lambda: Transport.all_gather(self, data, lengths),
        )


class BytePS(Backend):
    transport_type = _AnyLength

    def __init__(self, topology: Topology) -> None:
        devices.use_one_device(topology)
        os.environ.update(byteps_processes.environment(topology, "worker", topology.host))
        self._engine = importlib.import_module("byteps_host")
        library = Path(self._engine.__path__[0], "libworker.so")
        tf.load_op_library(str(library))  # TensorFlow sees the op only if it loads this first.
        firewall.guard([library], topology.host, topology.admitted)
        self._engine.init()
        super().__init__(topology)

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        return self._engine.push_pull(vector)

    def close(self) -> None:
        self._engine.shutdown()
