"""Batch norm over the batches of all ranks."""

import functools
from typing import Any

import keras

from neurst_like import private
from neurst_like.collectives.replicated import batch_norm
from neurst_like.compat.horovod import collectives, reduction, session
from neurst_like.compat.keras2 import versions
from neurst_like.errors import ConfigError


def SyncBatchNormalization(fused: bool | None = False, **kwargs: Any) -> keras.Layer:
    """Keras's own `BatchNormalization(synchronized=True)`, so plain Keras opens the saved model."""
    if fused is not False:
        raise ConfigError("SyncBatchNormalization takes only fused=False.")
    module = versions.in_use()
    if module is not keras:
        private.adjust_tf_keras_batch_moments(module, batch_norm.pooled)
    return module.layers.BatchNormalization(**{"synchronized": True, **kwargs})


def synchronize() -> None:
    batch_norm.synchronize(_sum_over_ranks)


def _sum_over_ranks() -> batch_norm.DifferentiableSum | None:
    if session.is_initialized() and session.size() > 1:
        return functools.partial(collectives.allreduce, op=reduction.Sum)
    return None
