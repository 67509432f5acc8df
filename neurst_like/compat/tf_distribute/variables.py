"""Variables made in the scope: rank 0's initial value, and `aggregation` over the replicas."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.errors import ConfigError

_suspensions = 0


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Hides the strategy and makes its variables plain, for code that does its own reducing."""
    global _suspensions
    _suspensions += 1
    try:
        with private.default_strategy():
            yield
    finally:
        _suspensions -= 1


def is_suspended() -> bool:
    return _suspensions > 0


def create(backend: Backend, next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
    """A collective: makes a variable that has the same value on every rank."""
    initial = kwargs["initial_value"]
    if tf.is_symbolic_tensor(initial):
        kwargs["initial_value"] = tf.get_static_value(initial)
        if kwargs["initial_value"] is None:
            raise ConfigError(
                "A variable's initial value is computed inside a tf.function, too late to send it "
                "to the other replicas. Give tf.Variable a function that returns the value."
            )
    with tf.init_scope():
        variable = next_creator(**kwargs)
        on_read = variable.synchronization == tf.VariableSynchronization.ON_READ
        # A tf.train.Checkpoint makes its counter on first use, which may be the chief's alone.
        if backend.size > 1 and not on_read and kwargs.get("name") != "save_counter":
            own = variable.numpy() if backend.is_chief else None
            variable.assign(backend.peers.broadcast_object(own))
    mark_shared(variable, backend)
    if backend.size > 1 and variable.aggregation.name != "NONE":
        (SyncOnRead if on_read else SyncOnWrite).adopt(variable)
    return variable


def create_eagerly_in_run(mirrored: tf.distribute.Strategy) -> None:
    """Lets a model be built by its first call, in a tf.function that calls `mirrored.run`.

    TensorFlow would lift Keras 3's initializers out of the graph, and fail to feed a placeholder.
    """
    own = mirrored.run

    def creator(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
        with tf.init_scope() if callable(kwargs["initial_value"]) else contextlib.nullcontext():
            return next_creator(**kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        with mirrored.scope(), tf.variable_creator_scope(creator):
            return own(*args, **kwargs)

    mirrored.run = run


def mark_shared(variable: tf.Variable, backend: Backend) -> None:
    """Notes that every rank of `backend` has the same value in `variable`."""
    variable.job_backend = backend


def count_once(variable: tf.Variable) -> None:
    """For a variable in which every rank has the job's total, though a read adds theirs up."""
    if isinstance(variable, SyncOnRead):
        with suspended():
            total = variable.read_value()
        variable.assign(total)


def is_shared(variable: tf.Variable) -> bool:
    return hasattr(variable, "job_backend")


class _Aggregating(private.HookedVariable):
    job_backend: Backend

    def aggregated(self, value: Any) -> tf.Tensor:
        value = tf.convert_to_tensor(value, self.dtype)
        if self.aggregation.name == "ONLY_FIRST_REPLICA":
            return self.job_backend.broadcast(value)
        return self.job_backend.all_reduce(value, self.aggregation.name.lower())

    def refuses_scatter(self) -> bool:
        """Whether a write here and now would have to go through `on_write`."""
        raise NotImplementedError

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("scatter_", "batch_scatter_")) and self.refuses_scatter():
            raise ConfigError(
                f"{name} can't aggregate over replicas. Use assign, assign_add or assign_sub on "
                f"the variable '{self.name}', or give it no aggregation."
            )
        return super().__getattribute__(name)


class SyncOnWrite(_Aggregating):
    """What the replicas write inside `run` is aggregated first, so all hold the same value."""

    def on_write(self, value: Any) -> Any:
        return self.aggregated(value) if _in_replica() else value

    def refuses_scatter(self) -> bool:
        return _in_replica()


class SyncOnRead(_Aggregating):
    """Each replica has a value of its own, as in a metric. A read outside `run` aggregates them."""

    def hooks_reads(self) -> bool:
        return not (_in_replica() or is_suspended())

    def on_read(self, own: tf.Tensor) -> tf.Tensor:
        return self.aggregated(own)

    def refuses_scatter(self) -> bool:
        return self.hooks_reads()

    def on_write(self, value: Any) -> Any:
        if not self.hooks_reads() or self.aggregation.name != "SUM":
            return value
        # The ranks' shares must add up to the value, and dividing it would round.
        value = tf.convert_to_tensor(value, self.dtype)
        return value if self.job_backend.is_chief else tf.zeros_like(value)


def _in_replica() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
