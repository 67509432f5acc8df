"""Puts a compiled step together: it chooses each phase's reducers, and decides on XLA."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of
from neurst_like.data.cut import Cutting, share
from neurst_like.data.feed import BatchSpec
from neurst_like.errors import ConfigError
from neurst_like.step.core.accumulation import CompiledPhase, Contribution
from neurst_like.step.core.layout import LOSS, Layout, Segment, in_buckets
from neurst_like.step.core.order import SumOrder
from neurst_like.step.core.parameters import Parameters, Reader
from neurst_like.step.core.phase import TOTAL, Carried, Phase, StepPlan, Values
from neurst_like.step.core.reducer import Reducer
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.stages import staged
from neurst_like.step.hooks import StepHook
from neurst_like.step.local_pass import LocalPass
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers import rows
from neurst_like.step.reducers.base import FloatSum
from neurst_like.step.reducers.exact import exact_sum
from neurst_like.step.reducers.gathered import Gathered
from neurst_like.step.sharding.plan import LEAST_SPLIT
from neurst_like.step.step import Explain, Step
from neurst_like.step.tracing import update_draws
from neurst_like.step.transforms.pruning import Pruner


class Assembler:
    """A collective: chooses buckets, reducers and XLA for batches that are cut so."""

    def __init__(
        self,
        parameters: Parameters,
        options: StepOptions,
        jit_compile: bool | str,
        spec: BatchSpec,
        cutting: Cutting,
        observer: Observer,
    ) -> None:
        self._parameters = parameters
        self._backend = backend = parameters.backend
        self._options = options
        self._jit_compile = False if tf.config.functions_run_eagerly() else jit_compile
        self._spec = spec
        self._cutting, self._count = cutting, cutting.count
        self._observer = observer
        self._uses_xla = False
        ids = [_most_ids(spec.sample)]
        if cutting.count is None:  # Each rank may have been given a sample of its own.
            ids = backend.peers.all_gather_object(ids[0])
        self._ids = max(ids)
        # To try a compiled pass: a batch of the usual size, whose micro-batches are the sample.
        size, arrays = rows_of(spec.sample), spec.tensors(spec.sample)
        self._trial = [(arrays, tf.constant(start)) for start in range(0, cutting.rows, size)]
        self._carried: Carried = {TOTAL: tf.constant(size * len(self._trial))}
        self._shares_gradients = not options.compression or options.compression.shares_gradients
        self._order = SumOrder(backend, self._counts()) if options.exact else None

    def step(self, plan: StepPlan, explain: Explain) -> Step:
        hooks, jit_compile = self._hooks(plan.trained), self._jit_compile
        whole = [weight for weight in plan.trained if not self._parameters.is_table(weight)]
        fuses = xla.helps_update(whole) if jit_compile == "auto" else bool(jit_compile)
        phases: list[CompiledPhase] = []
        for phase in plan.phases:
            phases.append(self._phase(plan, phase, fuses, tuple(phases)))
        for notice in plan.notices:
            self._observer.notice(notice)
        return Step(plan, phases, self._parameters, hooks, self._spec, self._uses_xla, explain)

    def _hooks(self, trained: Sequence[keras.Variable]) -> list[StepHook]:
        compression, pruning = self._options.compression, self._options.pruning
        parameters = self._parameters
        if parameters.tables and not self._shares_gradients:
            raise ConfigError(
                "Local steps average whole weights, so they can't go with sparse_updates or "
                "shard_embeddings. Turn one of them off."
            )
        hooks = compression.hooks(trained, self._backend) if compression else []
        hooks += parameters.hooks()
        return [*hooks, Pruner(pruning, trained, parameters)] if pruning else hooks

    def _phase(
        self, plan: StepPlan, phase: Phase, fuses: bool, earlier: Sequence[CompiledPhase]
    ) -> CompiledPhase:
        options, parameters = self._options, self._parameters
        passes = [
            LocalPass(parameters.reader(each, self._spec), options.exact) for each in phase.passes
        ]
        reader = parameters.reader(phase, self._spec)
        choose = functools.partial(self._reducers, phase.dtype, fuses and phase.has_gradient)
        contribution = Contribution(reader, choose)
        wants_xla = bool(self._jit_compile) and phase.has_gradient
        if wants_xla and self._jit_compile == "auto":
            traced = [each.contribution.function for each in passes] + [contribution.function]
            wants_xla = all(xla.should_help(parameters.model, function) for function in traced)
            fuses = fuses and (wants_xla or xla.helps_update_alone(plan.trained))
        wants_xla = wants_xla and all(map(self._compile_pass, passes))
        contribute, overlaps = self._compiled(reader, contribution, wants_xla)
        so_far = [*contribution.reducers, *(r for each in earlier for r in each.reducers)]
        numbered = enumerate(plan.reporting(phase), sum(len(each.finishes) for each in earlier))
        finishes = [update_draws.seeded(each, n, options.shard_optimizer) for n, each in numbered]
        common: dict[str, Any] = {
            "backend": self._backend,
            "each_replica_has": self._each_replica_has(),
        }
        return CompiledPhase(
            reader,
            contribute,
            contribution.reducers,
            finishes,
            overlaps=overlaps,
            compiles_update=fuses and phase.trains and all(r.suits_xla for r in so_far),
            earlier=earlier,
            order=self._order,
            passes=[
                CompiledPhase(p.reader, p.function, p.contribution.reducers, (), **common)
                for p in passes
            ],
            **common,
        )

    def _counts(self) -> tuple[int, ...] | None:
        """The micro-batches that each replica has in every step, if that is known."""
        count, size = self._count, self._backend.size
        return None if count is None else tuple(len(share(count, size, r)) for r in range(size))

    def _each_replica_has(self) -> tuple[int, int | None]:
        """The least and the most micro-batches of a replica's step, where they are known."""
        if counts := self._counts():
            return min(counts), max(counts)
        return int(self._backend.size == 1), None if self._cutting.accumulates else 1

    def _compile_pass(self, each: LocalPass) -> bool:
        """Gives a meeting's pass to XLA if that can compile it. False if it can't be tried."""
        compiled = xla.compiled(each.function, True, each.reader.signature)
        with tf.device(self._backend.devices[0]):
            try:
                if xla.try_compiled(
                    compiled, self._arguments(each.reader), self._jit_compile is True
                ):
                    each.function, self._uses_xla = compiled, True
                self._carried = each(0, each.reader.trial(self._carried), self._trial)
            except tf.errors.InvalidArgumentError:  # The trial's batch doesn't suit the model.
                return False
        return True

    def _arguments(self, reader: Reader) -> tuple[Any, ...]:
        """Those of a trial call of a phase's function."""
        inputs = reader.inputs(0, reader.prepared(0, reader.trial(self._carried)))
        return reader.outside_step(0, inputs, *self._trial[0]), *self._trial[0]

    def _compiled(
        self, reader: Reader, contribution: Contribution, wants_xla: bool
    ) -> tuple[xla.Function, bool]:
        """The function for a micro-batch, and whether its parts come one after another."""
        backend = self._backend
        if tf.config.functions_run_eagerly():
            contribution.call(*self._arguments(reader))  # Only a call shows which values it gives.
            return contribution.call, False
        parts = sum(map(len, contribution.function.structured_outputs))
        overlaps = self._shares_gradients and parts > 1 and backend.topology.processes > 1
        if not wants_xla:
            return contribution.call, overlaps
        # Stages cost a little time. But XLA may round them differently from one program, so exact
        # mode has them wherever it runs.
        in_stages = parts > 1 if self._order else overlaps and backend.topology.spans_hosts
        with tf.device(backend.devices[0]):
            trial = self._arguments(reader)
            chain = staged(contribution.function, trial) if in_stages else None
            function = chain or xla.compiled(contribution.call, True, reader.signature)
            if not xla.try_compiled(function, trial, self._jit_compile is True):
                return contribution.call, overlaps
        self._uses_xla = True
        return function, chain is not None

    def _reducers(self, dtype: tf.DType, use_xla: bool, values: Values) -> list[Reducer]:
        """Gives each of a micro-batch's `values` to a reducer, in the order of sending."""
        as_rows = [s for s, value in values.items() if self._travels_as_rows(s, value, dtype)]
        gradients = [s for s in values if s.kind == "gradient" and s not in as_rows]
        partial = self._parameters.reducers(gradients, dtype, use_xla)
        taken = {*as_rows, *(segment for reducer in partial for segment in reducer.segments)}
        summed = [s for s in values if s.is_flat and s not in taken]
        first, *buckets = map(self._sum_of, self._buckets(summed, dtype))
        return [
            *(reducer for reducer in partial if not reducer.follows_loss),
            *reversed(buckets),
            *map(rows.RowSum, as_rows),
            *(Gathered(segment, self._options.exact) for segment in values if not segment.is_flat),
            first,  # It has the loss, and the gradients that the backward pass makes last.
            *(reducer for reducer in partial if reducer.follows_loss),
        ]

    def _buckets(self, segments: Sequence[Segment], dtype: tf.DType) -> list[Layout]:
        options, compression = self._options, self._options.compression
        # Small early buckets help only across hosts. But the result of compression follows the
        # buckets, as XLA's rounding does, so there they must be the same wherever the job runs.
        grows = bool(compression) or options.exact or self._backend.topology.spans_hosts
        apart = compression.takes if compression else None
        if options.exact and sum(s.size for s in segments) * dtype.size > options.bucket_bytes:
            apart = _is_worth_splitting  # Under shard_optimizer, such buckets are scattered.
        return in_buckets(segments, dtype, options.bucket_bytes, apart, grows)

    def _sum_of(self, bucket: Layout) -> Reducer:
        options = self._options
        if self._order:
            return self._parameters.exact_reducer(exact_sum(bucket, self._order))
        if options.compression and LOSS not in bucket.segments:
            return options.compression.reducer(bucket, self._backend)
        return FloatSum(bucket)

    def _travels_as_rows(self, segment: Segment, value: object, dtype: tf.DType) -> bool:
        """Whether it is the sparse gradient of a whole weight, and cheaper to send as it is."""
        if not (isinstance(value, tf.IndexedSlices) and value.dtype == dtype == tf.float32):
            return False
        if self._parameters.is_table(segment.variable) or not self._shares_gradients:
            return False
        # Rows and buckets round differently, so exact mode's choice can't follow the replicas.
        replicas = 1 if self._options.exact else self._backend.size
        per_step = self._count or self._options.update_cycle or replicas
        return rows.is_smaller(segment, per_step * (value.indices.shape[0] or self._ids))


def _is_worth_splitting(gradient: Segment) -> bool:
    return gradient.size >= LEAST_SPLIT


def _most_ids(sample: Batch) -> int:
    """Estimates the rows that a micro-batch looks up in a table."""
    arrays = [np.asarray(array) for array in keras.tree.flatten(sample)]
    return max((array.size for array in arrays if array.dtype.kind in "iu"), default=arrays[0].size)
