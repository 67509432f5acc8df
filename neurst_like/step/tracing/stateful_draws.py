"""Deals with the ops that draw from a state of their own, which would not follow the step's key.

While the step is traced, `randomness` puts a seeded sampler in the place of each. That can't reach
a function which was traced before, such as a SavedModel's, so such a function is copied op by op,
with the same replacements. Any draw that is still left is refused.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.step.graphs import xla
from neurst_like.step.graphs.user_lines import line_of_op
from neurst_like.step.tracing import randomness
from neurst_like.step.tracing.seeds import StepSeeds

_DRAWS = re.compile(
    r"Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|Poisson(V2)?|Crop)|Multinomial"
    r"|(Parameterized)?TruncatedNormal|SampleDistortedBoundingBox(V2)?|Fractional(Avg|Max)Pool"
    r"|(?!All)\w+CandidateSampler|Rng\w*Skip|Stateful(Random|Standard|Truncated|Uniform)\w*"
)


def call_seeded(
    seeds: StepSeeds,
    next_seed: Callable[[], tf.Tensor],
    call: Callable[..., Any],
    function: Any,
    arguments: Sequence[Any],
    captured_inputs: Sequence[Any],
) -> Any:
    """Calls a concrete function, or, if that draws, a copy whose draws follow `next_seed()`."""
    if not any(_kinds_in(function)):
        return call(function, arguments, captured_inputs)
    seed, numbers = next_seed(), itertools.count(1)

    def op_seed(_: int | None) -> tf.Tensor:
        """The first half varies, since a generator counts its own draws in the second."""
        return seeds.note(tf.add(seed, [next(numbers), 0]))

    def copy() -> list[tf.Tensor]:
        private.note_variables_used(function)
        samplers = randomness.seeded_samplers(op_seed)
        return _copied(function.graph, [*arguments, *captured_inputs], samplers)

    seeded = tf.function(copy, autograph=False).get_concrete_function()
    return private.as_results_of(function, call(seeded, [], seeded.captured_inputs))


def refuse_any(function: Any) -> None:
    """Raises if the traced step still draws from a state that its key doesn't control."""
    for kind in _kinds_in(function):
        line = line_of_op(function.graph, kind)
        raise ConfigError(
            f"The step draws random numbers by {kind}{line}, which no seed of ours reaches, so its "
            "result would change with the replica count and on a resume. Draw them by keras.random "
            "or tf.random's functions. In a function that was traced before, such as a "
            "SavedModel's, keep them out of loops and branches, and use no tf.random.Generator."
        )


def _kinds_in(function: Any) -> Iterator[str]:
    for node in xla.nodes(function.graph):
        is_fixed = "deterministic" in node.attr and node.attr["deterministic"].b
        if _DRAWS.fullmatch(node.op) and not is_fixed:
            yield node.op


def _copied(graph: tf.Graph, inputs: Sequence[Any], samplers: randomness.Samplers) -> list[Any]:
    """Adds the ops of `graph`, and of the functions that it calls, and returns its outputs."""
    private.share_functions(graph)
    values = {old.name: tf.identity(new) for old, new in zip(graph.inputs, inputs, strict=True)}
    for op in graph.get_operations():
        if op.outputs and op.outputs[0].name in values:
            continue
        given = [values[tensor.name] for tensor in op.inputs]
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", op.type).lower()
        if op.type.endswith("PartitionedCall"):
            outputs = _copied(private.inner_graphs(op)[0], given, samplers)
        elif name in samplers:
            options = {attribute.name: op.get_attr(attribute.name) for attribute in op.op_def.attr}
            outputs = tf.nest.flatten(samplers[name](*given, **options))
        else:
            outputs = private.copy_op(op, given, differentiable=True).outputs
        for old, new in zip(op.outputs, outputs, strict=True):
            new.set_shape(old.shape)
            values[old.name] = new
    return [values[tensor.name] for tensor in graph.outputs]
