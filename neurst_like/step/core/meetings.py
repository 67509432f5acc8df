"""The passes before a phase's own, which find the values of the whole batch that it needs.

Those are such as batch norm's statistics, or the other examples that a contrastive loss compares.
"""

from collections.abc import Sequence

from neurst_like.step.core.accumulation import CompiledPhase, accumulate
from neurst_like.step.core.phase import Carried, MicroBatches
from neurst_like.step.core.reducer import Exchange, Partial, Reducer
from neurst_like.step.core.replicas import on_each


def hold(
    phase: CompiledPhase, micro_batches: MicroBatches, carried: list[Carried]
) -> list[Carried]:
    """A collective: `carried`, with all that the phase's own pass is to be fed."""
    for each in phase.passes:
        carried = on_each(phase.backend, each.reader.prepared, carried)
        sums = accumulate(each, each.reader.read(micro_batches, carried), micro_batches)
        found = results(each.reducers, sums, Exchange(phase.backend))
        carried = [old | new for old, new in zip(carried, found, strict=True)]
    return on_each(phase.backend, phase.reader.prepared, carried)


def results(
    reducers: Sequence[Reducer], sums: Sequence[Sequence[Partial]], exchange: Exchange
) -> list[Carried]:
    """A collective: for each local replica, what a pass has found, by name."""
    pairs = zip(reducers, zip(*sums, strict=True), strict=True)
    totals = [reducer.reduce(partials, exchange) for reducer, partials in pairs]

    def named(local: int) -> Carried:
        return {
            segment.name: segment.restored(value)
            for reducer, total in zip(reducers, totals, strict=True)
            for segment, value in zip(reducer.segments, reducer.values(total[local]), strict=True)
        }

    return exchange.each(named)
