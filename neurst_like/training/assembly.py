"""Puts a compiled step together from a model, an optimizer and the options."""

import re
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from neurst_like.contracts.backend import Backend
from neurst_like.contracts.observer import Observer
from neurst_like.data.source import Batch
from neurst_like.errors import ConfigError
from neurst_like.training import xla
from neurst_like.training.feed import BatchSpec
from neurst_like.training.forward import Forward
from neurst_like.training.gradient import Contribution
from neurst_like.training.options import StepOptions
from neurst_like.training.step import Step
from neurst_like.training.sums import ExactSum, FloatSum
from neurst_like.training.update import Clipping, Update


def assemble(
    forward: Forward,
    optimizer: keras.Optimizer,
    backend: Backend,
    options: StepOptions,
    jit_compile: bool | str,
    sample: Batch,
    varying_axes: Sequence[int],
    count: int | None,
    observer: Observer,
) -> Step:
    model, pattern = forward.model, options.freeze_variables
    spec = BatchSpec(sample, varying_axes)
    frozen = set() if pattern is None else matching(model, pattern, "freeze_variables")
    weights = model.weights
    frozen_ids = {id(weights[index]) for index in frozen}
    trained = [w for w in model.trainable_weights if id(w) not in frozen_ids]
    clipping = Clipping(options.clip_value, options.clip_norm)
    update = Update(model, optimizer, trained, clipping, backend)
    contribution = Contribution(forward, spec, frozen, update.scales_loss)

    types = xla.op_types(contribution.function)
    if unseeded := xla.unseeded_ops(types):
        observer.warn(
            f"The step draws unseeded random numbers ({', '.join(unseeded)}), so its result "
            "will change with the replica count and on a resume. Draw from a "
            "keras.random.SeedGenerator."
        )
    contribute = xla.compiled(contribution.call, True, contribution.signature)
    wanted = xla.should_help(model, types) if jit_compile == "auto" else bool(jit_compile)
    with tf.device(backend.devices[0]):
        values = [backend.copies(weight)[0].value() for weight in weights]
        trial = (values, spec.tensors(sample), np.zeros(2, np.int64), np.float32(1))
        uses_xla = wanted and xla.try_compiled(contribute, trial, jit_compile is True)

    if options.exact and tf.config.get_visible_devices("GPU"):
        tf.config.experimental.enable_op_determinism()
    layout = contribution.layout
    return Step(
        contribute if uses_xla else contribution.call,
        weights,
        spec,
        ExactSum(layout, backend.size, count or 1 << 12) if options.exact else FloatSum(layout),
        update,
        backend,
        use_xla=jit_compile is not False,
        one_each=count == backend.size,
        uses_xla=uses_xla,
    )


def matching(model: keras.Model, pattern: str, setting: str) -> set[int]:
    """The indices of the weights in whose path the regular expression `pattern` is found."""
    paths = [weight.path for weight in model.weights]
    try:
        found = {index for index, path in enumerate(paths) if re.search(pattern, path)}
    except (re.error, TypeError) as error:
        raise ConfigError(f"{setting} = {pattern!r} is no regular expression: {error}.") from None
    if not found:
        listed = ", ".join(paths[:12]) + (", ..." if len(paths) > 12 else "")
        raise ConfigError(f"{setting} = {pattern!r} matches no variable. The model has {listed}.")
    return found
