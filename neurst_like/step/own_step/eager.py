"""For a debugger: a model's own step, run as plain Python on the whole batch and real variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.data.feed import BatchSpec
from neurst_like.step.core.layout import COUNT, LOSS, WEIGHT, Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import (
    Carried,
    Finish,
    PartialGradient,
    Phase,
    StepPlan,
    Update,
    Values,
)
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.merging.metrics import MetricState
from neurst_like.step.own_step.parts import ModelParts
from neurst_like.step.tracing.scope import KeyedScope


class _SeedsOnly(KeyedScope):
    """Seeds follow the key, and every other variable is its real self."""

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        return private.storage(variable) if value is None else value

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        if private.is_seed_state(update[0]):
            super().add_update(update)
        else:
            private.storage(update[0]).assign(update[1])


def sources(parts: ModelParts, scope: KeyedScope, logs: Mapping[str, Any]) -> dict[Any, int]:
    """For each log that is a metric's result in `scope`, that result's place among `_results`."""
    with keras.StatelessScope() as inner:
        inner.state_mapping = dict(scope.state_mapping)
        results = _results(parts)
    found = {}
    for name, value in logs.items():
        equal = [i for i, (_, result) in enumerate(results) if np.array_equal(result, value)]
        if equal:
            found[name] = min(equal, key=lambda index: results[index][0] != name)
    return found


def plan(
    parts: ModelParts,
    method: str,
    state: MetricState,
    spec: BatchSpec,
    sample_logs: Mapping[Any, tf.Tensor],
    from_metrics: Mapping[Any, int],
) -> StepPlan:
    """One phase, which only collects the micro-batches. Its finish calls `method` on them all."""
    collected: list[tuple[Sequence[tf.Tensor], tf.Tensor]] = []
    others = [
        Segment("metric", name, tuple(value.shape))
        for name, value in sample_logs.items()
        if name not in from_metrics
    ]

    def collect(inputs: Any, arrays: Sequence[tf.Tensor], key: tf.Tensor) -> Values:
        collected.append((arrays, key))
        return {LOSS: tf.zeros([]), WEIGHT: tf.cast(tf.shape(arrays[0])[0], tf.float32)}

    def apply(optimizer: keras.Optimizer, grads: Any, variables: list[Any]) -> None:
        """At once, since the method goes on from the new weights."""
        gradients = [
            (v, PartialGradient(g.values, g.indices))
            if parts.parameters.is_table(v)
            else (v, tf.convert_to_tensor(g))
            for g, v in zip(grads, variables, strict=True)
            if g is not None and id(v) not in parts.frozen
        ]
        if gradients:
            finish = Finish(optimizer=optimizer, scaled=True)
            with private.outside_stateless_scope():
                parts.parameters.apply(finish, lambda _: (Update(gradients=gradients), {}), False)

    def run(values: Values, carried: Carried) -> tuple[Update, Carried]:
        arrays, keys = zip(*collected[-int(values[COUNT][0]) :], strict=True)
        collected.clear()
        batch = spec.nest([tf.concat(pieces, 0) for pieces in zip(*arrays, strict=True)])
        for variable, start in state.mapping({}):
            variable.assign(start)
        scope = _SeedsOnly([], keys[0], parts.spare_seed)
        scope.intercept_optimizers(parts.optimizers.values(), apply)
        with scope:
            logs = parts.call(method, batch)
        found = state.contributed([tf.convert_to_tensor(v) for v in state.variables])
        return Update(), found | {segment: logs[segment.label] for segment in others}

    def read(values: Mapping[Segment, np.ndarray]) -> Logs:
        with keras.StatelessScope(state.paired(values)):
            results = _results(parts)
        found = {name: results[index][1] for name, index in from_metrics.items()}
        found |= {segment.label: values[segment] for segment in others}
        return {name: np.asarray(found[name]).tolist() for name in sample_logs}

    across = [*state.across, *[Merge.LAST] * len(others)]
    totals = TotalsFormat([*state.segments, *others], across, read, state.paired, has_loss=False)
    phase = Phase(collect, [], finishes=[Finish(run)], trains=True)
    return StepPlan([phase], totals, parts.trained)


def _results(parts: ModelParts) -> list[tuple[str, Any]]:
    results: list[tuple[str, Any]] = []
    for metric in parts.metrics:
        if metric.variables:  # One that was never updated may not have been built.
            result = metric.result()
            results += result.items() if isinstance(result, dict) else [(metric.name, result)]
    return results
