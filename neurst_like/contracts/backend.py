"""The one interface over every engine. An adapter gives a sum; the rest is written here, once."""

import abc
import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.cluster.topology import Topology
from neurst_like.contracts import wire


class Backend(abc.ABC):
    """Collectives over the replicas of a job.

    Collectives are matched by order: every rank must make the same calls, one after another,
    with equal shapes and dtypes. They work eagerly and inside `tf.function`.

    An adapter starts its engine in `__init__`, before it calls this constructor, and implements
    `sum`. One that holds several replicas in a process also overrides `devices`, `copies`,
    `sum_each`, `scope` and `run`.
    """

    name = "unnamed"
    current: ClassVar["Backend | None"] = None
    """The backend that `get_backend` started. An engine can start only once in a process."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self._sums: dict[tuple[tf.DType, int], Callable[[tf.Tensor], tf.Tensor]] = {}
        with tf.device("CPU:0"):
            self._crossings = tf.Variable(0, dtype=tf.int64, trainable=False)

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

    def sum_each(self, vectors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """Takes a vector from each of `devices`, and gives each the sum over the whole job."""
        return (self._sum_in_order(vectors[0]),)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Returns the `"sum"` or the `"mean"` over replicas of a tensor, or of a nest of them."""
        if op not in ("sum", "mean"):
            raise ValueError(f"op must be 'sum' or 'mean', not {op!r}.")
        tensors = [tf.convert_to_tensor(leaf) for leaf in tf.nest.flatten(value)]
        divisor = self.size if op == "mean" else 1
        return tf.nest.pack_sequence_as(value, wire.reduce(tensors, self._sum_in_order, divisor))

    def broadcast(self, value: Any, root: int = 0) -> Any:
        """Returns `root`'s tensor, or nest of them, bit for bit. Variables take the value too."""
        if not 0 <= root < self.size:
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}, not {root}.")
        leaves = tf.nest.flatten(value)
        values = self._broadcast([tf.convert_to_tensor(leaf) for leaf in leaves], root)
        for leaf, shared in zip(leaves, values, strict=True):
            if isinstance(leaf, keras.Variable | tf.Variable):
                leaf.assign(shared)
        return tf.nest.pack_sequence_as(value, values)

    def shard_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """This process's share of `dataset`, which must give every process the same order."""
        return dataset.shard(self.topology.processes, self.topology.rank)

    def wrap_optimizer(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """Makes `optimizer` average gradients over replicas before it clips and applies them."""

        def apply(grads: Sequence[Any], trainable_variables: Any = None) -> Any:
            present = iter(self._average_gradients([g for g in grads if g is not None]))
            averaged = [None if g is None else next(present) for g in grads]
            return type(optimizer).apply(optimizer, averaged, trainable_variables)

        # Set on the instance, so that a saved optimizer is still plain Keras.
        optimizer.apply = apply
        private.skip_optimizer_sum(optimizer)
        return optimizer

    def exchange(self, payload: bytes) -> list[bytes]:
        """Returns every process's `payload`, in order of rank. Eager only."""
        processes, rank = self.topology.processes, self.topology.rank
        if processes == 1:
            return [payload]
        return wire.exchange(payload, rank, processes, self._sum_in_order)

    def gather(self, value: Any) -> list[Any]:
        """`exchange` for anything that JSON can hold."""
        return [json.loads(part) for part in self.exchange(json.dumps(value).encode())]

    def crossings(self) -> int:
        """Counts entries to and exits from collectives: odd while this process waits in one."""
        return int(np.asarray(self._crossings))

    def _average_gradients(self, gradients: list[Any]) -> list[tf.Tensor]:
        return self.all_reduce(gradients, "mean")

    def _broadcast(self, tensors: list[tf.Tensor], root: int) -> list[tf.Tensor]:
        return wire.broadcast(tensors, self.rank == root, self._sum_in_order)

    def _sum_in_order(self, vector: tf.Tensor) -> tf.Tensor:
        """Calls `sum` so that no two collectives overlap or change places.

        The engines pair collectives by order or by a key given at trace time, and a mismatch
        sums the wrong tensors in silence. One function for each signature keeps the keys equal
        however often a rank retraces its callers, and the counter chains the calls in a graph.
        """
        key = (vector.dtype, vector.shape[0])
        if key not in self._sums:
            self._sums[key] = tf.function(self._counted_sum, autograph=False).get_concrete_function(
                tf.TensorSpec(vector.shape, vector.dtype)
            )
        return self._sums[key](vector)

    def _counted_sum(self, vector: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([vector]):
            entered = self._crossings.assign_add(1, read_value=False)
        with tf.control_dependencies([entered]):
            total = self.sum(tf.identity(vector))
        with tf.control_dependencies([total]):
            self._crossings.assign_add(1, read_value=False)
        return tf.ensure_shape(total, vector.shape)


class Alone(Backend):
    """A job of one replica, whose sums are what it was given."""

    name = "single"

    def __init__(self, topology: Topology | None = None) -> None:
        super().__init__(topology or Topology())

    def sum(self, vector: tf.Tensor) -> tf.Tensor:
        return vector

    def _sum_in_order(self, vector: tf.Tensor) -> tf.Tensor:
        return vector
