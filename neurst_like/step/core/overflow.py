"""What is kept of a step that a dynamic loss scale skips.

Keras skips only the optimizer. The batch still counts in the logs, and what its forward pass
assigned, such as batch norm's statistics, stays.
"""

import functools

import tensorflow as tf

from neurst_like.step.core import loss_scale, reduction
from neurst_like.step.core.accumulation import CompiledPhase
from neurst_like.step.core.layout import LOSS
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.core.phase import REPORT, Carried, Finish, Update
from neurst_like.step.core.reducer import all_finite
from neurst_like.step.core.reduction import Reduced


def skips_steps(phase: CompiledPhase) -> bool:
    """Whether an overflow ends the step. A custom step goes on past one, and needs nothing here."""
    return any(loss_scale.is_dynamic(f.optimizer) and not f.scaled for f in phase.finishes)


def keep_forward(
    phase: CompiledPhase,
    reduced: Reduced,
    parameters: Parameters,
    carried: list[Carried],
    is_skipped: tf.Tensor,
) -> tf.Tensor:
    """If the step `is_skipped` but its loss is finite, makes its assignments. Gives the report."""

    def assignments(finish: Finish, known: list[Carried], local: int) -> tuple[Update, Carried]:
        update, found = finish.compute(reduction.batch_values(phase, reduced, local), known[local])
        kept = [
            (v, tf.where(all_finite(new), new, v) if new.dtype.is_floating else new)
            for v, new in update.assignments
            if not v.overwrite_with_gradient
        ]
        return Update(kept), found

    def keep() -> tf.Tensor:
        known = carried
        for finish in phase.finishes:
            work = functools.partial(assignments, finish, known)
            found = parameters.apply(finish._replace(optimizer=None), work, False)
            known = [old | new for old, new in zip(known, found, strict=True)]
        return known[0][REPORT]

    # Not inlined, since every step pays a little for each op of a branch that it doesn't take.
    @tf.function(autograph=False, experimental_attributes={"_noinline": True})
    def decide() -> tf.Tensor:
        loss = reduction.batch_values(phase, reduced, 0)[LOSS]
        return tf.cond(is_skipped & tf.math.is_finite(loss), keep, lambda: carried[0][REPORT])

    return decide()
