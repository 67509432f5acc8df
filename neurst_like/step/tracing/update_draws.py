"""Seeds what an optimizer, a constraint or a regulariser draws, as in Langevin dynamics.

Each replica makes the update by itself, on real variables and so outside a `KeyedScope`. All must
draw the same numbers, and a resumed run must draw those of an unbroken one.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from neurst_like.errors import ConfigError
from neurst_like.private import patches
from neurst_like.step.core.phase import KEY, Carried, Finish, Update, Values
from neurst_like.step.tracing.seeds import StepSeeds, salted


def seeded(finish: Finish, number: int, is_sharded: bool) -> Finish:
    """`finish`, whose optimizer's draws follow the step's key and the update's `number` in it."""

    def compute(values: Values, carried: Carried) -> tuple[Update, Carried]:
        update, found = finish.compute(values, carried)
        drawing = functools.partial(_following, carried[KEY], number, is_sharded)
        return update._replace(drawing=drawing), found

    return finish._replace(compute=compute)


def of_regularisers(key: tf.Tensor) -> contextlib.AbstractContextManager[None]:
    """The block in which the weights' penalty is computed."""
    return _following(key, -1, is_sharded=False)


@contextlib.contextmanager
def _following(key: tf.Tensor, number: int, is_sharded: bool) -> Iterator[None]:
    seeds, counts = StepSeeds(), itertools.count()

    def seed(*_: Any, **__: Any) -> tf.Tensor:
        if is_sharded:
            raise ConfigError(
                "The optimizer or a constraint draws random numbers, and under shard_optimizer "
                "those would follow which weights a replica updates. Turn shard_optimizer off."
            )
        return seeds.note(salted(key, number, next(counts)))

    handlers = [
        *seeds.handlers(seed),
        (patches.SEED_GENERATOR_NEXT, seed),
        (patches.GENERATOR_KEY, lambda *_: seeds.key_and_counter(seed())),
    ]
    with contextlib.ExitStack() as stack:
        for patch, handler in handlers:
            stack.enter_context(patch.in_this_thread(handler))
        yield
