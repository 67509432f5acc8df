"""Collectives of tensors, variables and objects, with the arguments of `horovod.tensorflow`.

Ranks pair their calls by order. A `name` is only checked: it must be the same on all of them.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.collectives import ops
from neurst_like.collectives.replicated import watch
from neurst_like.compat.horovod import drift, errors, reduction
from neurst_like.compat.horovod.process_sets import (
    ProcessSet,
    communicator,
    global_process_set,
    group_of,
)
from neurst_like.compat.horovod.reduction import Average, Compression, Reduction, Sum, Tensors
from neurst_like.errors import ConfigError

# Horovod uses cloudpickle, which takes lambdas too. Without it, pickle raises on one.
dumps = importlib.import_module(
    "cloudpickle" if importlib.util.find_spec("cloudpickle") else "pickle"
).dumps

# AutoGraph would spend seconds of a script's start rewriting code that needs none of it.
no_autograph = tf.autograph.experimental.do_not_convert


def _accepts_value(function: Callable[..., Any]) -> Callable[..., Any]:
    """`neurst_like.hvd` also stands for Horovod's Keras modules, whose `tensor` is `value`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first = [kwargs.pop("value")] if "value" in kwargs else []
        return function(*first, *args, **kwargs)

    return no_autograph(call)


def handle_average_backwards_compatibility(op: int | None, average: bool | None) -> int:
    """The `op` that a call means, which may have given the older `average` in its place."""
    if op is not None and average is not None:
        raise ConfigError("Give op or average, not both.")
    return op if op is not None else Average if average is None or average else Sum


@_accepts_value
def allreduce(
    tensor: Any,
    average: bool | str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
) -> Any:
    """Reduces a tensor or `tf.IndexedSlices` over ranks by `op`: by default, to the mean."""
    if isinstance(average, str):  # In Horovod's Keras modules, the second argument is the name.
        name, average = average, None
    op = handle_average_backwards_compatibility(op, average)
    factors, devices = (prescale_factor, postscale_factor), (device_dense, device_sparse)
    return Reduction(op, compression, *factors, *devices, process_set, name)([tensor])[0]


@no_autograph
def grouped_allreduce(
    tensors: Sequence[Any],
    average: bool | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    name: str | None = None,
) -> list[Any]:
    """`allreduce` of each of `tensors`, which travel together."""
    op = handle_average_backwards_compatibility(op, average)
    factors, devices = (prescale_factor, postscale_factor), (device_dense, device_sparse)
    return Reduction(op, compression, *factors, *devices, process_set, name)(tensors)


@_accepts_value
def reducescatter(
    tensor: Any,
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    ignore_name_scope: bool = False,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> tf.Tensor:
    """This rank's rows of the mean or the sum. The first ranks get any rows left over."""
    options = (prescale_factor, postscale_factor, device_dense, "", process_set, name)
    return Reduction(op, compression, *options).scatter([tensor])[0]


@no_autograph
def grouped_reducescatter(
    tensors: Sequence[Any],
    device_dense: str = "",
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensors:
    """`reducescatter` of each of `tensors`."""
    options = (prescale_factor, postscale_factor, device_dense, "", process_set)
    return Reduction(op, compression, *options).scatter(tensors)


@_accepts_value
def allgather(
    tensor: Any,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """Every rank's tensor, joined along the first axis, whose length may differ by rank."""
    return reduction.gathered(communicator(process_set), reduction.as_tensor(tensor), name or "")


@no_autograph
def grouped_allgather(
    tensors: Sequence[Any],
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """`allgather` of each of `tensors`."""
    return [allgather(tensor, name, process_set=process_set) for tensor in tensors]


@_accepts_value
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> tf.Tensor:
    """`root_rank`'s tensor, bit for bit."""
    group, root = communicator(process_set), _root(root_rank, process_set)

    def backward(upstream: Tensors) -> Tensors:
        (mean,) = reduction.mean(group, upstream, name or "")
        return [mean if group.rank == root else tf.zeros_like(mean)]

    forward = functools.partial(group.broadcast, root=root, name=name or "")
    return reduction.differentiable(forward, backward, [reduction.as_tensor(tensor)])[0]


@no_autograph
def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensors:
    """Gives `variables` the values that they have on `root_rank`, and returns those."""
    variables = list(variables)
    for variable in variables:
        if not isinstance(variable, keras.Variable | tf.Variable):
            raise ConfigError(
                f"Only variables can be broadcast in place, not a {type(variable).__name__}. "
                "Use broadcast for a tensor."
            )
    values = _assign_from(variables, root_rank, process_set, name or "")
    if communicator(process_set).size > 1:
        drift.note_broadcast(variables)
    return values


@no_autograph
def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> None:
    """Gives `variables` the values that they have on `root_rank`.

    Keras 3 lists the state of its random layers among a model's variables. That is left alone,
    or every rank would draw the same dropout masks.
    """
    shared = [
        variable
        for variable in variables
        if not (isinstance(variable, keras.Variable) and private.is_seed_state(variable))
    ]
    broadcast_(shared, root_rank, process_set=process_set)


@no_autograph
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    ignore_name_scope: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends `splits[r]` rows to rank `r`, by default as many to all, and returns those that came.

    If `splits` is given, it also returns how many came from each rank.
    """
    group, tensor, received = communicator(process_set), reduction.as_tensor(tensor), []

    def forward(given: Tensors) -> Tensors:
        rows, counts = group.all_to_all(given[0], splits, name or "")
        received.append(tf.cast(counts, tf.int32))
        return [rows]

    def backward(upstream: Tensors) -> Tensors:
        returned = group.all_to_all(upstream[0], received[0], name or "")[0]
        unsent = tf.zeros_like(tensor[tf.shape(returned)[0] :], returned.dtype)
        return [ops.ensured(tf.concat([returned, unsent], 0), tensor.shape)]

    (rows,) = reduction.differentiable(forward, backward, [tensor])
    return rows if splits is None else (rows, received[0])


@no_autograph
def join() -> tf.Tensor:
    """For a rank that has run out of data: gives zeros to the others' all-reduces until all have.

    Returns the rank that came last. Those that missed updates take its weights and optimizer state.
    """
    errors.refuse_sessions()
    if not tf.executing_eagerly():
        raise errors.NotOfferedError("join() in a tf.function", "Call it after the loop, eagerly.")
    last = communicator(global_process_set).join()
    if group := group_of(global_process_set):
        for each in watch.updated_while_joined(group):
            state = drift.state_of(each.trained)
            # An optimizer that has yet to make its first update has no slots.
            is_alike = len(set(group.peers.all_gather_object(len(state)))) == 1
            variables = [*each.trained, *each.statistics, *(state if is_alike else [])]
            _assign_from(variables, last, global_process_set, "")
    return tf.constant(last)


@no_autograph
def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`root_rank`'s object. In a `tf.function` it is sent once, while the function is traced."""
    errors.refuse_sessions()
    peers = communicator(process_set).backend.peers
    return peers.broadcast_object(obj, _root(root_rank, process_set), dumps=dumps)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """`broadcast_object` as a function of the object alone."""
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


@no_autograph
def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every rank's object, in order of rank."""
    errors.refuse_sessions()
    return communicator(process_set).backend.peers.all_gather_object(obj, dumps=dumps)


def broadcast_global_variables(root_rank: int) -> NoReturn:
    """It is for TensorFlow 1, and raises."""
    raise errors.NotOfferedError(
        "broadcast_global_variables, which is for TensorFlow 1's sessions",
        "With eager execution on, call broadcast_variables on the model's and the optimizer's.",
    )


class BroadcastGlobalVariablesHook:
    """It is for TensorFlow 1, and raises."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        broadcast_global_variables(root_rank)


def _assign_from(
    variables: list[Any], root_rank: int, process_set: ProcessSet, name: str
) -> Tensors:
    group, root = communicator(process_set), _root(root_rank, process_set)
    tensors = [tf.stop_gradient(tf.convert_to_tensor(variable)) for variable in variables]
    values = group.broadcast(tensors, root, name)
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    return values


def _root(root_rank: int, process_set: ProcessSet) -> int:
    if root_rank not in process_set.ranks:
        raise ConfigError(f"The root must be one of the ranks {process_set.ranks}: {root_rank!r}.")
    return process_set.index_of(root_rank)
