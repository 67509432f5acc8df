"""A front end says what a step computes on a whole batch. This plans how micro-batches do that."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from neurst_like import private
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of, take
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec, as_tensors
from neurst_like.errors import ConfigError
from neurst_like.step.class_weights import ClassWeights
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.merge import Across
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import StepPlan
from neurst_like.step.core.totals import Logs, TotalsFormat
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.partition.partitioner import NeedsFixedSize
from neurst_like.step.graphs.partition.values import Unsplittable
from neurst_like.step.options import StepOptions
from neurst_like.step.planning import notices
from neurst_like.step.planning.capture import Capture
from neurst_like.step.planning.dataflow import Dataflow
from neurst_like.step.planning.metrics import MetricState, never_reset, require_reset, rules_across
from neurst_like.step.planning.passes import PassMaker
from neurst_like.step.planning.phases import PhaseMaker, Scaling
from neurst_like.step.planning.whole_batch import WholeBatch
from neurst_like.step.sharding import capacity
from neurst_like.step.sharding.optimizer import sharding_of
from neurst_like.step.tracing import direct_reads
from neurst_like.step.tracing.batch_norm import Groups
from neurst_like.step.tracing.scope import unseeded_ops_generator

Mapped = Sequence[tuple[keras.Variable, Any]]
"""Variables, each with the value that it is to have in a step."""

_MISFITS = (ValueError, TypeError, tf.errors.InvalidArgumentError)


class Mode(NamedTuple):
    """Which step is meant, and what its batch norm sees."""

    training: bool
    groups: Groups = Groups()


class FrontEnd(abc.ABC):
    """There are two: for an `Objective`, and for a model's own `train_step`.

    Attributes:
        optimizers: By name. The only one of a usual model is called "optimizer".
        frozen: The ids of the weights that `freeze_variables` picks.
    """

    optimizers: dict[str, keras.Optimizer]

    def __init__(
        self, parameters: Parameters, options: StepOptions, class_weights: ClassWeights | None
    ) -> None:
        self.model, self.parameters, self.options = parameters.model, parameters, options
        self.frozen: set[int] = set()
        self._class_weights = class_weights
        unseeded_ops_generator()  # Made now, or TensorFlow would trace the first step twice.
        self._metric_starts: dict[int, tuple[keras.Variable, np.ndarray]] = {}
        self._never_reset: set[int] = set()

    @property
    @abc.abstractmethod
    def metrics(self) -> Sequence[keras.Metric]:
        """The metrics that it updates."""

    @abc.abstractmethod
    def logged_names(self, training: bool) -> list[str]:
        """The keys of the logs."""

    @abc.abstractmethod
    def run(
        self, mode: Mode, mapping: Mapped, batch: Any, key: tf.Tensor
    ) -> tuple[Capture, Mapping]:
        """The step on a whole batch, with its logs. It changes no variable."""

    def build(self, examples: Batch, rows: int, training: bool) -> None:
        """A collective: runs eagerly on a few examples, to build whatever waits for shapes.

        Code that is written for one size of batch gets a batch of `rows`.
        """
        try:
            self._build(examples, training)
        except _MISFITS as error:
            if isinstance(error, ConfigError) or rows == rows_of(examples):
                raise
            try:
                self._build(take(examples, np.arange(rows) % rows_of(examples)), training)
            except _MISFITS:
                raise error from None
        self.reset_metrics()
        variables = [variable for metric in self._all_metrics() for variable in metric.variables]
        self._metric_starts = {id(v): (v, np.asarray(v.numpy())) for v in variables}
        self._never_reset = set(map(id, never_reset(self._all_metrics())))

    def reset_metrics(self) -> None:
        for metric in self._all_metrics():
            metric.reset_state()

    def plan(self, spec: BatchSpec, cutting: Cutting, training: bool) -> StepPlan:
        """One step on batches that are cut so. For training, it is a collective."""
        if training:
            self._prepare_training()
        mode = Mode(training, _batch_norm_groups(self.options, cutting))
        if tf.config.functions_run_eagerly():
            return self._eager_plan(mode, spec)
        is_whole = cutting.is_whole and not mode.groups.size
        fixed = spec.leaves[0].shape[0] if is_whole else None
        trace = functools.partial(
            WholeBatch,
            functools.partial(self.run, mode),
            self.parameters,
            self._variables,
            self._metric_variables,
            spec,
        )
        try:
            whole = trace(fixed)
        except (TypeError, ValueError) as error:
            if isinstance(error, ConfigError) or fixed:
                raise
            whole = trace(cutting.rows)  # The code needs the batch's size as a Python number.
        try:
            return self._planned(whole, mode.training, spec, cutting, is_whole)
        except NeedsFixedSize:
            return self._planned(trace(cutting.rows), mode.training, spec, cutting, is_whole)

    def replay(self, batch: Batch, key: tf.Tensor) -> list[Any]:
        """Eagerly, changing nothing: the training losses of `batch`, and then its gradients."""
        capture, _ = self._rehearse(batch, True, key)
        marks = capture.gradient_marks
        losses = [*(capture.score or ())[:1], *(m.loss for m in marks if m.loss is not None)]
        return [losses, *(mark.marked for mark in marks)]

    @property
    @abc.abstractmethod
    def _variables(self) -> list[keras.Variable]:
        """What the step may read, metrics aside."""

    @abc.abstractmethod
    def _all_metrics(self) -> Sequence[keras.Metric]:
        """Those that are reported, and any others that the step updates."""

    @abc.abstractmethod
    def _build(self, examples: Batch, training: bool) -> None:
        """Builds the layers, the metrics and any optimizers that wait for shapes."""

    @abc.abstractmethod
    def _prepare_training(self) -> None:
        """A collective, before each trace of the training step."""

    @abc.abstractmethod
    def _totals(
        self,
        training: bool,
        state: MetricState,
        logs: Sequence[Segment],
        read_logs: Callable[..., Logs],
    ) -> TotalsFormat:
        """What is reported. `read_logs` gives the step's own logs, from the totals' values."""

    @abc.abstractmethod
    def _training_plan(
        self, make: Callable[[Scaling], list[Any]], totals: TotalsFormat
    ) -> StepPlan:
        """The plan, from a function that makes its phases."""

    @abc.abstractmethod
    def _eager_plan(self, mode: Mode, spec: BatchSpec) -> StepPlan:
        """For a debugger: the step as plain Python, on a batch that is one micro-batch."""

    @property
    def _metric_variables(self) -> list[keras.Variable]:
        return [variable for variable, _ in self._metric_starts.values()]

    def _metric_state(self, across: Sequence[Across] | None = None) -> MetricState:
        """By default every variable is carried from batch to batch."""
        starts = [start for _, start in self._metric_starts.values()]
        return MetricState(self._metric_variables, starts, across or [Across.CARRIED] * len(starts))

    def _initialize_new_variables(self) -> None:
        """Gives their values, on every replica, to the variables that were made in a scope."""
        with self.parameters.backend.scope(), keras.StatelessScope():
            pass  # Keras does it on leaving one.

    def _rehearse(
        self, batch: Batch, training: bool, key: tf.Tensor | None = None
    ) -> tuple[Capture, Mapping]:
        """`run`, eagerly, on the variables as they are."""
        mapping = [(variable, self.parameters.value(variable)) for variable in self._variables]
        mapping += [(v, tf.cast(start, v.dtype)) for v, start in self._metric_starts.values()]
        key = tf.zeros([2], tf.int64) if key is None else key
        with private.outside_strategy(), xla.running_eagerly(True):
            return self.run(Mode(training), mapping, as_tensors(batch), key)

    def _planned(
        self, whole: WholeBatch, training: bool, spec: BatchSpec, cutting: Cutting, is_whole: bool
    ) -> StepPlan:
        metrics, rows = self._metric_variables, whole.rows
        ends = whole.metrics_before, whole.metrics_after
        state = self._metric_state(rules_across(whole.traced, *ends, whole.results))
        require_reset(state, *ends, self._never_reset)
        logs = [Segment("metric", name, _shape(t)) for name, t in whole.other_logs.items()]
        specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in metrics]
        derive = functools.cache(lambda: xla.trace(whole.derive_logs, [specs]))

        def read_logs(values: Mapping[Segment, np.ndarray]) -> Logs:
            results = derive()([value for _, value in state.paired(values)])
            found = dict(zip(whole.derived_logs, results, strict=True))
            found |= {segment.label: values[segment] for segment in logs}
            return {name: np.asarray(found[name]).tolist() for name in whole.log_names}

        totals = self._totals(training, state, logs, read_logs)
        # Exact mode runs the same ops whatever a replica's share is, since they round the same.
        keeps = training and not (cutting.accumulates or self.options.exact)
        partition = functools.partial(
            Dataflow,
            whole,
            self.parameters,
            spec,
            state,
            totals,
            logs,
            is_whole,
            training,
            not keeps,
        )
        try:
            flow = partition()
        except Unsplittable:  # A tensor can be neither kept apart nor gathered.
            flow = partition(splits=False)
        passes = PassMaker(flow, keeps, self.options.recompute)
        if training:
            plan = self._training_plan(
                lambda scaling: PhaseMaker(flow, passes, self.parameters, scaling).phases(), totals
            )
        else:
            plan = StepPlan([passes.scoring()], totals)
        is_fixed = rows is not None and (not is_whole or spec.leaves[0].shape[0] is None)
        slots = [v for each in self.optimizers.values() for v in private.optimizer_state(each)]
        known = [*whole.variables, *slots]
        return plan._replace(
            other_variables=direct_reads.other_variables(whole.traced.graph, known),
            fixed_size=rows if is_fixed else None,
            notices=notices.of(flow, passes, not keeps) if training else (),
        )


def _shape(log: tf.Tensor) -> tuple[int, ...]:
    if log.shape.rank is None:
        return ()
    if not log.shape.is_fully_defined():
        raise NeedsFixedSize
    return tuple(log.shape)


def _batch_norm_groups(options: StepOptions, cutting: Cutting) -> Groups:
    size = options.batch_norm_size
    if size is None and options.normalises_by_micro_batch:
        if not tf.config.functions_run_eagerly():
            return Groups(None, not cutting.is_whole)
        size = options.micro_batch_size or -(-cutting.rows // (options.update_cycle or 1))
    if size is None or size >= cutting.rows:
        return Groups()
    if tf.config.functions_run_eagerly() or not cutting.size or cutting.size % size:
        return Groups(size)
    return Groups(None if size == cutting.size else size, True)


def build_optimizer(
    optimizer: keras.Optimizer,
    trained: Sequence[keras.Variable],
    parameters: Parameters,
    options: StepOptions,
) -> None:
    """A collective: refuses an optimizer that can't serve, and has `parameters` build any other."""
    for updater in private.held_by(optimizer) or [optimizer]:
        with private.outside_strategy():
            rate = tf.convert_to_tensor(updater.learning_rate).numpy()
        if not (np.isfinite(rate) & (rate >= 0)).all():
            raise ConfigError(f"The learning rate must be finite and not negative, not {rate}.")
    if sharding_of(optimizer) and not (options.shard_optimizer and parameters.backend.size > 1):
        raise ConfigError(
            "This optimizer's state is split over the replicas, so it needs "
            "shard_optimizer=True. Set that, or compile the model with a new optimizer."
        )
    capacity.require_room(parameters.model, optimizer, trained, parameters.backend, options)
    parameters.build(optimizer, trained)
