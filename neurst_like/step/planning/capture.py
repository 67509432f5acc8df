"""Runs a step on a whole batch, and notes what it would do to the variables.

No optimizer is applied and no variable changes. Each such point is marked by an identity op, at
which `dataflow` later cuts the traced graph.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.tracing import batch_norm, indices, row_hints
from neurst_like.step.tracing.scope import KeyedScope


@dataclasses.dataclass(frozen=True, eq=False)
class Mark:
    """A variable's gradient or new value.

    Attributes:
        value: As the step computes it. A gradient may be a `tf.IndexedSlices`.
        marked: What the step goes on with. It is dense, unless the variable is a table.
        merge: `WEIGHTED` for a gradient that is still to be divided by the loss's weight.
        loss: The loss whose gradient it is, if that is known.
    """

    variable: keras.Variable
    value: Any
    marked: Any
    merge: Merge = Merge.SUM
    loss: tf.Tensor | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Write:
    """A point at which real variables change: assigned state is stored, and an optimizer applied.

    Attributes:
        results: Each variable that the optimizer changes, with the mark for its new value.
    """

    state: Sequence[Mark] = ()
    optimizer: keras.Optimizer | None = None
    gradients: Sequence[Mark] = ()
    results: Sequence[tuple[keras.Variable, tf.Tensor]] = ()


class Score(NamedTuple):
    """An objective's loss, summed over the batch, and what that is to be divided by."""

    loss: tf.Tensor
    weight: tf.Tensor


class Capture(KeyedScope):
    """A scope that notes gradients, assignments and updates.

    Args:
        metrics: The variables of metrics, which are reported and never written.
        frozen: The ids of the weights that stay as they are.

    Attributes:
        gradient_marks: In the order in which they were made.
        score: Set by an objective.
    """

    def __init__(
        self,
        parameters: Parameters,
        mapping: Sequence[tuple[keras.Variable, Any]],
        key: tf.Tensor,
        groups: batch_norm.Groups,
        metrics: Sequence[keras.Variable],
        frozen: Collection[int],
    ) -> None:
        super().__init__(mapping, key, parameters)
        self.gradient_marks: list[Mark] = []
        self.writes: list[Write] = []
        self.score: Score | None = None
        self._groups, self._frozen = groups, frozen
        # Tables check their own ids, and on a GPU Keras checks none.
        is_large = xla.helps_update(parameters.model.trainable_weights)
        self._checks_indices = is_large and not (parameters.tables or xla.on_gpu())
        self._metric_ids = set(map(id, metrics))
        self._variables = {id(variable): variable for variable, _ in mapping}
        self._stored = dict(self.state_mapping)

    def __enter__(self) -> Self:
        normalise = functools.partial(batch_norm.call, self, self._groups)
        self.intercept(patches.BATCH_NORM_CALL, normalise)
        self.intercept(patches.TEXT_VECTORIZATION_CALL, row_hints.vectorise_text)
        self.intercept(patches.BATCH_GATHER_GRADIENT, row_hints.batch_gather_gradient)
        self.intercept(patches.CTC_LOSS, row_hints.ctc_loss)
        for patch in patches.CUDNN_CALLS:
            self.intercept(patch, row_hints.recurrent_kernel)
        if self._checks_indices:
            self.intercept(patches.GATHER, indices.checked_gather)
            self.intercept(patches.GATHER_ND, indices.checked_gather_nd)
        return super().__enter__()

    def mark_gradient(
        self, variable: keras.Variable, gradient: Any, merge: Merge, loss: tf.Tensor | None = None
    ) -> Mark:
        if not self.is_table(variable):
            marked = tf.stop_gradient(tf.convert_to_tensor(gradient))
            marked.set_shape(variable.shape)
        elif isinstance(gradient, tf.IndexedSlices):  # The sum has another number of rows.
            default = tf.compat.v1.placeholder_with_default
            ids = default(tf.cast(gradient.indices, tf.int64), [None])
            rows = default(tf.stop_gradient(gradient.values), [None, variable.shape[1]])
            marked = tf.IndexedSlices(rows, ids, tf.constant(tuple(variable.shape), tf.int64))
        else:
            raise ConfigError(
                f"The gradient of {variable.path} that is applied{users_line()} has been made "
                "dense, but sparse_updates and shard_embeddings update only the rows that are "
                "looked up. Keep it a tf.IndexedSlices: work on its `values`, or scale the loss."
            )
        self.gradient_marks.append(Mark(variable, gradient, marked, merge, loss))
        return self.gradient_marks[-1]

    def apply(
        self,
        optimizer: keras.Optimizer,
        gradients: Sequence[tuple[Any, keras.Variable]],
        merge: Merge = Merge.SUM,
    ) -> None:
        """Notes an update. From here on, its variables have values that only a step can give."""
        pairs = [(g, v) for g, v in gradients if g is not None and id(v) not in self._frozen]
        for gradient, variable in pairs:
            if variable.overwrite_with_gradient:  # As float8's scales are.
                variable.assign(gradient)
        if not (pairs := [pair for pair in pairs if not pair[1].overwrite_with_gradient]):
            return
        state = self._stored_state()
        marks = [self.mark_gradient(variable, gradient, merge) for gradient, variable in pairs]
        results = []
        for variable in _changed_by(optimizer, [variable for _, variable in pairs]):
            if id(variable) in self._variables:
                results.append((variable, tf.stop_gradient(self.state_mapping[id(variable)])))
                self._store(*results[-1])
        self.writes.append(Write(state, optimizer, marks, results))

    def finish(self) -> None:
        """Comes after the step's code has returned."""
        if state := self._stored_state():
            self.writes.append(Write(state))

    def last_assignments(self) -> list[tuple[Segment, tf.Tensor]]:
        """Each weight that the step's code has assigned, with the value that it is left with."""
        last = {id(mark.variable): mark for write in self.writes for mark in write.state}
        return [
            (Segment.of("state", mark.variable, index, Merge.KEPT), mark.value)
            for index, mark in enumerate(last.values())
        ]

    def _stored_state(self) -> list[Mark]:
        """Marks each weight that has been assigned since the last write."""
        marks = []
        for key in [key for key in self.assigned if key not in self._metric_ids]:
            variable = self.assigned.pop(key)
            if key in self._frozen:
                self.replace(variable, self._stored[key])
            elif key in self._variables:
                value = self.get_current_value(variable)
                marks.append(Mark(variable, value, tf.stop_gradient(value)))
                self._store(variable, marks[-1].marked)
            elif not tf.executing_eagerly():
                raise stray(variable, "")
        return marks

    def _store(self, variable: keras.Variable, value: tf.Tensor) -> None:
        self._stored[id(variable)] = value
        self.replace(variable, value)


def stray(variable: Any, line: str) -> ConfigError:
    name = getattr(variable, "path", None) or getattr(variable, "name", "a variable")
    return ConfigError(
        f"The step changes {name}{line}, which is not one of the model's weights, so it would be "
        "neither kept equal on the replicas nor saved. Make it with `add_weight`, or as a "
        "keras.Variable or a layer that is an attribute of the model."
    )


def tensors_of(value: Any) -> list[tf.Tensor]:
    return [value.values, value.indices] if isinstance(value, tf.IndexedSlices) else [value]


def _changed_by(
    optimizer: keras.Optimizer, variables: Sequence[keras.Variable]
) -> list[keras.Variable]:
    """What applying `optimizer` to `variables` may assign, its slots aside."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if inner.built and inner.ema_overwrite_frequency:
        variables = private.optimized_variables(inner)
    return [*variables, *(v for v in private.optimizer_state(optimizer) if not len(v.shape))]
