"""`Parameters` own the reading and the updating of a model's weights, wherever those are kept."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.data.feed import START_SPEC, BatchSpec, Block
from neurst_like.errors import ConfigError
from neurst_like.step.core import clipping, loss_scale
from neurst_like.step.core.clipping import Clipped
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.phase import (
    Carried,
    Finish,
    Gradient,
    MicroBatches,
    PartialGradient,
    Phase,
    Prelude,
    Update,
    Values,
)
from neurst_like.step.core.reducer import Reducer
from neurst_like.step.core.replicas import on_each
from neurst_like.step.graphs import xla
from neurst_like.step.hooks import StepHook

Compute = Callable[[int], tuple[Update, Carried]]
"""Gives a local replica's update, and what that replica is to carry on."""
Tensors = Sequence[tf.Tensor]


class Options(clipping.Limits, Protocol):
    """What the core needs of `StepOptions`, which it may not import."""

    @property
    def seed(self) -> int: ...


class Parameters:
    """Replicated parameters: every replica has all weights, and makes the same update to its copy.

    A subclass keeps some weights, or their optimizer's state, in another way. It calls `super()`
    for all the others, so subclasses can be combined.

    Attributes:
        tables: The weights that are read and updated by rows, and never as a whole.
    """

    tables: Sequence[keras.Variable] = ()

    def __init__(self, model: keras.Model, backend: Backend, options: Options) -> None:
        self.model = model
        self.backend = backend
        self.options = options
        self._optimizers: dict[int, keras.Optimizer] = {}

    def building(self) -> contextlib.AbstractContextManager[None]:
        """A collective: the block in which the model is first called, and may make its weights."""
        return contextlib.nullcontext()

    def build(self, optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> None:
        """A collective: gives every replica the state of `optimizer`, which updates `weights`."""
        for weight in weights:
            if private.optimizer_for(optimizer, weight).gradient_accumulation_steps:
                self._require_dense_gradient(weight)
        self._optimizers[id(optimizer)] = optimizer
        if not optimizer.built:
            with self.backend.scope():
                for part in (optimizer, *private.held_by(optimizer)):
                    private.move_into_current_scope(part)
                optimizer.build(list(weights))

    def is_table(self, variable: keras.Variable | None) -> bool:
        return False

    def rows(self, table: keras.Variable, ids: tf.Tensor, local: int = 0) -> tf.Tensor:
        """Eagerly, and on any one rank: some rows of one of `tables`."""
        raise NotImplementedError

    def value(self, variable: keras.Variable, local: int = 0) -> tf.Tensor:
        """What a phase is given for `variable`, on one local replica."""
        return tf.convert_to_tensor(self.backend.copies(variable)[local])

    def spec(self, variable: keras.Variable) -> tf.TensorSpec:
        """That of `value`."""
        return tf.TensorSpec(variable.shape, variable.dtype)

    def reader(self, phase: Phase, spec: BatchSpec) -> "Reader":
        return Reader(phase, spec, self)

    def reducers(self, gradients: list[Segment], dtype: tf.DType, use_xla: bool) -> list[Reducer]:
        """For those of `gradients` that are to arrive as a `PartialGradient`."""
        return []

    def exact_reducer(self, bucket: Reducer) -> Reducer:
        """In exact mode: `bucket`, or one with the same bits that gives `PartialGradient`s."""
        return bucket

    def hooks(self) -> list[StepHook]:
        return []

    def apply(self, finish: Finish, compute: Compute, use_xla: bool) -> list[Carried]:
        """A collective: computes and makes an update, in one function for each local replica.

        So XLA can fuse the division of the gradients with the optimizer's passes over them.
        """

        def on_one_replica(local: int) -> Carried:
            with self._on_replica(local):
                update, carried = compute(local)
                for variable, value in update.assignments:
                    variable.assign(value)
                if finish.optimizer is None:
                    return carried
                scale = loss_scale.current(finish.optimizer) if finish.scaled else None
                gradients = clipping.clip(update.gradients, finish.optimizer, self.options, scale)
                is_finite = None
                if finish.scaled and loss_scale.is_dynamic(finish.optimizer):
                    is_finite = tf.reduce_all([_is_finite(g) for _, g in update.gradients])
                with update.drawing():
                    return carried | self._optimize(local, finish, gradients, scale, is_finite)

        return on_each(self.backend, lambda local: xla.call_once(on_one_replica, use_xla, local))

    def _optimize(
        self,
        local: int,
        finish: Finish,
        gradients: Sequence[Clipped],
        scale: tf.Tensor | None,
        is_finite: tf.Tensor | None,
    ) -> Carried:
        """Steps the optimizer, unless a dynamic loss scale has overflowed. Gives work for later."""
        optimizer = finish.optimizer

        def step() -> None:
            _call_optimizer(optimizer, gradients, scale, self.is_table)
            loss_scale.count_good_step(optimizer)

        with private.all_outside_strategy(optimizer):
            if is_finite is None:
                step()
            else:
                tf.cond(is_finite, step, lambda: loss_scale.halve(optimizer))
        return {}

    def _require_dense_gradient(self, weight: keras.Variable) -> None:
        """An optimizer accumulates only the gradients that are passed to its `apply`."""
        if self.is_table(weight) or weight.overwrite_with_gradient:
            cause = "updated by rows" if self.is_table(weight) else "overwritten by its gradient"
            raise ConfigError(
                f"The optimizer's gradient_accumulation_steps can't apply to {weight.path}, which "
                f"is {cause} at every step. Raise the global batch and set update_cycle instead."
            )

    def _replicated(self) -> list[keras.Variable]:
        """The variables of which every replica has a copy."""
        states = map(private.optimizer_state, self._optimizers.values())
        variables = [*self.model.weights, *(variable for state in states for variable in state)]
        return list({id(variable): variable for variable in variables}.values())

    @contextlib.contextmanager
    def _on_replica(self, local: int) -> Iterator[None]:
        """In the block, Keras's variables are one local replica's copies."""
        variables = self._replicated()
        copies = [self.backend.copies(variable)[local] for variable in variables]
        with private.stored_in(variables, copies), private.outside_strategy():
            yield


class Reader:
    """Gives one phase its inputs. This one reads whole variables, once a step.

    Attributes:
        signature: That of `contribute`.
    """

    def __init__(self, phase: Phase, spec: BatchSpec, parameters: Parameters) -> None:
        self.phase = phase
        self.spec = spec
        self.parameters = parameters
        inputs = [*map(parameters.spec, phase.variables), *phase.needs.values()]
        self.signature: Sequence[Any] = inputs, spec.leaves, START_SPEC

    def read(self, micro_batches: MicroBatches, carried: Sequence[Carried]) -> list[Any]:
        """In the step, a collective: for each local replica, what `for_micro_batch` takes."""
        return on_each(self.parameters.backend, self.inputs, carried)

    def for_micro_batch(self, read: Any, arrays: Tensors, start: tf.Tensor) -> Tensors:
        """In the step: the inputs of `contribute`."""
        return read

    def prepared(self, local: int, carried: Carried) -> Carried:
        """`carried`, with what the phase's prelude gives."""
        if (prelude := self.phase.prelude) is None:
            return carried
        found = prelude.function(self._given(prelude, local, carried))
        return carried | dict(zip(prelude.gives, found, strict=True))

    def inputs(self, local: int, carried: Carried) -> list[tf.Tensor]:
        """The inputs that all micro-batches share."""
        return self._given(self.phase, local, carried)

    def trial(self, carried: Carried) -> Carried:
        """Outside a step: `carried`, with stand-ins for whatever else the phase is fed."""
        prelude = self.phase.prelude
        needs = {**self.phase.needs, **(prelude.needs if prelude else {})}
        return {key: stand_in(spec) for key, spec in needs.items() if key not in carried} | carried

    def outside_step(
        self, local: int, inputs: Tensors, arrays: Tensors, start: tf.Tensor
    ) -> Tensors:
        """Eagerly, and on any one rank: the inputs of `contribute`, from those of `inputs`."""
        return inputs

    def contribute(self, inputs: Tensors, arrays: Tensors, start: tf.Tensor) -> Values:
        return self.phase.contribute(inputs, arrays, start)

    def raise_own_fault(self, blocks: list[Block], index: int, step: int) -> None:
        """A collective, after step `index` of `blocks` was not finite: raises if it knows why."""

    def _given(self, taker: Phase | Prelude, local: int, carried: Carried) -> list[tf.Tensor]:
        own = [self.parameters.value(variable, local) for variable in taker.variables]
        return [*own, *(_shaped(carried[key], spec) for key, spec in taker.needs.items())]


def stand_in(spec: tf.TensorSpec) -> tf.Tensor:
    """A tensor that fits `spec`, for where its value is of no account."""
    if spec.dtype == tf.variant:
        return tf.raw_ops.OptionalNone()
    shape = [] if spec.shape.rank is None else [1 if n is None else n for n in spec.shape]
    return (tf.zeros if spec.dtype == tf.string else tf.ones)(shape, spec.dtype)


def _shaped(tensor: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    return tensor if tensor.shape.is_subtype_of(spec.shape) else tf.ensure_shape(tensor, spec.shape)


def _call_optimizer(
    optimizer: keras.Optimizer,
    gradients: Sequence[Clipped],
    scale: tf.Tensor | None,
    is_table: Callable[[keras.Variable], bool],
) -> None:
    """Has each optimizer within `optimizer` update its own weights, but for tables."""
    for updater in {id(each.updater): each.updater for each in gradients}.values():
        own = [each for each in gradients if each.updater is updater]
        whole = [each for each in own if not is_table(each.weight)]
        if not whole:
            private.take_empty_step(updater)
            continue
        fixed = updater.loss_scale_factor  # `apply` divides by this itself.
        values = [each.values(None if fixed else scale) for each in whole]
        if fixed and scale is None:
            values = [each * fixed for each in values]
        taken_over = {"global_clipnorm": None} if any(each.is_partial for each in own) else {}
        with private.overridden(updater, **taken_over):
            # Through the class: `wrap_optimizer`'s method would reduce a second time.
            type(updater).apply(updater, values, [each.weight for each in whole])
    if private.held_by(optimizer):
        optimizer.iterations.assign_add(1)


def _is_finite(gradient: Gradient) -> tf.Tensor:
    if isinstance(gradient, PartialGradient):
        return gradient.is_finite
    return tf.reduce_all(tf.math.is_finite(gradient))
