"""Runs a model's own step on one micro-batch, and notes where the whole batch has to come in.

No optimizer is applied and no variable changes. Each such point is marked by an identity op. In a
traced graph, `dataflow` later cuts at the marks, and feeds them the whole batch's values.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.keras_objective import divisor_of
from neurst_like.step.own_step.parts import ModelParts
from neurst_like.step.tracing.lookups import used_whole
from neurst_like.step.tracing.scope import KeyedScope


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """A value that the micro-batches may have to merge.

    Attributes:
        event: The number of the gradient, apply or loss that it belongs to.
        local: Its value on this micro-batch.
        merged: What the step goes on with, and where the whole batch's value is to be fed. For
            the gradient of a table, it is a `tf.IndexedSlices`.
        before: For state, the variable's value before it was assigned.
    """

    kind: Literal["gradient", "state", "divisor"]
    event: int
    variable: keras.Variable  # None for a divisor.
    local: Any
    merged: tf.Tensor
    before: tf.Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Write:
    """A point at which real variables change: assigned state is stored, and an optimizer applied.

    Attributes:
        results: Each variable that the optimizer changes, with the mark for its new value.
    """

    state: list[Mark]
    optimizer: keras.Optimizer | None
    gradients: list[Mark]
    results: list[tuple[keras.Variable, tf.Tensor]]


class Capture(KeyedScope):
    """Takes the place of gradient tapes' variables, of optimizers, and of Keras's masked means.

    Args:
        size: The examples in the micro-batch.
        whole: For a probe, the whole batch's value of each mark, in order.

    Attributes:
        losses_seen: By event, a number that merges as that event's gradients do, and its line.
    """

    def __init__(
        self,
        parts: ModelParts,
        mapping: Sequence[tuple[keras.Variable, Any]],
        key: tf.Tensor | None,
        size: tf.Tensor,
        whole: Sequence[tf.Tensor] | None = None,
    ) -> None:
        super().__init__(mapping, key, parts.spare_seed, parts.parameters)
        self.marks: list[Mark] = []
        self.writes: list[Write] = []
        self.losses_seen: dict[int, tuple[tf.Tensor, str]] = {}
        self.events = 0
        self._parts = parts
        self._size = size
        self._whole = whole
        self._variables = {id(variable): variable for variable, _ in mapping}
        self._stored = dict(self.state_mapping)
        self._watching_all: list[tf.GradientTape] = []
        self.initialize_variables = False

    def __enter__(self) -> Self:
        self.intercept(patches.TAPE_ENTER, self._enter_tape)
        self.intercept(patches.TAPE_WATCH, self._watch)
        self.intercept(patches.TAPE_WATCHED_VARIABLES, self._watched_variables)
        self.intercept(patches.TAPE_GRADIENT, self._gradient)
        self.intercept(patches.TAPE_JACOBIAN, self._jacobian)
        self.intercept(patches.LOSS_REDUCTION, self._reduce_loss)
        self.intercept_optimizers(self._parts.optimizers.values(), self._apply)
        return super().__enter__()

    def finish(self) -> None:
        """Comes after the step's method has returned."""
        self.writes.append(Write(self._stored_state(), None, [], []))

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        value = super().get_current_value(variable)
        if value is None and tf.executing_eagerly():  # A layer or a metric has just been built.
            with keras.StatelessScope(initialize_variables=False):
                value = tf.cast(variable.value, variable.dtype)
            self._variables[id(variable)] = variable
            self.state_mapping[id(variable)] = self._stored[id(variable)] = value
            for tape in filter(private.is_recording, self._watching_all):
                self.watch(tape, [variable] if _is_trained(variable) else [])
        return value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable = update[0]
        if not private.is_seed_state(variable) and self.get_current_value(variable) is None:
            raise stray(variable, users_line())
        super().add_update(update)

    def _enter_tape(self, original: Callable[..., Any], tape: tf.GradientTape) -> Any:
        original(tape)
        if private.watches_all_variables(tape):
            self._watching_all.append(tape)
            self.watch(tape, [v for v in self._variables.values() if _is_trained(v)])
        return tape

    def _watch(self, original: Callable[..., Any], tape: tf.GradientTape, tensor: Any) -> None:
        for item in keras.tree.flatten(tensor):
            if isinstance(item, keras.Variable):
                self.watch(tape, [item])
            else:
                original(tape, item)

    def _watched_variables(self, _: Any, tape: tf.GradientTape) -> tuple[keras.Variable, ...]:
        raise ConfigError(
            f"The step calls tape.watched_variables(){users_line()}, which can't be followed. "
            "Name the variables instead, as in `model.trainable_weights`."
        )

    def _jacobian(self, original: Any, tape: Any, target: Any, sources: Any, **options: Any) -> Any:
        for table in filter(self.is_table, keras.tree.flatten(sources)):
            raise used_whole(table.path + users_line())
        return self._for_sources(lambda found: original(tape, target, found, **options), sources)[0]

    def _gradient(
        self, original: Any, tape: Any, target: Any, sources: Any, *rest: Any, **options: Any
    ) -> Any:
        """Marks the gradients of variables, so that all that is done with them sees their mean."""
        gradients, variables = self._for_sources(
            lambda found: original(tape, target, found, *rest, **options), sources
        )
        # A gradient that another tape is recording has to stay differentiable.
        recorded = any(private.is_recording(other) for other in self._tapes if other is not tape)
        if self.is_nested or recorded or not any(v is not None for v in variables):
            return gradients
        loss = tf.add_n([tf.reduce_sum(tf.cast(t, tf.float32)) for t in tf.nest.flatten(target)])
        event = self._new_event(loss, "The loss whose gradient is taken")
        marked = [
            gradient
            if variable is None or gradient is None
            else self._mark("gradient", event, variable, gradient).merged
            for variable, gradient in zip(variables, tf.nest.flatten(gradients), strict=True)
        ]
        return tf.nest.pack_sequence_as(gradients, marked)

    def _for_sources(
        self, differentiate: Callable[[Any], Any], sources: Any
    ) -> tuple[Any, list[keras.Variable | None]]:
        """Differentiates for tensors and variables alike. Also gives each source's variable."""
        sources = keras.tree.map_structure(lambda source: source, sources)  # No tracked lists.
        owners = {id(value): key for key, value in self.state_mapping.items()}
        flat = [
            self._variables.get(owners.get(id(source), 0), source)  # It may be `variable.value`.
            for source in tf.nest.flatten(sources)
        ]
        variables = [item if isinstance(item, keras.Variable) else None for item in flat]
        return tf.nest.pack_sequence_as(sources, self.gradients(differentiate, flat)), variables

    def _apply(self, optimizer: keras.Optimizer, grads: Any, variables: list[Any]) -> None:
        if self.is_nested:
            raise ConfigError(
                f"The optimizer is applied{users_line()} inside a branch or a loop that depends on "
                "a tensor, so the replicas could disagree on when to meet. Apply it at every step: "
                "unroll the loop with Python's `range`, or multiply the loss by 0 or 1."
            )
        for variable in variables:
            if id(variable) not in self._variables and not tf.executing_eagerly():
                raise stray(variable, users_line())
        self._parts.note_applied(optimizer, variables)
        pairs = [
            (gradient, variable)
            for gradient, variable in zip(grads, variables, strict=True)
            if gradient is not None and id(variable) not in self._parts.frozen
        ]
        if not pairs:
            return
        state = self._stored_state()
        sketch = [self._sketch(*pair) for pair in pairs]
        event = self._new_event(
            tf.concat([tf.cast(part, tf.float32) for part in sketch], 0),
            "The gradient that is applied",
        )
        gradients = [self._mark("gradient", event, v, gradient) for gradient, v in pairs]
        results = []
        for variable in self._parts.changed_by(optimizer, [v for _, v in pairs]):
            if id(variable) in self._variables:
                results.append((variable, tf.stop_gradient(self.state_mapping[id(variable)])))
                self._store(*results[-1])
        self.writes.append(Write(state, optimizer, gradients, results))

    def _sketch(self, gradient: Any, variable: keras.Variable) -> tf.Tensor:
        """A few numbers that merge as `gradient` does."""
        if not self.is_table(variable):
            return tf.reshape(tf.convert_to_tensor(gradient), [-1])[:16]
        if not isinstance(gradient, tf.IndexedSlices):
            raise ConfigError(
                f"The gradient of {variable.path} that is applied{users_line()} has been made "
                "dense, but sparse_updates and shard_embeddings update only the rows that are "
                "looked up. Keep it a tf.IndexedSlices: work on its `values`, or scale the loss."
            )
        return tf.reduce_sum(gradient.values, 0)[:16]

    def _reduce_loss(
        self, original: Any, values: Any, sample_weight: Any, mask: Any, reduction: Any, dtype: Any
    ) -> tf.Tensor:
        """Makes a mean over unmasked tokens, or over weights, into a mean over examples."""
        loss = original(values, sample_weight, mask, reduction, dtype)
        divisor = divisor_of(reduction, mask, sample_weight)
        is_mean = reduction not in ("sum", "none", None) and len(values.shape)
        if divisor is None or not is_mean or self.is_nested:
            return loss
        own = tf.stack([divisor, tf.cast(self._size, tf.float64)])
        self.events += 1
        shares = tf.math.divide_no_nan(own, self._mark("divisor", self.events, None, own).merged)
        return loss * tf.stop_gradient(tf.cast(shares[0] / shares[1], loss.dtype))

    def _stored_state(self) -> list[Mark]:
        """Marks each weight that has been assigned since the last write. Metrics have their own."""
        marks = []
        for key, variable in list(self.assigned.items()):
            if not self._parts.is_metric(variable):
                del self.assigned[key]
                value, before = self.get_current_value(variable), self._stored[key]
                if key in self._parts.frozen:
                    self.replace(variable, before)
                else:
                    marks.append(self._mark("state", self.events, variable, value, before))
                    self._store(variable, marks[-1].merged)
        return marks

    def _store(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self._stored[id(variable)] = value
        self.replace(variable, value)

    def _new_event(self, probed: tf.Tensor, subject: str) -> int:
        self.events += 1
        self.losses_seen[self.events] = (probed, subject + users_line())
        return self.events

    def _mark(self, kind: Any, event: int, variable: Any, local: Any, before: Any = None) -> Mark:
        value = local if self._whole is None else self._whole[len(self.marks)]
        if self.is_table(variable):  # The whole batch has another number of rows.
            ids = tf.compat.v1.placeholder_with_default(tf.cast(value.indices, tf.int64), [None])
            rows = tf.stop_gradient(value.values)
            rows = tf.compat.v1.placeholder_with_default(rows, [None, variable.shape[1]])
            merged = tf.IndexedSlices(rows, ids, tf.constant(tuple(variable.shape), tf.int64))
        else:
            merged = tf.stop_gradient(tf.convert_to_tensor(value))
            merged.set_shape(merged.shape if variable is None else variable.shape)
        self.marks.append(Mark(kind, event, variable, local, merged, before))
        return self.marks[-1]


def stray(variable: Any, line: str) -> ConfigError:
    name = getattr(variable, "path", None) or getattr(variable, "name", "a variable")
    return ConfigError(
        f"The step changes {name}{line}, which is not one of the model's weights, so it would be "
        "neither kept equal on the replicas nor saved. Make it with `add_weight`, or as a "
        "keras.Variable or a layer that is an attribute of the model."
    )


def _is_trained(variable: keras.Variable) -> bool:
    return bool(variable.trainable and tf.as_dtype(variable.dtype).is_floating)
