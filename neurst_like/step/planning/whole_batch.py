"""Traces a step once, as plain Keras would run it: on the whole batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from neurst_like.data.feed import BatchSpec
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import KEY_SPEC
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.traced import Traced
from neurst_like.step.planning import outside_state
from neurst_like.step.planning.capture import Capture, tensors_of
from neurst_like.step.tracing import direct_reads, python_draws, stateful_draws

Code = Callable[[Sequence[tuple[keras.Variable, Any]], Any, tf.Tensor], tuple[Capture, Mapping]]
"""A step. It takes variables with their values, a batch and a key, and also gives its logs."""


class WholeBatch:
    """The graph of `code` on batches of `rows` examples, or of any number.

    Attributes:
        arrays, key: Its inputs, beside the variables.
        starts: The tensor for each of `variables`.
        metrics_before, metrics_after: Those for each of `metrics`.
        derived_logs: The logs that follow from `metrics_after` alone.
        other_logs: The rest.
    """

    def __init__(
        self,
        code: Code,
        parameters: Parameters,
        variables: Sequence[keras.Variable],
        metrics: Sequence[keras.Variable],
        spec: BatchSpec,
        rows: int | None,
    ) -> None:
        self.variables, self.rows = variables, rows

        def run(values: list[tf.Tensor], arrays: list[tf.Tensor], key: tf.Tensor) -> None:
            self.arrays, self.key = arrays, key
            self.starts, self.metrics_before = values[: len(variables)], values[len(variables) :]
            mapping = list(zip([*variables, *metrics], values, strict=True))
            # A tf.function of the model's own would hide its assignments in a graph of its own.
            with xla.inlining_functions(), python_draws.seeded(parameters.options.seed):
                self.capture, self._logs = code(mapping, spec.nest(arrays), key)
            self.metrics_after = [self.capture.state_mapping[id(each)] for each in metrics]

        arrays = [tf.TensorSpec([rows, *leaf.shape[1:]], leaf.dtype) for leaf in spec.leaves]
        values = list(map(parameters.spec, [*variables, *metrics]))
        self.traced = Traced(xla.trace(run, (values, arrays, KEY_SPEC)))
        outside_state.refuse_changes(self.traced.function, parameters.model)
        stateful_draws.refuse_any(self.traced.function)
        for write in self.capture.writes:
            changes = [*((mark.variable, mark.value) for mark in write.state), *write.results]
            direct_reads.refuse_after(changes, self.traced.graph)
        self.log_names = list(self._logs)
        self.derived_logs = {name: t for name, t in self._logs.items() if self._is_derived(t)}
        self.other_logs = {n: t for n, t in self._logs.items() if n not in self.derived_logs}

    @property
    def results(self) -> list[tf.Tensor]:
        """All that the step gives, but for its metrics."""
        capture = self.capture
        marks = [*capture.gradient_marks, *(mark for each in capture.writes for mark in each.state)]
        values = [tensor for mark in marks for tensor in tensors_of(mark.value)]
        return [*values, *(capture.score or ()), *self.other_logs.values()]

    def derive_logs(self, metrics: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """In another graph: `derived_logs`, were the metrics' variables to hold `metrics`."""
        given = {t.name: value for t, value in zip(self.metrics_after, metrics, strict=True)}
        return self.traced.compute(list(self.derived_logs.values()), given)

    def _is_derived(self, log: tf.Tensor) -> bool:
        finals = {tensor.name for tensor in self.metrics_after}
        inputs = {tensor.name for tensor in self.traced.graph.inputs}
        leaves = self.traced.leaves([log], inputs | finals)
        return bool(leaves) and all(tensor.name in finals for tensor in leaves)
