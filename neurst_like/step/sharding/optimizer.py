"""`shard_optimizer`: each replica updates its own share of the weights, and all gather them."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.cluster import memory
from neurst_like.errors import ConfigError
from neurst_like.step.sharding import gather, plan, shards
from neurst_like.step.sharding.rows import matrix_shape
from neurst_like.step.sharding.slots import Slots

_ATTRIBUTE = "_neurst_like_sharding"


class Sharding:
    """Splits an optimizer's state and its work over the replicas. Making one is a collective.

    An update is `prepare`, then the optimizer's own `apply` inside `on_replica` for each local
    replica, then `gather`. Only the middle part may be compiled by XLA.

    Args:
        weights: Those that `optimizer` is built for, or is to be.
        build: Builds it, unless it is built.
        bucket_bytes: The size of one all-gather.

    Attributes:
        owners: By a weight's id, its rows on each replica. All replicas update any other weight.
    """

    def __init__(
        self,
        optimizer: keras.Optimizer,
        weights: Sequence[keras.Variable],
        backend: Backend,
        build: Callable[[], None],
        bucket_bytes: float,
    ) -> None:
        self.optimizer = optimizer
        self._backend = backend
        self._weights = [weight for weight in weights if _can_be_owned(weight)]
        updaters = [private.optimizer_for(optimizer, weight) for weight in self._weights]
        self._updaters = list({id(updater): updater for updater in updaters}.values())
        may_split = [
            private.is_elementwise(updater) and weight.constraint is None
            for updater, weight in zip(updaters, self._weights, strict=True)
        ]
        owners = plan.assigned([w.shape for w in self._weights], may_split, backend.size)
        self.owners = dict(zip(map(id, self._weights), owners, strict=True))
        self._copies = {id(weight): backend.copies(weight) for weight in self._weights}
        self._slots = Slots(self._updaters, self.owners, backend, build)
        self._buckets = gather.in_buckets(self._weights, bucket_bytes)
        # An optimizer updates whole variables, so a split weight's rows are lent to it in another.
        self._lent = {id(w): self._empty(w) for w in self._weights if self.is_split(w)}
        self._in_update = False
        self._take_over()

    def is_split(self, weight: keras.Variable) -> bool:
        return plan.is_split(self.owners.get(id(weight), ()))

    def prepare(self) -> None:
        """Gives the lent variables their shapes, which XLA can't change. No value is copied."""
        for local, device in enumerate(self._backend.devices):
            with tf.device(device):
                self._lend(local)

    @contextlib.contextmanager
    def on_replica(self, local: int) -> Iterator[None]:
        """In the block, the optimizer updates only what one local replica owns.

        A weight's gradient may be the whole one, or the replica's share from a reduce-scatter.
        """
        replica = self._backend.local_replicas[local]

        def owns(weight: keras.Variable) -> bool:
            return id(weight) not in self.owners or bool(self.owners[id(weight)][replica])

        def own_part(gradient: tf.Tensor, weight: keras.Variable) -> tf.Tensor:
            if not self.is_split(weight):
                return gradient
            rows = self.owners[id(weight)][replica]
            is_whole = gradient.shape == weight.shape
            return _gradient_rows(gradient, rows) if is_whole else gradient[: len(rows)]

        self._lend(local)  # Once more, since the step may have assigned the weights meanwhile.
        split = [weight for weight in self._weights if self.is_split(weight) and owns(weight)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(private.stored_in(split, [self._lent[id(w)][local] for w in split]))
            stack.enter_context(self._slots.on_replica(local))
            stack.enter_context(private.overridden(self, _in_update=True))
            for updater in self._updaters:
                stack.enter_context(private.outside_strategy(updater))
                stack.enter_context(private.narrowed(updater, owns, own_part))
            try:
                yield
            except ValueError as error:  # On any replica but its owner, a slot has no rows.
                own = [
                    type(u) for u in self._updaters if type(u).apply is not keras.Optimizer.apply
                ]
                if not own:
                    raise
                raise ConfigError(
                    f"shard_optimizer can't split {own[0].__name__}: its own `apply` fails on a "
                    f"replica that has only some of the slots ({str(error).strip()}). Use a "
                    "weight's slots only in `update_step`, or turn shard_optimizer off."
                ) from error

    def gather(self) -> None:
        """A collective: gives every replica the rows that the others have updated."""

        def updated(weight: keras.Variable, local: int) -> tf.Tensor:
            if not self.is_split(weight):
                return self._copies[id(weight)][local].read_value()
            lent = self._lent[id(weight)][local]
            rows = lent.read_value()
            lent.assign(tf.zeros([0, lent.shape[1]], lent.dtype), read_value=False)
            return rows

        for bucket in self._buckets:
            gather.share_out(bucket, self.owners, updated, self._backend)

    def _lend(self, local: int) -> None:
        for weight in self._weights:
            rows = self.owners[id(weight)][self._backend.local_replicas[local]]
            if rows and self.is_split(weight):
                values = _rows_of(self._copies[id(weight)][local].read_value(), rows)
                self._lent[id(weight)][local].assign(values, read_value=False)

    def _empty(self, weight: keras.Variable) -> list[tf.Variable]:
        """For each local replica, a variable for rows of `weight`. It is empty between updates."""
        width, found = matrix_shape(weight.shape)[1], []
        for device in self._backend.devices:
            with tf.device(device), private.outside_strategy():
                nothing = tf.zeros([0, width], weight.dtype)
                found.append(tf.Variable(nothing, trainable=False, shape=[None, width]))
            private.pass_for(found[-1], weight)
        return found

    def _take_over(self) -> None:
        """Replaces those methods of the optimizer that would read or write whole slots."""
        outer = self.optimizer
        parts = [outer, getattr(outer, "inner_optimizer", outer), *self._updaters]
        for part in parts:
            vars(part)["save_own_variables"] = _leave_out_of_file
            for name in ("load_own_variables", "set_weights"):
                load = functools.partial(getattr(type(part), name), part)
                vars(part)[name] = functools.partial(self._load, load)
        for updater in self._updaters:
            private.before_each_update(updater, self._require_in_update)
        vars(outer).update({_ATTRIBUTE: self, "finalize_variable_values": self._finalize})

    def _load(self, load: Callable[[Any], None], values: Any) -> None:
        if len(values.keys() if hasattr(values, "keys") else values):
            with self._slots.loading():
                load(values)
        else:  # A file that leaves the state out. Keras warns, and loads nothing.
            load(values)

    def _finalize(self, weights: Sequence[keras.Variable]) -> None:
        """A collective, in place of the optimizer's method that puts moving averages in place."""
        memory.release_freed()  # Training is over, and saving the model needs room.
        if all(map(private.finalizes_nothing, self._updaters)):
            return
        optimizer, variables = self.optimizer, [*weights, *self.optimizer.variables]
        for local, device in enumerate(self._backend.devices):
            copies = [self._backend.copies(variable)[local] for variable in variables]
            with tf.device(device), private.stored_in(variables, copies), self.on_replica(local):
                type(optimizer).finalize_variable_values(optimizer, weights)
        self.gather()

    def _require_in_update(self) -> None:
        if not self._in_update:
            raise ConfigError(
                "This optimizer's state is split over the replicas by shard_optimizer, so only "
                "Trainer or GradAccumModel can apply it. Compile the model with a new optimizer."
            )


def sharding_of(optimizer: keras.Optimizer | None) -> Sharding | None:
    return getattr(optimizer, _ATTRIBUTE, None)


def _can_be_owned(weight: keras.Variable) -> bool:
    is_array = len(weight.shape) > 0 and all(weight.shape)
    return is_array and not weight.overwrite_with_gradient and not shards.is_kept_out(weight)


def _rows_of(tensor: tf.Tensor, rows: range) -> tf.Tensor:
    return tf.reshape(tensor, matrix_shape(tensor.shape))[rows.start : rows.stop]


def _gradient_rows(gradient: tf.Tensor, rows: range, uses: int = 0) -> tf.Tensor:
    """`rows` of a gradient, cut out before the factors that scale it are applied.

    Grappler and XLA regroup a chain of products, such as gradient * mean * learning rate. A slice
    within that chain would stop them, so the update would round differently than without sharding.
    They leave alone a product that something outside the chain also reads, and so do we. `uses` is
    the number of ops in the chain that read `gradient`: none yet for the last product, else one.
    """
    in_chain = (
        tf.is_symbolic_tensor(gradient)
        and gradient.op.type in ("Mul", "RealDiv")
        and gradient.op.inputs[1].shape.rank == 0
        and len(gradient.consumers()) == uses
    )
    if not in_chain:
        return _rows_of(gradient, rows)
    unscaled, factor = gradient.op.inputs
    own = _gradient_rows(unscaled, rows, uses=1)
    return own * factor if gradient.op.type == "Mul" else own / factor


def _leave_out_of_file(store: Any) -> None:
    warnings.warn(
        "The file leaves out the optimizer's state, which shard_optimizer has split over the "
        "replicas. Trainer's checkpoints hold it, and so do BackupAndRestore's.",
        stacklevel=1,
    )
