"""Private names on which a tf.distribute strategy, and its variables, are built."""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import (
    device_util,
    distribute_lib,
    distribute_utils,
    input_lib,
    input_util,
)
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save_context


class OneReplicaPerProcess(tf.distribute.StrategyExtended, abc.ABC):
    """What tf.distribute asks of a strategy, in terms of three public methods.

    The input pipeline is TensorFlow's own, with its shard policies and its partial batches.
    """

    def __init__(self, strategy: tf.distribute.Strategy, rank: int, size: int) -> None:
        super().__init__(strategy)
        self._task_id, self._size = rank, size  # tf_keras names a worker's files by `_task_id`.
        # Or a tf.function that was traced outside the strategy would be reused inside it.
        self._retrace_functions_for_each_device = True
        self.experimental_enable_get_next_as_optional = True
        self.experimental_between_graph = self.experimental_should_init = True
        self.should_checkpoint = self.should_save_summary = rank == 0

    @abc.abstractmethod
    def all_reduce(self, op: tf.distribute.ReduceOp, values: list[Any]) -> list[Any]:
        """The sum or the mean over replicas of each of `values`."""

    @abc.abstractmethod
    def all_gather(self, value: Any, axis: int) -> tf.Tensor:
        """Every replica's `value`, joined along `axis`."""

    @abc.abstractmethod
    def create_variable(self, next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
        """A `tf.variable_creator_scope`'s function, for variables made in the scope."""

    @property
    def worker_devices(self) -> tuple[str]:
        kind = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
        return (device_util.canonicalize(f"/device:{kind}:0"),)

    parameter_devices = worker_devices

    def value_container(self, value: Any) -> Any:
        return value

    def colocate_vars_with(self, colocate_with_variable: Any) -> Any:
        return contextlib.nullcontext()

    def call_for_each_replica(self, fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        with tf.distribute.ReplicaContext(self._container_strategy(), self._task_id):
            return fn(*_own(args), **_own(kwargs or {}))

    def update(
        self,
        var: Any,
        fn: Callable[..., Any],
        args: Any = (),
        kwargs: Any = None,
        group: bool = True,
    ) -> Any:
        with distribute_lib.UpdateContext(0):
            result = fn(var, *_own(args), **_own(kwargs or {}))
        return result if group else tf.nest.map_structure(lambda leaf: (leaf,), result)

    @property
    def _num_replicas_in_sync(self) -> int:
        return self._size

    def _scope(self, strategy: tf.distribute.Strategy) -> Any:
        creator = tf.variable_creator_scope(self.create_variable)
        return distribute_lib._CurrentDistributionContext(strategy, creator)

    def _in_multi_worker_mode(self) -> bool:
        return self._size > 1

    def _use_merge_call(self) -> bool:
        return False

    def _get_local_replica_id(self, replica_id_in_sync_group: Any) -> int:
        return 0

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return tf.nest.pack_sequence_as(value, self.all_reduce(reduce_op, tf.nest.flatten(value)))

    def _reduce(self, reduce_op: Any, value: Any) -> Any:
        return self._replica_ctx_all_reduce(reduce_op, _own(value))

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._reduce(reduce_op, value)

    def _batch_reduce_to(self, reduce_op: Any, pairs: Any, options: Any) -> Any:
        return self._reduce(reduce_op, [value for value, _ in pairs])

    def _gather_to_implementation(self, value: Any, destinations: Any, axis: int, _: Any) -> Any:
        return tf.nest.map_structure(lambda leaf: self.all_gather(leaf, axis), _own(value))

    def _local_results(self, value: Any) -> tuple[Any]:
        return (_own(value),)

    def _experimental_distribute_values_from_function(self, value_fn: Callable[..., Any]) -> Any:
        value = value_fn(tf.distribute.experimental.ValueContext(self._task_id, self._size))
        return distribute_utils.regroup([value], always_wrap=True)

    def _experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any) -> Any:
        workers, context = self._inputs(options)
        strategy = self._container_strategy()
        return input_util.get_distributed_dataset(
            dataset, workers, strategy, self._size, context, options
        )

    def _distribute_datasets_from_function(self, dataset_fn: Any, options: Any) -> Any:
        workers, context = self._inputs(options)
        return input_util.get_distributed_datasets_from_function(
            dataset_fn, workers, [context], self._container_strategy(), options
        )

    def _inputs(self, options: Any) -> tuple[Any, tf.distribute.InputContext]:
        (device,) = self.worker_devices
        host = device_util.get_host_for_device(device)
        if options and options.experimental_fetch_to_device is False:
            device = host
        context = tf.distribute.InputContext(self._size, self._task_id, self._size)
        return input_lib.InputWorkers([(host, [device])]), context


class HookedVariable(resource_variable_ops.BaseResourceVariable):
    """A variable of one device, whose reads and writes a subclass may change.

    It is no `ResourceVariable`, because eager ops read those from C++, past any Python method.
    """

    @classmethod
    def adopt(cls, variable: tf.Variable) -> None:
        """Makes `variable` one of these."""
        variable.__class__ = cls

    def hooks_reads(self) -> bool:
        """Whether a read here and now goes through `on_read`."""
        return False

    def on_read(self, own: tf.Tensor) -> tf.Tensor:
        """What a read gives, when the variable holds `own`."""
        return own

    def on_write(self, value: Any) -> Any:
        """What is assigned, added or subtracted in place of `value`."""
        return value

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        own = super()._read_variable_op(no_copy)
        return self.on_read(own) if self._is_hooked() else own

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._is_hooked():
            return tf.gather(self.value(), indices, name=name)
        return super().sparse_read(indices, name)

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._is_hooked():
            return tf.gather_nd(self.value(), indices, name=name)
        return super().gather_nd(indices, name)

    def _lazy_read(self, op: Any) -> Any:
        """What an assignment returns."""
        return self if self._is_hooked() else super()._lazy_read(op)

    def __tf_tracing_type__(self, context: Any) -> tf.types.experimental.TraceType:
        """Keeps a tf.function from reusing a trace for an argument that is read differently."""
        spec = super().__tf_tracing_type__(context)
        spec.__class__ = _spec_type(f"{type(self).__name__}{self.aggregation.name.title()}Spec")
        return spec

    @tf.autograph.experimental.do_not_convert
    def assign(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign(self._written(value), *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def assign_add(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign_add(self._written(delta), *args, **kwargs)

    @tf.autograph.experimental.do_not_convert
    def assign_sub(self, delta: Any, *args: Any, **kwargs: Any) -> Any:
        return super().assign_sub(self._written(delta), *args, **kwargs)

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> Any:
        written = {name: self._written(value) for name, value in restored_tensors.items()}
        return super()._restore_from_tensors(written)

    def _is_hooked(self) -> bool:
        return self.hooks_reads() and not _is_local()

    def _written(self, value: Any) -> Any:
        return value if _is_local() else self.on_write(value)


@functools.cache
def _spec_type(name: str) -> type:
    """tf.function tells its arguments' specs apart by their class."""
    return type(name, (resource_variable_ops.VariableSpec,), {"__slots__": ()})


def _is_local() -> bool:
    """Whether the caller is `extended.update`'s function, or is writing a SavedModel."""
    return distribute_lib.get_update_replica_id() is not None or save_context.in_save_context()


def _own(value: Any) -> Any:
    """This replica's part of each distributed value in a nest."""
    return distribute_utils.select_replica(0, value)


@contextlib.contextmanager
def default_strategy() -> Iterator[None]:
    """Makes a block run as if outside any scope, though the scope's variable creator remains."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def set_cluster_resolver(strategy: tf.distribute.Strategy, resolver: Any) -> None:
    strategy.extended._cluster_resolver = resolver


@contextlib.contextmanager
def model_outside_strategy(model: keras.Model) -> Iterator[None]:
    """Makes `model` forget, for a block, the strategy in whose scope it was made."""
    own, model._distribute_strategy = model._distribute_strategy, None
    try:
        yield
    finally:
        model._distribute_strategy = own


def dataset_behind(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset | None:
    """What `experimental_distribute_dataset` was given. None if a function made the datasets."""
    return getattr(distributed, "_original_dataset", None)


def dataset_of_process(distributed: tf.distribute.DistributedDataset) -> tf.data.Dataset:
    """The batches that this process's replicas take in turn."""
    return (getattr(distributed, "_cloned_datasets", None) or distributed._datasets)[0]
