"""Builds an optimizer so that each replica holds only its own rows of each slot.

A slot stays in `optimizer.variables` with its name and its whole shape, so checkpoints don't depend
on the sharding. But its own storage is emptied, and its values are in its `Shards`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.errors import ConfigError
from neurst_like.step.graphs import xla
from neurst_like.step.sharding import shards
from neurst_like.step.sharding.plan import Owners, is_split
from neurst_like.step.sharding.rows import matrix_shape

_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


class Slots:
    """The sharded variables of an optimizer. Making one is a collective.

    Args:
        updaters: The optimizers that do the updating: itself, or those that it wraps.
        owners: By the id of each weight that is sharded, its rows on each replica.
        build: Builds the optimizer, unless it is built.
    """

    def __init__(
        self,
        updaters: Sequence[keras.Optimizer],
        owners: dict[int, Owners],
        backend: Backend,
        build: Callable[[], None],
    ) -> None:
        self.variables: list[keras.Variable] = []
        self._owners = owners
        self._backend = backend
        with contextlib.ExitStack() as stack:
            for updater in updaters:
                add = functools.partial(self._added, stack, updater.add_variable_from_reference)
                stack.enter_context(private.overridden(updater, add_variable_from_reference=add))
            build()
        for updater in updaters:
            for slot, weight in _other_slots(updater, backend):
                if id(weight) in owners:
                    self._mark(slot, weight)
        ours = set(map(id, self.variables))  # Put in an order that is the same on every rank.
        self.variables = [v for each in updaters for v in each.variables if id(v) in ours]
        # The optimizer had been used, or its `build` gave slots values. Those of the chief count.
        filled = backend.peers.broadcast_object([self._is_filled(slot) for slot in self.variables])
        for slot, on_chief in zip(self.variables, filled, strict=True):
            if on_chief and backend.topology.processes > 1:
                with self._refillable([slot]):
                    if not backend.is_chief:
                        slot.assign(tf.zeros(slot.shape, slot.dtype))
                    backend.broadcast(slot)
            if self._is_filled(slot):
                self._keep_own_rows(slot)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """The block may assign whole values to the slots. Each replica then keeps its rows."""
        with self._refillable(self.variables):
            yield
        for slot in filter(self._is_filled, self.variables):
            self._keep_own_rows(slot)

    def on_replica(self, local: int) -> contextlib.AbstractContextManager[None]:
        """In the block, each slot is one local replica's part of it."""
        return private.reshaped_into(self.variables, [_of(v).local[local] for v in self.variables])

    @contextlib.contextmanager
    def _refillable(self, slots: Sequence[keras.Variable]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for copy in (copy for slot in slots for copy in self._backend.copies(slot)):
                stack.enter_context(private.refillable(copy))
            yield

    def _added(
        self,
        building: contextlib.ExitStack,
        add: Any,
        reference_variable: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Cuts each slot down as soon as it is made, so that no process ever holds them all."""
        slot = add(reference_variable, *args, **kwargs)
        # Gradients are accumulated whole, since the optimizer then clips them by their norms.
        if id(reference_variable) in self._owners and kwargs.get("name") != "gradient_accumulator":
            self._mark(slot, reference_variable)
            self._keep_own_rows(slot)
            building.enter_context(self._refillable([slot]))  # `build` may yet give it a value.
        return slot

    def _mark(self, slot: keras.Variable, weight: keras.Variable) -> None:
        owners, shape = self._owners[id(weight)], tuple(slot.shape)
        count, width = matrix_shape(shape)
        if not is_split(owners):  # The slot need not have its weight's shape.
            owners = tuple(range(count if rows else 0) for rows in owners)
        parts = []
        for replica, device in zip(
            self._backend.local_replicas, self._backend.devices, strict=True
        ):
            rows = len(owners[replica])
            with tf.device(device), private.outside_strategy():
                zeros = tf.zeros(shape if rows == count else (rows, width), slot.dtype)
                parts.append(tf.Variable(zeros, trainable=False))
        shards.mark(slot, shards.Shards(shape, owners, parts, self._backend))
        self.variables.append(slot)

    def _keep_own_rows(self, slot: keras.Variable) -> None:
        copies, split = self._backend.copies(slot), _of(slot)
        matrix = shards.as_array(copies[0].read_value()).reshape(-1, split.width)
        split.fill(lambda rows: matrix[rows.start : rows.stop])
        if len(slot.shape):  # A model's own step is given all scalars, so those stay.
            for copy in copies:
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=tf.zeros([0], copy.dtype))
            vars(slot)["numpy"] = functools.partial(_refuse_read, slot.name)

    def _is_filled(self, slot: keras.Variable) -> bool:
        return self._backend.copies(slot)[0].read_value().shape.num_elements() > 0


def _refuse_read(name: str) -> NoReturn:
    raise ConfigError(
        f"The optimizer's variable {name} can't be read whole: shard_optimizer has split it over "
        "the replicas. Read it from a checkpoint, or turn the option off."
    )


def _of(slot: keras.Variable) -> shards.Shards:
    found = shards.of(slot)
    assert found is not None
    return found


def _other_slots(
    optimizer: keras.Optimizer, backend: Backend
) -> list[tuple[keras.Variable, keras.Variable]]:
    """Pairs each slot that is not sharded yet with its weight.

    Keras doesn't record whose a slot is. So this traces each weight's update, and looks at what it
    writes. What no update writes, such as the step count, stays whole on every replica.
    """
    weights = private.optimized_variables(optimizer)
    pairs = zip(private.moving_averages(optimizer), weights, strict=False)
    found = {id(a): (a, w) for a, w in pairs if a is not None and not shards.of(a)}
    others = [v for v in optimizer.variables if not shards.of(v) and id(v) not in found]
    others = [v for v in others if v is not optimizer.iterations and v.name != "learning_rate"]
    if private.is_elementwise(optimizer):
        others = [variable for variable in others if len(variable.shape)]
    for weight in weights if others else ():
        if shards.is_kept_out(weight) or weight.overwrite_with_gradient:
            continue
        for slot in _written(optimizer, weight, others, backend):
            if found.setdefault(id(slot), (slot, weight))[1] is not weight:
                raise ConfigError(
                    f"shard_optimizer can't split {type(optimizer).__name__}: its variable "
                    f"{slot.name} changes with the update of {found[id(slot)][1].path} and of "
                    f"{weight.path}, which different replicas may make. Turn shard_optimizer off."
                )
    return list(found.values())


def _written(
    optimizer: keras.Optimizer,
    weight: keras.Variable,
    among: list[keras.Variable],
    backend: Backend,
) -> list[keras.Variable]:
    def update(gradient: tf.Tensor) -> None:
        optimizer.update_step(gradient, private.storage(weight), optimizer.learning_rate)

    variables = [weight, *optimizer.variables]
    variables = [v for v in variables if isinstance(private.storage(v), tf.Variable)]  # No tables.
    copies = [backend.copies(variable)[0] for variable in variables]
    with private.stored_in(variables, copies), private.outside_strategy(optimizer):
        graph = xla.trace(update, [tf.TensorSpec(weight.shape, weight.dtype)]).graph
    written = {
        id(handle)
        for handle, inner in graph.captures
        if any(op.type not in _READS for op in inner.consumers())
    }
    return [variable for variable in among if id(backend.copies(variable)[0].handle) in written]
