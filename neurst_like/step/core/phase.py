"""What a front end gives the step: phases. Each sums something over the batch, and acts on it."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import tensorflow as tf

from neurst_like.data.feed import Block
from neurst_like.errors import ConfigError
from neurst_like.step.core.layout import Segment
from neurst_like.step.core.totals import TotalsFormat

Values = dict[Segment, Any]
Carried = dict[Any, tf.Tensor]
"""What one replica's earlier phases have left for its later ones."""

# What every step carries from its start. Each has the name of its input in a micro-batch's graph.
KEY, TOTAL, REPORT = "key:0", "total:0", "report:0"
"""The step's random key, its number of examples, and the running totals of loss and metrics."""
KEY_SPEC = tf.TensorSpec([2], tf.int64, "key")
TOTAL_SPEC = tf.TensorSpec([], tf.int32, "total")


def report_spec(totals: TotalsFormat) -> tf.TensorSpec:
    return tf.TensorSpec([totals.layout.size], tf.float64, "report")


def shared(totals: TotalsFormat) -> dict[Hashable, tf.TensorSpec]:
    """The `needs` of a phase that takes the key and the running totals."""
    return {KEY: KEY_SPEC, REPORT: report_spec(totals)}


class MicroBatches(NamedTuple):
    """A step's input: a block of several steps for each replica in this process, and which step."""

    blocks: list[Block]
    step: tf.Tensor


class PartialGradient(NamedTuple):
    """Some rows of a weight's gradient, for a replica that updates only those.

    Attributes:
        values: The rows.
        ids: For a table, which rows they are. Otherwise they are the replica's own share.
        squares: The sum of the whole gradient's squares, if clipping needs it.
        is_finite: Whether the whole gradient is. None if `values` are all of it, and unmeasured.
    """

    values: tf.Tensor
    ids: tf.Tensor | None = None
    squares: tf.Tensor | None = None
    is_finite: tf.Tensor | None = None


Gradient: TypeAlias = tf.Tensor | PartialGradient


class Update(NamedTuple):
    """A change of the variables, as data. The assignments come first, as they do in Keras.

    Attributes:
        drawing: The block in which the optimizer is called, and which seeds any of its draws.
    """

    assignments: Sequence[tuple[keras.Variable, tf.Tensor]] = ()
    gradients: Sequence[tuple[keras.Variable, Gradient]] = ()
    drawing: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


class Finish(NamedTuple):
    """What follows from a phase's sums.

    Attributes:
        compute: Takes the whole batch's values and what is carried, and gives an update and more
            to carry. It may read variables, and changes none.
        optimizer: The one that takes the update's gradients.
        scaled: Whether those are still multiplied by the optimizer's loss scale.
        suits_xla: Whether `compute` has only ops that XLA can compile.
    """

    compute: Callable[[Values, Carried], tuple[Update, Carried]] = lambda *_: (Update(), {})
    optimizer: keras.Optimizer | None = None
    scaled: bool = False
    suits_xla: bool = True


class Prelude(NamedTuple):
    """What a pass needs that is the same for all micro-batches, and so is computed only once.

    Attributes:
        function: Takes the values of `variables` and of `needs` in one list, and gives `gives`.
    """

    function: Callable[[list[tf.Tensor]], list[tf.Tensor]]
    variables: Sequence[keras.Variable]
    needs: Mapping[Hashable, tf.TensorSpec]
    gives: Sequence[Hashable]


@dataclasses.dataclass(frozen=True)
class Phase:
    """One pass over a step's micro-batches, and what follows from it.

    Attributes:
        contribute: Takes the phase's inputs, a micro-batch's arrays and its first row, and
            gives its values, `LOSS` and `WEIGHT` among them. It is pure, and knows neither the
            backend nor the replica count, so a micro-batch gives the same bits wherever it lands.
        variables: The variables whose values are the first inputs.
        needs: What earlier phases carry that makes up the other inputs.
        prelude: Adds to what is carried, just before the pass.
        finishes: One, as a rule. With several, each sees the variables as the last one left them.
        dtype: That of the buffers in which the values are summed.
        trains: Whether any update changes a variable. If not, the step can still be started again.
        has_gradient: Whether `contribute` does work enough for XLA to be worth its compiling.
        passes: Passes that come first, and whose values are carried by their names: see `meetings`.
    """

    contribute: Callable[[Sequence[tf.Tensor], Sequence[tf.Tensor], tf.Tensor], Values]
    variables: Sequence[keras.Variable]
    needs: Mapping[Hashable, tf.TensorSpec] = dataclasses.field(default_factory=dict)
    prelude: Prelude | None = None
    finishes: Sequence[Finish] = (Finish(),)
    dtype: tf.DType = tf.float64
    trains: bool = False
    has_gradient: bool = False
    passes: Sequence["Phase"] = ()


class StepPlan(NamedTuple):
    """The phases of a step, or of scoring one batch.

    Attributes:
        totals: What is reported of it.
        trained: The weights that optimizers update.
        back_off: After a gradient that is not finite, lowers a loss scale if that can help.
        fixed_size: The examples that every batch must have, if the model's code needs that.
        notices: What the user should know of its cost.
        other_variables: Those that it reads, and that are neither the model's nor an optimizer's.
    """

    phases: Sequence[Phase]
    totals: TotalsFormat
    trained: Sequence[keras.Variable] = ()
    back_off: Callable[[], bool] = lambda: False
    fixed_size: int | None = None
    notices: Sequence[str] = ()
    other_variables: Sequence[tf.Variable] = ()

    def check_sizes(self, sizes: Iterable[int]) -> None:
        if self.fixed_size and (others := set(sizes) - {self.fixed_size}):
            raise ConfigError(
                f"A batch has {min(others)} examples, but the model's step can be traced "
                f"only for a fixed number, here {self.fixed_size}. Read the batch's size with "
                "`keras.ops.shape(x)[0]`, not with `x.shape[0]` or from a constant."
            )

    def reporting(self, phase: Phase) -> list[Finish]:
        """`phase`'s finishes, of which the last also carries on what `totals` reports.

        The last phase adds all that to `REPORT`, in the compiled function of its update.
        """
        layout, last = self.totals.layout, phase.finishes[-1]

        def compute(values: Values, carried: Carried) -> tuple[Update, Carried]:
            update, found = last.compute(values, carried)
            found = {
                s: values[s] for s in layout.segments if s in values and s not in carried
            } | found
            if phase is not self.phases[-1]:
                return update, found
            reported = layout.join([(carried | found)[segment] for segment in layout.segments])
            return update, {REPORT: self.totals.merged(carried[REPORT], reported)}

        return [*phase.finishes[:-1], last._replace(compute=compute)]
