"""Every use of a private TensorFlow or Keras name. tests/test_private.py holds each one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import masking
from keras.src.losses import loss as keras_loss
from tensorflow.python.distribute import cross_device_utils, distribute_lib
from tensorflow.python.eager import context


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
    distribute_lib._push_per_thread_mode(distribute_lib._DefaultReplicaThreadMode())
    try:
        with contextlib.ExitStack() as stack:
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


def key_collectives_by_trace() -> None:
    """Has MultiWorkerMirrored key a collective once, and not anew at each call of its graph."""
    cross_device_utils.CollectiveReplicaLauncher._prefer_unique_instance_key = False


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


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
