"""Lets a model's own step use gradient tapes and optimizers, though its variables are tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.core.merge import Merge
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.planning.capture import Capture, stray
from neurst_like.step.tracing.lookups import used_whole


class TapeCapture(Capture):
    """Takes the place of tapes' variables and of `optimizers`. Other arguments are `Capture`'s.

    Attributes:
        applied: Each call of an optimizer, with its variables.
    """

    def __init__(self, optimizers: Iterable[keras.Optimizer], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.applied: list[tuple[keras.Optimizer, Sequence[keras.Variable]]] = []
        self._optimizers = optimizers
        self._watching_all: list[tf.GradientTape] = []
        self.initialize_variables = False

    def __enter__(self) -> Self:
        self.intercept(patches.TAPE_ENTER, self._enter_tape)
        self.intercept(patches.TAPE_WATCH, self._watch)
        self.intercept(patches.TAPE_WATCHED_VARIABLES, self._watched_variables)
        self.intercept(patches.TAPE_GRADIENT, self._gradient)
        self.intercept(patches.TAPE_JACOBIAN, self._jacobian)
        self.intercept_optimizers(self._optimizers, self._apply)
        return super().__enter__()

    def note_metrics(self, variables: Iterable[keras.Variable]) -> None:
        """For metrics that the step has only just built."""
        self._metric_ids.update(map(id, variables))

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        value = super().get_current_value(variable)
        if value is None and tf.executing_eagerly():  # A layer or a metric has just been built.
            with keras.StatelessScope(initialize_variables=False):
                value = tf.stop_gradient(tf.cast(variable.value, variable.dtype))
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
        """Marks the gradients of variables, so that they are summed before they are used."""
        gradients, variables = self._for_sources(
            lambda found: original(tape, target, found, *rest, **options), sources
        )
        # A gradient that another tape is recording has to stay differentiable.
        recorded = any(private.is_recording(other) for other in self._tapes if other is not tape)
        if self.is_nested or recorded or not any(v is not None for v in variables):
            return gradients
        loss = tf.add_n([tf.reduce_sum(tf.cast(t, tf.float32)) for t in tf.nest.flatten(target)])
        marked = [
            gradient
            if variable is None or gradient is None or variable.overwrite_with_gradient
            else self.mark_gradient(variable, gradient, Merge.SUM, loss).marked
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
        self.applied.append((optimizer, variables))
        self.apply(optimizer, list(zip(grads, variables, strict=True)))


def _is_trained(variable: keras.Variable) -> bool:
    return bool(variable.trainable and tf.as_dtype(variable.dtype).is_floating)
