"""The step of a compiled model that has its own `train_step`, `compute_loss` or the like."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of, take
from neurst_like.data.feed import BatchSpec, as_tensors
from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Merge
from neurst_like.step.core.phase import StepPlan
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.front_end import FrontEnd
from neurst_like.step.graphs import xla
from neurst_like.step.merging.metrics import MetricState
from neurst_like.step.merging.probe import (
    MOST_EXAMPLES,
    Arrays,
    Probe,
    RuleChooser,
    batch_norm_ids,
    perturbed,
)
from neurst_like.step.own_step import eager
from neurst_like.step.own_step.capture import Capture, Mark
from neurst_like.step.own_step.dataflow import Dataflow
from neurst_like.step.own_step.parts import ModelParts
from neurst_like.step.own_step.phases import PhaseMaker

_LOG_RULES = (Merge.MEAN, Merge.SUM, Merge.MAX, Merge.MIN)


class ModelStep(FrontEnd):
    """The step that plain Keras would take on the whole batch, made from micro-batches."""

    def __init__(self, parts: ModelParts) -> None:
        if not parts.model.compiled:
            name = type(parts.model).__name__
            raise ConfigError(f"Compile {name} first: it has no optimizer yet.")
        self._parts = parts
        self._methods: dict[bool, _Method] = {}  # In evaluation, and in training.

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:  # type: ignore[override]
        return self._parts.optimizers

    @property
    def metrics(self) -> Sequence[keras.Metric]:
        return self._parts.model.metrics

    def logged_names(self, training: bool) -> list[str]:
        return self._methods[training].names if training in self._methods else []

    def build(self, examples: Batch, for_training: bool, chooser: RuleChooser) -> None:
        if for_training not in self._methods:
            name = "train_step" if for_training else "test_step"
            self._methods[for_training] = _Method(self._parts, name, examples, chooser)

    def training(self, spec: BatchSpec, sample: Batch, chooser: RuleChooser) -> StepPlan:
        return self._methods[True].plan(spec, rows_of(sample), chooser)

    def evaluation(self, spec: BatchSpec) -> StepPlan:
        return self._methods[False].plan(spec, None, None)

    def replay(self, batch: Batch, key: tf.Tensor) -> list[Any]:
        values = list(map(self._parts.parameters.value, self._parts.variables))
        capture, _ = self._methods[True].run(batch, values, {}, key)
        losses = [loss for loss, _ in capture.losses_seen.values()]
        return [*losses, *(mark.merged for mark in capture.marks)]


class _Method:
    """`train_step` or `test_step`. Making one is a collective, which builds and probes it."""

    def __init__(self, parts: ModelParts, name: str, examples: Batch, chooser: RuleChooser) -> None:
        self._parts = parts
        self._name = name
        self._trains = name == "train_step"
        self._examples = take(examples, slice(MOST_EXAMPLES))
        self._metrics = MetricState([])
        self._build()
        self._metrics = MetricState(parts.metrics)
        self._probe = self._probed(chooser, {})
        self._metrics.learn(self._probe)
        self.names = list(self._logs)
        rules = [self._probe.within_batch(("log", key), _LOG_RULES).merge for key in self.names]
        self._log_rules = dict(zip(self.names, chooser.agreed(rules), strict=True))
        events = list(self._capture.losses_seen)
        self._findings = {e: self._probe.within_batch(e, _LOG_RULES[:2]) for e in events}
        rules = chooser.agreed([finding.merge for finding in self._findings.values()])
        self._gradient_rules = dict(zip(events, rules, strict=True))
        self._subjects = {event: line for event, (_, line) in self._capture.losses_seen.items()}
        self._state_rules: dict[int, Merge] | None = None
        del self._probe, self._capture  # They hold a copy of the gradients.

    def run(
        self,
        batch: Batch,
        values: Sequence[tf.Tensor],
        starts: Arrays,
        key: tf.Tensor | None = None,
        whole: Sequence[tf.Tensor] | None = None,
    ) -> tuple[Capture, Mapping[str, Any]]:
        """Eagerly, changing nothing: the method on `batch`, with the variables at `values`."""
        parts = self._parts
        mapping = [
            (variable, tf.cast(starts.get(("state", id(variable)), value), variable.dtype))
            for variable, value in zip(parts.variables, values, strict=True)
        ]
        mapping += self._metrics.mapping(starts)
        capture = Capture(parts, mapping, key, tf.constant(rows_of(batch)), whole)
        with private.outside_strategy(), xla.running_eagerly(True), capture:
            logs = parts.call(self._name, as_tensors(batch))
            parts.find_metrics()
            capture.finish()
        return capture, logs

    def plan(self, spec: BatchSpec, size: int | None, chooser: RuleChooser | None) -> StepPlan:
        parts, state = self._parts, self._metrics
        if tf.config.functions_run_eagerly():
            return eager.plan(parts, self._name, state, spec, self._logs, self._sources)
        flow, size = self._traced(spec, size)
        finals = [tensor.name for tensor in flow.metrics_after]
        derived = {
            name: tensor
            for name, tensor in flow.logs.items()
            if (leaves := flow.leaves([tensor], finals)) and all(t.name in finals for t in leaves)
        }
        others = {
            Segment(
                "metric", name, tuple(self._logs[name].shape), -1, self._log_rules[name]
            ): tensor
            for name, tensor in flow.logs.items()
            if name not in derived
        }
        results = xla.trace(
            lambda values: flow.compute(
                list(derived.values()), dict(zip(finals, values, strict=True))
            ),
            [[tf.TensorSpec(v.shape, v.dtype) for v in state.variables]],
        )

        def read(values: Mapping[Segment, np.ndarray]) -> Logs:
            found = dict(zip(derived, results(state.restored(values)), strict=True))
            found |= {segment.label: values[segment] for segment in others}
            return {name: np.asarray(found[name]).tolist() for name in flow.logs}

        # As in Keras, a log that is no metric's result is that of the last step.
        across = [*state.across, *[Merge.LAST] * len(others)]
        totals = TotalsFormat(
            [*state.segments, *others], across, read, state.paired, has_loss=False
        )
        maker = PhaseMaker(flow, parts, self._rules(flow, chooser), state, others, self._trains)
        return StepPlan(maker.phases(), totals, parts.trained, fixed_size=size)

    def _build(self) -> None:
        """Builds the layers and the metrics that wait for shapes, and then the optimizers."""
        parts = self._parts
        parts.find_metrics()
        with parts.parameters.building():
            values = list(map(parts.parameters.value, parts.variables))
            capture, _ = self.run(self._examples, values, {})
            with parts.parameters.backend.scope(), keras.StatelessScope():
                pass  # Leaving a scope gives their values to the variables that were made in one.
        if self._trains:
            parts.build_optimizers()
        elif any(write.optimizer for write in capture.writes):
            raise ConfigError(
                "The model's test_step applies an optimizer. Evaluation never trains."
            )
        for metric in parts.metrics:
            metric.reset_state()

    def _probed(self, chooser: RuleChooser, state: Mapping[int, keras.Variable]) -> Probe:
        """Probes the gradients, logs and metrics, or else the variables in `state`, by id."""
        parts, metrics = self._parts, self._metrics
        values = perturbed(parts.variables, parts.parameters)
        whole: list[tf.Tensor] = []

        def run(batch: Batch, starts: Arrays) -> dict[Any, Any]:
            # The first run is on all the examples. Later runs, on some of them, are fed its
            # gradients and assigned values, just as a micro-batch is fed the whole batch's.
            capture, logs = self.run(batch, values, starts, whole=whole or None)
            if not whole:
                whole.extend(mark.merged for mark in capture.marks)
                self._capture, self._logs = capture, logs
                self._sources = eager.sources(parts, capture, logs)
            if state:
                first = {id(m.variable): m for m in reversed(capture.marks) if m.kind == "state"}
                return {("state", key): first[key].local for key in state}
            after = map(capture.get_current_value, metrics.variables)
            return {
                **{event: value for event, (value, _) in capture.losses_seen.items()},
                **{("log", name): value for name, value in logs.items()},
                **dict(zip(metrics.starts, after, strict=True)),
            }

        starts: Arrays = {("state", key): variable.numpy() for key, variable in state.items()}
        return Probe(run, self._examples, starts or metrics.starts, parts.model, chooser)

    def _traced(self, spec: BatchSpec, size: int | None) -> tuple[Dataflow, int | None]:
        """For any size of micro-batch, or for one only if the code needs it as a Python number."""
        trace: Callable[[BatchSpec], Dataflow] = functools.partial(
            Dataflow, self._parts, self._name, self._metrics.variables
        )

        def sized(size: int | None) -> BatchSpec:
            shapes = [(size, *leaf.shape[1:]) for leaf in spec.leaves]
            return BatchSpec(self._examples, shapes=shapes)

        try:
            return trace(sized(None)), None
        except ConfigError:
            raise
        except (TypeError, ValueError):
            size = size or spec.leaves[0].shape[0] or rows_of(self._examples)
            return trace(sized(size)), size

    def _rules(self, flow: Dataflow, chooser: RuleChooser | None) -> dict[Mark, Merge]:
        """In training, a collective: how each cut mark merges."""
        if chooser and self._state_rules is None:
            cut = {mark.event for mark in flow.cuts if mark.kind == "gradient"}
            for event, finding in self._findings.items():
                if event in cut:
                    chooser.accept(finding, self._subjects[event])
                elif flow.arrays[0].shape[0] and not finding.holds and chooser.splits_batches:
                    raise ConfigError(
                        f"{self._subjects[event]} follows the batch's size as a Python number, "
                        "which is a micro-batch's. Read it with `keras.ops.shape(x)[0]`."
                    )
            known = batch_norm_ids(self._parts.model)
            state = {id(m.variable): m.variable for m in flow.cuts if m.kind == "state"}
            state = {key: variable for key, variable in state.items() if key not in known}
            rules = []
            if state:
                probe = self._probed(chooser, state)
                for key, variable in state.items():
                    subject = f"The weight {variable.path}, assigned{flow.capture.lines[key]},"
                    rules.append(chooser.of_state(probe, ("state", key), subject))
                del self._capture
            self._state_rules = dict(zip(state, chooser.agreed(rules), strict=True))

        def rule(mark: Mark) -> Merge:
            if mark.kind == "state":
                return (self._state_rules or {}).get(id(mark.variable), Merge.MEAN)
            return Merge.SUM if mark.kind == "divisor" else self._gradient_rules[mark.event]

        return {mark: rule(mark) for mark in flow.cuts}
