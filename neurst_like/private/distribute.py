"""Private names of tf.distribute, devices and XLA."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, distribute_utils
from tensorflow.python.eager import context, record
from tensorflow.python.ops import control_flow_util

from neurst_like.private.models import replaced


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
                of_thread = tf.compat.v1.get_default_graph()._thread_local
                stack.enter_context(replaced(of_thread, "_variable_creator_stack", []))
            if optimizer is not None:
                default = tf.distribute.get_strategy()
                stack.enter_context(replaced(optimizer, "_distribution_strategy", default))
                # With no strategy, Keras's all-reduce of gradients is an IdentityN op. Grappler
                # removes it from only some graphs, which then round the update differently.
                stack.enter_context(replaced(optimizer, "_all_reduce_sum_gradients", list))
            yield
    finally:
        distribute_lib._pop_per_thread_mode()


def start_moving_average(optimizer: keras.Optimizer) -> None:
    """Sets the moving averages to the weights, if `optimizer` is at step 0."""
    optimizer._update_model_variables_moving_average(optimizer._trainable_variables)


def held_learning_rate(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager[None]:
    """Keeps `optimizer`'s learning rate as it is now, whatever the block does to `iterations`."""
    rate = optimizer.learning_rate
    return replaced(optimizer, "_get_current_learning_rate", lambda: rate)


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


def tracing_for_xla() -> bool:
    """Whether the caller is being traced into a function with `jit_compile=True`."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


def call_directly(function: Any, *tensors: tf.Tensor) -> tf.Tensor:
    """Eagerly runs a concrete function of one result, unseen by any tape.

    It skips the matching of arguments to the signature, which takes longer than a small collective.
    """
    inputs = [*tensors, *function.captured_inputs]
    return context.context().call_function(function.name, inputs, 1)[0]


def may_be_differentiated() -> bool:
    """Whether anything could ask for the gradient of the next op: a tape, or a graph's user."""
    return not tf.executing_eagerly() or record.could_possibly_record()


def restore_eager_execution() -> None:
    """Undoes `tf.compat.v1.disable_eager_execution`."""
    context.default_execution_mode = context.EAGER_MODE
    context.context()._thread_local_data.is_eager = True


def turn_off_auto_xla() -> None:
    """Makes `compile(jit_compile="auto")` mean False, where on a GPU it would mean True."""
    keras.Model._resolve_auto_jit_compile = lambda _: False


def note_growth_on_hidden_gpus() -> None:
    """Lets a script ask for memory growth on GPUs that it can't see, after TensorFlow's start."""
    for gpu in tf.config.list_physical_devices("GPU"):
        if gpu not in tf.config.get_visible_devices("GPU"):
            context.context()._memory_growth_map[gpu] = True


def adjust_batch_moments(adjust: Callable[..., tuple[tf.Tensor, tf.Tensor]]) -> None:
    """Passes each batch norm's statistics through `adjust(layer, inputs, mask, mean, variance)`."""
    layer_type = keras.layers.BatchNormalization
    own = layer_type._moments
    layer_type._moments = lambda *arguments: adjust(*arguments, *own(*arguments))


def with_all_copies(variable: tf.Variable) -> tf.Variable:
    """The mirrored variable of which `variable` is one replica's copy, or else itself."""
    return distribute_utils.value_container(variable)
