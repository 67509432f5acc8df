"""The one interface over every engine. An adapter gives a sum; the rest is written here, once."""

import abc
import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.cluster.topology import Topology
from neurst_like.collectives import ops, shards, wrapping
from neurst_like.collectives.peers import CollectiveKind, Peers
from neurst_like.collectives.transport import InProcess, Transport


class Backend(abc.ABC):
    """Collectives over the replicas of a job.

    Collectives are matched by order: every rank must make the same calls, one after another,
    with equal shapes and dtypes. They work eagerly and inside `tf.function`. All but `sum`,
    `sum_each` and `gather_each` first check that the ranks agree, and raise a `TrainingError` if
    they don't.

    An adapter starts its engine in `__init__`, before it calls this constructor, and implements
    `sum`. If its engine has other collectives, it names its own `transport_type`. One that holds
    all replicas in a process takes `InProcess` for that, and also overrides `devices`, `copies`,
    `sum_each`, `scope` and `run`.
    """

    name = "unnamed"
    current: ClassVar["Backend | None"] = None
    """The backend that `get_backend` started. An engine can start only once in a process."""
    transport_type: ClassVar[type[Transport]] = Transport

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.transport = self.transport_type(self)
        self.peers = Peers(self.transport)

    @abc.abstractmethod
    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        """Returns the sum over replicas of a float32, float64, int32 or int64 vector.

        It is traced once for each dtype and length, in the same order on every rank.
        """

    def close(self) -> None:  # noqa: B027
        """Leaves the job. Every rank calls it, after its last collective."""

    @property
    def rank(self) -> int:
        """The index of the calling replica."""
        return self.topology.rank

    @property
    def size(self) -> int:
        """The number of replicas in the job."""
        return self.topology.replicas

    @property
    def local_rank(self) -> int:
        """The index of the calling replica among those on its host."""
        return self.topology.local_rank

    @property
    def is_chief(self) -> bool:
        """Whether this is the process that writes files."""
        return self.topology.rank == 0

    @property
    def devices(self) -> Sequence[str]:
        """The device of each replica in this process. Empty means TensorFlow's default."""
        return ("",)

    @property
    def local_replicas(self) -> range:
        """The ranks of the replicas in this process."""
        count = len(self.devices)
        return range(self.topology.rank * count, (self.topology.rank + 1) * count)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to build a model."""
        return contextlib.nullcontext()

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Calls `function` once for each replica in this process, and lists the results."""
        return [function(*args)]

    def copies(self, variable: keras.Variable) -> Sequence[tf.Variable]:
        """The copy of `variable` on each of `devices`."""
        return (private.storage(variable),)

    def device_names(self) -> list[str]:
        """A collective: what each replica of the job runs on, such as "GPU:0 (NVIDIA H100)"."""
        local = [_device_name(device) for device in self.devices]
        return [name for names in self.peers.all_gather_object(local) for name in names]

    def sum_each(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Takes a vector from each of `devices`, and gives each the sum over the whole job."""
        return (self.transport.sum(vectors[0]),)

    def gather_each(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Takes a tensor from each of `devices`, and gives each `all_gather`'s result."""
        if self.topology.processes > 1:
            rows = self.transport.gather_counts(tf.shape(tensors[0], tf.int64)[:1])[:, 0]
            return (ops.all_gather(self.transport, tensors[0], rows),)
        joined = []
        for device in self.devices:
            with tf.device(device):
                joined.append(tf.concat(list(tensors), 0))
        return joined

    @tf.autograph.experimental.do_not_convert
    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Returns the `"sum"` or the `"mean"` over replicas of a tensor, or of a nest of them."""
        divisor, tensors = self._divisor(op), self._tensors(tf.nest.flatten(value))
        self.peers.agree(CollectiveKind.ALL_REDUCE, tensors)
        return tf.nest.pack_sequence_as(value, ops.all_reduce(self.transport, tensors, divisor))

    @tf.autograph.experimental.do_not_convert
    def broadcast(self, value: Any, root: int = 0) -> Any:
        """Returns `root`'s tensor, or nest of them, bit for bit. Variables take the value too."""
        if not 0 <= root < self.size:
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}, not {root}.")
        leaves = tf.nest.flatten(value)
        tensors = self._tensors(leaves)
        self.peers.agree(CollectiveKind.BROADCAST, tensors, f"from {root}")
        values = ops.broadcast(self.transport, tensors, root)
        for leaf, shared in zip(leaves, values, strict=True):
            if isinstance(leaf, keras.Variable | tf.Variable):
                leaf.assign(shared)
        return tf.nest.pack_sequence_as(value, values)

    @tf.autograph.experimental.do_not_convert
    def all_gather(self, tensor: Any) -> tf.Tensor:
        """Joins every replica's tensor, in order of rank, along a first axis that may differ."""
        tensor = _with_rows(tensor, "all_gather")
        rows = self.peers.count_rows(CollectiveKind.ALL_GATHER, tensor)
        return ops.all_gather(self.transport, tensor, rows)

    @tf.autograph.experimental.do_not_convert
    def reduce_scatter(self, tensor: Any, op: str = "sum") -> tf.Tensor:
        """This replica's rows of `all_reduce`'s result. The first ranks get any rows left over."""
        divisor, tensors = self._divisor(op), self._tensors([_with_rows(tensor, "reduce_scatter")])
        self.peers.agree(CollectiveKind.REDUCE_SCATTER, tensors)
        return ops.reduce_scatter(self.transport, tensors[0], divisor)

    @tf.autograph.experimental.do_not_convert
    def all_to_all(self, tensor: Any, splits: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Sends the first `splits[0]` rows to rank 0, the next `splits[1]` to rank 1, and so on.

        By default all get as many. Returns the rows that came, in order of their senders' ranks,
        and how many came from each.
        """
        tensor = _with_rows(tensor, "all_to_all")
        if splits is None:
            splits = tf.fill([self.size], tf.shape(tensor, tf.int64)[0] // self.size)
        splits = tf.convert_to_tensor(splits)
        if not (splits.dtype.is_integer and splits.shape.is_compatible_with([self.size])):
            raise ValueError(f"splits must be {self.size} integers, one for each replica.")
        splits = tf.ensure_shape(tf.cast(splits, tf.int64), [self.size])
        rows = self.peers.count_rows(CollectiveKind.ALL_TO_ALL, tensor)
        return ops.all_to_all(self.transport, tensor, splits, rows)

    def barrier(self) -> None:
        """Returns once every process has called it."""
        self.peers.barrier()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every process's `value`, in order of rank: anything that `pickle` takes.

        This and `broadcast_object` are for users' objects. The package's own values go through
        the methods of the same names on `peers`, which unpickle nothing.
        """
        return self.peers.all_gather_object(value, dumps=pickle.dumps)

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        """The `value` of the process `root`: anything that `pickle` takes."""
        return self.peers.broadcast_object(value, root, dumps=pickle.dumps)

    def shard_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """A collective: this process's share of `dataset`. The shares hold each example once.

        Any shuffle that went into `dataset` is given one order on all ranks.
        `GradAccumModel` knows a dataset that is made from the result, and doesn't split it again.
        """
        return shards.shard(dataset, self.peers, self.topology.processes, self.topology.rank)

    def wrap_optimizer(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """Makes `optimizer` average gradients over replicas before it clips and applies them.

        The ranks start from rank 0's weights, and end with equal ones or with an error.
        """
        return wrapping.average_over(self, optimizer)

    def collective_counter(self) -> int:
        """Counts entries to and exits from collectives: odd while this process waits in one."""
        return 0 if self.peers.leaving else self.transport.count()

    def _subgroup(self, ranks: Sequence[int]) -> "Backend | None":
        """A collective: a backend of just `ranks`, in rising order. None on the other ranks."""
        raise NotImplementedError

    def _among(self, ranks: Sequence[int], **attributes: Any) -> "Backend | None":
        """`_subgroup`'s result. `attributes` name the engine's group to the adapter."""
        if self.rank not in ranks:
            return None
        members, size = copy.copy(self), len(ranks)
        vars(members).update(attributes)
        members.topology = dataclasses.replace(
            self.topology, rank=ranks.index(self.rank), processes=size, replicas=size
        )
        members.transport = self.transport.among(members)
        members.peers = Peers(members.transport)
        return members

    def _divisor(self, op: str) -> int:
        if op not in ("sum", "mean"):
            raise ValueError(f"op must be 'sum' or 'mean', not {op!r}.")
        return self.size if op == "mean" else 1

    def _tensors(self, leaves: list[Any]) -> list[tf.Tensor]:
        tensors = [tf.convert_to_tensor(leaf) for leaf in leaves]
        for tensor in tensors:
            # An unknown length is summed in a loop, inside which tf.distribute can't all-reduce.
            if len(self.devices) > 1 and not tensor.shape.is_fully_defined():
                raise ValueError(
                    f"On {self.name}, a collective needs a static shape, not {tensor.shape}. "
                    "Use tf.ensure_shape."
                )
        return tensors

    def _average_gradients(self, gradients: list[Any]) -> list[tf.Tensor]:
        return self.all_reduce(gradients, "mean")


class Alone(Backend):
    """A job of one replica, whose sums are what it was given."""

    name = "single"
    transport_type = InProcess

    def __init__(self, topology: Topology | None = None) -> None:
        super().__init__(topology or Topology())

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        return vector


def _with_rows(value: Any, collective: str) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if tensor.shape.rank == 0:
        raise ValueError(f"{collective} needs a first axis. Give it [x], not the scalar x.")
    return tensor


def _device_name(device: str) -> str:
    spec, gpus = tf.DeviceSpec.from_string(device), tf.config.get_visible_devices("GPU")
    if spec.device_type == "CPU" or not gpus:
        return "CPU"
    gpu = gpus[spec.device_index or 0]
    model = tf.config.experimental.get_device_details(gpu).get("device_name")
    return gpu.name.removeprefix("/physical_device:") + (f" ({model})" if model else "")
