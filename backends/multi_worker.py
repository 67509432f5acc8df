"""`tf.distribute.MultiWorkerMirroredStrategy`: its servers, and the collective ops that it uses."""

import functools
import itertools
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.api.engine import ENGINE_TIMEOUT_SECONDS
from neurst_like.backends import devices, firewall
from neurst_like.cluster.topology import Topology
from neurst_like.collectives.transport import Transport, from_bytes, padded, to_bytes
from neurst_like.errors import ConfigError

_VARIABLE = "NEURST_LIKE_COLLECTIVES"
_GROUP_KEYS = {"CPU": 1001, "GPU": 1002}  # Clear of the strategy's own, which count from 1.
_MERGES = {"sum": "Add", "min": "Min", "max": "Max", "product": "Mul"}
# The engine binds an instance key to one shape for good. So data of any length is padded, by at
# most a quarter, to one of these numbers of bytes. The last is well inside gRPC's limit.
_SLOT_BYTES = np.array([eighths << shift for shift in range(6, 28) for eighths in range(4, 8)])


class _Native(Transport):
    """The engine gathers and deals only equal shares, so each travels in a slot of one size."""

    backend: "MultiWorkerMirrored"
    reduces_float16 = True

    def reduce(self, vector: tf.Tensor, op: str) -> tf.Tensor:
        name = f"reduce {op} {vector.dtype.name}"
        merge = functools.partial(
            tf.raw_ops.CollectiveReduceV2, merge_op=_MERGES[op], final_op="Id", ordering_token=[]
        )

        def call(vector: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
            return self.backend.launch(merge, vector, name, slot)

        # Padded, by at most a sixteenth, to a multiple of a power of two. That names its slot.
        length = tf.size(vector, tf.int64)
        shift = tf.reduce_sum(tf.cast(length >= tf.constant(32 << np.arange(40)), tf.int64))
        units = tf.bitwise.right_shift(length, shift) + 1
        whole = padded(vector, tf.bitwise.left_shift(units, shift))
        slot = tf.cast(32 * shift + units, tf.int32)
        return self.in_order(name, call, whole, slot, static=False)[:length]

    def broadcast(self, data: tf.Tensor, root: int) -> tf.Tensor:
        def receive(input: tf.Tensor, **group: Any) -> tf.Tensor:
            return tf.raw_ops.CollectiveBcastRecvV2(shape=tf.shape(input), T=input.dtype, **group)

        op = tf.raw_ops.CollectiveBcastSendV2 if self.backend.rank == root else receive
        slot = _slot_for(tf.size(data, tf.int64))
        return self._send(f"broadcast from {root}", op, [data], slot)[: data.shape[0]]

    def all_gather(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        def native() -> tf.Tensor:
            op = functools.partial(tf.raw_ops.CollectiveGatherV2, ordering_token=[])
            slot = _slot_for(tf.reduce_max(lengths))
            return self._unpadded(self._send("all_gather", op, [data], slot), lengths)

        through_sum = functools.partial(super().all_gather, data, lengths)
        return tf.cond(self._beats_sum(lengths), native, through_sum)

    def reduce_scatter(self, vector: tf.Tensor) -> tf.Tensor:
        # The engine's own reduce-scatter needs NCCL. Dealing the shares out sends no more.
        size = self.backend.size
        share = vector.shape[0] // size
        lengths = tf.constant(share * vector.dtype.size, tf.int64, [size, size])
        shares = from_bytes(self.all_to_all(to_bytes(vector), lengths), vector.dtype)
        return tf.reduce_sum(tf.reshape(shares, [size, share]), 0)

    def all_to_all(self, data: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        rank, size = self.backend.rank, self.backend.size

        def native() -> tf.Tensor:
            op = functools.partial(tf.raw_ops.CollectiveAllToAllV2, ordering_token=[])
            ends = tf.cumsum(lengths[rank])
            shares = [data[ends[to] - lengths[rank, to] : ends[to]] for to in range(size)]
            slot = _slot_for(tf.reduce_max(lengths))
            return self._unpadded(self._send("all_to_all", op, shares, slot), lengths[:, rank])

        through_sum = functools.partial(super().all_to_all, data, lengths)
        return tf.cond(self._beats_sum(lengths), native, through_sum)

    def _beats_sum(self, lengths: tf.Tensor) -> tf.Tensor:
        """Whether slots cost less than a sum, which sends the total twice. Not if few are full."""
        longest = tf.reduce_max(lengths)
        cheaper = longest * self.backend.size <= 2 * tf.reduce_sum(lengths)
        return cheaper & (longest <= _SLOT_BYTES[-1])

    def _send(
        self, name: str, op: Callable[..., tf.Tensor], shares: list[tf.Tensor], slot: tf.Tensor
    ) -> tf.Tensor:
        def call(data: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
            words = tf.reshape(from_bytes(data, tf.int64), [len(shares), -1])
            return to_bytes(self.backend.launch(op, words, name, tf.cast(slot, tf.int32)))

        width = tf.gather(tf.constant(_SLOT_BYTES), slot)
        data = tf.concat([padded(share, width) for share in shares], 0)
        return self.in_order(name, call, data, slot, static=False)

    def _unpadded(self, slots: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        size = self.backend.size
        width = tf.size(slots, tf.int64) // size
        return tf.concat([slots[r * width : r * width + lengths[r]] for r in range(size)], 0)


def _slot_for(length: tf.Tensor) -> tf.Tensor:
    """The index of the smallest of `_SLOT_BYTES` that holds `length`."""
    return tf.reduce_sum(tf.cast(tf.constant(_SLOT_BYTES) < length, tf.int64))


class MultiWorkerMirrored(Backend):
    """Each process has one device, so variables stay plain and outside the strategy's scope.

    In the scope, creating or reading a variable can be a collective: Keras 3's `fit` crashes
    there, and one rank can't save or predict alone.
    """

    transport_type = _Native
    _group = 0  # Counts the subgroups that the job has made. The whole job is 0.

    def __init__(self, topology: Topology) -> None:
        devices.use_one_device(topology)
        gpus = len(tf.config.get_visible_devices("GPU"))
        self._device_type = "GPU" if gpus else "CPU"
        self._implementation = implementation(bool(gpus))
        private.configure_coordination(topology.processes, ENGINE_TIMEOUT_SECONDS)
        # TensorFlow orders a collective's tasks by their names: 0, 1, 10, 11, 2. Each rank takes
        # the task that has its place in that order, or gathers would be scrambled.
        tasks = sorted(range(topology.processes), key=str)
        addresses = [address for _, address in sorted(zip(tasks, topology.addresses, strict=True))]
        self._task = tasks[topology.rank]
        cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": addresses}),
            task_type="worker",
            task_id=self._task,
            num_accelerators={"GPU": gpus},
            rpc_layer="grpc",
        )
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=self._implementation
        )
        if gpus:
            devices.keep_nccl_to(topology.host)
        # Only while the server starts: one that the user starts later is theirs to open.
        with firewall.guarded(_libraries(), topology.host, topology.admitted):
            self._strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster, options)
        self._groups = itertools.count(1)
        super().__init__(topology)

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        op = functools.partial(tf.raw_ops.CollectiveReduceV2, ordering_token=[])
        add = functools.partial(op, merge_op="Add", final_op="Id")
        return self.launch(add, vector, f"sum {vector.dtype.name} {vector.shape[0]}", 0)

    def launch(
        self, op: Callable[..., tf.Tensor], tensor: tf.Tensor, name: str, slot: int | tf.Tensor
    ) -> tf.Tensor:
        """Calls a collective op, which pairs with those of the same `name` and `slot`.

        The strategy's own keys count the calls of the outermost `tf.function`. Ranks would lose
        each other as soon as one took in two calls the steps that another took in one.
        """
        # The engine refuses to sum int32 on a GPU, where TensorFlow keeps it in host memory anyway.
        device_type = "CPU" if tensor.dtype == tf.int32 else self._device_type
        # The ops know only a lower-case "nccl", and take any other hint for the ring.
        hint = "ring" if device_type == "CPU" else self._implementation.lower()

        def call(tensor: tf.Tensor, slot: int | tf.Tensor) -> tf.Tensor:
            key = slot + (zlib.crc32(name.encode(), self._group) >> 2)
            with tf.device(f"/job:worker/task:{self._task}/device:{device_type}:0"):
                return op(
                    input=tensor,
                    group_size=self.size,
                    group_key=_GROUP_KEYS[device_type] + len(_GROUP_KEYS) * self._group,
                    instance_key=key,
                    communication_hint=hint,
                )

        # The engine also pairs collectives by the iteration of any loop round them, and would hang
        # when ranks cut a loop of steps into different calls. A call not inlined is in no loop.
        apart = tf.function(call, autograph=False, experimental_attributes={"_noinline": True})
        return apart(tensor, slot)

    def _subgroup(self, ranks: Sequence[int]) -> Backend | None:
        return self._among(ranks, _group=next(self._groups))


def _libraries() -> set[Path]:
    """Those that may hold gRPC, which has moved between TensorFlow's releases."""
    return {path.resolve() for path in Path(tf.sysconfig.get_lib()).glob("libtensorflow_*.so.2")}


def implementation(has_gpu: bool) -> str:
    """`NCCL` or `RING`. TensorFlow's own `auto` means the ring, even between GPUs."""
    name = (os.environ.get(_VARIABLE) or "auto").lower()
    if name not in ("auto", "ring", "nccl"):
        raise ConfigError(f"{_VARIABLE} must be one of auto, ring, nccl, not '{name}'.")
    if name == "nccl" and not has_gpu:
        raise ConfigError(f"{_VARIABLE}={name} needs a GPU, and this worker has none. Unset it.")
    return "NCCL" if has_gpu and name != "ring" else "RING"
