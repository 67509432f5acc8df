"""Puts a compiled step together from a program of phases and the options."""

import functools

import keras
import numpy as np
import tensorflow as tf

from neurst_like.api.backend import Backend
from neurst_like.api.observer import Observer
from neurst_like.api.source import Batch
from neurst_like.data.batches import rows_of
from neurst_like.data.feed import BatchSpec
from neurst_like.step import xla
from neurst_like.step.accumulation import Accumulation, Contribution
from neurst_like.step.layout import Segment, in_buckets
from neurst_like.step.options import StepOptions
from neurst_like.step.phase import Phase, Program
from neurst_like.step.pruning import Pruner
from neurst_like.step.reducers import rows
from neurst_like.step.reducers.base import FloatSum, Reducer
from neurst_like.step.reducers.exact import ExactSum
from neurst_like.step.reducers.extremes import Extremes
from neurst_like.step.reduction import Reduction
from neurst_like.step.sharding import scatter
from neurst_like.step.step import Explain, Step
from neurst_like.step.tracing.stages import staged

_MOST_MICRO_BATCHES = 1 << 12


class Assembler:
    """A collective: chooses buckets, reducers and XLA for `count` micro-batches like `sample`.

    With a `count` of None, a step may have any number of them.
    """

    def __init__(
        self,
        model: keras.Model,
        backend: Backend,
        options: StepOptions,
        jit_compile: bool | str,
        spec: BatchSpec,
        sample: Batch,
        count: int | None,
        observer: Observer,
    ) -> None:
        self._model = model
        self._backend = backend
        self._options = options
        self._jit_compile = False if tf.config.functions_run_eagerly() else jit_compile
        self._spec = spec
        self._sample = sample
        self._count = count
        self._observer = observer
        self._uses_xla = False
        self._unseeded: set[str] = set()
        sizes = [[_most_ids(sample), rows_of(sample)]]
        if count is None:  # Each rank may have been given a sample of its own.
            sizes = backend.peers.all_gather_object(sizes[0])
        self._ids, self._usual_size = np.max(sizes, axis=0).tolist()
        self._shares_gradients = not options.compression or options.compression.shares_gradients

    def step(self, program: Program, explain: Explain) -> Step:
        options, backend, jit_compile = self._options, self._backend, self._jit_compile
        fuses = xla.helps_update(program.trained) if jit_compile == "auto" else bool(jit_compile)
        reductions = [
            self._reduction(phase, fuses and phase.has_gradient) for phase in program.phases
        ]
        if self._unseeded:
            self._observer.warn(
                f"The step draws unseeded random numbers ({', '.join(sorted(self._unseeded))}), so "
                "its result will change with the replica count and on a resume. Draw from "
                "keras.random or tf.random's own functions, not from a tf.random.Generator."
            )
        hooks = options.compression.hooks(program.trained, backend) if options.compression else []
        hooks += filter(None, [program.phases[-1].lookups])
        if options.pruning:
            hooks.append(Pruner(options.pruning, program.trained, backend))
        return Step(program, reductions, hooks, self._spec, backend, self._uses_xla, fuses, explain)

    def _reduction(self, phase: Phase, compile_encoding: bool) -> Reduction:
        options, backend, count = self._options, self._backend, self._count
        compression = options.compression
        most_bytes = options.bucket_megabytes * 2**20
        usual = functools.partial(
            in_buckets,
            most_bytes=most_bytes,
            apart=compression.takes if compression else None,
            # Small early buckets help only across hosts. But compression's result follows the
            # buckets, so there they must be the same wherever the job runs.
            grows=compression is not None or (backend.topology.spans_hosts and not options.exact),
        )
        plan = functools.partial(
            scatter.with_own_buckets, usual, phase.scattered, most_bytes, backend.size
        )
        contribution = Contribution(phase, self._spec, plan, self._sends_rows, self._usual_size)
        contribute, overlaps = self._compiled(phase, contribution)
        reducers = self._reducers(contribution, phase, compile_encoding)
        if phase.lookups:
            contribute = phase.lookups.around(contribute)
        each = (0, None) if count is None else (count // backend.size, -(-count // backend.size))
        accumulation = Accumulation(contribute, reducers, self._spec, each, overlaps)
        return Reduction(phase, accumulation, contribution.order, self._usual_size, backend)

    def _compiled(self, phase: Phase, contribution: Contribution) -> tuple[xla.Function, bool]:
        """The function for a micro-batch, and whether its buckets come one after another."""
        backend, options, jit_compile = self._backend, self._options, self._jit_compile
        inputs = phase.inputs(
            backend, 0, {key: tf.ones(s.shape, s.dtype) for key, s in phase.needs.items()}
        )
        trial = (inputs, self._spec.tensors(self._sample), tf.zeros([2], tf.int64))
        if phase.lookups:
            inputs += phase.lookups.read(0, *trial)
        if tf.config.functions_run_eagerly():
            contribution.call(*trial)  # Only a call shows which values it gives.
            return contribution.call, False
        self._unseeded |= xla.unseeded_ops(contribution.function)
        order = contribution.order
        overlaps = self._shares_gradients and len(order) > 1 and backend.topology.processes > 1
        wanted = bool(jit_compile) and phase.has_gradient
        if wanted and jit_compile == "auto":
            wanted = xla.should_help(self._model, contribution.function)
        if not wanted:
            return contribution.call, overlaps
        # Stages cost a little time, and XLA may round them differently from one program.
        in_stages = overlaps and backend.topology.spans_hosts and not options.exact
        with tf.device(backend.devices[0]):
            chain = staged(contribution.function, order, trial) if in_stages else None
            function = chain or xla.compiled(contribution.call, True, contribution.signature)
            if not xla.try_compiled(function, trial, jit_compile is True):
                return contribution.call, overlaps
        self._uses_xla = True
        return function, chain is not None

    def _sends_rows(self, table: Segment, known_ids: int | None) -> bool:
        # Rows and buckets round differently, so exact mode's choice can't follow the replicas.
        replicas = 1 if self._options.exact else self._backend.size
        per_step = self._count or self._options.update_cycle or replicas
        return self._shares_gradients and rows.is_smaller(
            table, per_step * (known_ids or self._ids)
        )

    def _reducers(self, contribution: Contribution, phase: Phase, use_xla: bool) -> list[Reducer]:
        options, backend = self._options, self._backend
        reducers: list[Reducer] = []
        for bucket in contribution.buckets:
            if options.exact:
                most = self._count or _MOST_MICRO_BATCHES
                reducers.append(ExactSum(bucket, backend.size, most, use_xla))
            elif isinstance(bucket, scatter.ByOwner):
                reducers.append(scatter.ScatteredSum(bucket, use_xla))
            elif options.compression and reducers:  # The first bucket holds the loss.
                reducers.append(options.compression.reducer(bucket, backend))
            else:
                reducers.append(FloatSum(bucket))
        tables = [
            phase.lookups.reducer() if phase.lookups and s.kind == "rows" else rows.RowSum(s)
            for s in contribution.tables
        ]
        return [*reducers, *tables, *map(Extremes, contribution.extremes)]


def _most_ids(sample: Batch) -> int:
    """Estimates the rows that a micro-batch looks up in a table."""
    arrays = [np.asarray(array) for array in keras.tree.flatten(sample)]
    return max((array.size for array in arrays if array.dtype.kind in "iu"), default=arrays[0].size)
