"""A gradient cut into XLA programs, one for each bucket."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from neurst_like import SupervisedTask
from neurst_like.api.backend import Alone
from neurst_like.data.cut import Cutting
from neurst_like.data.feed import BatchSpec
from neurst_like.step.core.accumulation import Contribution
from neurst_like.step.core.layout import in_buckets
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.front_ends.objective import ObjectiveStep
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.stages import staged
from neurst_like.step.options import StepOptions
from neurst_like.step.reducers.base import FloatSum
from neurst_like.step.reducers.rows import RowSum
from support.problems import assert_close, integers, random


def traced(middle, length=5):
    """A contribution with three buckets and a table, and arguments for it."""
    ids = keras.Input((None,), dtype="int32")
    front = [ids, layers.Embedding(50, 4), layers.Dense(4, "tanh", use_bias=False)]
    model = keras.Sequential([*front, middle, layers.Dense(4, use_bias=False)])
    batch = integers(50, 3, length).astype(np.int32), random(3, length, 4)
    parameters = Parameters(model, Alone(), options := StepOptions())
    task = SupervisedTask(lambda: model, "mse", batch)
    front_end = ObjectiveStep(parameters, options, None, task, keras.optimizers.SGD())
    front_end.build(batch, 3, True)
    spec = BatchSpec(batch, (0, 1))
    (phase,) = front_end.plan(spec, Cutting(3, None, None, True, False), True).phases

    def reducers(values):
        (table,) = (s for s, value in values.items() if isinstance(value, tf.IndexedSlices))
        first, *others = in_buckets([s for s in values if s != table], tf.float32, 64, None)
        return [*map(FloatSum, others[::-1]), RowSum(table), FloatSum(first)]

    reader = parameters.reader(phase, spec)
    sample = reader.inputs(0, reader.trial({})), spec.tensors(batch), tf.constant(0)
    return Contribution(reader, reducers), reader.signature, sample


def programs_behind(tensor):
    seen, waiting = set(), [tensor.op]
    while waiting:
        seen.add(op := waiting.pop())
        waiting += {source.op for source in op.inputs} - seen
    return sum("PartitionedCall" in op.type for op in seen)


def test_stages_give_what_one_program_does_for_any_length():
    middle = keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.5)])
    contribution, signature, sample = traced(middle)
    chain = staged(contribution.function, sample)
    whole = xla.compiled(contribution.call, True, signature)
    weights, batch, *rest = sample
    for arguments in (sample, (weights, [array[:2, :3] for array in batch], *rest)):
        assert_close(*(tf.nest.flatten(function(*arguments)) for function in (chain, whole)))


def test_a_bucket_does_not_wait_for_the_layers_before_it():
    contribution, signature, sample = traced(layers.Identity())
    chain = staged(contribution.function, sample)
    waits = []

    def call(*arguments):
        parts = chain(*arguments)
        waits.extend(programs_behind(tf.nest.flatten(part)[-1]) for part in parts)

    xla.compiled(call, False, signature).get_concrete_function()
    assert waits[:3] == [1, 2, 3]


def test_an_unseeded_draw_is_the_same_in_the_forward_and_the_backward_stage():
    @tf.function
    def function(x):
        drawn = tf.random.uniform([8])
        return [[x * drawn, x + drawn]]

    sample = (tf.ones([8]),)
    ((first, second),) = staged(function.get_concrete_function(*sample), sample)(*sample)
    assert_close([first], [second - 1])


def keeps_positive_values(x):
    return x + tf.reduce_sum(tf.boolean_mask(x, x > 0))


def prints(x):
    tf.print("called")
    return x


@pytest.mark.parametrize(
    "middle",
    [
        lambda: layers.Lambda(keeps_positive_values, lambda shape: shape),
        lambda: layers.Lambda(prints, lambda shape: shape),
        lambda: layers.SimpleRNN(4, return_sequences=True),
    ],
    ids=["a shape that follows the data", "a side effect", "a loop"],
)
def test_what_cannot_pass_between_stages_stays_whole(middle):
    contribution, _, sample = traced(middle())
    assert staged(contribution.function, sample) is None
