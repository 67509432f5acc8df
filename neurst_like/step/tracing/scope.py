"""The scope in which a model runs on a batch."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.core.parameters import Parameters
from neurst_like.step.graphs.user_lines import users_line
from neurst_like.step.tracing import control_flow, direct_reads, lookups, stateful_draws
from neurst_like.step.tracing.seeds import StepSeeds, salted

_PRIVATE_SEEDS = itertools.count(1_900_000_001)
# What Python says when code takes a weight's value for a `tf.Variable`. In a step it is a tensor.
_UPDATE_IN_PLACE = re.compile(r"Tensor' object has no attribute '(assign|scatter_|_lazy_read)")


class KeyedScope(keras.StatelessScope):
    """Holds each variable as a tensor, and derives all randomness from the step's key.

    Assignments stay in the scope. Seeds are numbered in order of first use, so the generators of
    the model, of the task and Keras's global one are all covered, and none has a state to save.
    Generators that were given one seed have one number, and so draw alike.

    Args:
        mapping: Variables, each with its value.
        key: Two integers.
        parameters: They say which of the variables are tables, whose values are only stand-ins.

    Attributes:
        assigned: The variables that have been assigned, by id, seed generators aside.
    """

    state_mapping: dict[int, tf.Tensor]

    def __init__(
        self,
        mapping: Sequence[tuple[keras.Variable, Any]],
        key: tf.Tensor,
        parameters: Parameters | None = None,
    ) -> None:
        self._parameters = parameters
        super().__init__([x for x in mapping if not self.is_table(x[0])], collect_losses=True)
        self.state_mapping |= {id(v): value for v, value in mapping if self.is_table(v)}
        self._lookups = lookups.Lookups()
        self.assigned: control_flow.Assigned = {}
        self._key = key
        self._generator = unseeded_ops_generator()
        self._seeds = StepSeeds()
        self._first_seeds: dict[Hashable, tf.Tensor] = {}
        self._draws: collections.Counter[int] = collections.Counter()
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._tapes: list[tf.GradientTape] = []
        self._versions: dict[int, list[tf.Tensor]] = {}
        self._patches = contextlib.ExitStack()
        self._inner: control_flow.Assigned | None = None

    def __enter__(self) -> Self:
        for patch, handler in self._seeds.handlers(self._seed_for):
            self.intercept(patch, handler)
        seeded_call = functools.partial(
            stateful_draws.call_seeded, self._seeds, self._generator.next
        )
        self.intercept(patches.CONCRETE_CALL, seeded_call)
        self.intercept(patches.GENERATOR_KEY, self._generators_key)
        self.intercept(patches.GENERATOR_BINOMIAL, self._generators_binomial)
        self.intercept(patches.COND, functools.partial(control_flow.cond, self))
        self.intercept(patches.WHILE_LOOP, functools.partial(control_flow.while_loop, self))
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._patches.close()
        super().__exit__(*error)
        if isinstance(error[1], ConfigError):
            raise lookups.first_cause(error[1]) from None
        if isinstance(error[1], AttributeError) and _UPDATE_IN_PLACE.search(str(error[1])):
            raise ConfigError(
                "The step changes a part of a weight in place, which can't be followed. Assign the "
                "whole weight, as in `weight.assign(keras.ops.scatter_update(weight, ids, rows))`, "
                "or with keras.ops.slice_update."
            ) from error[1]

    def intercept(self, patch: patches.Patch, handler: Callable[..., Any]) -> None:
        """Sends this thread's calls of a function to `handler(function, *arguments)`."""

        def wrap(original: Any) -> Any:
            @tf.autograph.experimental.do_not_convert
            def call(*arguments: Any, **options: Any) -> Any:
                if private.current_scope() is self:
                    return handler(original, *arguments, **options)
                return original(*arguments, **options)

            return call

        self._patches.enter_context(patch.during(wrap))

    def intercept_optimizers(
        self, optimizers: Iterable[keras.Optimizer], handler: Callable[..., None]
    ) -> None:
        """Sends each `apply` to `handler(optimizer, gradients, variables)`, and refuses others'."""

        def apply(optimizer: Any, _: Any, grads: Any, trainable_variables: Any = None) -> None:
            given = trainable_variables
            variables = private.optimized_variables(optimizer) if given is None else list(given)
            handler(optimizer, grads, variables)

        for kind in (keras.Optimizer, keras.optimizers.LossScaleOptimizer):
            self.intercept(patches.OPTIMIZER_APPLY._replace(owner=kind), _refuse_stray_optimizer)
        for optimizer in optimizers:
            own = patches.OPTIMIZER_APPLY._replace(owner=optimizer)
            self.intercept(own, functools.partial(apply, optimizer))

    def is_table(self, variable: Any) -> bool:
        return self._parameters is not None and self._parameters.is_table(variable)

    def look_up(self, table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
        """The rows of a table, for its layer."""
        assert self._parameters
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        if graph is not self._graph:
            raise lookups.in_inner_graph(table, users_line())
        if graph is None:
            rows = self._lookups.note(table, ids, self._parameters.rows(table, ids))
        elif id(table) in self.state_mapping:
            rows = self._lookups.gather(table, self.state_mapping[id(table)], ids)
        else:
            raise ConfigError(
                f"The step looks rows up in {table.path}, which shard_embeddings has split, but "
                "which is no weight of the model. Make its layer a part of the model."
            )
        for tape in filter(private.is_recording, self._tapes):
            tape.watch(rows)
        return rows

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | None:
        if self.is_table(variable):
            raise lookups.used_whole(variable.path + users_line())
        value = super().get_current_value(variable)
        if not private.is_seed_state(variable):
            return value
        if value is None:
            first = self._first_seed(_given_seed(private.storage(variable)) or id(variable))
            value = tf.cast(first, variable.dtype)
        return self._seeds.note(value)

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        if self.is_table(variable):
            raise lookups.used_whole(variable.path + users_line())
        is_seed = private.is_seed_state(variable)
        if not is_seed:
            value = tf.stop_gradient(value)  # As with a real variable.
        if self._inner is not None:
            self._inner[id(variable)] = variable
            super().add_update((variable, value))
            return
        if not is_seed:
            self.assigned[id(variable)] = variable
        self.replace(variable, value)

    def replace(self, variable: keras.Variable, value: tf.Tensor) -> None:
        """Gives `variable` a new value, which the tapes that watch the variable follow."""
        if id(variable) in self._versions:
            self._versions[id(variable)].append(value)
            for tape in filter(private.is_recording, self._tapes):
                tape.watch(value)
        super().add_update((variable, value))

    @contextlib.contextmanager
    def nested(self, assigned: control_flow.Assigned) -> Iterator[None]:
        """For a branch or a loop's body: notes in `assigned` what it assigns, and undoes that."""
        before, outer, self._inner = dict(self.state_mapping), self._inner, assigned
        try:
            yield
        finally:
            self.state_mapping, self._inner = before, outer

    @property
    def is_nested(self) -> bool:
        return self._inner is not None

    def watch(self, tape: tf.GradientTape, variables: Sequence[keras.Variable]) -> None:
        """Does what `tape.watch` would for real variables."""
        self._tapes += [tape] * (tape not in self._tapes)
        for variable in itertools.filterfalse(self.is_table, variables):
            value = self.get_current_value(variable)
            self._versions.setdefault(id(variable), [value])
            tape.watch([value, *direct_reads.copies(variable)])

    def gradients(self, differentiate: Callable[[Any], Any], sources: Sequence[Any]) -> list[Any]:
        """The gradient of each tensor, or of each variable over all the values that it has had."""
        is_read = direct_reads.reads_in(self._graph)

        def tensors(source: Any) -> list[tf.Tensor]:
            if not isinstance(source, keras.Variable):
                return [source]
            if self.is_table(source):
                return self._lookups.rows_of(source)
            versions = self._versions.get(id(source), [])
            return [*versions, *(each for each in direct_reads.copies(source) if is_read(each))]

        def total(source: Any, parts: list[Any]) -> Any:
            if isinstance(source, keras.Variable) and self.is_table(source):
                return self._lookups.gradient(source, parts)
            parts = [part for part in parts if part is not None]
            return tf.add_n(parts) if len(parts) > 1 else next(iter(parts), None)

        return list(map(total, sources, differentiate(list(map(tensors, sources)))))

    def _first_seed(self, given: Hashable) -> tf.Tensor:
        """What stands in this step for the seed `given`."""
        if given not in self._first_seeds:
            # In the scope's own graph: first use may be in a branch, and the next use outside it.
            with self._graph.as_default() if self._graph else contextlib.nullcontext():
                seed = salted(self._key, len(self._first_seeds))
            self._first_seeds[given] = self._seeds.note(seed)
        return self._first_seeds[given]

    def _seed_for(self, op_seed: int | None) -> tf.Tensor:
        """As in a `tf.function`, ops with one seed draw alike. In a loop each round draws anew."""
        if op_seed is None or self.is_nested:
            return self._generator.next()
        return self._first_seed(("op", op_seed))

    def _generators_seed(self, generator: tf.random.Generator) -> tf.Tensor:
        """The next seed of a `tf.random.Generator`, whose own state is left as it is."""
        if self.is_nested:
            return self._generator.next()
        self._draws[id(generator)] += 1
        given = _given_seed(generator.state, whole=True) or id(generator)
        return self._first_seed(("generator", given, self._draws[id(generator)]))

    def _generators_key(self, _: Any, generator: tf.random.Generator, shape: Any) -> Any:
        return self._seeds.key_and_counter(self._generators_seed(generator))

    def _generators_binomial(
        self,
        _: Any,
        generator: Any,
        shape: Any,
        counts: Any,
        probs: Any,
        dtype: Any = tf.int32,
        **__: Any,
    ) -> tf.Tensor:
        seed = self._generators_seed(generator)
        return tf.random.stateless_binomial(shape, seed, counts, probs, dtype)


def private_generator() -> keras.random.SeedGenerator:
    """One that draws like no other: its seed is above those that Keras makes up."""
    with tf.init_scope(), private.outside_stateless_scope(), private.outside_strategy():
        return keras.random.SeedGenerator(next(_PRIVATE_SEEDS))


unseeded_ops_generator = functools.cache(private_generator)
"""The one that seeds the ops which have no seed."""


def _given_seed(state: tf.Variable | None, whole: bool = False) -> tuple[int, ...] | None:
    """A generator's seed, or None if it is unbuilt. After it, Keras's state counts the draws."""
    if state is None:
        return None
    with tf.init_scope():
        return tuple(state.numpy().tolist()[: None if whole else 1])


def _refuse_stray_optimizer(*_: Any, **__: Any) -> None:
    raise ConfigError(
        f"The optimizer that is applied{users_line()} is not an attribute of the model, so its "
        "state could not be saved. Keep it on the model, as in `self.g_optimizer = optimizer`."
    )
