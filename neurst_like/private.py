"""Every use of a private TensorFlow or Keras name. tests/test_private.py holds each one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.src.backend.common import masking
from keras.src.losses import loss as keras_loss
from keras.src.trainers import compile_utils, data_adapters
from tensorflow.python.distribute import cross_device_utils, distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import _pywrap_util_port


def keras_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    """The mask that a layer or a loss attached to its output."""
    return masking.get_keras_mask(tensor)


def is_seed_state(variable: keras.Variable) -> bool:
    """Whether `variable` is the state of a `keras.random.SeedGenerator`."""
    return bool(variable.name == "seed_generator_state")


def mark_higher_is_better(metric: keras.Metric) -> None:
    """Tells callbacks with `mode='auto'` which way `metric` improves."""
    metric._direction = "up"


def storage(variable: keras.Variable) -> tf.Variable:
    """The TensorFlow variable behind a Keras one."""
    return variable._value


@contextlib.contextmanager
def stored_in(variables: Sequence[keras.Variable], copies: Sequence[tf.Variable]) -> Iterator[None]:
    """Makes Keras variables read and write one replica's copies."""
    originals = [variable._value for variable in variables]
    try:
        for variable, copy in zip(variables, copies, strict=True):
            variable._value = copy
        yield
    finally:
        for variable, original in zip(variables, originals, strict=True):
            variable._value = original


def move_into_current_scope(optimizer: keras.Optimizer) -> None:
    """Makes an unbuilt optimizer what it would be had it been created in the current scope."""
    strategy = tf.distribute.get_strategy()
    for part in (optimizer, getattr(optimizer, "inner_optimizer", optimizer)):
        if part._distribution_strategy is not strategy:
            part._distribution_strategy = strategy
            for variable in part._variables:
                variable._initialize(variable.numpy())


@contextlib.contextmanager
def outside_strategy(optimizer: keras.Optimizer | None = None) -> Iterator[None]:
    """Hides tf.distribute from Keras, which would scale losses and sum gradients once more."""
    in_scope = tf.distribute.has_strategy() and tf.executing_eagerly()
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        with contextlib.ExitStack() as stack:
            if in_scope:  # The scope would still claim each new variable.
                graph = tf.compat.v1.get_default_graph()
                stack.enter_context(_replaced(graph, "_variable_creator_stack", []))
            if optimizer is not None:
                default = tf.distribute.get_strategy()
                stack.enter_context(_replaced(optimizer, "_distribution_strategy", default))
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


def unscaled_losses() -> contextlib.AbstractContextManager[None]:
    """Stops Keras from dividing each loss by the strategy's replica count."""
    return _replaced(keras_loss, "scale_loss_for_distribution", lambda value: value)


def skip_optimizer_sum(optimizer: keras.Optimizer) -> None:
    """Stops `optimizer` from summing, over a strategy's replicas, gradients already reduced."""
    getattr(optimizer, "inner_optimizer", optimizer)._all_reduce_sum_gradients = list


def configure_coordination(workers: int, timeout_seconds: int) -> None:
    """Sets how long MultiWorkerMirrored waits for a silent or late worker: 10 s, left alone."""
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader="/job:worker/task:0",
        cluster_register_timeout_in_ms=timeout_seconds * 1000,
        heartbeat_timeout_in_ms=timeout_seconds * 1000,
        coordinated_jobs=[
            context.coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=workers)
        ],
    )


def collective_key(key: int) -> contextlib.AbstractContextManager[None]:
    """Makes a tf.distribute collective that is traced in the block pair with others of `key`.

    Left alone, its key counts the calls of the outermost `tf.function`. Ranks would then lose
    each other as soon as one took in two calls the steps that another took in one.
    """
    launcher = cross_device_utils.CollectiveReplicaLauncher
    return _replaced(launcher, "_next_instance_key", lambda _: key)


def tracing_for_xla() -> bool:
    """Whether the caller is being traced into a function with `jit_compile=True`."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


def uses_onednn() -> bool:
    """Whether oneDNN's CPU kernels are on, by TF_ENABLE_ONEDNN_OPTS or by default."""
    return bool(_pywrap_util_port.IsMklEnabled())


def turn_off_auto_xla() -> None:
    """Makes `compile(jit_compile="auto")` mean False, where on a GPU it would mean True."""
    keras.Model._resolve_auto_jit_compile = lambda _: False


def note_growth_on_hidden_gpus() -> None:
    """Lets a script ask for memory growth on GPUs that it can't see, after TensorFlow's start."""
    for gpu in tf.config.list_physical_devices("GPU"):
        if gpu not in tf.config.get_visible_devices("GPU"):
            context.context()._memory_growth_map[gpu] = True


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that `optimizer` was built for."""
    return list(optimizer._trainable_variables)


def adjust_batch_moments(adjust: Callable[..., tuple[tf.Tensor, tf.Tensor]]) -> None:
    """Passes each batch norm's statistics through `adjust(layer, inputs, mask, mean, variance)`."""
    layer_type = keras.layers.BatchNormalization
    own = layer_type._moments
    layer_type._moments = lambda *arguments: adjust(*arguments, *own(*arguments))


def shards_of(dataset: tf.data.Dataset) -> list[tuple[int, int]]:
    """The arguments of each `shard` call that went into `dataset`."""
    found = [shard for source in dataset._inputs() for shard in shards_of(source)]
    if hasattr(dataset, "_num_shards") and hasattr(dataset, "_index"):
        found.append((int(dataset._num_shards), int(dataset._index)))
    return found


def data_adapter(x: Any, **arguments: Any) -> Any:
    """Keras's reader for whatever `fit` takes.

    It has `num_batches`, `get_numpy_iterator`, `on_epoch_begin` and `on_epoch_end`.
    """
    return data_adapters.get_data_adapter(x, **arguments)


def seed_next_pass(adapter: Any, seed: int) -> None:
    """Fixes the order in which `adapter` shuffles arrays, or a `PyDataset`'s batches."""
    adapter._epoch = seed


def compiled_metrics(metrics: Any, weighted: Any, output_names: Any) -> keras.Metric:
    """One metric that matches `compile`'s metrics to a model's outputs, and names them."""
    return compile_utils.CompileMetrics(metrics, weighted, output_names=output_names)


class LossTerm(NamedTuple):
    """One of a model's losses, with what it is to be called on."""

    name: str
    loss: keras.Loss
    coefficient: float
    y: Any
    prediction: Any
    sample_weight: tf.Tensor | None


class LossMatcher(compile_utils.CompileLoss):
    """Matches `compile`'s `loss` and `loss_weights` to outputs and targets, and computes none."""

    @property
    def metrics(self) -> list[None]:
        return [None] * len(self._flat_losses or ())

    def terms(self, y: Any, prediction: Any, sample_weight: Any) -> list[LossTerm]:
        self._terms: list[LossTerm] = []
        self(y, prediction, sample_weight)
        terms, self._terms = self._terms, []
        return terms

    def _call_loss(self, loss: keras.Loss, y: Any, output: Any, weight: Any, name: str) -> float:
        coefficient = self._flat_losses[len(self._terms)].loss_weights
        coefficient = 1.0 if coefficient is None else coefficient
        self._terms.append(LossTerm(name, loss, coefficient, y, output, weight))
        return 0.0


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
