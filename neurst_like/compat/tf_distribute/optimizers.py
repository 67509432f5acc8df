"""Makes a Keras optimizer inside `strategy.run` sum its gradients before all else.

Keras sums them last. Each replica would clip its own part, so the result would follow the replica
count, and a loss scaler would skip the sum on a replica whose own part overflowed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from neurst_like import private
from neurst_like.api.backend import Backend
from neurst_like.collectives import wrapping
from neurst_like.collectives.replicated import layers
from neurst_like.compat.tf_distribute import variables
from neurst_like.compat.tf_distribute.extended import Extended
from neurst_like.errors import ConfigError
from neurst_like.private import patches


def sum_gradients_first(backend: Backend) -> None:
    layers.note_calls()
    for owner in (keras.optimizers.Optimizer, keras.optimizers.LossScaleOptimizer):
        patches.OPTIMIZER_APPLY._replace(owner=owner).install(lambda own: _summing(own, backend))


def _summing(own: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    @tf.autograph.experimental.do_not_convert
    @functools.wraps(own)
    def apply(optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        context = tf.distribute.get_replica_context()
        if not (tf.distribute.has_strategy() and context):
            return own(optimizer, grads, trainable_variables)
        in_one_process = not isinstance(context.strategy.extended, Extended)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
            if not in_one_process:
                _require_shared(trainable_variables)
        if not (wrapping.is_distributed(optimizer) or hasattr(optimizer, "summed_by_scaler")):
            grads = wrapping.where_present(functools.partial(context.all_reduce, "SUM"), grads)
            trained = trainable_variables or private.optimized_variables(optimizer)
            if len(trained) == len(grads):  # Or else Keras says what is wrong.
                with contextlib.nullcontext() if in_one_process else variables.suspended():
                    wrapping.after_reduction(backend, grads, trained)
        if in_one_process:
            private.skip_optimizer_sum(optimizer)
            if hasattr(optimizer, "inner_optimizer"):
                optimizer.inner_optimizer.summed_by_scaler = True
            return own(optimizer, grads, trainable_variables)
        with variables.suspended():
            return own(optimizer, grads, trainable_variables)

    return apply


def _require_shared(trained: list[Any]) -> None:
    for variable in trained:
        if not variables.is_shared(layers.stored(variable)):
            raise ConfigError(
                f"The variable '{layers.name_of(variable)}' was made outside "
                "strategy.scope(), so the replicas may each have another value in it. Build the "
                "model inside the scope."
            )
